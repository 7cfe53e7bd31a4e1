// XLA's handlers for all entry points. The attributes of a custom call are:
//
//   entry                            the entry point's name
//   tensors                          the names of the operands, then of the results, with spaces
//   batch_major, max_scratch_bytes   as in CallOptions
//   any other                        the option of that name, as an int64 or a float32
//
// One tensor is the shim's own. A forward call sets its result `ran` to 1, and a backward call
// whose operand `ran` is 0 gives zeros. Under vmap, JAX runs backward for the branch that was not
// taken too, with zeros for all that forward would have kept. The CPU would refuse those; a GPU
// cannot.
#include <algorithm>
#include <map>
#include <sstream>

#include "python/shims/call.h"
#include "python/shims/xla_abi.h"

namespace nops::shim::xla {
namespace {

constexpr size_t kAlignment = 16;

int32_t dtype_of(const Buffer& buffer) {
  static const std::map<DataType, int32_t> kDtypes = {{kF32, NOPS_FLOAT32},
                                                      {kF16, NOPS_FLOAT16},
                                                      {kBf16, NOPS_BFLOAT16},
                                                      {kS32, NOPS_INT32},
                                                      {kU8, NOPS_UINT8}};
  return kDtypes.at(buffer.dtype);
}

const nops_entry_point& entry_point(const std::string& name) {
  for (int32_t i = 0; const nops_entry_point* each = nops_entry_point_at(i); ++i) {
    if (each->name == name) return *each;
  }
  throw Error(Code::kUnimplemented, "this version of nativeops has no " + name);
}

Failure* fill_with_zeros(const Buffers& buffers) {
  for (const Buffer* buffer : std::span(buffers.each, buffers.size)) {
    int64_t bytes = nops_dtype_bytes(dtype_of(*buffer));
    for (const int64_t extent : std::span(buffer->dims, buffer->rank)) bytes *= extent;
    std::fill_n(static_cast<char*>(buffer->data), bytes, 0);
  }
  return nullptr;
}

// A failure of XLA's own goes back to it as it is.
Failure* execute(const CallFrame& frame, bool on_gpu) {
  std::map<std::string, std::string> strings;
  std::map<std::string, int64_t> integers;
  std::map<std::string, float> reals;
  for (int64_t i = 0; i < frame.attributes.size; ++i) {
    const std::string name(frame.attributes.names[i]->data, frame.attributes.names[i]->size);
    const void* value = frame.attributes.values[i];
    if (frame.attributes.types[i] == kString) {
      const auto& text = *static_cast<const String*>(value);
      strings[name].assign(text.data, text.size);
    } else if (const auto& scalar = *static_cast<const Scalar*>(value); scalar.dtype == kF32) {
      reals[name] = *static_cast<const float*>(scalar.value);
    } else {
      integers[name] = *static_cast<const int64_t*>(scalar.value);
    }
  }

  GetStream stream = {{sizeof(GetStream), nullptr}, frame.context, nullptr};
  if (Failure* failure = on_gpu ? frame.api->get_stream(&stream) : nullptr) return failure;
  Call call(
      entry_point(strings.at("entry")),
      {on_gpu, stream.stream, integers.at("batch_major") != 0, integers.at("max_scratch_bytes")});
  integers.erase("batch_major");
  integers.erase("max_scratch_bytes");
  for (const auto& [name, value] : integers) call.set_integer(call.argument(name), value);
  for (const auto& [name, value] : reals) call.set_real(call.argument(name), value);
  std::istringstream names(strings.at("tensors"));
  for (const Buffers* buffers : {&frame.operands, &frame.results}) {
    for (const Buffer* buffer : std::span(buffers->each, buffers->size)) {
      std::string name;
      names >> name;
      if (name != "ran") {
        call.set_tensor(call.argument(name), dtype_of(*buffer), buffer->data,
                        std::span(buffer->dims, buffer->rank));
      } else if (!on_gpu) {
        uint8_t& ran = *static_cast<uint8_t*>(buffer->data);
        if (buffers == &frame.results) ran = 1;
        if (ran == 0) return fill_with_zeros(frame.results);
      }
    }
  }

  const int64_t bytes = call.sizes().scratch_bytes;
  const auto size = static_cast<size_t>(bytes);
  if (!on_gpu || bytes == 0) {
    static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= kAlignment);
    call.run(std::make_unique_for_overwrite<char[]>(size).get(), bytes);
    return nullptr;
  }
  Allocate scratch = {{sizeof(Allocate), nullptr}, frame.context, size, kAlignment, nullptr};
  if (Failure* failure = frame.api->allocate(&scratch)) return failure;
  // XLA's allocator follows the stream, so the memory may go back once the work is enqueued.
  Free release = {{sizeof(Free), nullptr}, frame.context, size, scratch.data};
  const std::shared_ptr<Free> on_leaving(&release, frame.api->free);
  call.run(scratch.data, bytes);
  return nullptr;
}

Failure* handle(const CallFrame& frame, bool on_gpu) {
  // XLA asks a handler for its version when it is registered.
  if (frame.head.extension != nullptr && frame.head.extension->type == kMetadataExtension) {
    Metadata& metadata = *reinterpret_cast<MetadataExtension*>(frame.head.extension)->metadata;
    metadata.version = {{sizeof(Version), nullptr}, kMajorVersion, kMinorVersion};
    metadata.traits = 0;
    return nullptr;
  }
  Failure* failure = nullptr;
  guarded([&] { failure = execute(frame, on_gpu); },
          [&](Code code, const char* message) {
            CreateFailure args = {
                {sizeof(CreateFailure), nullptr}, message, static_cast<int32_t>(code)};
            failure = frame.api->create_failure(&args);
          });
  return failure;
}

}  // namespace

extern "C" NOPS_API Failure* nops_xla_cpu(CallFrame* frame) { return handle(*frame, false); }
extern "C" NOPS_API Failure* nops_xla_cuda(CallFrame* frame) { return handle(*frame, true); }

}  // namespace nops::shim::xla
