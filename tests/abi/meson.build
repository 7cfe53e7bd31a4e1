check_header = find_program('check-header')
test('header-c99', check_header, args: ['c', 'c99'] + meson.get_compiler('c').cmd_array())
test('header-c++11', check_header, args: ['c++', 'c++11'] + cpp.cmd_array())

# The rest needs the library as it is shipped, for this machine.
if meson.is_cross_build() or sanitized or get_option('default_library') != 'both'
  subdir_done()
endif

test('symbols', find_program('check-symbols'), args: nativeops.get_shared_lib())

test(
  'unload',
  executable(
    'unload',
    'unload.c',
    include_directories: public_include,
    dependencies: cpp.find_library('dl', required: false),
  ),
  args: nativeops.get_shared_lib(),
  env: {'OMP_WAIT_POLICY': 'active', 'NATIVEOPS_OVERSUBSCRIBE': '1'},
)

test(
  'allocation',
  executable(
    'allocation-tests',
    'allocation_test.cpp',
    test_device_source,
    link_with: test_harness,
    include_directories: private_include,
    dependencies: [nativeops_dep, cpp.find_library('dl', required: false)] + test_dependencies,
    override_options: ['optimization=0'],
    objects: test_main,
  ),
  env: test_env,
  timeout: 600,
)

if find_program('cmake', required: get_option('tests')).found()
  test(
    'install',
    find_program('check-install'),
    args: meson.project_build_root(),
    depends: [nativeops.get_shared_lib(), nativeops.get_static_lib()],
    timeout: 600,
  )
endif

# abidiff reads types from debug information, so the exported functions are compiled once more.
if find_program('abidiff', required: get_option('tests')).found()
  abi_probe = shared_module(
    'abi',
    capi_sources,
    include_directories: private_include,
    gnu_symbol_visibility: 'inlineshidden',
    link_args: private_link_args,
    override_options: ['debug=true', 'optimization=0'],
  )
  check_abi = find_program('check-abi')
  test('abi', check_abi, args: abi_probe, timeout: 300)
  run_target('update-abi-baseline', command: [check_abi, abi_probe, '--update'])
endif
