# The steps of .ci/run. Each runs in the repository's root, and may use $work_directory.

find_python() { # VERSION
    ls -d "$HOME"/.pyenv/versions/"$1".*/bin/python 2>/dev/null | tail -n 1 | grep . || command -v "python$1"
}

# Blocks until each step that .ci/run has started is complete, and fails if one of them failed.
wait_for_steps() { # STEP...
    local step
    for step in "$@"; do
        [ -d "$work_directory/$step.claim" ] || continue
        until [ -s "$work_directory/$step.status" ]; do sleep 1; done
        if [ "$(cat "$work_directory/$step.status")" -ne 0 ]; then
            echo "error: this step needs $step, which failed" >&2
            return 1
        fi
    done
}

install_system_packages() {
    local packages=(cmake g++ make libopencv-dev libssl-dev zlib1g-dev qemu-user-static g++-aarch64-linux-gnu)
    if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
    fi
}

create_environment() {
    python3 -m venv "$work_directory/environment"
    source "$work_directory/environment/bin/activate"
    pip install uv
}

build_wheel() {
    pip wheel --no-deps --wheel-dir "$work_directory/dist" "git+file://$PWD"
}

# Completes the environment of the README's test command.
install_test_packages() {
    uv pip install --quiet --requirements pyproject.toml --extra test ruff mypy import-linter \
        tensorrt-rtx-cu13{,-libs,-bindings}
    wait_for_steps build_wheel
    pip install -e ".[test]"
    python -c 'import tensorrt_rtx; from cuda.bindings import nvrtc; nvrtc.nvrtcVersion()' # or else the GPU tests would be skipped
}

