"""What NVIDIA's real compilers show without a GPU."""

import logging
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from runtime import BackendError
from runtime.backends.gpu.cuda import compiler
from runtime.backends.gpu.runners import engine_builder
from runtime.backends.gpu.runners.base import NETWORK_NAMES
from runtime.backends.gpu.runners.engine_builder import ShapeRange, get_optimization_profile
from runtime.backends.gpu.runners.engine_cache import EngineCache
from runtime.bundle import Bundle, list_pretrained_models
from tests.runtime.backends.gpu.emulator import list_kernel_names

NETWORKS = [
    (model, name) for model in list_pretrained_models() for name in NETWORK_NAMES if Bundle.open(model).has_graph(name)
]
BUILD_SCRIPT = """
import hashlib
from runtime.backends.gpu.runners.engine_builder import get_optimization_profile
from runtime.backends.gpu.runners.engine_cache import EngineCache
from runtime.bundle import Bundle
bundle = Bundle.open("fast")
profile = get_optimization_profile(bundle, "descriptor", None)
engine = EngineCache("gpu", 86, True).load_or_build(bundle, "descriptor", "fp16", profile, bytes, len)
print(hashlib.sha256(engine).hexdigest())
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RFMATCH_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def builder(trt, cache_directory):
    if trt.__name__ != "tensorrt_rtx" and not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/nvmap"))):
        pytest.skip("only TensorRT-RTX builds without a GPU")
    engine_builder.get_logger().messages.clear()


def get_engine(model="fast", graph_name="descriptor", precision="fp16", load_engine=bytes, **changes):
    bundle = Bundle.open(model)
    cache = EngineCache(**{"gpu_name": "gpu", "compute_capability": 86, "allow_build": True} | changes)
    profile = get_optimization_profile(bundle, graph_name, 1280)
    return cache.load_or_build(bundle, graph_name, precision, profile, load_engine, lambda content: None)


@pytest.mark.parametrize("compute_capability", [75, 87, 89, 90, 110, 120])
def test_kernels_compile_without_spills_or_warnings(nvrtc, compute_capability):
    _, log = compiler.compile_kernels(compute_capability, "--ptxas-options=-v")
    spills = dict(re.findall(r"properties for (\w+)\s.*?(\d+) bytes spill stores", log, re.DOTALL))
    assert spills == dict.fromkeys(list_kernel_names(), "0")
    assert "warning" not in log


def test_kernels_are_compiled_once_and_work_without_a_writable_cache(nvrtc, cache_directory, monkeypatch):
    monkeypatch.setattr(compiler, "read_kernel_source", lambda: 'extern "C" __global__ void do_nothing() {}')
    cubin = compiler.load_or_compile_kernels(87)
    assert cubin.startswith(b"\x7fELF")
    [path] = cache_directory.iterdir()
    inode = path.stat().st_ino
    assert compiler.load_or_compile_kernels(87) == cubin
    assert path.stat().st_ino == inode
    assert compiler.load_or_compile_kernels(75) != cubin
    monkeypatch.setenv("RFMATCH_CACHE", str(path / "below-a-file"))
    assert compiler.load_or_compile_kernels(87) == cubin


@pytest.mark.parametrize(("model", "graph_name"), NETWORKS)
def test_every_network_builds_without_warnings(builder, model, graph_name):
    engine = get_engine(model, graph_name)
    assert not engine_builder.get_logger().messages
    for input_name in get_optimization_profile(Bundle.open(model), graph_name, 1280):
        assert input_name.encode() in engine


def test_engine_has_the_precision_of_its_graph(builder):
    """The weights dominate the size of this engine."""
    half_size, single_size = (len(get_engine("accurate", precision=precision)) for precision in ("fp16", "fp32"))
    assert 0.4 < half_size / single_size < 0.8


def test_inconsistent_profile_fails_with_tensorrts_message(builder):
    profile = {"patches": ShapeRange((1, 7), (8, 7), (8, 7))}
    with pytest.raises(BackendError, match=r"could not build .*descriptor.*: .*patches"):
        engine_builder.build_engine(Bundle.open("fast").get_graph_path("descriptor", "fp16"), profile, 86, b"")


def test_tensorrt_rtx_builds_for_the_given_gpu_without_internal_allocations(builder, trt):
    if trt.__name__ != "tensorrt_rtx":
        pytest.skip("TensorRT always builds for the current GPU")
    config = trt.Builder(engine_builder.get_logger()).create_builder_config()
    engine_builder._configure_rtx_build(config, 75)
    assert config.get_compute_capability(0) == trt.ComputeCapability.SM75
    assert config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    assert len(get_engine(compute_capability=75)) != len(get_engine(compute_capability=86))


def test_engine_is_built_once_and_the_build_is_logged(builder, caplog):
    assert get_engine() == get_engine(allow_build=False)
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert "building the descriptor engine of fast" in record.getMessage()
    with pytest.raises(BackendError, match="run 'rfmatch build fast'"):
        get_engine(gpu_name="another", allow_build=False)


def test_cache_key_covers_every_dependency(trt, monkeypatch):
    bundle = Bundle.open("rfnet")
    retrained = replace(bundle, file_hashes=bundle.file_hashes | {bundle.graphs["detector"]["fp16"][-1]: "0"})

    def get_path(bundle=bundle, precision="fp16", max_side=1280, gpu_name="gpu", compute_capability=86):
        profile = get_optimization_profile(bundle, "detector", max_side)
        return EngineCache(gpu_name, compute_capability, True).get_engine_path(bundle, "detector", precision, profile)

    assert get_path() == get_path()
    paths = [get_path(), get_path(retrained), get_path(precision="fp32"), get_path(max_side=640)]
    paths += [get_path(gpu_name="another"), get_path(compute_capability=87)]
    monkeypatch.setattr(trt, "__version__", "99")
    assert len({*paths, get_path()}) == 7


def test_truncated_or_rejected_engine_is_rebuilt(builder, cache_directory, caplog):
    size = len(get_engine())
    [path] = cache_directory.glob("*.engine")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BackendError, match="is corrupt"):
        get_engine(allow_build=False)
    assert len(get_engine()) == size
    errors = [BackendError("wrong version")]

    def load_second_engine(content):
        if errors:
            raise errors.pop()
        return len(content)

    assert get_engine(load_engine=load_second_engine) == size
    assert [message.partition(".engine ")[2][:10] for message in caplog.messages] == [
        "is missing",
        "is corrupt",
        "is stale (",
    ]


def test_unwritable_cache_is_named(builder, cache_directory, monkeypatch):
    (cache_directory / "file").touch()
    monkeypatch.setenv("RFMATCH_CACHE", str(cache_directory / "file" / "cache"))
    with pytest.raises(BackendError, match="set RFMATCH_CACHE"):
        get_engine()


def test_concurrent_processes_build_once(builder):
    command = [sys.executable, "-c", BUILD_SCRIPT]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    (digest0, log0), (digest1, log1) = (process.communicate() for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert digest0 == digest1
    assert (log0 + log1).count("building") == 1
