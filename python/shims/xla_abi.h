// The part of XLA's foreign function interface that the shim uses, as its version 0.3 lays it out.
// XLA serves older versions too. Declared here so that the build needs no jaxlib; a test compares
// the two.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nops::shim::xla {

inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 3;

enum DataType : int32_t { kS32 = 4, kS64 = 5, kU8 = 6, kF16 = 10, kF32 = 11, kBf16 = 16 };
enum AttributeType : int32_t { kScalar = 3, kString = 4 };
inline constexpr int32_t kMetadataExtension = 1;

struct Failure;
struct Context;

struct Extension {
  size_t struct_size;
  int32_t type;
  Extension* next;
};

// Most structs begin so.
struct Head {
  size_t struct_size;
  Extension* extension;
};

struct Version {
  Head head;
  int major_version;
  int minor_version;
};

struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  Head head;
  DataType dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};

struct Buffers {
  Head head;
  int64_t size;
  int32_t* types;
  Buffer** each;
};

struct String {
  const char* data;
  size_t size;
};

struct Scalar {
  DataType dtype;
  void* value;
};

struct Attributes {
  Head head;
  int64_t size;
  AttributeType* types;
  String** names;
  void** values;
};

struct CreateFailure {
  Head head;
  const char* message;
  int32_t code;
};

struct GetStream {
  Head head;
  Context* context;
  void* stream;
};

struct Allocate {
  Head head;
  Context* context;
  size_t size;
  size_t alignment;
  void* data;
};

struct Free {
  Head head;
  Context* context;
  size_t size;
  void* data;
};

struct Api {
  Head head;
  Version version;
  void* internal;
  Failure* (*create_failure)(CreateFailure*);
  void* unused_1[3];
  Failure* (*get_stream)(GetStream*);
  void* unused_2[4];
  Failure* (*allocate)(Allocate*);
  Failure* (*free)(Free*);
};

struct CallFrame {
  Head head;
  const Api* api;
  Context* context;
  int32_t stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

}  // namespace nops::shim::xla
