"""Compiles kernel modules into the cache, and copies them from there into a package."""

import fcntl
import multiprocessing
import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from runtime.backends.cpu import artifacts
from runtime.backends.cpu.abi import ModuleInterface
from runtime.backends.cpu.compiler import codegen, frontend
from runtime.backends.cpu.targets import Target

BITCODE_FILE_NAME = "module.bc"
MAX_WORKER_COUNT = 6  # each takes up to 0.5 GB


def compile_module(module_name: str, targets: Sequence[Target], check_bounds: bool) -> Path:
    """Compile whatever the cache lacks of `module_name` for `targets`, and return its cache directory.

    Concurrent processes wait for each other, so that each object is compiled once.

    Raises:
        UndefinedSymbolError: A kernel allocates or raises.
    """
    directory = artifacts.get_cache_directory(module_name, check_bounds)
    directory.mkdir(parents=True, exist_ok=True)
    interface_path = directory / artifacts.INTERFACE_FILE_NAME
    bitcode_path = directory / BITCODE_FILE_NAME
    with (directory / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not interface_path.exists():
            frontend.configure_numba(check_bounds)
            interface, bitcode = frontend.translate_module(module_name)
            _write_atomically(bitcode_path, bitcode)
            _write_atomically(interface_path, interface.to_json().encode())
        interface = read_interface(directory)
        for target in targets:
            object_path = directory / f"{target.name}.o"
            if object_path.exists():
                continue
            speed_level = 1 if check_bounds else 3
            module, machine = codegen.optimize_module(bitcode_path.read_bytes(), interface, target, speed_level)
            object_code = machine.emit_object(module)
            if not check_bounds:
                codegen.check_undefined_symbols(object_code, interface)
            _write_atomically(object_path, object_code)
    return directory


def compile_modules(module_names: Sequence[str], targets: Sequence[Target], check_bounds: bool) -> dict[str, Path]:
    """Call `compile_module` in one process per core, and return the cache directory of each of `module_names`."""
    compile_one = partial(compile_module, targets=targets, check_bounds=check_bounds)
    worker_count = min(len(module_names), len(os.sched_getaffinity(0)), MAX_WORKER_COUNT)
    if worker_count == 1:
        return {name: compile_one(name) for name in module_names}
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork")) as executor:
        return dict(zip(module_names, executor.map(compile_one, module_names), strict=True))


def copy_objects(directories: Mapping[str, Path], targets: Sequence[Target], output_directory: Path) -> None:
    """Copy the modules in the cache `directories` to `output_directory`, in the layout that the loader reads."""
    for module_name, directory in directories.items():
        (output_directory / module_name).mkdir(parents=True, exist_ok=True)
        for file_name in [artifacts.INTERFACE_FILE_NAME, *(f"{target.name}.o" for target in targets)]:
            shutil.copyfile(directory / file_name, output_directory / module_name / file_name)
    (output_directory / artifacts.SOURCES_HASH_FILE_NAME).write_text(artifacts.compute_sources_hash())


def read_interface(directory: Path) -> ModuleInterface:
    """Return the interface of the module that is compiled in `directory`."""
    return ModuleInterface.from_json((directory / artifacts.INTERFACE_FILE_NAME).read_text())


def generate_assembly(directory: Path, target: Target) -> str:
    """Return the assembly for `target` of the module that is compiled in `directory`."""
    bitcode = (directory / BITCODE_FILE_NAME).read_bytes()
    module, machine = codegen.optimize_module(bitcode, read_interface(directory), target, speed_level=3)
    return machine.emit_assembly(module)


def _write_atomically(path: Path, data: bytes) -> None:
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_bytes(data)
    temporary_path.replace(path)
