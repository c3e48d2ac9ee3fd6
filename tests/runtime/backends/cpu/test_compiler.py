"""The compiler, the loader, the bindings and the thread pool, on sample kernels in a copy of the package."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from runtime import BackendError
from runtime.backends.cpu import artifacts
from runtime.backends.cpu.host import list_supported_targets
from runtime.backends.cpu.loader import Core, allocate_aligned, load_core
from runtime.backends.cpu.thread_pool import ThreadPool

SAMPLE_PATH = Path(__file__).with_name("sample_kernels") / "sample.py"
MODULE_HEADER = """
import numpy as np
from runtime.backends.cpu.compiler import Array, entry_point

@entry_point
def run(values: Array(np.float32, None), step: np.int64) -> np.float32:
"""


@pytest.fixture(scope="module")
def source_root(tmp_path_factory):
    """Redirect the loader to a copy of the package, to which tests add kernel modules."""
    root = tmp_path_factory.mktemp("package")
    ignore = shutil.ignore_patterns("models", "objects", "__pycache__")
    shutil.copytree(artifacts.SOURCE_ROOT / "runtime", root / "runtime", ignore=ignore)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("KERNELS_DIRECTORY", "COMPILER_DIRECTORY"):
            patch.setattr(artifacts, name, root / getattr(artifacts, name).relative_to(artifacts.SOURCE_ROOT))
        patch.setattr(artifacts, "SOURCE_ROOT", root)
        shutil.copy(SAMPLE_PATH, artifacts.KERNELS_DIRECTORY)
        yield root


@pytest.fixture(scope="module")
def core(source_root):
    return Core(list_supported_targets()[0], check_bounds=False)


@pytest.fixture(scope="module")
def checked_core(source_root):
    return Core(list_supported_targets()[0], check_bounds=True)


def create_table(core, **overrides):
    fields = {"values": np.ones((4, 3), np.float32), "weights": np.arange(4.0)} | overrides
    return core.sample.Table(-5, core.sample.Scaling(is_negated=True, factor=0.5), **fields)


def assert_each_task_runs_once(core, pool, task_count=20_000):
    run_counts = np.zeros(task_count, np.int32)
    thread_indices = np.full(task_count, -1, np.int32)
    core.sample.record_tasks(pool.handle, run_counts, thread_indices)
    assert (run_counts == 1).all()
    assert ((thread_indices >= 0) & (thread_indices < pool.thread_count)).all()


def list_thread_ids():
    return set(os.listdir("/proc/self/task"))


def test_nested_structs_with_padding_reach_the_kernel(core):
    assert core.sample.ROW_SIZE == 3
    assert core.sample.sum_table(create_table(core)) == -(18 * 0.5 - 5)


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"values": np.ones((4, 3))}, TypeError, "values must be an array of float32, got float64"),
        ({"values": np.ones((4, 3), ">f4")}, TypeError, "values must be an array of float32"),
        ({"values": np.ones((4, 2), np.float32)}, ValueError, r"values must have shape \('N', 3\)"),
        ({"values": np.ones(12, np.float32)}, ValueError, "values must have shape"),
        ({"values": np.ones((3, 4), np.float32).T}, ValueError, "values must be C-contiguous"),
        ({"weights": np.ones(5)}, ValueError, "weights must have shape .*'N': 4"),
        ({"unknown": 1}, TypeError, "unknown"),
    ],
)
def test_invalid_field_is_rejected(core, overrides, error_type, message):
    with pytest.raises(error_type, match=message):
        create_table(core, **overrides)


def test_invalid_argument_is_rejected(core):
    with pytest.raises(TypeError, match=r"table must be a sample\.Table"):
        core.sample.sum_table(core.sample.Scaling(True, 1))
    with pytest.raises(TypeError, match="index must be a scalar of int64"):
        core.sample.read_element(np.zeros(2, np.int32), 0.5)
    with pytest.raises(ValueError, match="workspace must be writable"):
        core.sample.allocate_twice(np.frombuffer(bytes(8), np.uint8), 0)


def test_checked_core_reports_each_kind_of_overrun(checked_core):
    kernels = checked_core.sample
    values = np.array([7, 8], np.int32)
    with pytest.raises(IndexError, match="read_element"):
        kernels.read_element(values, 2)
    assert kernels.read_element(values, 1) == 8
    with pytest.raises(IndexError, match="view is larger"):
        kernels.read_as_int32(np.zeros(7, np.uint8), 2)
    workspace_size = kernels.allocate_twice(allocate_aligned(0), 20)
    assert workspace_size == kernels.allocate_twice(allocate_aligned(workspace_size), 20) == 128 + 320
    with pytest.raises(IndexError, match="workspace is too small"):
        kernels.allocate_twice(allocate_aligned(workspace_size - 1), 20)


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("raising", "return len(range(0, len(values), step))", r"ValueError in run.*must not be zero"),
        ("allocating", "return np.zeros(step)[0]", "zeros"),
    ],
)
def test_kernel_that_raises_or_allocates_fails_to_build(core, name, body, message):
    (artifacts.KERNELS_DIRECTORY / f"{name}.py").write_text(f"{MODULE_HEADER}    {body}\n")
    with pytest.raises(BackendError, match=message):
        getattr(core, name)


def test_cache_key_follows_imported_code_but_not_comments(source_root):
    def compute_key(helper_source):
        (artifacts.KERNELS_DIRECTORY / "helper.py").write_text(helper_source)
        artifacts._parse_source.cache_clear()
        return artifacts.get_cache_directory("importer", check_bounds=False)

    (artifacts.KERNELS_DIRECTORY / "importer.py").write_text("from runtime.backends.cpu.kernels import helper\n")
    assert compute_key("SIZE = 1\n") == compute_key('"""Docstring."""\n# Comment\n\nSIZE = 1\n')
    assert compute_key("SIZE = 1\n") != compute_key("SIZE = 2\n")


def write_package(name: str, **sources: str) -> None:
    directory = artifacts.KERNELS_DIRECTORY / name
    directory.mkdir(exist_ok=True)
    for file_stem, source in {"__init__": "", **sources}.items():
        (directory / f"{file_stem}.py").write_text(source)
    artifacts._parse_source.cache_clear()


def test_files_of_a_package_share_one_namespace(core: Core) -> None:
    write_package("packaged", constants="SIZE = 3\n", functions=f"{MODULE_HEADER}    return values[step]\n")
    assert core.packaged.SIZE == 3
    assert core.packaged.run(np.arange(4, dtype=np.float32), 2) == 2


def test_conflicting_definitions_in_a_package_fail_to_build(core: Core) -> None:
    write_package("conflicting", first="SIZE = 1\n", second="SIZE = 2\n")
    with pytest.raises(BackendError, match=r"second definition of SIZE in second\.py"):
        _ = core.conflicting


def test_hashes_cover_each_file_of_a_package(source_root: Path) -> None:
    hashes = []
    for size in (1, 2):
        write_package("edited", first="", second=f"SIZE = {size}\n")
        hashes += [artifacts.compute_sources_hash(), artifacts.get_cache_directory("edited", check_bounds=False)]
    assert len(set(hashes)) == 4


def test_unsupported_target_is_rejected():
    with pytest.raises(BackendError, match=r"must be one of .*portable.*got 'pentium'"):
        load_core("pentium")


@pytest.mark.parametrize("thread_count", [1, 3])
def test_concurrent_callers_run_each_task_once(core, thread_count):
    pool = ThreadPool(core, thread_count)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda count: assert_each_task_runs_once(core, pool, count), [0, 1, 2, 50_000] * 50))


def test_idle_workers_block_and_exit_with_the_pool(core):
    earlier_ids = list_thread_ids()
    pool = ThreadPool(core, 3)
    assert_each_task_runs_once(core, pool)
    worker_ids = list_thread_ids() - earlier_ids
    assert len(worker_ids) == 2
    for worker_id in worker_ids:
        status_path = Path(f"/proc/self/task/{worker_id}/status")
        assert any("S (sleeping)" in status_path.read_text() for _ in range(100_000))
    del pool
    assert any(not list_thread_ids() & worker_ids for _ in range(100_000))


def test_pool_survives_fork_and_interpreter_exit(core, source_root):
    script = """
import os, threading
from runtime.backends.cpu.loader import load_core
from runtime.backends.cpu.thread_pool import ThreadPool
import numpy as np

core = load_core()
pool = ThreadPool(core, 3)
def run_tasks():
    run_counts = np.zeros(100_000, np.int32)
    core.sample.record_tasks(pool.handle, run_counts, run_counts.copy())
    return (run_counts == 1).all()
run_tasks()
threading.Thread(target=lambda: list(iter(run_tasks, False)), daemon=True).start()
for _ in range(10):
    if os.fork() == 0:
        os._exit(0 if run_tasks() and len(os.listdir("/proc/self/task")) == 3 else 1)
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], cwd=source_root, check=True, timeout=120)
