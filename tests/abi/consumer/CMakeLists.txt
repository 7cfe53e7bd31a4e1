cmake_minimum_required(VERSION 3.16)
project(consumer C)

find_package(PkgConfig REQUIRED)
pkg_check_modules(NATIVEOPS REQUIRED IMPORTED_TARGET nativeops>=1.0)

add_executable(with-shared main.c)
target_link_libraries(with-shared PkgConfig::NATIVEOPS)

# Given both, the linker would take the shared library.
list(TRANSFORM NATIVEOPS_STATIC_LDFLAGS REPLACE "^-lnativeops$" "-l:libnativeops.a")
add_executable(with-static main.c)
target_include_directories(with-static PRIVATE ${NATIVEOPS_INCLUDE_DIRS})
target_link_libraries(with-static ${NATIVEOPS_STATIC_LDFLAGS})

find_package(nativeops 1.0 REQUIRED)
add_executable(package-shared main.c)
target_link_libraries(package-shared nativeops::nativeops)
add_executable(package-static main.c)
target_link_libraries(package-static nativeops::static)
