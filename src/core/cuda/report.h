// The path and the tiling that a context's last call took, in words: nops_context_info.last_plan.
#pragma once

#include <array>
#include <cstdio>

namespace nops::cuda {

class Report {
 public:
  // As printf, for arguments that are ints. It allocates nothing.
  template <class... Numbers>
  void set(const char* format, Numbers... numbers) {
    static_cast<void>(
        std::snprintf(text_.data(), text_.size(), format, static_cast<int>(numbers)...));
  }
  [[nodiscard]] const char* text() const { return text_.data(); }

 private:
  std::array<char, 160> text_{};
};

}  // namespace nops::cuda
