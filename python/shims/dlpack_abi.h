// What the Python shim needs of DLPack 1.x, by which array libraries show each other their memory.
// tests/python/test_extension.py compares it with dlpack.h.
#pragma once

#include <cstdint>

namespace nops::shim::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3 };
enum TypeCode : uint8_t { kInt = 0, kUint = 1, kFloat = 2, kBfloat = 4, kBool = 6 };

// A capsule named "dltensor" points to one.
struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device;
  int32_t rank;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // null for a row-major one
  uint64_t byte_offset;
};

// An array's class may offer it as __dlpack_c_exchange_api__, in a capsule.
struct ExchangeApi {
  uint32_t major, minor;
  void* earlier_version;
  void* owning_functions[3];
  int (*view)(void* array, Tensor* tensor);  // may be null
};

}  // namespace nops::shim::dlpack
