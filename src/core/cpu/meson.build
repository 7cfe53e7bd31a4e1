# Finds OpenBLAS. Sets what the library takes in: blas_sources and blas_dependencies. `openblas` is
# the plain archive, for the benchmarks.
no_blas_sources = files('no_openblas.cpp')
blas_sources = no_blas_sources
blas_dependencies = []

# It has to be the OpenMP build. The one that pkg-config finds on Debian has a thread pool of its own.
openblas_archive = get_option('openblas_archive')
openblas_include = get_option('openblas_include')
wants_openblas = get_option('openblas').enabled() or openblas_archive != ''
if openblas_archive == ''
  multiarch = host_machine.cpu_family() + '-linux-gnu'
  openblas_archive = '/usr/lib' / multiarch / 'openblas-openmp/libopenblas.a'
  openblas_include = '/usr/include' / multiarch / 'openblas-openmp'
endif
openblas = declare_dependency(
  compile_args: openblas_include == '' ? [] : ['-isystem', openblas_include],
  link_args: [openblas_archive, '-lm'],
  dependencies: [openmp, threads],
)
objcopy = find_program('objcopy', required: false)

without_openblas = ''
if get_option('openblas').disabled()
  without_openblas = '-Dopenblas is disabled'
elif not fs.is_file(openblas_archive)
  without_openblas = openblas_archive + ' is missing'
elif not objcopy.found()
  without_openblas = 'objcopy is missing'
elif not cpp.has_function('cblas_sgemm', prefix: '#include <cblas.h>', dependencies: openblas)
  without_openblas = 'this compiler cannot link ' + openblas_archive + ', or finds no cblas.h'
endif

if without_openblas == ''
  private_openblas = custom_target(
    input: openblas_archive,
    output: 'private_openblas.o',
    depend_files: '../../../scripts/isolate-openblas',
    command: [
      find_program('../../../scripts/isolate-openblas'), '@INPUT@', '@OUTPUT@', objcopy, cpp.cmd_array(),
    ],
  )
  blas_sources = [files('openblas.cpp'), private_openblas]
  blas_dependencies = [openblas.partial_dependency(compile_args: true)]
  summary('Large matrix products', 'OpenBLAS, from ' + openblas_archive)
elif wants_openblas and not get_option('openblas').disabled()
  error(
    without_openblas + '. Install libopenblas-openmp-dev, or point -Dopenblas_archive and',
    '-Dopenblas_include at a static OpenBLAS built with USE_OPENMP=1, or set -Dopenblas=disabled.',
  )
else
  summary('Large matrix products', 'built-in, since ' + without_openblas)
endif
