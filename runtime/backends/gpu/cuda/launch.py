"""Kernel signatures, and launches that are checked against them.

A kernel's one declaration is its `KERNEL name(...)` line in the CUDA source. This module parses it, and the structs
and integer constants that the host shares with the kernels, so that Python repeats none of them.
"""

import ctypes
import math
import operator
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from runtime.backends.gpu.cuda.compiler import read_kernel_source
from runtime.backends.gpu.cuda.driver import call_driver, get_device
from runtime.backends.gpu.cuda.memory import DeviceTensor

SCALAR_TYPES: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "uint8": ctypes.c_uint8,
    "int": ctypes.c_int32,
    "unsigned": ctypes.c_uint32,
    "int64": ctypes.c_int64,
    "uint64": ctypes.c_uint64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}
BLOCK_SIZE_1D = 128
DECLARATION_PATTERN = re.compile(r"(?:const )?(\w+)(\*)?(?: __restrict__)? (\w+)")


class LaunchConfig(NamedTuple):
    """The number of blocks, and of threads per block, along x and optionally y and z."""

    grid: tuple[int, ...]
    block: tuple[int, ...]

    @classmethod
    def single_block(cls) -> "LaunchConfig":
        """Return the configuration of a kernel that runs as one block."""
        return cls((1,), (get_constant("SINGLE_BLOCK_SIZE"),))

    @classmethod
    def thread_per_item(cls, item_count: int) -> "LaunchConfig":
        """Return a 1D configuration with at least `item_count` threads."""
        return cls((math.ceil(item_count / BLOCK_SIZE_1D),), (BLOCK_SIZE_1D,))

    @classmethod
    def warp_per_item(cls, item_count: int, block_constant: str = "WARPS_PER_BLOCK") -> "LaunchConfig":
        """Return a configuration with at least `item_count` warps. `block_constant` names the warps per block."""
        warp_count = get_constant(block_constant)
        return cls((math.ceil(item_count / warp_count),), (get_constant("WARP_SIZE"), warp_count))

    @classmethod
    def thread_per_pixel(cls, shape: tuple[int, ...]) -> "LaunchConfig":
        """Return a 2D configuration that covers an image of this (height, width)."""
        block = (get_constant("BLOCK_WIDTH"), get_constant("BLOCK_HEIGHT"))
        return cls((math.ceil(shape[1] / block[0]), math.ceil(shape[0] / block[1])), block)

    @classmethod
    def thread_per_pyramid_pixel(cls, shapes: Sequence[tuple[int, ...]]) -> "LaunchConfig":
        """Return the configuration of a kernel that calls `get_block_tile`, for levels of these `shapes`."""
        configs = [cls.thread_per_pixel(shape) for shape in shapes]
        return cls((sum(math.prod(config.grid) for config in configs),), configs[0].block)


class Declaration(NamedTuple):
    """A parameter of a kernel, or a field of a struct."""

    name: str
    c_type: Any  # of the value itself
    pointee_dtype: np.dtype | None  # None unless it is a pointer

    def convert(self, value: Any) -> Any:
        """Return `value` as an instance of `c_type`. A pointer takes a `DeviceTensor` of its type, or None.

        Raises:
            TypeError: `value` does not have the declared type, or is outside its range.
        """
        if self.pointee_dtype is not None:
            if value is None:
                return ctypes.c_void_p()
            if isinstance(value, DeviceTensor) and value.dtype == self.pointee_dtype:
                return ctypes.c_void_p(value.address)
            actual = value.dtype if isinstance(value, DeviceTensor) else type(value).__name__
            raise TypeError(f"{self.name} must be a DeviceTensor of {self.pointee_dtype}, got {actual}")
        if isinstance(value, self.c_type):
            return value
        if self.c_type in (ctypes.c_float, ctypes.c_double):
            if isinstance(value, float | int | np.number):
                return self.c_type(float(value))
        elif isinstance(value, int | np.integer) and not issubclass(self.c_type, ctypes.Structure):
            converted = self.c_type(operator.index(value))
            if converted.value == value:
                return converted
        raise TypeError(f"{self.name} must be a {self.c_type.__name__}, got {value!r}")


