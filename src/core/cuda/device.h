// Finding a GPU, and turning CUDA's failures into errors that say why.
#pragma once

#include <string>

#include "kernels/core/cuda/launch.h"

namespace nops::cuda {

// Throws the Error that a Failure stands for.
[[noreturn]] void report(const Failure& failure);

template <class Work>
auto reporting_failures(const Work& work) {
  try {
    return work();
  } catch (const Failure& failure) {
    report(failure);
  }
}

// At least 1.
int count_devices();

struct NamedDevice : Device {
  std::string name;
};

// Refuses an ordinal that does not exist, and a GPU that this build has no code for.
NamedDevice open_device(int ordinal);

// Makes a device current, and puts the caller's back.
class DeviceGuard {
 public:
  explicit DeviceGuard(int ordinal);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = 0;
  bool switched_ = false;
};

}  // namespace nops::cuda
