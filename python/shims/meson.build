# What Python, TensorFlow and XLA load. No framework is needed to build them.
shim_call = static_library(
  'shim_call',
  'call.cpp',
  build_by_default: false,
  include_directories: private_include,
  gnu_symbol_visibility: 'inlineshidden',
)
shim_sources = {
  'libnativeops_xla.so': files('xla.cpp'),
  'libnativeops_tensorflow.so': files('tensorflow.cpp', 'tensorflow_builders.cpp', 'tensorflow_op.cpp'),
}

# One build of the extension serves every Python from 3.11 on.
python_sources = files('python.cpp', 'python_array.cpp')
python_headers = dependency('', required: false)
if not meson.is_cross_build()
  python = import('python').find_installation(pure: false, required: get_option('python'))
  if python.found()
    python_headers = python.dependency(version: '>=3.11', include_type: 'system', required: get_option('python'))
  endif
endif
if python_headers.found() and python.language_version().version_compare('>=3.11')
  python_headers = declare_dependency(
    compile_args: '-DPy_LIMITED_API=0x030b0000',
    dependencies: python_headers.partial_dependency(compile_args: true, includes: true),
  )
  shim_sources += {'_nativeops.abi3.so': python_sources}
endif
