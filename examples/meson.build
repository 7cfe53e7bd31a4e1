# The examples see only the public headers.
minimal = executable('minimal', 'minimal.c', dependencies: nativeops_dep)
test('minimal', minimal, suite: 'examples')

lf_mmi = executable('lf_mmi', 'lf_mmi.cpp', dependencies: nativeops_dep)
test(
  'lf_mmi',
  lf_mmi,
  args: [files('graphs/numerator.txt', 'graphs/denominator.txt'), '12', '2', '7'],
  suite: 'examples',
)

# Its users build it with CMake. It is here for the compiler's warnings and for clang-tidy.
json = dependency('nlohmann_json', required: get_option('examples'))
if json.found()
  executable('stream_lstm', 'streaming/main.cpp', dependencies: [nativeops_dep, json])
endif

sndfile = dependency('sndfile', required: get_option('examples'))
if sndfile.found()
  executable(
    'spoken_digits',
    files('digits/corpus.cpp', 'digits/main.cpp', 'digits/model.cpp', 'digits/picture.cpp'),
    cpp_args: '-fno-math-errno',  # lets the compiler vectorise Adam's square roots
    dependencies: [nativeops_dep, sndfile],
  )
endif
