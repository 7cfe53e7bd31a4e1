// What every op of the TensorFlow shim needs: its registration, its shapes, and a kernel's tensors.
#pragma once

#include "python/shims/tensorflow_abi.h"

namespace nops::shim::tf {

inline constexpr int64_t kUnknown = -1;

// Calls function(args..., status), and throws if that fails.
template <class Function, class... Args>
void checked(Function function, Args... args) {
  const std::unique_ptr<Status, void (*)(Status*)> status(NewStatus(), DeleteStatus);
  function(args..., status.get());
  const int32_t code = GetCode(status.get());
  if (code != 0) throw Error(static_cast<Code>(code), Message(status.get()));
}

// Runs `body`, and gives its exception to report(target, status).
template <class Target, class Body>
void reporting(void (*report)(Target*, Status*), Target* target, const Body& body) {
  guarded(body, [&](Code code, const char* message) {
    const std::unique_ptr<Status, void (*)(Status*)> status(NewStatus(), DeleteStatus);
    SetStatus(status.get(), code, message);
    report(target, status.get());
  });
}

// Runs the body of a shape function, and puts its exception into `status`.
template <class Body>
void inferring(Status* status, const Body& body) {
  guarded(body, [&](Code code, const char* message) { SetStatus(status, code, message); });
}

// The strings are in the language of REGISTER_OP.
struct Op {
  std::string name;
  std::vector<std::string> inputs, outputs, attributes;

  void define(void (*infer_shapes)(Shapes*, Status*)) const;

  // A Kernel is made from a Construction and `Args`, and has compute(Context*) const.
  template <class Kernel, auto... Args>
  void add_kernel(const char* device, std::span<const std::string> host_inputs = {}) const {
    const auto create = [](Construction* construction) -> void* {
      Kernel* kernel = nullptr;
      reporting(OpKernelConstruction_Failure, construction,
                [&] { kernel = new Kernel(construction, Args...); });
      return kernel;
    };
    const auto compute = [](void* kernel, Context* context) {
      reporting(OpKernelContext_Failure, context,
                [&] { static_cast<const Kernel*>(kernel)->compute(context); });
    };
    const auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
    KernelBuilder* builder = NewKernelBuilder(name.c_str(), device, create, compute, destroy);
    for (const std::string& input : host_inputs) KernelBuilder_HostMemory(builder, input.c_str());
    checked(RegisterKernelBuilder, name.c_str(), builder);
  }
};

// An attribute's value, by one of the GetAttr functions.
template <class Owner, class T>
T attribute(void (*get)(Owner*, const char*, T*, Status*), Owner* owner, const std::string& name) {
  T value{};
  checked(get, owner, name.c_str(), &value);
  return value;
}

// In a shape function. Extents may be kUnknown.
Extents input_shape(Shapes* shapes, int index, int64_t rank);
void set_output_shape(Shapes* shapes, int index, const Extents& extents);

// The tensors of one call of a kernel. Inputs are taken in their order.
class Tensors {
 public:
  struct View {
    int32_t dtype;  // NOPS_ABSENT if the library has none like it
    void* data;
    Extents shape;
    [[nodiscard]] nops_tensor on_host() const { return dense_tensor(dtype, data, shape); }
  };

  explicit Tensors(Context* context) : context_(context) {}

  View next_input();
  View output(int index, DataType type, const Extents& shape);
  void* scratch(int64_t bytes);

 private:
  View hold(Tensor* tensor);

  Context* context_;
  int inputs_taken_ = 0;
  std::vector<std::unique_ptr<Tensor, void (*)(Tensor*)>> held_;
};

void register_builders();

}  // namespace nops::shim::tf
