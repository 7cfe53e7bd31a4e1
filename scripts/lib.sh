# shellcheck shell=bash
# What the scripts of this folder share. Source it: it stops on errors and enters the repository.

set -euo pipefail
caller_folder=$PWD
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
jobs=${NATIVEOPS_JOBS:-$(nproc)}

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

have() { command -v "$1" > /dev/null; }

# A path from the command line, which is relative to where the user stands.
from_caller() { (cd "$caller_folder" && realpath -m -- "$1"); }

if [[ -n ${NATIVEOPS_TEST_DATA:-} ]]; then
  NATIVEOPS_TEST_DATA=$(from_caller "$NATIVEOPS_TEST_DATA")
fi

# run_parts COMMAND PART...: calls the function COMMAND_PART for each part.
run_parts() {
  local part started
  for part in "${@:2}"; do
    declare -F "$1_$part" > /dev/null ||
      die "there is no part '$part', only: $(compgen -A function "$1_" | sed "s/^$1_//" | xargs)"
  done
  for part in "${@:2}"; do
    say "$1 $part"
    started=$SECONDS
    "$1_$part"
    say "$1 $part: passed in $((SECONDS - started)) s"
  done
}

# ---- System packages ----------------------------------------------------------------------------

is_debian() { have dpkg-query && have apt-get; }

# Whether this system has what the Debian package $1 provides.
provided() {
  if is_debian; then
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2> /dev/null) == installed* ]]
    return
  fi
  case $1 in
    ninja-build) have ninja ;;
    libhwy-dev) pkg-config --exists libhwy ;;
    libsndfile1-dev) pkg-config --exists sndfile ;;
    libbenchmark-dev) pkg-config --exists benchmark ;;
    nlohmann-json3-dev) pkg-config --exists nlohmann_json ;;
    libzip-dev) pkg-config --exists libzip ;;
    catch2) pkg-config --exists catch2 ;;
    libopenblas-openmp-dev) true ;; # optional
    libfst-tools | graphviz | qemu-user) true ;; # their tests skip
    python3-dev) have python3-config ;;
    abigail-tools) have abidiff ;;
    python3-venv) python3 -c 'import ensurepip, venv' ;;
    *) have "$1" ;;
  esac 2> /dev/null
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif have sudo; then
    sudo "$@"
  else
    die "there is no sudo. Run this as root, then try again: $*"
  fi
}

# need_packages DEBIAN_PACKAGE...: installs those that are missing, or names them on other systems.
need_packages() {
  local package missing=()
  for package in "$@"; do provided "$package" || missing+=("$package"); done
  ((${#missing[@]} > 0)) || return 0
  is_debian || die "install what these Debian packages provide, then try again: ${missing[*]}
(docs/installing.md lists what each is)"
  say "Installing with apt-get: ${missing[*]}"
  as_root apt-get -qq update
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq install -y --no-install-recommends --no-remove "${missing[@]}" > /dev/null
}

# need_build_packages [DEBIAN_PACKAGE...]: what the library itself needs, and these.
need_build_packages() {
  need_packages g++ meson ninja-build pkg-config libhwy-dev libopenblas-openmp-dev python3-dev "$@"
}

test_packages=(catch2 libsndfile1-dev nlohmann-json3-dev abigail-tools cmake)
# shellcheck disable=SC2034 # for the scripts that source this one
tidy_packages=(clang-tidy jq libomp-dev)

# ---- Building -----------------------------------------------------------------------------------

# Runs a command, and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || {
    printf '%s\n' "$output" >&2
    die "failed: $*"
  }
}

# configure FOLDER [MESON_OPTION...]: sets up a build folder, anew if the options have changed.
configure() {
  local folder=$1 options
  read -ra options <<< "${NATIVEOPS_MESON_OPTIONS:-}"
  options=("${@:2}" "${options[@]}")
  [[ -f $folder/run-options && $(< "$folder/run-options") == "${options[*]}" ]] && return
  say "Configuring $folder"
  [[ ! -d $folder/meson-private ]] || rm -rf "$folder"
  quietly meson setup "$folder" "${options[@]}"
  echo "${options[*]}" > "$folder/run-options"
}

# build FOLDER [NINJA_TARGET...]
build() {
  say "Building $1"
  local terse=()
  [[ -t 1 ]] || terse=(--quiet)
  ninja -C "$1" -j "$jobs" "${terse[@]}" "${@:2}"
}

# The full build, with CUDA where nvcc is found. The tests and the linters share it. It has one GPU
# architecture, the oldest, whose PTX serves any GPU; the wheel has them all.
configure_release() {
  need_build_packages "${test_packages[@]}" libbenchmark-dev libzip-dev
  configure build-release -Dtests=enabled -Dbench=enabled -Dexamples=enabled -Dgpu_archs=75
}

# ---- Python -------------------------------------------------------------------------------------

# Makes .venv, with PyTorch in it, and puts it first on PATH.
python_env() {
  if [[ ! -f .venv/ready ]]; then
    [[ ! -e .venv || -f .venv/started ]] || die ".venv was not made by ./run: move it away first"
    [[ -n ${NATIVEOPS_PYTHON:-} ]] || have micromamba || need_packages python3-venv
    rm -rf .venv
    make_python_env || {
      mkdir -p .venv && touch .venv/started
      die "could not make the Python environment in .venv"
    }
    touch .venv/ready
  fi
  PATH=$root/.venv/bin:$PATH
}

make_python_env() {
  if [[ -n ${NATIVEOPS_PYTHON:-} ]]; then
    say "Making .venv on top of the packages of $NATIVEOPS_PYTHON"
    "$NATIVEOPS_PYTHON" -m venv --system-site-packages .venv
  elif have micromamba; then
    say "Installing into .venv with micromamba, from conda-forge: python pip pytorch-cpu"
    micromamba create -q -y -p "$root/.venv" -c conda-forge python=3.12 pip pytorch-cpu
  else
    say "Installing into .venv with pip: torch (several GB; set NATIVEOPS_PYTHON to use your own)"
    python3 -m venv .venv && touch .venv/started && .venv/bin/python -m pip install -q torch
  fi
}

# pip_install ARGUMENT...: into .venv; call python_env first.
pip_install() {
  say "Installing into .venv with pip: $*"
  "$root/.venv/bin/python" -m pip install -q --no-compile "$@"
}

# install_requirements EXTRA...: what the package and those extras need, without building it.
install_requirements() {
  local requirements
  python_env
  mapfile -t requirements < <(python -c '
import sys, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
extras = (project["optional-dependencies"][name] for name in sys.argv[1:])
print(*sum(extras, project["dependencies"]), sep="\n")' "$@")
  pip_install "${requirements[@]}"
}

# with_checkout FOLDER COMMAND...: runs it on the checkout's package and the library built in FOLDER.
with_checkout() { PYTHONPATH=$root/python NATIVEOPS_LIBRARY=$root/$1/libnativeops.so "${@:2}"; }

# install_nativeops: builds this checkout with the system's compiler, and installs it into .venv.
install_nativeops() {
  local options
  need_build_packages
  python_env
  read -ra options <<< "${NATIVEOPS_MESON_OPTIONS:-}"
  say "Building the package"
  CCACHE_BASEDIR=$root pip_install "${options[@]/#/-Csetup-args=}" .
}
