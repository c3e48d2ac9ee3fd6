"""The `stream` fixture runs a test twice: on the emulator, and on a GPU if there is one (`pytest -m gpu`)."""

import ctypes.util
import shutil
from functools import partial
from types import SimpleNamespace

import pytest

import runtime.backends.gpu
from runtime import BackendError
from runtime.backends.gpu.cuda import compiler, driver
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.runners import engine_builder, factory, onnx
from runtime.backends.sessions import import_onnxruntime
from tests.runtime.backends.gpu import emulator, runners


def skip_on_backend_error(function):
    try:
        return function()
    except BackendError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def nvrtc():
    skip_on_backend_error(compiler.get_nvrtc_version)


@pytest.fixture(scope="session")
def trt():
    return skip_on_backend_error(engine_builder.import_tensorrt)


@pytest.fixture(scope="session")
def emulator_library(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    return emulator.compile_library(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="session")
def emulated_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture
def emulated_driver(trt, emulator_library, emulated_cache_directory):
    """The emulated driver. The `tensorrt` backend runs on it, with engines that run their ONNX graph on the CPU."""
    fake_driver = emulator.EmulatedDriver(emulator_library)
    fake_runtime = SimpleNamespace(deserialize_cuda_engine=partial(runners.EmulatedEngine, fake_driver))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime.backends.gpu, "DRIVER_LIBRARY", ctypes.util.find_library("c"))
        patch.setattr(driver, "cu", fake_driver)
        patch.setattr(driver, "load_or_compile_kernels", lambda compute_capability: b"")
        patch.setattr(engine_builder, "build_engine", lambda graph_path, *_: (str(graph_path).encode(), b""))
        patch.setattr(trt, "Runtime", lambda logger: fake_runtime)
        patch.setenv("RFMATCH_CACHE", str(emulated_cache_directory))
        driver.get_device.cache_clear()
        yield fake_driver
        if driver.get_device.cache_info().currsize:
            # As after a fork, objects that are collected later free nothing: another driver lacks their handles.
            driver.get_device()._process_id = None
        driver.get_device.cache_clear()


@pytest.fixture
def real_driver(monkeypatch):
    skip_on_backend_error(runtime.backends.gpu.require_gpu)
    skip_on_backend_error(driver.get_device)
    if onnx.PROVIDER not in import_onnxruntime().get_available_providers():
        monkeypatch.setattr(factory, "OnnxRunner", runners.TorchRunner)


@pytest.fixture(params=[pytest.param("real_driver", marks=pytest.mark.gpu), "emulated_driver"])
def stream(request):
    request.getfixturevalue(request.param)
    with driver.get_device():
        yield Stream()


@pytest.fixture
def backend_name(stream):
    """`tensorrt` if it is installed, else `cuda`."""
    try:
        engine_builder.import_tensorrt()
    except BackendError:
        return "cuda"
    return "tensorrt"