@cache
def get_constant(name: str) -> int:
    """Return the value of `constexpr int name` in the CUDA source."""
    return int(_search_source(rf"constexpr int {name} = (\d+);"))


@cache
def get_signature(kernel_name: str) -> tuple[Declaration, ...]:
    """Return the parameters of a kernel, in order."""
    return _parse_declarations(_search_source(rf"KERNEL {kernel_name}\((.*?)\)"))


@cache
def get_struct_fields(struct_name: str) -> tuple[Declaration, ...]:
    """Return the fields of a struct of the CUDA source, in order."""
    return _parse_declarations(_search_source(rf"struct {struct_name} {{(.*?)}};"))


@cache
def get_c_type(type_name: str) -> Any:
    """Return the ctypes type of a scalar or a struct of the CUDA source."""
    if type_name in SCALAR_TYPES:
        return SCALAR_TYPES[type_name]
    fields = [(field.name, field.c_type) for field in get_struct_fields(type_name)]
    return type(type_name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


@cache
def get_dtype(type_name: str) -> np.dtype:
    """Return the NumPy type of a scalar or a struct of the CUDA source."""
    return np.dtype(get_c_type(type_name))


def create_struct(struct_name: str, **fields: Any) -> Any:
    """Return a struct of the CUDA source, to pass by value.

    Raises:
        TypeError: `fields` differs from the declaration in a name or a type.
    """
    return get_c_type(struct_name)(*_convert_arguments(struct_name, get_struct_fields(struct_name), fields))


def launch_kernel(stream_handle: Any, kernel_name: str, config: LaunchConfig, arguments: Mapping[str, Any]) -> None:
    """Enqueue a kernel.

    Args:
        stream_handle: The stream.
        kernel_name: The name in the CUDA source.
        config: The grid and the block.
        arguments: The value of each parameter, by name.

    Raises:
        TypeError: `arguments` differs from the kernel's signature in a name or a type.
        BackendError: the driver rejected the launch.
    """
    values = _convert_arguments(kernel_name, get_signature(kernel_name), arguments)
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    dimensions = (*config.grid, 1, 1)[:3] + (*config.block, 1, 1)[:3]
    function = get_device().get_function(kernel_name)
    call_driver("cuLaunchKernel", function, *dimensions, 0, stream_handle, ctypes.addressof(pointers), 0)


def _convert_arguments(owner_name: str, declarations: tuple[Declaration, ...], values: Mapping[str, Any]) -> list[Any]:
    try:
        if len(values) == len(declarations):
            return [declaration.convert(values[declaration.name]) for declaration in declarations]
    except KeyError:
        pass
    except TypeError as error:
        raise TypeError(f"{owner_name}: {error}") from error
    expected = ", ".join(declaration.name for declaration in declarations)
    raise TypeError(f"{owner_name} takes ({expected}), got ({', '.join(values)})")


def _search_source(pattern: str) -> str:
    match = re.search(pattern, _read_normalized_source())
    if match is None:
        raise LookupError(f"the CUDA source has no match for {pattern!r}")
    return match[1]


@cache
def _read_normalized_source() -> str:
    return " ".join(re.sub(r"//.*", "", read_kernel_source()).split())


def _parse_declarations(text: str) -> tuple[Declaration, ...]:
    return tuple(_parse_declaration(item.strip()) for item in re.split("[,;]", text) if item.strip())


def _parse_declaration(text: str) -> Declaration:
    match = DECLARATION_PATTERN.fullmatch(text)
    if match is None:
        raise ValueError(f"cannot parse the CUDA declaration {text!r}: expected [const] TYPE[*] NAME")
    type_name, pointer, name = match.groups()
    if pointer:
        return Declaration(name, ctypes.c_void_p, get_dtype(type_name))
    return Declaration(name, get_c_type(type_name), None)
