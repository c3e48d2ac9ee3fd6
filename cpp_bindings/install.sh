#!/bin/sh
# Builds the C++ library, and installs it with the pretrained models and a private copy of ONNX Runtime for the CPU.
#
#     cpp_bindings/install.sh PREFIX [CMAKE OPTIONS]
#
# With -DRFMATCH_WITH_ONNXRUNTIME=OFF it builds for the models `fast` and `accurate`, which need no ONNX Runtime.
# It needs a C++17 compiler, CMake, the headers of OpenSSL and zlib, Python 3.10 or later, and micromamba.
set -eu
prefix=$(realpath -m "${1:?usage: install.sh PREFIX [CMAKE OPTIONS]}")
shift
source_directory=$(dirname "$(realpath "$0")")
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

# Python and Numba only compile the kernels. Nothing that is installed depends on them.
numba_requirement=$(grep -m 1 -o 'numba==[0-9.]*\*' "$source_directory/../pyproject.toml")
python3 -m venv "$work_directory/python"
python=$work_directory/python/bin/python
"$python" -m pip install --quiet --disable-pip-version-check --no-compile "$numba_requirement"

# Only headers come from conda-forge. They are the same on every platform.
fetch_headers() {
    micromamba create --yes --quiet --no-deps --platform linux-64 --prefix "$work_directory/$1" -c conda-forge "$2"
}
fetch_headers json nlohmann_json
set -- -Dnlohmann_json_DIR="$work_directory/json/share/cmake/nlohmann_json" "$@"

case " $* " in
*" -DRFMATCH_WITH_ONNXRUNTIME=OFF "*) ;;
*)
    # The library comes from ONNX Runtime's own wheel, which needs only the system's C++ library.
    fetch_headers onnxruntime 'onnxruntime-cpp=1.24.*=*cpu*'
    "$python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps --only-binary :all: \
        --python-version 3.12 --target "$work_directory/wheel" 'onnxruntime>=1.24'
    set -- -DONNXRUNTIME_INCLUDE="$work_directory/onnxruntime/include/onnxruntime/core/session" \
        -DONNXRUNTIME_LIBRARY="$(ls "$work_directory"/wheel/onnxruntime/capi/libonnxruntime.so.*)" \
        -DRFMATCH_INSTALL_ONNXRUNTIME=ON "$@"
    ;;
esac

cmake -S "$source_directory" -B "$work_directory/build" -DPython3_EXECUTABLE="$python" \
    -DCMAKE_INSTALL_PREFIX="$prefix" "$@"
cmake --build "$work_directory/build" --parallel "$(nproc)"
cmake --install "$work_directory/build"
