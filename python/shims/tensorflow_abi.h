// The part of TensorFlow's C API for ops and kernels that the shim uses. The functions are looked
// up in the TensorFlow that is loaded, so the build needs none, and serves every release.
#pragma once

#include <dlfcn.h>

#include <memory>

#include "python/shims/call.h"

namespace nops::shim::tf {

enum DataType : int32_t {
  kFloat = 1,
  kInt32 = 3,
  kUint8 = 4,
  kInt64 = 9,
  kBool = 10,
  kBfloat16 = 14,
  kHalf = 19,
};

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct Construction;  // of a kernel
struct Context;       // of a kernel's call
struct Shapes;        // the context of a shape function
struct Shape;
struct Dimension;

struct AllocatorAttributes {
  size_t struct_size = sizeof(size_t) + 1;
  unsigned char on_host = 0;
};

// Where TensorFlow is linked into the program, the handle is null, which searches the program.
template <class Function>
Function* find(const char* name) {
  void* library = dlopen("libtensorflow_framework.so.2", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(dlsym(library, name));
}

#define NOPS_TF(name, ...) inline const auto name = find<__VA_ARGS__>("TF_" #name)
NOPS_TF(NewStatus, Status*());
NOPS_TF(DeleteStatus, void(Status*));
NOPS_TF(SetStatus, void(Status*, Code, const char*));
NOPS_TF(GetCode, int32_t(const Status*));
NOPS_TF(Message, const char*(const Status*));

NOPS_TF(NewOpDefinitionBuilder, OpBuilder*(const char*));
NOPS_TF(OpDefinitionBuilderAddAttr, void(OpBuilder*, const char*));
NOPS_TF(OpDefinitionBuilderAddInput, void(OpBuilder*, const char*));
NOPS_TF(OpDefinitionBuilderAddOutput, void(OpBuilder*, const char*));
NOPS_TF(OpDefinitionBuilderSetShapeInferenceFunction, void(OpBuilder*, void (*)(Shapes*, Status*)));
NOPS_TF(RegisterOpDefinition, void(OpBuilder*, Status*));

NOPS_TF(ShapeInferenceContext_GetAttrType, void(Shapes*, const char*, DataType*, Status*));
NOPS_TF(ShapeInferenceContextGetInput, void(Shapes*, int, Shape*, Status*));
NOPS_TF(ShapeInferenceContextSetOutput, void(Shapes*, int, Shape*, Status*));
NOPS_TF(ShapeInferenceContextWithRank, void(Shapes*, Shape*, int64_t, Shape*, Status*));
NOPS_TF(ShapeInferenceContextDim, void(Shapes*, Shape*, int64_t, Dimension*));
NOPS_TF(ShapeInferenceContextScalar, Shape*(Shapes*));
NOPS_TF(ShapeInferenceContextVectorFromSize, Shape*(Shapes*, int64_t));
NOPS_TF(ShapeInferenceContextConcatenateShapes, void(Shapes*, Shape*, Shape*, Shape*, Status*));
NOPS_TF(NewShapeHandle, Shape*());
NOPS_TF(DeleteShapeHandle, void(Shape*));
NOPS_TF(NewDimensionHandle, Dimension*());
NOPS_TF(DeleteDimensionHandle, void(Dimension*));
NOPS_TF(DimensionHandleValue, int64_t(Dimension*));

NOPS_TF(NewKernelBuilder, KernelBuilder*(const char*, const char*, void* (*)(Construction*),
                                         void (*)(void*, Context*), void (*)(void*)));
NOPS_TF(KernelBuilder_HostMemory, void(KernelBuilder*, const char*));
NOPS_TF(RegisterKernelBuilder, void(const char*, KernelBuilder*, Status*));
NOPS_TF(OpKernelConstruction_GetAttrType, void(Construction*, const char*, DataType*, Status*));
NOPS_TF(OpKernelConstruction_GetAttrInt64, void(Construction*, const char*, int64_t*, Status*));
NOPS_TF(OpKernelConstruction_GetAttrFloat, void(Construction*, const char*, float*, Status*));
NOPS_TF(OpKernelConstruction_GetAttrBool, void(Construction*, const char*, uint8_t*, Status*));
NOPS_TF(OpKernelConstruction_Failure, void(Construction*, Status*));
NOPS_TF(OpKernelContext_Failure, void(Context*, Status*));

NOPS_TF(NumInputs, int(Context*));
NOPS_TF(GetInput, void(Context*, int, Tensor**, Status*));
NOPS_TF(AllocateOutput, Tensor*(Context*, int, DataType, const int64_t*, int, size_t, Status*));
NOPS_TF(AllocateTemp,
        Tensor*(Context*, DataType, const int64_t*, int, AllocatorAttributes*, Status*));
NOPS_TF(DeleteTensor, void(Tensor*));
NOPS_TF(TensorType, DataType(const Tensor*));
NOPS_TF(TensorData, void*(const Tensor*));
NOPS_TF(DataTypeSize, size_t(DataType));
NOPS_TF(NumDims, int(const Tensor*));
NOPS_TF(Dim, int64_t(const Tensor*, int));
#undef NOPS_TF

// TF_GetStream serves plug-in devices only. Like any op in C++, the shim takes the stream of the
// built-in GPU device from OpKernelContext::eigen_device<Eigen::GpuDevice>(). Eigen's two classes
// begin as these do.
struct EigenStream {
  virtual ~EigenStream() = default;
  [[nodiscard]] virtual void* const& stream() const = 0;
};
struct EigenGpuDevice {
  const EigenStream* stream;
};
inline const auto kEigenGpuDevice = find<const EigenGpuDevice&(Context*)>(
    "_ZNK10tensorflow15OpKernelContext12eigen_deviceIN5Eigen9GpuDeviceEEERKT_v");

}  // namespace nops::shim::tf
