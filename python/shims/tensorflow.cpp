// A TensorFlow op for each entry point, from its description: nops_ctc_loss is NativeopsCtcLoss.
//
//   a tensor x            a list of x_count tensors of type x_type, with one or, if absent, none
//   a number x            a list of x_count int64 scalars on the host, so a graph may compute it
//   any other option x    the attribute x_value
//   the CallOptions       the attributes batch_major and max_scratch_bytes
//
// Everything has a default, so that stored graphs still load when an entry point has grown. The
// x_type of an absent tensor is bool: a shape function in C can read no other kind of attribute.
#include <algorithm>
#include <cctype>
#include <utility>

#include "python/shims/tensorflow_op.h"

namespace nops::shim::tf {
namespace {

bool is_tensor(const nops_argument& argument) {
  return argument.type == NOPS_ARGUMENT_TENSOR || argument.type == NOPS_ARGUMENT_BUFFER;
}

bool is_number(const nops_argument& argument) {
  const bool is_integer =
      argument.type == NOPS_ARGUMENT_INT32 || argument.type == NOPS_ARGUMENT_INT64;
  return is_integer && argument.choices == nullptr;
}

// An argument of an op. They come in the description's order: the tensors, then the options.
struct Field {
  const nops_argument* argument;
  std::string name;       // "fsa_buffer" for fsa.buffer
  DataType type = kBool;  // a kernel's: of the tensor or the number, if it is given
  int64_t integer = 0;    // a kernel's: of the attribute
  float real = 0;
};

std::vector<Field> fields_of(const nops_entry_point& entry) {
  std::vector<Field> fields;
  for (int32_t i = 0; const nops_argument* argument = nops_argument_at(&entry, i); ++i) {
    std::string name = argument->name;
    std::replace(name.begin(), name.end(), '.', '_');
    if (name != "scratch" && name != "stream") fields.push_back({argument, name});
  }
  return fields;
}

// Turns a shape as the op has it into one as it is described, and back.
Extents reordered(const nops_argument& argument, Extents shape, bool batch_major) {
  if (batch_major && is_time_major(argument) && shape.size() > 1) std::swap(shape[0], shape[1]);
  return shape;
}

// A shape function can read `batch_major` only as a type: bool for no, any other for yes.
constexpr const char* kBatchMajor = "batch_major";

void infer_shapes(const nops_entry_point& entry, Shapes* shapes) {
  const auto is_set = [&](const std::string& name) {
    return attribute(ShapeInferenceContext_GetAttrType, shapes, name) != kBool;
  };
  const bool batch_major = is_set(kBatchMajor);
  Letters letters;
  std::vector<const nops_argument*> outputs;
  int inputs = 0;
  for (const Field& field : fields_of(entry)) {
    const nops_argument& argument = *field.argument;
    if (!is_tensor(argument) || !is_set(field.name + "_type")) continue;
    if (argument.is_output != 0) {
      outputs.push_back(&argument);
    } else {
      const Extents shape = input_shape(shapes, inputs++, argument.rank);
      letters.bind(argument, reordered(argument, shape, batch_major));
    }
  }
  for (int i = 0; i < std::ssize(outputs); ++i) {
    const bool is_buffer = outputs[i]->type == NOPS_ARGUMENT_BUFFER;
    const Extents shape = is_buffer ? Extents{kUnknown} : letters.shape_of(*outputs[i], kUnknown);
    set_output_shape(shapes, i, reordered(*outputs[i], shape, batch_major));
  }
}

class Kernel {
 public:
  Kernel(Construction* construction, int32_t index, bool on_gpu)
      : entry_(*nops_entry_point_at(index)) {
    const auto get = [&](auto function, const std::string& name) {
      return attribute(function, construction, name);
    };
    options_ = {on_gpu, nullptr, get(OpKernelConstruction_GetAttrType, kBatchMajor) != kBool,
                get(OpKernelConstruction_GetAttrInt64, "max_scratch_bytes")};
    for (Field& field : fields_of(entry_)) {
      const nops_argument& argument = *field.argument;
      if (is_tensor(argument) || is_number(argument)) {
        if (get(OpKernelConstruction_GetAttrInt64, field.name + "_count") == 0) continue;
        if (is_tensor(argument)) {
          field.type = get(OpKernelConstruction_GetAttrType, field.name + "_type");
        }
      } else if (argument.type == NOPS_ARGUMENT_FLOAT) {
        field.real = get(OpKernelConstruction_GetAttrFloat, field.name + "_value");
      } else {
        field.integer = get(OpKernelConstruction_GetAttrInt64, field.name + "_value");
      }
      (argument.is_output != 0 ? outputs_ : inputs_).push_back(field);
    }
  }

