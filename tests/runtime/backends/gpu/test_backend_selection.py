"""`backend="auto"`, and the causes that it reports."""

import logging
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from runtime import BackendError, Matcher
from runtime.backends.gpu.backend import GpuBackend
from runtime.backends.gpu.runners import engine_builder


@pytest.fixture
def empty_cache(emulated_driver, tmp_path, monkeypatch):
    monkeypatch.setenv("RFMATCH_CACHE", str(tmp_path))


@pytest.fixture
def reload_tensorrt(emulated_driver):
    engine_builder.import_tensorrt.cache_clear()
    yield
    engine_builder.import_tensorrt.cache_clear()


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_machine_without_a_driver_logs_nothing_and_imports_no_cuda_package():
    script = """
import sys, runtime, runtime.backends.gpu
runtime.backends.gpu.DRIVER_LIBRARY = "libmissing.so.1"
assert runtime.Matcher(build=False).backend == "cpu"
assert not {"cuda", "tensorrt", "tensorrt_rtx"} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert (process.returncode, process.stderr) == (0, "")


def test_hidden_gpu_and_int8_select_the_cpu_quietly(emulated_driver, caplog):
    emulated_driver.injected_statuses["cuInit"] = emulated_driver.CUresult.CUDA_ERROR_NO_DEVICE
    assert Matcher().backend == "cpu"
    assert Matcher(precision="int8").backend == "cpu"
    assert not get_warnings(caplog)
    assert Matcher().backend == "tensorrt"


def test_gpu_with_wrong_results_is_not_selected(emulated_driver, monkeypatch, caplog):
    match = GpuBackend.match

    def match_with_offset(*arguments):
        matches = match(*arguments)
        return replace(matches, points1=matches.points1 + 3)

    monkeypatch.setattr(GpuBackend, "match", match_with_offset)
    assert Matcher().backend == "cpu"
    [warning] = get_warnings(caplog)
    assert "self-check gave 0 correct matches" in warning


def test_named_backend_never_falls_back(emulated_driver):
    with pytest.raises(BackendError, match="fp16 or fp32"):
        Matcher(backend="tensorrt", precision="int8")
    with pytest.raises(BackendError, match="CUDA provider"):
        Matcher("vggdet", "cuda")


def test_old_driver_is_named(emulated_driver, caplog):
    emulated_driver.driver_version = 11040
    assert Matcher().backend == "cpu"
    [warning] = get_warnings(caplog)
    assert "tensorrt and cuda failed: the NVIDIA driver supports CUDA 11.4, which is too old" in warning


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libnvdla_compiler.so: cannot open shared object file')", "libnvdla_compiler.so"),
        ("import tensorrt_missing_bindings", "No module named 'tensorrt_missing_bindings'"),
        ("__version__ = '8.5.2'", "TensorRT 8.5.2 is too old"),
    ],
)
def test_broken_tensorrt_is_named(reload_tensorrt, tmp_path, monkeypatch, caplog, source, cause):
    (tmp_path / "tensorrt.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorrt", None)  # so that the entry is restored afterwards
    del sys.modules["tensorrt"]
    assert Matcher().backend == "cuda"
    [warning] = get_warnings(caplog)
    assert cause in warning


def test_absent_tensorrt_is_a_warning_only_if_the_gpu_stays_unused(reload_tensorrt, monkeypatch, caplog):
    for name in "tensorrt", "tensorrt_rtx":
        monkeypatch.setitem(sys.modules, name, None)
    assert Matcher().backend == "cuda"
    assert not get_warnings(caplog)
    assert Matcher("vggdet").backend == "cpu"
    [warning] = get_warnings(caplog)
    assert "tensorrt is not installed" in warning
    assert "CUDA provider" in warning


def test_missing_engine_raises_if_building_is_disabled(empty_cache):
    with pytest.raises(BackendError, match=r"is missing .* build=False; run 'rfmatch build fast'"):
        Matcher(build=False)
    Matcher()
    assert Matcher(build=False).backend == "tensorrt"


def test_stale_engine_is_named(empty_cache, trt, caplog):
    Matcher()
    trt.Runtime(None).deserialize_cuda_engine = lambda content: engine_builder.get_logger().messages.append("bad tag")
    with pytest.raises(BackendError, match=r"is stale \(TensorRT could not load the engine: bad tag\)"):
        Matcher(build=False)
    caplog.clear()
    assert Matcher().backend == "cuda"
    assert "is stale" in get_warnings(caplog)[0]
    assert "tensorrt failed: TensorRT could not load the engine: bad tag" in get_warnings(caplog)[1]
