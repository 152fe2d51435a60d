#!/usr/bin/env bash
# Installs Google Research Football on Debian or Ubuntu.
# Usage: ./install_football.sh [PYTHON]
# PYTHON defaults to that of the active environment, or else of the .venv that run.sh makes.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${1:-${VIRTUAL_ENV:-${CONDA_PREFIX:-$root/.venv}}/bin/python}
release=2.10.2
packages=(
  build-essential cmake libgl1-mesa-dev libegl-dev
  libsdl2-dev libsdl2-image-dev libsdl2-ttf-dev libsdl2-gfx-dev
  libboost-thread-dev libboost-filesystem-dev
)
# Boost 1.74 calls two functions by names that Python 3.13 removed.
flags=(-w -DBOOST_BIND_GLOBAL_PLACEHOLDERS -DPyEval_CallFunction=PyObject_CallFunction -DPyEval_CallMethod=PyObject_CallMethod)

fail() {
  echo "error: $*" >&2
  exit 1
}

setting() {
  "$python" -c 'import sys, sysconfig; print(sysconfig.get_config_var(sys.argv[1]))' "$1"
}

# The system's Boost.Python serves only /usr/bin/python3, so its source is compiled again, in the current directory.
compile_boost_python() {
  local apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=root")
  mkdir -p lists/partial
  "${apt[@]}" update
  # shellcheck disable=SC2016 # these are apt's variables
  "${apt[@]}" indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT) # $(ORIGIN)' 'Identifier: Packages' |
    grep -E '# (Debian|Ubuntu)$' | sort -u > sources.list
  apt+=(-o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null)
  "${apt[@]}" update
  "${apt[@]}" source "$boost" > /dev/null
  find "$boost"-*/libs/python/src -name '*.cpp' -not -path '*/numpy/*' -print0 |
    xargs -0 -n 1 -P "$(nproc)" g++ -c "${flags[@]}" -O2 -fPIC -std=c++14 -DNDEBUG -DBOOST_PYTHON_SOURCE -I "$headers"
  ar rcs "libboost_python$version.a" ./*.o
}

# Left alone, the engine's CMake files would pick the system's Python, and seek all of Boost in one directory.
write_cmake_settings() {
  cat > FindPython.cmake << END
set(Python_VERSION_MAJOR 3)
set(Python_VERSION_MINOR ${version#3})
set(Python_INCLUDE_DIRS "$headers")
find_package(Boost REQUIRED COMPONENTS thread filesystem)
# The engine requires a library for Boost.System, which is header-only since 1.69 and has no stub since 1.89.
set(Boost_SYSTEM_LIBRARY_RELEASE "\${Boost_FILESYSTEM_LIBRARY_RELEASE}" CACHE FILEPATH "")
set(Boost_PYTHON${version}_LIBRARY_RELEASE "$PWD/libboost_python$version.a" CACHE FILEPATH "")
END
  cat > settings.cmake << END
list(APPEND CMAKE_MODULE_PATH "$PWD")
set(Boost_NO_BOOST_CMAKE ON)
add_compile_options(-g0 ${flags[*]})
END
}

version=$(setting py_version_nodot 2> /dev/null) ||
  fail "there is no Python at $python. Name the one that runs commarl: $0 PYTHON"
headers=$(setting INCLUDEPY)
[[ -f $headers/Python.h ]] || fail "$headers has no Python.h. Install this Python's development package."
command -v apt-get > /dev/null || fail "this script needs Debian or Ubuntu. Elsewhere, use the full Docker image."

installed=$(dpkg-query --show --showformat '${db:Status-Status}\n' "${packages[@]}" 2> /dev/null | grep -cx installed) || true
if ((installed < ${#packages[@]})); then
  apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  [[ $EUID == 0 ]] || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" install --yes --no-install-recommends "${packages[@]}"
fi

boost=$(dpkg-query --show --showformat '${source:Package}' "$(dpkg-query --search /usr/include/boost/version.hpp | cut -d: -f1)")
wheels=${XDG_CACHE_HOME:-$HOME/.cache}/commarl/gfootball-$release/$boost-python$version

if ! compgen -G "$wheels/*.whl" > /dev/null; then
  echo "Compiling the engine. This takes several minutes, once: the wheel is kept in $wheels" >&2
  build=$(mktemp -d)
  trap 'rm -rf "$build"' EXIT
  # The engine's build calls a bare python3 and imports psutil without declaring it.
  "$python" -m venv "$build/venv"
  "$build/venv/bin/pip" install --quiet setuptools wheel psutil
  (
    cd "$build"
    compile_boost_python
    write_cmake_settings
  )
  # The engine declares compatibility with CMake 3.4, which CMake 4 refuses.
  CMAKE_POLICY_VERSION_MINIMUM=3.5 CMAKE_TOOLCHAIN_FILE=$build/settings.cmake PATH=$build/venv/bin:$PATH \
    pip wheel --no-build-isolation --no-deps --no-cache-dir --wheel-dir "$build" "gfootball==$release"
  mkdir -p "$wheels"
  mv "$build"/*.whl "$wheels/partial"
  mv "$wheels/partial" "$wheels/gfootball-$release-cp$version-cp$version-linux_$(uname -m).whl"
fi

# Its declared dependencies bring a gym that breaks its rewards and two window toolkits, and leave out six.
"$python" -m pip install --quiet absl-py gym==0.25.2 opencv-python-headless six
"$python" -m pip install --quiet --no-deps "$wheels"/*.whl
"$python" -c 'import gfootball_engine'
echo "Google Research Football $release is installed for $python"
