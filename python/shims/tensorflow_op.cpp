#include "python/shims/tensorflow_op.h"

#include <map>

namespace nops::shim::tf {
namespace {

std::unique_ptr<Shape, void (*)(Shape*)> owned(Shape* shape) { return {shape, DeleteShapeHandle}; }

}  // namespace

void Op::define(void (*infer_shapes)(Shapes*, Status*)) const {
  OpBuilder* builder = NewOpDefinitionBuilder(name.c_str());
  for (const std::string& each : inputs) OpDefinitionBuilderAddInput(builder, each.c_str());
  for (const std::string& each : outputs) OpDefinitionBuilderAddOutput(builder, each.c_str());
  for (const std::string& each : attributes) OpDefinitionBuilderAddAttr(builder, each.c_str());
  OpDefinitionBuilderSetShapeInferenceFunction(builder, infer_shapes);
  checked(RegisterOpDefinition, builder);
}

Extents input_shape(Shapes* shapes, int index, int64_t rank) {
  const auto shape = owned(NewShapeHandle());
  checked(ShapeInferenceContextGetInput, shapes, index, shape.get());
  checked(ShapeInferenceContextWithRank, shapes, shape.get(), rank, shape.get());
  const std::unique_ptr<Dimension, void (*)(Dimension*)> dimension(NewDimensionHandle(),
                                                                   DeleteDimensionHandle);
  Extents extents;
  for (int64_t axis = 0; axis < rank; ++axis) {
    ShapeInferenceContextDim(shapes, shape.get(), axis, dimension.get());
    extents.push_back(DimensionHandleValue(dimension.get()));
  }
  return extents;
}

void set_output_shape(Shapes* shapes, int index, const Extents& extents) {
  const auto shape = owned(ShapeInferenceContextScalar(shapes));
  for (const int64_t extent : extents) {
    const auto axis = owned(ShapeInferenceContextVectorFromSize(shapes, extent));
    checked(ShapeInferenceContextConcatenateShapes, shapes, shape.get(), axis.get(), shape.get());
  }
  checked(ShapeInferenceContextSetOutput, shapes, index, shape.get());
}

Tensors::View Tensors::hold(Tensor* tensor) {
  static const std::map<DataType, int32_t> kDtypes = {
      {kFloat, NOPS_FLOAT32}, {kHalf, NOPS_FLOAT16}, {kBfloat16, NOPS_BFLOAT16},
      {kInt32, NOPS_INT32},   {kUint8, NOPS_UINT8},  {kInt64, NOPS_ABSENT}};
  held_.emplace_back(tensor, DeleteTensor);
  View view = {kDtypes.at(TensorType(tensor)), TensorData(tensor), {}};
  for (int axis = 0; axis < NumDims(tensor); ++axis) view.shape.push_back(Dim(tensor, axis));
  return view;
}

Tensors::View Tensors::next_input() {
  Tensor* tensor = nullptr;
  checked(GetInput, context_, inputs_taken_++, &tensor);
  return hold(tensor);
}

Tensors::View Tensors::output(int index, DataType type, const Extents& shape) {
  size_t bytes = DataTypeSize(type);
  for (const int64_t extent : shape) bytes *= extent;
  Tensor* tensor = nullptr;
  checked([&](Status* status) {
    const auto rank = static_cast<int>(shape.size());
    tensor = AllocateOutput(context_, index, type, shape.data(), rank, bytes, status);
  });
  return hold(tensor);
}

void* Tensors::scratch(int64_t bytes) {
  AllocatorAttributes on_device;
  Tensor* tensor = nullptr;
  checked([&](Status* status) {
    tensor = AllocateTemp(context_, kUint8, &bytes, 1, &on_device, status);
  });
  return hold(tensor).data;
}

}  // namespace nops::shim::tf
