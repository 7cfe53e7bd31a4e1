host_sources = files(
  'core/context.cpp',
  'core/cpu/backend.cpp',
  'core/cpu/barrier.cpp',
  'core/cpu/memory_limit.cpp',
  'core/cpu/simd_paths.cpp',
  'core/cpu/threads.cpp',
  'core/finite_check.cpp',
  'core/signature.cpp',
  'core/tensor.cpp',
  'fsa/arrays.cpp',
  'fsa/builders/chains.cpp',
  'fsa/builders/epsilons.cpp',
  'fsa/builders/join.cpp',
  'fsa/builders/lexicon.cpp',
  'fsa/builders/plan.cpp',
  'fsa/builders/reader.cpp',
  'fsa/builders/staircase.cpp',
  'fsa/cpu/align_plan.cpp',
  'fsa/cpu/plan.cpp',
  'fsa/cpu/scratch.cpp',
  'fsa/operations.cpp',
  'fsa/prepare.cpp',
  'lstm/cpu/packed.cpp',
  'lstm/cpu/plan.cpp',
  'lstm/operations.cpp',
)

# Plain C++, compiled against the CUDA headers for the library and against the emulator's for tests.
cuda_host_sources = files(
  'core/cuda/backend.cpp',
  'core/cuda/cublas.cpp',
  'core/cuda/device.cpp',
  'fsa/cuda/align_plan.cpp',
  'fsa/cuda/plan.cpp',
  'lstm/cuda/persistent_plan.cpp',
  'lstm/cuda/plan.cpp',
)
no_cuda_sources = files('core/no_cuda.cpp')
