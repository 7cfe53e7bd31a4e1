// What the GPU benchmark's jobs share: their inputs, and the memory that they are copied to.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <deque>
#include <functional>
#include <memory>

#include <nativeops/nativeops.hpp>

namespace bench {

using namespace nativeops;

inline void check_cuda(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

// Owns arrays on the GPU or, for the reference, on the host.
class Memory {
 public:
  explicit Memory(bool on_gpu) : on_gpu_(on_gpu) {}

  nops_tensor bytes(int64_t count) {
    if (!on_gpu_) return host_.emplace_back(count).tensor();
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, count));
    device_.emplace_back(data, cudaFree);
    return nops_in_cuda(nops_bytes(data, count));
  }

  template <class T>
  nops_tensor copy_of(const Array<T>& array) {
    const nops_tensor buffer = bytes(array.size() * int64_t{sizeof(T)});
    copy(buffer.data, array.begin(), buffer.shape[0], cudaMemcpyHostToDevice);
    nops_tensor tensor = array.tensor();
    tensor.data = buffer.data;
    tensor.memory = buffer.memory;
    return tensor;
  }

  // `like` with the values at `data`.
  [[nodiscard]] Floats read(const void* data, Floats like) const {
    copy(like.begin(), data, like.size() * int64_t{sizeof(float)}, cudaMemcpyDeviceToHost);
    return like;
  }

 private:
  void copy(void* to, const void* from, int64_t count, cudaMemcpyKind kind) const {
    if (on_gpu_) return check_cuda(cudaMemcpy(to, from, count, kind));
    std::memcpy(to, from, count);
  }

  bool on_gpu_;
  std::deque<Bytes> host_;
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> device_;
};

// All jobs enqueue on the default stream.
struct Job {
  std::function<void()> run;
  // LSTM: y, and in training d_x, d_w_in and d_w. Automata: the loss and d_scores.
  std::function<std::vector<Floats>()> results;
};

// Weights are (4H, width) in the gate order i, f, g, o, as in PyTorch and cuDNN.
struct LstmInputs {
  bool training;
  Ints lengths;  // descending
  Floats x, w_in, w, b, d_y;
};

struct CtcInputs {
  Floats logits;
  Ints targets;
};

// In cudnn.cpp. They throw where cuDNN is missing or refuses the workload.
Job cudnn_job(const LstmInputs& inputs);
Job cudnn_job(const CtcInputs& inputs);

}  // namespace bench
