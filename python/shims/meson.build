# What TensorFlow and XLA load. Neither framework is needed to build them.
shim_sources = {
  'xla': files('xla.cpp'),
  'tensorflow': files('tensorflow.cpp', 'tensorflow_builders.cpp', 'tensorflow_op.cpp'),
}
shim_call = static_library(
  'shim_call',
  'call.cpp',
  include_directories: private_include,
  gnu_symbol_visibility: 'inlineshidden',
)
