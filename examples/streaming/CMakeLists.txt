cmake_minimum_required(VERSION 3.16)
project(stream_lstm CXX)

find_package(nativeops 2 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(stream_lstm main.cpp)
target_compile_features(stream_lstm PRIVATE cxx_std_17)
target_link_libraries(stream_lstm PRIVATE nativeops::nativeops nlohmann_json::nlohmann_json)
