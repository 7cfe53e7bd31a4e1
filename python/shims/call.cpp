#include "python/shims/call.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

namespace nops::shim {
namespace {

constexpr int64_t kDefaultScratchCap = int64_t{1} << 30;

// The settings, and the contexts that no call is using. A context serves one call at a time, and a
// framework calls from many threads.
struct Contexts {
  std::mutex mutex;
  nops_context_options settings{};
  std::multimap<std::tuple<int32_t, int32_t, int32_t, int32_t, int32_t, int32_t>, nops_context*>
      idle;
};

// Never destroyed: a framework's threads may still call while the process exits.
Contexts& contexts() {
  static auto* const all = new Contexts;
  return *all;
}

// Both frameworks make their GPU's context current before they call. Their own numbers for a GPU
// need not be CUDA's.
int32_t current_gpu() {
  static auto* const get_device = reinterpret_cast<int (*)(int32_t*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuCtxGetDevice"));
  int32_t device = 0;
  if (get_device == nullptr || get_device(&device) != 0) {
    throw Error(Code::kInternal, "nativeops was called for a GPU, but no CUDA context is current");
  }
  return device;
}

std::shared_ptr<nops_context> borrow_context(std::string_view entry, bool on_gpu) {
  std::unique_lock lock(contexts().mutex);
  nops_context_options options = contexts().settings;
  options.struct_size = sizeof(options);
  if (on_gpu) {
    options.backend = NOPS_BACKEND_CUDA;
    options.device = current_gpu();
    const bool needs_blas = entry.starts_with("lstm") || entry.starts_with("joint");
    options.lstm_path = needs_blas ? NOPS_LSTM_PATH_DEFAULT : NOPS_LSTM_PATH_NONE;
  }
  const std::tuple key(options.backend, options.device, options.lstm_path, options.threads,
                       options.simd, options.checked);
  const auto idle = contexts().idle.extract(key);
  lock.unlock();
  nops_context* context = idle.empty() ? nullptr : idle.mapped();
  if (context == nullptr) check(nops_context_create(&options, &context));
  return {context, [key](nops_context* used) {
            const std::lock_guard guard(contexts().mutex);
            contexts().idle.emplace(key, used);
          }};
}

// Faulting in a large output 4 KiB at a time takes longer than computing it.
void advise_huge_pages(void* data, size_t bytes) {
  constexpr size_t kHoldsAHugePage = 4 << 20;
  const auto page = static_cast<size_t>(getpagesize());
  if (bytes < kHoldsAHugePage || std::align(page, page, data, bytes) == nullptr) return;
  madvise(data, bytes / page * page, MADV_HUGEPAGE);
}

}  // namespace

void check(nops_status status) {
  switch (status) {
    case NOPS_OK:
      return;
    case NOPS_ERROR_OUT_OF_MEMORY:
      throw Error(Code::kResourceExhausted, nops_last_error());
    case NOPS_ERROR_UNSUPPORTED:
      throw Error(Code::kUnimplemented, nops_last_error());
    case NOPS_ERROR_NO_DEVICE:
    case NOPS_ERROR_DEVICE:
    case NOPS_ERROR_INTERNAL:
      throw Error(Code::kInternal, nops_last_error());
    default:
      throw Error(Code::kInvalidArgument, nops_last_error());
  }
}

nops_tensor dense_tensor(int32_t dtype, void* data, std::span<const int64_t> shape) {
  nops_tensor tensor{};
  tensor.data = data;
  tensor.dtype = dtype;
  tensor.rank = static_cast<int32_t>(shape.size());
  if (shape.size() > std::size(tensor.shape)) return tensor;  // which the library refuses
  int64_t stride = 1;
  for (int32_t axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
    stride *= shape[axis];
  }
  return tensor;
}

Call::Call(const nops_entry_point& entry, const CallOptions& options)
    : entry_(entry),
      options_(options),
      args_(entry.struct_size / sizeof(uint64_t)),
      context_(borrow_context(entry.name, options.on_gpu)) {
  args_[0] = entry.struct_size;
  if (options.on_gpu) put(argument("stream"), options.stream);
}

const nops_argument& Call::argument(std::string_view name) const {
  for (int32_t i = 0; const nops_argument* each = nops_argument_at(&entry_, i); ++i) {
    if (each->name == name) return *each;
  }
  throw Error(Code::kInvalidArgument, std::string(entry_.name) + " has no " + std::string(name));
}

void Call::set_integer(const nops_argument& argument, int64_t value) {
  if (argument.type == NOPS_ARGUMENT_INT64) return put(argument, value);
  if (value != static_cast<int32_t>(value)) {
    throw Error(Code::kInvalidArgument,
                argument.name + (" is out of range: " + std::to_string(value)));
  }
  put(argument, static_cast<int32_t>(value));
}

void Call::set_tensor(const nops_argument& argument, int32_t dtype, void* data,
                      std::span<const int64_t> shape) {
  nops_tensor tensor = dense_tensor(dtype, data, shape);
  if (options_.on_gpu) {
    tensor = nops_in_cuda(tensor);
  } else if (argument.is_output != 0) {
    advise_huge_pages(data, tensor.shape[0] * tensor.strides[0] * nops_dtype_bytes(dtype));
  }
  const bool is_transposed = options_.batch_major && is_time_major(argument) && tensor.rank > 1;
  put(argument, is_transposed ? nops_transposed(tensor, 0, 1) : tensor);
}

nops_sizes Call::sizes() const {
  nops_sizes sizes{};
  check(entry_.sizes(context_.get(), args_.data(), &sizes));
  const int64_t least = sizes.min_scratch_bytes;
  int64_t budget = options_.max_scratch_bytes;
  if (budget < 0) budget = std::max(kDefaultScratchCap, least);
  if (budget < least) {
    throw Error(Code::kInvalidArgument,
                std::string(entry_.name) + ": max_scratch_bytes is " + std::to_string(budget) +
                    ", but this call needs at least " + std::to_string(least));
  }
  sizes.scratch_bytes = std::min(sizes.scratch_bytes, budget);
  return sizes;
}

void Call::run(void* scratch, int64_t scratch_bytes) {
  if (scratch_bytes > 0) set_tensor(argument("scratch"), NOPS_UINT8, scratch, {&scratch_bytes, 1});
  check(entry_.run(context_.get(), args_.data()));
}

}  // namespace nops::shim

void nops_shim_configure(int32_t threads, int32_t simd, int32_t checked) {
  auto& all = nops::shim::contexts();
  const std::lock_guard guard(all.mutex);
  all.settings.threads = threads;
  all.settings.simd = simd;
  all.settings.checked = checked;
}