  void compute(Context* context) const {
    CallOptions options = options_;
    if (options.on_gpu) options.stream = kEigenGpuDevice(context).stream->stream();
    Call call(entry_, options);
    Tensors tensors(context);
    const Letters letters = set_inputs(call, tensors);
    const auto allocate = [&](int index, const Extents& shape) {
      const Tensors::View view = tensors.output(index, outputs_[index].type, shape);
      call.set_tensor(*outputs_[index].argument, view.dtype, view.data, shape);
    };
    // Where no input gives a letter its value, the size query names the input that is wrong.
    for (int i = 0; i < std::ssize(outputs_); ++i) {
      const nops_argument& argument = *outputs_[i].argument;
      if (argument.type != NOPS_ARGUMENT_TENSOR) continue;
      allocate(i, reordered(argument, letters.shape_of(argument, 0), options.batch_major));
    }
    const nops_sizes sizes = call.sizes();
    for (int i = 0; i < std::ssize(outputs_); ++i) {
      if (outputs_[i].argument->type != NOPS_ARGUMENT_BUFFER) continue;
      allocate(i, {outputs_[i].name == "saved" ? sizes.saved_bytes : sizes.result_bytes});
    }
    call.run(tensors.scratch(sizes.scratch_bytes), sizes.scratch_bytes);
  }

 private:
  Letters set_inputs(Call& call, Tensors& tensors) const {
    Letters letters;
    for (const Field& field : inputs_) {
      const nops_argument& argument = *field.argument;
      if (is_tensor(argument)) {
        const Tensors::View view = tensors.next_input();
        call.set_tensor(argument, view.dtype, view.data, view.shape);
        letters.bind(argument, reordered(argument, view.shape, options_.batch_major));
      } else if (is_number(argument)) {
        const Tensors::View view = tensors.next_input();
        if (!view.shape.empty()) throw Error(Code::kInvalidArgument, field.name + " is no scalar");
        call.set_integer(argument, *static_cast<const int64_t*>(view.data));
      } else if (argument.type == NOPS_ARGUMENT_FLOAT) {
        call.set_real(argument, field.real);
      } else {
        call.set_integer(argument, field.integer);
      }
    }
    return letters;
  }

  const nops_entry_point& entry_;
  CallOptions options_;
  std::vector<Field> inputs_, outputs_;  // without those that are absent
};

Op op_for(const nops_entry_point& entry, std::vector<std::string>& host_inputs) {
  Op op = {
      "Nativeops", {}, {}, {"batch_major: {bool, int32} = DT_BOOL", "max_scratch_bytes: int = -1"}};
  for (const char* c = entry.name; *c != 0; ++c) {
    const bool begins_word = c == entry.name || c[-1] == '_';
    if (*c != '_') op.name += static_cast<char>(begins_word ? std::toupper(*c) : *c);
  }
  for (const Field& field : fields_of(entry)) {
    const nops_argument& argument = *field.argument;
    const std::string list = field.name + ": " + field.name + "_count * ";
    if (is_tensor(argument)) {
      std::string types = field.name + "_type: {bool";
      for (int32_t dtype = 1; nops_dtype_name(dtype) != nullptr; ++dtype) {
        if ((argument.dtypes >> dtype & 1) != 0) types.append(", ").append(nops_dtype_name(dtype));
      }
      op.attributes.push_back(types + "} = DT_BOOL");
      (argument.is_output != 0 ? op.outputs : op.inputs).push_back(list + field.name + "_type");
    } else if (is_number(argument)) {
      op.inputs.push_back(list + "int64");
      host_inputs.push_back(field.name);
    } else {
      const bool is_real = argument.type == NOPS_ARGUMENT_FLOAT;
      op.attributes.push_back(field.name + (is_real ? "_value: float = 0" : "_value: int = 0"));
      continue;
    }
    op.attributes.push_back(field.name + "_count: int >= 0 = 0");
  }
  return op;
}

// TensorFlow's callbacks take no data of ours, so each entry point has its own.
template <int32_t Index>
void register_entry_point() {
  if (nops_entry_point_at(Index) == nullptr) return;
  std::vector<std::string> host_inputs;
  const Op op = op_for(*nops_entry_point_at(Index), host_inputs);
  op.define([](Shapes* shapes, Status* status) {
    inferring(status, [&] { infer_shapes(*nops_entry_point_at(Index), shapes); });
  });
  op.add_kernel<Kernel, Index, false>("CPU");
  // Without a GPU kernel, TensorFlow places the op on the CPU.
  if (NOPS_WITH_CUDA != 0 && kEigenGpuDevice != nullptr)
    op.add_kernel<Kernel, Index, true>("GPU", host_inputs);
}

// TensorFlow collects the ops that a library registers while it is being loaded.
[[maybe_unused]] const bool kRegistered =
    []<int32_t... Index>(std::integer_sequence<int32_t, Index...> /*all*/) {
  if (NewOpDefinitionBuilder == nullptr) return false;  // no TensorFlow has been loaded
  (register_entry_point<Index>(), ...);
  register_builders();
  return true;
}
(std::make_integer_sequence<int32_t, 24>());  // room for some entry points more

}  // namespace
}  // namespace nops::shim::tf
