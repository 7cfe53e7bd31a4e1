# A project that has libnativeops as its subproject, and its own language standard.
project('parent', 'cpp', default_options: ['cpp_std=c++17', 'warning_level=3'])
nativeops = dependency('nativeops', fallback: 'nativeops')
executable('main', 'main.cpp', dependencies: nativeops, override_options: 'werror=true')