# Prints the path of the wheel of the current commit, which is already built unless checks were named.
get_wheel() {
    [ -d "$work_directory/dist" ] || build_wheel >&2
    ls "$work_directory"/dist/*.whl
}

run_pytest() { # ARGUMENT...
    wait_for_steps install_system_packages install_test_packages
    pytest -q -p no:cacheprovider "$@"
}

# Runs the README's command with the rfmatch of the environment $1, mounted read-only and with no home directory.
run_readme_command() {
    local plot_path
    plot_path=$(mktemp -u -p "$work_directory" --suffix .png)
    unshare --mount --map-root-user sh -c 'mount --bind -o ro "$0" "$0" && exec env -i HOME=/proc/none "$@"' "$1" \
        "$1/bin/rfmatch" match runtime/samples/{left,right}.jpg --plot "$plot_path"
    test -s "$plot_path"
}

# These three run every test once. Tests that share exported graphs or the GPU emulator are in the same process.
export_test_paths=(tests/export tests/examples)
backend_test_paths=(tests/runtime/backends)

check_export_tests() {
    run_pytest "${export_test_paths[@]}"
}

check_backend_tests() {
    run_pytest "${backend_test_paths[@]}"
}

check_other_tests() {
    run_pytest "${export_test_paths[@]/#/--ignore=}" "${backend_test_paths[@]/#/--ignore=}"
}

check_style() {
    wait_for_steps install_test_packages
    ruff check .
    ruff format --check .
    mypy
    lint-imports
}

# A user's install on each supported Python. None has Numba, so each runs the objects of its package.
check_installs() {
    local wheel environment
    wheel=$(get_wheel)
    test "$(stat -c %s "$wheel")" -lt 40000000

    environment=$work_directory/python3.15
    git clone --quiet . "$work_directory/clone"
    "$(find_python 3.15)" -m venv "$environment"
    (cd "$work_directory/clone" && CC=false CXX=false "$environment/bin/pip" install --no-compile .)
    run_readme_command "$environment"

    environment=$work_directory/python3.14
    uv venv --quiet --python "$(find_python 3.14)" "$environment"
    uv pip install --quiet --python "$environment" "$wheel"
    run_readme_command "$environment"

    # The oldest releases of the dependencies.
    environment=$work_directory/python3.10
    uv venv --quiet --python "$(find_python 3.10)" "$environment"
    uv pip install --quiet --python "$environment" "$wheel" numpy==1.24.0 opencv-python-headless==4.8.0.76 \
        onnxruntime==1.19.0 av==15.1.0 'OpenImageIO==3.0.*' pillow==11.3.0
    run_readme_command "$environment"
    "$environment/bin/python" -c 'from importlib.util import find_spec; assert not (find_spec("torch") or find_spec("numba"))'
    uv pip install --quiet --python "$environment" numpy==1.24.0 pytest hypothesis scikit-image numba
    cp -r tests pyproject.toml "$environment"
    (cd "$environment" && bin/pytest -q tests/runtime/test_{formats,inputs,matcher,opencv,tracker}.py tests/runtime/core)
}

# JetPack 6 has Python 3.10, pip 22.0.2, setuptools 59.6, NumPy 1 and its own OpenCV and TensorRT.
check_jetpack_install() {
    local environment=$work_directory/jetpack/.venv
    git clone --quiet . "$work_directory/jetpack"
    "$(find_python 3.10)" -m venv "$environment"
    uv pip install --quiet --python "$environment" pip==22.0.2 setuptools==59.6.0 wheel 'numpy<2' \
        opencv-python-headless==4.8.0.76
    echo 'import platform; platform.release = lambda: "5.15.148-tegra"' >"$environment/lib/python3.10/site-packages/tegra.pth"
    (
        cd "$work_directory/jetpack"
        source .venv/bin/activate
        # Ubuntu's pip 22.0.2 lets the system's setuptools into an isolated build, with this effect.
        if PIP_QUIET=0 pip install --no-build-isolation --no-deps . >rejected.log 2>&1; then exit 1; fi
        grep 'rfmatch needs setuptools' rejected.log
        eval "$(sed -n '/^python3 -m venv --system-site-packages/,/^```/p' docs/gpu.md | grep 'pip install')"
    )
    run_readme_command "$environment"

    echo 'Every dependency has a wheel for JetPack 6:'
    uv pip compile --quiet --no-header --no-annotate --only-binary :all: --python-version 3.10 \
        --python-platform aarch64-manylinux_2_35 --extra cuda --extra hloc pyproject.toml
}

check_tensorrt_names() {
    local python_version bindings
    for pair in '3.10 tensorrt-cu12-bindings==10.3.0' '3.14 tensorrt-cu13-bindings'; do # JetPack 6's, and the latest
        read -r python_version bindings <<<"$pair"
        "$(find_python "$python_version")" -m pip install --no-deps --target "$work_directory/$bindings" "$bindings"
        "$(find_python "$python_version")" tests/runtime/backends/gpu/tensorrt_names.py "$work_directory/$bindings"
    done
}

# Runs the Python package for Arm under QEMU, on JetPack 6's version of Python.
check_aarch64() {
    local environment=$work_directory/aarch64
    micromamba create --yes --quiet --no-pyc --platform linux-aarch64 --prefix "$environment" -c conda-forge python=3.10
    uv pip install --quiet --target "$environment/lib/python3.10/site-packages" --only-binary :all: \
        --python-version 3.10 --python-platform aarch64-manylinux_2_35 --requirements pyproject.toml
    RFMATCH_AARCH64_PYTHON=$environment/bin/python3.10 run_pytest tests/runtime/backends/cpu/test_aarch64.py
}

check_cpp() {
    wait_for_steps install_system_packages
    cpp_bindings/install.sh "$work_directory/cpp" -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-fsanitize=address,undefined >/dev/null
    RFMATCH_CPP=$work_directory/cpp run_pytest tests/cpp_bindings
}

check_cuda_kernels_with_asan() {
    wait_for_steps install_system_packages install_test_packages
    LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
        pytest -q -p no:cacheprovider -s -m "not gpu" tests/runtime/backends/gpu/test_kernels*.py
}
