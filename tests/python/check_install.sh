#!/usr/bin/env bash
# Checks both ways to install the package, each in a new virtual environment outside the checkout:
# a wheel, and `pip install git+file://...`, which builds the last commit.
#
# Usage: check_install.sh [WHEEL] [PIP_OPTION...]
# The python3 on PATH lends its PyTorch, TensorFlow, JAX and Keras, which are too large to install.
# Without a wheel it builds one. The options go to the builds: -Csetup-args=-Dcuda=disabled, say.
set -euo pipefail

root=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
wheel=
if [[ ${1:-} == *.whl ]]; then
  wheel=$(realpath "$1")
  shift
fi
cd "$work"

fail() {
  echo "check_install: $*" >&2
  exit 1
}

# Runs the self-test and each page's first example in the environment $1, with no variable set.
try() {
  local first_examples=(env -i "$1/bin/python" "$root/tests/python/run_snippets.py" --first)
  "${first_examples[@]}" "$root/README.md"
  env -i "$1/bin/nativeops" selftest
  local library
  library=$(env -i "$1/bin/nativeops" info | sed -n 's/^library: *//p')
  [[ $library == "$(realpath "$1")"/* ]] || fail "$library is not inside the environment"
  ldd "$library" > needed
  if grep -iE 'blas|hwy|gfortran|libcuda|python|not found' needed; then
    fail "the library must not need the above"
  fi
  compgen -G "$1/lib/*/site-packages/nativeops/py.typed" > /dev/null || fail "py.typed is missing"

  # What a .pth file names comes after the environment's own packages.
  python3 -c 'import site; print(*site.getsitepackages(), sep="\n")' \
    > "$(echo "$1"/lib/*/site-packages)/frameworks.pth"
  "$1/bin/pip" install -q --no-index --find-links lent-numpy 'nativeops[torch,tensorflow,jax,keras]'
  "${first_examples[@]}" "$root"/docs/{pytorch,tensorflow,jax,keras}.md
}

# The lent frameworks must satisfy the extras. Only NumPy may be replaced, by the version they run on.
python3 -m pip download -q --no-deps -d lent-numpy \
  "numpy==$(python3 -c 'import numpy; print(numpy.__version__)')"

echo "==> pip install git+file://$root"
python3 -m venv from-git
from-git/bin/pip install -q "$@" "git+file://$root"
try from-git

echo "==> pip install of a wheel"
python3 -m venv from-wheel
if [[ -z $wheel ]]; then
  from-wheel/bin/pip wheel -q --no-deps -w wheels "$@" "$root"
  wheel=$(echo wheels/*.whl)
fi
[[ $wheel == *-abi3-*linux_*.whl ]] || fail "$wheel is not for every Python 3 on one platform"
from-wheel/bin/pip install -q "$wheel"
try from-wheel
