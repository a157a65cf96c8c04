# Finds or installs what a build needs. Nothing is written outside .deps. Sourced by dev and .ci/run.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
deps=$root/.deps
headers=$deps/headers/include
torch_version=2.14.1
python_packages=(pytest pytest-xdist numpy safetensors accelerate)

say() { echo "dev: $*" >&2; }
die() { say "$*" && exit 1; }
has() { command -v "$1" >/dev/null; }
conda_tool() { type -P micromamba || type -P mamba || type -P conda; }

# conda_install DIR SPEC... and pip_install DIR SPEC... make the environment DIR hold the packages.
# The list is recorded last, so an interrupted install is taken up again and a finished one costs nothing.
holds() { [[ -f $1/.packages && $(<"$1/.packages") == "${*:2}" ]]; }

conda_install() {
  holds "$@" && return
  local tool verb=create
  tool=$(conda_tool) || die "installing ${*:2} needs micromamba, mamba or conda."
  [[ -d $1/conda-meta ]] && verb=install
  say "installing ${*:2} into $1"
  "$tool" "$verb" --yes --quiet --override-channels --channel conda-forge --prefix "$@" >&2 ||
    die "$tool could not install them."
  echo "${*:2}" >"$1/.packages"
}

pip_install() {
  holds "$@" && return
  say "installing ${*:2} into $1"
  [[ -x $1/bin/pip ]] || python3 -m venv "$1" || die "Python 3.10 or later is needed, with venv (Debian: python3-venv)."
  "$1/bin/pip" install --quiet --no-compile "${@:2}" >&2 || die "pip could not install them."
  echo "${*:2}" >"$1/.packages"
}

# An environment stays with the tool that made it.
uses_conda() { [[ -d $1/conda-meta ]] || { [[ ! -f $1/pyvenv.cfg ]] && conda_tool >/dev/null; }; }

# Sets LOCKSTEP_PREFIX and `python` to an environment with PyTorch: the user's, or the pinned one.
need_python() {
  export LOCKSTEP_PREFIX=${LOCKSTEP_PREFIX:-$deps/env}
  if [[ $LOCKSTEP_PREFIX != "$deps/env" ]]; then
    [[ -x $LOCKSTEP_PREFIX/bin/python ]] ||
      die "LOCKSTEP_PREFIX=$LOCKSTEP_PREFIX has no bin/python. For a LibTorch without Python, set LOCKSTEP_TORCH."
    LOCKSTEP_PREFIX=$(realpath "$LOCKSTEP_PREFIX")
  elif uses_conda "$LOCKSTEP_PREFIX"; then
    conda_install "$LOCKSTEP_PREFIX" "pytorch=$torch_version=cpu*" "${python_packages[@]}" matplotlib-base \
      range-v3 doctest zlib
  else
    # pip prefers the much smaller +cpu wheel if one of its indexes has it.
    pip_install "$LOCKSTEP_PREFIX" "torch==$torch_version" "${python_packages[@]}" matplotlib
  fi
  python=$LOCKSTEP_PREFIX/bin/python
}

# The tests read event files with TensorBoard. conda-forge's cannot share an environment with its PyTorch, so the reader
# comes from PyPI, into a folder of its own.
need_tensorboard() {
  local folder=$deps/tensorboard packages=(tensorboard==2.22.0 protobuf==7.37.1 absl-py==2.5.1)
  export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
  holds "$folder" "${packages[@]}" && return
  say "installing ${packages[*]} into $folder"
  "$python" -m pip install --quiet --no-deps --upgrade --target "$folder" "${packages[@]}" >&2 ||
    die "pip could not install them."
  echo "${packages[*]}" >"$folder/.packages"
}

