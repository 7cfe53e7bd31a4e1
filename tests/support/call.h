// One call of the C API with its arguments in a backend's memory. A test may alter the arguments
// before it runs, by name through tensor() or directly through args().
#pragma once

#include <functional>
#include <memory>
#include <set>

#include "tests/support/block.h"

namespace nops::test {

// How a call is made, as opposed to what it computes.
struct Setup {
  uint64_t layout_seed = 0;   // 0: dense tensors; else seeded strides
  double scratch_share = 1;   // from 0, the minimum, to 1, the preferred size
  int64_t scratch_bytes = 0;  // overrides the share
  uint32_t buffer_fill = kPoison;
  bool checked = false;
  std::set<std::string> omit = {};  // optional outputs that are not asked for
  nops_fsa_bounds pad_to = {};

  // Seeded strides, scratch size and contents of the buffers.
  static Setup random(Random& random);
};

class Call {
 public:
  enum class Role { kInput, kOutput, kInputBuffer, kOutputBuffer, kScratch };
  struct Argument {
    std::string name;
    Role role;
    Strides rule;
    nops_tensor* tensor;  // in the argument struct
    std::unique_ptr<Block> block;

    [[nodiscard]] bool is_buffer() const { return role != Role::kInput && role != Role::kOutput; }
    [[nodiscard]] bool is_written() const {
      return role != Role::kInput && role != Role::kInputBuffer;
    }
  };

  template <class Args>
  Call(std::string operation, const Backend& backend, const Setup& setup,
       nops_status (*query)(const nops_context*, const Args*, nops_sizes*),
       nops_status (*run)(nops_context*, const Args*))
      : Call(std::move(operation), backend, setup, std::make_shared<Args>(zeroed<Args>())) {
    query_with = [query](const nops_context* context, const void* args, nops_sizes* sizes) {
      return query(context, static_cast<const Args*>(args), sizes);
    };
    run_with = [run](nops_context* context, const void* args) {
      return run(context, static_cast<const Args*>(args));
    };
  }
  // For a function that takes no context. The caller sets query_with and run_with.
  template <class Args>
  static Call on_host(std::string operation, const Setup& setup) {
    return {std::move(operation), cpu_backend(1), setup, std::make_shared<Args>(zeroed<Args>())};
  }
  Call(Call&&) noexcept;
  ~Call();

  template <class Args = void>
  Args* args() {
    return static_cast<Args*>(args_.get());
  }
  uint64_t& struct_size() { return *args<uint64_t>(); }
  nops_context* context() { return context_.get(); }
  Device& device() { return *device_; }
  [[nodiscard]] const std::string& operation() const { return operation_; }
  // Whether a message starts with the operation. An LSTM's may name its variant.
  [[nodiscard]] bool is_named_in(const std::string& message) const;
  [[nodiscard]] const std::string& origin() const { return origin_; }
  std::vector<Argument>& arguments() { return arguments_; }
  Argument& argument(const std::string& name);
  nops_tensor& tensor(const std::string& name) { return *argument(name).tensor; }

  // Each sets `field`, but not for an absent input or an omitted output.
  void input(const char* name, nops_tensor& field, const Array& array,
             Strides rule = Strides::kFree);
  void output(const char* name, nops_tensor& field, const Shape& shape,
              Strides rule = Strides::kFree, int32_t dtype = NOPS_FLOAT32);
  void input_buffer(const char* name, nops_tensor& field, const Bytes& bytes);
  void output_buffer(const char* name, nops_tensor& field, int64_t bytes);
  void scratch(nops_tensor& field);  // last, since it asks for the sizes

  // What nops_context_info.last_plan says now.
  std::string plan();
  nops_sizes sizes();
  nops_status run();
  // Runs. Throws unless the call succeeds, fills its outputs and writes nowhere else.
  Results results();
  // The name of an argument, scratch aside, whose memory has changed; empty if there is none.
  [[nodiscard]] std::string first_changed() const;

  std::function<nops_status(const nops_context*, const void*, nops_sizes*)> query_with;
  std::function<nops_status(nops_context*, const void*)> run_with;

 private:
  Call(std::string operation, const Backend& backend, const Setup& setup,
       std::shared_ptr<void> args);
  Block& add(const char* name, Role role, Strides rule, nops_tensor& field,
             std::unique_ptr<Block> block);
  Random* layout() { return setup_.layout_seed == 0 ? nullptr : &random_; }

  std::string operation_;
  std::string origin_;
  Setup setup_;
  Random random_;
  Device* device_;
  Context context_;
  std::shared_ptr<void> args_;
  std::vector<Argument> arguments_;
};

}  // namespace nops::test
