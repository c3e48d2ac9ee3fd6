"""Loads the compiled CPU core into this process with llvmlite, without importing Numba."""

import ctypes
import importlib.util
import logging
import os
import platform
import subprocess
import sys
import threading
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from llvmlite import binding

from runtime.backends.cpu import artifacts
from runtime.backends.cpu.abi import ALIGNMENT_BYTES, ERROR_SYMBOL, ModuleInterface
from runtime.backends.cpu.bindings import StructValue, bind_function, get_layout
from runtime.backends.cpu.host import list_supported_targets
from runtime.backends.cpu.targets import Target
from runtime.errors import BackendError

logger = logging.getLogger(__name__)
_error = ctypes.c_char_p()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Core:
    """The kernel modules of one target. `core.NAME` holds the constants, structs and entry points of `kernels/NAME`.

    Attributes:
        target: The instruction set of the machine code.
        check_bounds: Whether an index out of bounds raises IndexError.
    """

    def __init__(self, target: Target, check_bounds: bool) -> None:
        self.target = target
        self.check_bounds = check_bounds
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self._linker = binding.create_lljit_compiler(use_jit_link=True)
        self._libraries: list[binding.ResourceTracker] = []  # releasing one unmaps its code

    def __getattr__(self, module_name: str) -> SimpleNamespace:
        if module_name not in artifacts.list_kernel_modules():
            raise AttributeError(f"there is no kernel module {module_name!r}")
        with _lock:
            if module_name not in vars(self):
                setattr(self, module_name, self._load_module(module_name))
        return vars(self)[module_name]

    def _load_module(self, module_name: str) -> SimpleNamespace:
        object_path = self._find_object(module_name)
        interface = ModuleInterface.from_json(object_path.with_name(artifacts.INTERFACE_FILE_NAME).read_text())
        builder = binding.JITLibraryBuilder().add_object_file(str(object_path)).add_current_process()
        builder.import_symbol(ERROR_SYMBOL, ctypes.addressof(_error))
        for dependency in interface.dependencies:
            getattr(self, dependency)
            builder.add_jit_library(dependency)
        symbols = [f"{function_type.symbol}_{self.target.name}" for function_type in interface.functions]
        for symbol in symbols:
            builder.export_symbol(symbol)
        library = builder.link(self._linker, module_name)
        self._libraries.append(library)

        members: dict[str, object] = dict(interface.constants)
        for struct_type in interface.structs:
            members[struct_type.name] = partial(StructValue, get_layout(struct_type))
        for function_type, symbol in zip(interface.functions, symbols, strict=True):
            error = _error if self.check_bounds else None
            members[function_type.arguments.name] = bind_function(function_type, library[symbol], error)
        return SimpleNamespace(**members)

    def _find_object(self, module_name: str) -> Path:
        """Return the object file of `module_name`, compiling it if the sources changed since the package was built."""
        file_name = f"{self.target.name}.o"
        path = artifacts.PACKAGED_DIRECTORY / module_name / file_name
        if not self.check_bounds and artifacts.has_packaged_objects() and path.exists():
            return path
        path = artifacts.get_cache_directory(module_name, self.check_bounds) / file_name
        if path.exists():
            return path
        if importlib.util.find_spec("numba") is None:
            raise BackendError(f"kernel module {module_name!r} is not compiled: reinstall rfmatch, or install numba")
        logger.info("compiling kernel module %s for %s", module_name, self.target.name)
        command = [sys.executable, str(artifacts.COMPILER_DIRECTORY), module_name, "--target", self.target.name]
        if self.check_bounds:
            command.append("--check-bounds")
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode != 0 or not path.exists():
            raise BackendError(f"cannot compile kernel module {module_name!r}:\n{process.stderr}")
        return path


def load_core(target: str | None = None, check_bounds: bool | None = None) -> Core:
    """Return the CPU core, which is loaded once per process for each combination of arguments.

    Args:
        target: The name of a target. The default is $RFMATCH_CPU_TARGET, or else the fastest for this processor.
        check_bounds: Load slower code in which an index out of bounds raises IndexError. It is compiled on demand,
            which needs Numba. The default is whether $RFMATCH_CHECK_BOUNDS is 1.

    Raises:
        BackendError: This processor cannot run `target`, or the platform is not supported.
    """
    targets = {each.name: each for each in list_supported_targets()}
    if not targets:
        raise BackendError(f"the CPU core needs Linux on x86_64 or aarch64, got {sys.platform} on {platform.machine()}")
    name = target or os.environ.get("RFMATCH_CPU_TARGET") or next(iter(targets))
    if name not in targets:
        raise BackendError(f"CPU target must be one of {', '.join(targets)} on this processor, got {name!r}")
    if check_bounds is None:
        check_bounds = os.environ.get("RFMATCH_CHECK_BOUNDS") == "1"
    with _lock:
        return _create_core(targets[name], check_bounds)


def allocate_aligned(byte_count: int) -> np.ndarray:
    """Return an uninitialized uint8 array of `byte_count` bytes that starts at a cache line."""
    buffer = np.empty(byte_count + ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % ALIGNMENT_BYTES
    return buffer[offset : offset + byte_count]


_create_core = cache(Core)