# need_packages NAME...: the user's own environment is checked, never changed.
need_packages() {
  local missing
  missing=$("$python" -c 'import sys; from importlib.metadata import distributions
print(*(name for name in sys.argv[1:] if not any(distributions(name=name))))' "$@")
  [[ -z $missing ]] || die "run \`$python -m pip install $missing\`, or unset LOCKSTEP_PREFIX for a pinned environment."
}

# Prints the LibTorch in a folder: an unpacked LibTorch, a conda environment, or an environment with the wheel.
libtorch_in() {
  local folder
  for folder in "$1" "$1"/lib/python3*/site-packages/torch; do
    [[ -f $folder/share/cmake/Torch/TorchConfig.cmake ]] && realpath "$folder" && return
  done
  die "$1 holds no LibTorch: it has neither share/cmake/Torch nor the torch wheel."
}

# Sets `libtorch`.
need_libtorch() {
  [[ -n ${LOCKSTEP_TORCH:-} ]] || need_python
  libtorch=$(libtorch_in "${LOCKSTEP_TORCH:-$LOCKSTEP_PREFIX}")
}

# Unpacks a Debian or Ubuntu package under .deps/apt. Lists of our own make this work without root.
apt_unpack() (
  has apt-get || exit 1
  say "unpacking $1 into $deps/apt"
  mkdir -p "$deps/apt/lists/partial" && cd "$deps/apt" || exit 1
  apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
  { "${apt[@]}" download "$1" 2>/dev/null || { "${apt[@]}" update && "${apt[@]}" download "$1"; }; } >&2 &&
    dpkg --extract "$1"_*.deb .
)

# need_headers CONDA_NAME DEBIAN_NAME FOLDER...: copies a header-only library into .deps/headers, which is small and
# stands alone, so that it can be taken to a machine that is offline.
need_headers() {
  local name=$1 package=$2 source
  shift 2
  [[ -d $headers/$1 ]] && return
  for source in "$libtorch/include" "$deps/env/include" /usr/local/include /usr/include ""; do
    [[ -n $source && -d $source/$1 ]] && break
  done
  if [[ -z $source ]] && conda_tool >/dev/null; then
    conda_install "$deps/$name" "$name"
    source=$deps/$name/include
  elif [[ -z $source ]] && apt_unpack "$package"; then
    source=$deps/apt/usr/include
  fi
  [[ -n $source ]] || die "$name was not found. Install it with the system's package manager, or copy .deps/headers" \
    "from a machine where \`./dev setup\` has run."
  mkdir -p "$headers"
  (cd "$source" && cp -RL "$@" "$headers")
}

need_libraries() {
  need_headers range-v3 librange-v3-dev range concepts meta std
  need_headers doctest doctest-dev doctest
}

# Only the Fashion-MNIST example needs zlib, and CMake says so if it stays missing.
need_zlib() {
  local prefix
  for prefix in "$libtorch" "$deps/apt/usr" /usr/local /usr; do
    [[ -f $prefix/include/zlib.h ]] && return
  done
  apt_unpack zlib1g-dev || true
}

need_build_tools() {
  # With a precompiled header, clang takes less than half of g++'s time.
  if [[ -z ${CXX:-} ]] && has clang++; then export CXX=clang++; fi
  has "${CXX:-c++}" || die "a C++20 compiler is needed. Install g++, or set CXX."
  PATH=$deps/tools/bin:$PATH
  local version=0
  has cmake && version=$(cmake --version | sed -n 's/^cmake version //p')
  if ! printf '%s\n' 3.25 "$version" | sort --version-sort --check=quiet || ! { has ninja || has make; }; then
    if uses_conda "$deps/tools"; then conda_install "$deps/tools" cmake ninja; else pip_install "$deps/tools" cmake ninja; fi
    hash -r
  fi
  if has ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
}

need_linters() {
  conda_install "$deps/lint" clang-tools=22.1.0 clang-22=22.1.0 ruff=0.16.9 mypy=2.3.0 shellcheck
  PATH=$deps/lint/bin:$PATH
}

# A compile that includes LibTorch takes up to 3 GB, so memory can be scarcer than cores.
job_count() {
  local cores fit
  cores=$(nproc)
  fit=$(awk '/^MemTotal/ { print int($2 / 3e6) }' /proc/meminfo)
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((fit < 1 ? 1 : fit < cores ? fit : cores))}"
}

# configure FOLDER [CMAKE OPTIONS...]
configure() {
  need_build_tools
  need_libtorch
  need_libraries
  local log=$1/configure.log
  mkdir -p "$1"
  cmake -S "$root" -B "$@" -DCMAKE_PREFIX_PATH="$libtorch;$deps/headers;$deps/apt/usr" >"$log" || die "see $log"
  sed -n 's/^-- \(lockstep: \)/\1/p' "$log" >&2
}

# compile FOLDER TARGET...
compile() {
  cmake --build "$1" --parallel "$(job_count)" --target "${@:2}" >&2
}

# A build that has lost NCCL still compiles, so whatever is meant to exercise NCCL asks.
require_nccl() {
  grep -q LOCKSTEP_WITH_NCCL=1 "$1/compile_commands.json" || die "the build in $1 has no NCCL."
}
