#!/usr/bin/env bash
# Checks each way to install the package, in a new virtual environment outside the checkout: the
# release's wheel, `pip install git+file://...`, which builds the last commit, and an editable install.
#
# Usage: check_install.sh WHEEL [PIP_OPTION...]
# The python3 on PATH lends its PyTorch, TensorFlow, JAX and Keras, which are too large to install.
# The options go to the builds: -Csetup-args=-Dcuda=disabled, say.
set -euo pipefail

root=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
wheel=$(realpath "$1")
shift
cd "$work"

fail() {
  echo "check_install: $*" >&2
  exit 1
}

# Runs the self-test in the environment $1, with no variable set but PATH, and builds a C program.
try() {
  local nativeops=(env -i "PATH=$work/$1/bin:/usr/bin:/bin" nativeops) flags library
  "${nativeops[@]}" selftest
  library=$("${nativeops[@]}" info | sed -n 's/^library: *//p')
  [[ $library == "$(realpath "$work")"/* ]] || fail "$library is not this installation's"
  ldd "$library" > needed
  if grep -E 'lib(.*blas|hwy|gfortran|cuda|python).*=>|not found' needed; then
    fail "the library must not need the above"
  fi
  read -ra flags <<< "$("${nativeops[@]}" flags)"
  cc "$root/examples/minimal.c" "${flags[@]}" -o minimal
  env -i ./minimal
}

echo "==> pip install of the wheel"
[[ $wheel == *-cp311-abi3-*manylinux_2_28_*.whl ]] || fail "$wheel is not for every Python from 3.11 on"
python3 -m venv from-wheel
from-wheel/bin/pip install -q "$wheel"
try from-wheel
packages=$(echo from-wheel/lib/*/site-packages)
if ldd "$packages"/nativeops/lib/* | grep -E 'libstdc\+\+|libgomp.* => /(usr|lib)'; then
  fail "the wheel must not need the above"
fi
ls "$packages"/nativeops/py.typed "$packages"/nativeops-*/licenses/{OpenBLAS,Highway,CUDA-runtime}.txt > /dev/null
[[ $(from-wheel/bin/nativeops info) != *'without CUDA'* ]] || fail "the wheel lacks the CUDA backend"

# The lent frameworks must satisfy the extras. Only NumPy may be replaced, by the version they run on.
python3 -m pip download -q --no-deps -d lent-numpy \
  "numpy==$(python3 -c 'import numpy; print(numpy.__version__)')"
# What a .pth file names comes after the environment's own packages.
python3 -c 'import site; print(*site.getsitepackages(), sep="\n")' > "$packages/frameworks.pth"
from-wheel/bin/pip install -q --no-index --find-links lent-numpy 'nativeops[torch,tensorflow,jax,keras]'
env -i from-wheel/bin/python "$root/tests/python/run_snippets.py" "$root"/{README,docs/frameworks}.md
env -i from-wheel/bin/python "$root/tests/python/run_snippets.py" --first "$root"/docs/{numpy,pytorch}.md

echo "==> pip install git+file://$root"
python3 -m venv from-git
from-git/bin/pip install -q "$@" "git+file://$root"
try from-git

echo "==> pip install --editable"
git clone -q "$root" clone
python3 -m venv editable
editable/bin/pip install -q meson-python ninja
PATH=$work/editable/bin:$PATH pip install -q --no-build-isolation "$@" --editable ./clone
try editable
