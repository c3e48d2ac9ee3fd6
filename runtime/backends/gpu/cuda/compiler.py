"""Compiles the kernels with NVRTC."""

import logging
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from runtime.backends.gpu.file_cache import compute_cache_key, get_cache_directory, read_cache_file, write_cache_file
from runtime.core import constants
from runtime.errors import BackendError, InputError

KERNEL_DIRECTORY = Path(__file__).parents[1] / "kernels"

logger = logging.getLogger(__name__)


@cache
def read_kernel_source() -> str:
    """Return one translation unit: the `runtime.core.constants` that the kernels use, the headers and the .cu files."""
    paths = [*sorted(KERNEL_DIRECTORY.glob("*.cuh")), *sorted(KERNEL_DIRECTORY.glob("*.cu"))]
    source = "".join(f'#line 1 "{path.name}"\n{path.read_text()}' for path in paths)
    used_names = set(re.findall(r"\b[A-Z][A-Z0-9_]+\b", source))
    values = {name: value for name, value in vars(constants).items() if name in used_names}
    return "".join(_declare_constant(name, value) for name, value in values.items()) + source


def get_nvrtc_version() -> tuple[int, ...]:
    """Return NVRTC's major and minor version.

    Raises:
        BackendError: NVRTC cannot be loaded.
    """
    try:
        return _check_status(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise BackendError(
            'NVRTC cannot be loaded: install the CUDA toolkit, or run pip install "cuda-bindings[all]"'
        ) from error


def load_or_compile_kernels(compute_capability: int) -> bytes:
    """Return the cubin for a compute capability such as 87, from the cache directory if it is there.

    Raises:
        BackendError: NVRTC cannot be loaded, or does not support `compute_capability`.
    """
    key = compute_cache_key(read_kernel_source(), get_nvrtc_version(), compute_capability)
    path = get_cache_directory() / f"kernels-{key}.cubin"
    if cubin := read_cache_file(path):
        return cubin
    cubin, _ = compile_kernels(compute_capability)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_cache_file(path, cubin)
    except (OSError, InputError) as error:
        logger.info("the compiled kernels are not cached: %s", error)
    return cubin


def compile_kernels(compute_capability: int, *options: str) -> tuple[bytes, str]:
    """Return the cubin for a compute capability such as 87, and the compiler's log.

    Raises:
        BackendError: compilation failed.
    """
    flags = [flag.encode() for flag in (f"-arch=sm_{compute_capability}", "-std=c++17", *options)]
    [program] = _check_status(nvrtc.nvrtcCreateProgram(read_kernel_source().encode(), b"rfmatch.cu", 0, [], []))
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _read_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise BackendError(f"NVRTC cannot compile the kernels for sm_{compute_capability}: {' '.join(log.split())}")
        return _read_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        _check_status(nvrtc.nvrtcDestroyProgram(program))


def _declare_constant(name: str, value: float | tuple[float, ...]) -> str:
    if isinstance(value, tuple):
        return f"__device__ constexpr float {name}[] = {{{', '.join(f'{float(item)}f' for item in value)}}};\n"
    return f"constexpr int {name} = {value};\n" if isinstance(value, int) else f"constexpr float {name} = {value}f;\n"


def _read_output(program: Any, get_size: Callable[..., Any], get_content: Callable[..., Any]) -> bytes:
    [byte_count] = _check_status(get_size(program))
    content = bytearray(byte_count)
    _check_status(get_content(program, content))
    return bytes(content)


def _check_status(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise BackendError(f"NVRTC failed with {result[0].name}")
    return result[1:]
