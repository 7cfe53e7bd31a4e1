# libnativeops on the CUDA emulator, for test_emulated_cuda.py. It stands in for the driver too, and
# has its name, so that the package finds it loaded already.
emulated_library = shared_library(
  'cuda',
  'emulated_driver.cpp',
  objects: core_objects,
  link_whole: [emulated_backend, emulator],
  include_directories: emulator_include,
  implicit_include_directories: false,
  dependencies: core_dependencies,
  link_args: '-Wl,--exclude-libs,ALL',
  soversion: '1',
)

# The package takes the extension from beside the library.
if '_nativeops.abi3.so' in shim_sources
  shared_module(
    '_nativeops.abi3',
    python_sources,
    name_prefix: '',
    link_whole: shim_call,
    link_with: emulated_library,
    include_directories: private_include,
    dependencies: [python_headers, threads, cpp.find_library('dl', required: false)],
    gnu_symbol_visibility: 'inlineshidden',
  )
endif
