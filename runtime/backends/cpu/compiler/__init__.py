"""The ahead-of-time compiler of the CPU core, and the language in which `kernels/` is written.

A kernel is Python that Numba compiles. It neither allocates nor raises, so its object file needs only libc and libm,
and both Python (through `loader`) and C++ call it. A kernel module is a file in `kernels/`, or a package there whose
files share one object file and one namespace. `python -m runtime.backends.cpu.compiler --help` shows the command.
"""

from runtime.backends.cpu.compiler.declarations import (
    Array,
    MutableArray,
    emit_per_target,
    entry_point,
    inline_kernel,
    kernel,
    struct,
)
from runtime.backends.cpu.compiler.memory import Arena, allocate, allocate_stack, reinterpret

__all__ = [
    "Arena",
    "Array",
    "MutableArray",
    "allocate",
    "allocate_stack",
    "emit_per_target",
    "entry_point",
    "inline_kernel",
    "kernel",
    "reinterpret",
    "struct",
]
