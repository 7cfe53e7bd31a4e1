# Finds the CUDA Toolkit and compiles the kernels. Sets what the library takes in: cuda_sources and
# cuda_dependencies. nvcc is run directly, so that it gets none of the host compiler's flags.
cuda_sources = no_cuda_sources
cuda_dependencies = []
cuda_link_args = []  # the same libraries, for the CMake package

cuda_feature = get_option('cuda').disable_auto_if(meson.is_cross_build())
nvcc = find_program('nvcc', required: cuda_feature, version: '>=12.0')
with_cuda = nvcc.found()
if not with_cuda
  subdir_done()
endif

# nvcc knows where its headers and libraries are, however the toolkit was installed.
toolkit_includes = []
toolkit_libraries = []
foreach line : run_command(nvcc, '--dryrun', '-x', 'cu', '-E', '/dev/null', check: true).stderr().split('\n')
  foreach word : line.split('"')
    if line.startswith('#$ INCLUDES=') and word.startswith('-I')
      toolkit_includes += ['-isystem', word.substring(2)]
    elif line.startswith('#$ LIBRARIES=') and word.startswith('-L') and not word.endswith('/stubs')
      toolkit_libraries += word.substring(2)
    endif
  endforeach
endforeach

# The runtime is linked statically, and it loads the driver on first use. cuBLAS is loaded likewise.
cudart = cpp.find_library('cudart_static', dirs: toolkit_libraries, required: cuda_feature)
with_cuda = cudart.found()
if not with_cuda
  subdir_done()
endif
cuda_toolkit = declare_dependency(
  compile_args: toolkit_includes,
  dependencies: [cudart, cpp.find_library('dl'), cpp.find_library('rt'), threads],
)

# Code for sm_X0 runs on every sm_Xy, so the default has one architecture for each major version.
# The PTX of the newest serves later GPUs.
known_archs = []
foreach code : run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
  known_archs += code.substring(3)
endforeach
gpu_archs = get_option('gpu_archs')
if gpu_archs.length() == 0
  foreach arch : known_archs
    if arch == '75' or (arch.endswith('0') and arch.to_int() > 75)
      gpu_archs += arch
    endif
  endforeach
endif
gencode = []
newest_arch = 0
foreach arch : gpu_archs
  if arch not in known_archs
    error('gpu_archs has "@0@", but this nvcc knows @1@'.format(arch, ', '.join(known_archs)))
  endif
  gencode += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
  newest_arch = arch.to_int() > newest_arch ? arch.to_int() : newest_arch
endforeach
gencode += '-gencode=arch=compute_@0@,code=compute_@0@'.format(newest_arch)

# The C++ compiler is nvcc's host compiler, and a compiler cache in front of it serves nvcc too.
compiler_cache = fs.name(cpp.cmd_array()[0]).endswith('ccache') ? [cpp.cmd_array()[0]] : []
nvcc_command = compiler_cache + [
  nvcc.full_path(),
  '-ccbin', cpp.cmd_array()[compiler_cache.length()],
  '-std=c++20',
  '-O3',
  '-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra',
  '-I' + meson.project_source_root(),
  '-I' + (meson.project_source_root() / 'include'),
  gencode,
]
if get_option('debug')
  nvcc_command += '-lineinfo'
endif
if get_option('werror')
  nvcc_command += '-Werror=all-warnings'
endif

cuda_sources = cuda_host_sources
foreach kernel : cuda_kernels
  cuda_sources += custom_target(
    input: '../..' / kernel,
    output: kernel.underscorify() + '.o',
    depfile: kernel.underscorify() + '.d',
    command: [nvcc_command, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach
cuda_dependencies = [cuda_toolkit]
foreach folder : toolkit_libraries
  cuda_link_args += '-L' + folder
endforeach
cuda_link_args += ['-lcudart_static', '-ldl', '-lrt']
summary('GPU architectures', ', '.join(gpu_archs))
