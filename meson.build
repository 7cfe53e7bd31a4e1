project(
  'nativeops',
  'c',
  'cpp',
  version: '.'.join(
    run_command(
      'sed', '-n', 's/^#define NOPS_VERSION_[A-Z]* //p', 'include/nativeops/nativeops.h',
      check: true,
    ).stdout().split(),
  ),
  license: 'MIT',
  meson_version: '>=0.61',
  default_options: [
    'buildtype=release',
    'c_std=c99',
    'cpp_std=c++20',
    'default_library=both',
    'warning_level=2',
  ],
)

fs = import('fs')
cpp = meson.get_compiler('cpp')
public_include = include_directories('include')
private_include = include_directories('.', 'include')

# Not dependency('openmp'), which rejects every compiler whose OpenMP is newer than Meson.
openmp = declare_dependency(compile_args: '-fopenmp', link_args: '-fopenmp')
if not cpp.has_function('omp_get_max_threads', prefix: '#include <omp.h>', dependencies: openmp)
  error('This compiler has no OpenMP. For Clang, install libomp-dev.')
endif
threads = dependency('threads')
# Highway is used header-only, with a kernel table of our own. Its assertions need its library.
highway = declare_dependency(
  compile_args: '-DHWY_IS_DEBUG_BUILD=0',
  dependencies: dependency('libhwy').partial_dependency(compile_args: true, includes: true),
)

subdir('kernels')  # simd_objects, simd_defines, scalar_sources, cuda_kernels
subdir('src')  # host_sources, cuda_host_sources
subdir('src/core/cpu')  # blas_sources, blas_dependencies
subdir('capi')  # capi_sources
subdir('kernels/core/cuda')  # with_cuda, cuda_sources, cuda_dependencies

subdir('python/shims')  # shim_sources, shim_call, python, python_headers

library_dir = get_option('libdir')
if get_option('python')
  library_dir = python.get_install_dir() / 'nativeops/lib'
endif

# All of the library but OpenBLAS and the CUDA backend.
core_dependencies = [openmp, threads, cpp.find_library('dl', required: false)]
core = static_library(
  'core',
  capi_sources + host_sources + scalar_sources,
  objects: simd_objects,
  cpp_args: simd_defines,
  include_directories: private_include,
  dependencies: core_dependencies,
  gnu_symbol_visibility: 'inlineshidden',
)
core_objects = [core.extract_all_objects(recursive: true)]

nativeops = library(
  'nativeops',
  blas_sources + cuda_sources,
  objects: core_objects,
  include_directories: private_include,
  dependencies: core_dependencies + blas_dependencies + cuda_dependencies,
  gnu_symbol_visibility: 'inlineshidden',
  link_args: private_link_args,
  link_depends: export_map,
  link_language: 'cpp',
  soversion: '1',
  install: true,
  install_dir: library_dir,
)
nativeops_dep = declare_dependency(link_with: nativeops, include_directories: public_include)
meson.override_dependency('nativeops', nativeops_dep)

# The Python package looks for the shims beside the library.
foreach file, sources : shim_sources
  shared_module(
    fs.stem(file),
    sources,
    name_prefix: '',
    link_whole: shim_call,
    cpp_args: '-DNOPS_WITH_CUDA=@0@'.format(with_cuda.to_int()),
    include_directories: private_include,
    dependencies: [nativeops_dep, python_headers, threads, cpp.find_library('dl', required: false)],
    gnu_symbol_visibility: 'inlineshidden',
    build_by_default: not meson.is_subproject(),
    install: get_option('python'),
    install_dir: library_dir,
    install_rpath: '$ORIGIN',
    install_tag: 'runtime',
  )
endforeach

headers = files('include/nativeops/nativeops.h', 'include/nativeops/nativeops.hpp')
install_headers(headers, subdir: 'nativeops')
import('pkgconfig').generate(
  nativeops,
  description: 'LSTM, automaton and transducer kernels for the CPU and CUDA',
  libraries_private: static_link_args,
)

# Meson's own CMake module needs CMake, which a build of the library does not.
foreach name : ['nativeops-config.cmake', 'nativeops-config-version.cmake']
  configure_file(
    input: 'capi' / name + '.in',
    output: name,
    configuration: {
      'VERSION': meson.project_version(),
      'LIBDIR': get_option('prefix') / get_option('libdir'),
      'INCLUDEDIR': get_option('prefix') / get_option('includedir'),
      'STATIC_LIBRARIES': ';'.join(static_link_args + cuda_link_args),
    },
    format: 'cmake@',
    install_dir: get_option('libdir') / 'cmake/nativeops',
    install_tag: 'devel',
  )
endforeach

foreach folder : ['examples', 'bench', 'tests']
  if get_option(folder).disable_auto_if(meson.is_subproject()).allowed()
    subdir(folder)
    if with_cuda and folder != 'tests'
      subdir(folder / 'cuda')
    endif
  endif
endforeach

if get_option('python')
  subdir('python')
endif
