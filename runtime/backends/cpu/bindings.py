"""Python bindings of a kernel module's structs and entry points. Kernels check no bounds, so these validate."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from runtime.backends.cpu.abi import ArrayType, FunctionType, StructType, ValueType


class StructValue:
    """An immutable C struct. Its fields are attributes, which keep the arrays that it points to alive."""

    def __init__(self, layout: "StructLayout", /, *args: Any, **kwargs: Any) -> None:
        values = layout.bind_arguments(args, kwargs)
        vars(self).update(zip(layout.field_names, values, strict=True), _layout=layout, _data=layout.pack(values))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self._layout.name} has no field {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{self._layout.name} is immutable: cannot set {name!r}")

    def __reduce__(self) -> Any:
        raise TypeError(f"{self._layout.name} holds memory addresses, and cannot be copied or pickled")


class StructLayout:
    """Validates the field values of `struct_type`, and packs them as a C compiler would."""

    def __init__(self, struct_type: StructType) -> None:
        self.name = f"{struct_type.module}.{struct_type.name}"
        self.field_names = tuple(name for name, _ in struct_type.fields)
        self._appenders = [self._create_appender(name, value_type) for name, value_type in struct_type.fields]
        field_formats = [_get_format(value_type) for _, value_type in struct_type.fields]
        self.alignment_format = max((alignment for _, alignment in field_formats), key=struct.calcsize, default="b")
        self.packer = struct.Struct("".join(codes for codes, _ in field_formats) + f"0{self.alignment_format}")

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Return one value per field from positional and keyword arguments, or raise TypeError."""
        keyword_names = self.field_names[len(args) :]
        if len(args) + len(kwargs) != len(self.field_names) or not all(name in kwargs for name in keyword_names):
            raise TypeError(
                f"{self.name} takes ({', '.join(self.field_names)}), "
                f"got {len(args)} positional arguments and the keywords {list(kwargs)}"
            )
        return (*args, *[kwargs[name] for name in keyword_names])

    def pack(self, values: tuple[Any, ...]) -> bytes:
        """Return the bytes of the C struct with the field `values`, or raise TypeError or ValueError."""
        items: list[Any] = []
        sizes: dict[str, int] = {}
        for append, value in zip(self._appenders, values, strict=True):
            append(value, items, sizes)
        return self.packer.pack(*items)

    def _create_appender(self, field_name: str, value_type: ValueType) -> Callable[[Any, list, dict], None]:
        label = f"{self.name}: {field_name}"
        if isinstance(value_type, ArrayType):
            return _create_array_appender(label, value_type)
        if isinstance(value_type, StructType):
            return _create_struct_appender(label, get_layout(value_type))
        return _create_scalar_appender(label, value_type)


@cache
def get_layout(struct_type: StructType) -> StructLayout:
    """Return the one layout of `struct_type`."""
    return StructLayout(struct_type)


def bind_function(function_type: FunctionType, address: int, error: ctypes.c_char_p | None) -> Callable[..., Any]:
    """Return a Python function that validates its arguments and calls the machine code at `address` without the GIL.

    Args:
        function_type: The entry point's declaration.
        address: The address of its C function.
        error: The variable in which bounds-checked code reports a fault, which becomes an IndexError; or None.
    """
    layout = get_layout(function_type.arguments)
    result_type = function_type.result and np.ctypeslib.as_ctypes_type(np.dtype(function_type.result))
    native_function = ctypes.CFUNCTYPE(result_type or None, ctypes.c_char_p)(address)

    def call(*args: Any, **kwargs: Any) -> Any:
        values = layout.bind_arguments(args, kwargs)
        result = native_function(layout.pack(values))
        if error is not None and error.value:
            message = error.value.decode()
            error.value = None
            raise IndexError(f"{layout.name}: {message}")
        return result

    return call


def _get_format(value_type: ValueType) -> tuple[str, str]:
    """Return the `struct` format of `value_type`, and the format of a scalar with the same alignment."""
    if isinstance(value_type, ArrayType):
        return f"P{len(value_type.dimensions)}q", "q"
    if isinstance(value_type, StructType):
        layout = get_layout(value_type)
        return f"0{layout.alignment_format}{layout.packer.size}s", layout.alignment_format
    return np.dtype(value_type).char, np.dtype(value_type).char


def _create_array_appender(label: str, array_type: ArrayType) -> Callable[[Any, list, dict], None]:
    dtype = np.dtype(array_type.dtype)
    dimensions = array_type.dimensions
    constraints = [(axis, dimension) for axis, dimension in enumerate(dimensions) if dimension is not None]

    def append(value: Any, items: list, sizes: dict) -> None:
        if not isinstance(value, np.ndarray) or value.dtype != dtype:
            raise TypeError(f"{label} must be an array of {dtype}, got {getattr(value, 'dtype', type(value))}")
        shape = value.shape
        if len(shape) != len(dimensions):
            raise ValueError(f"{label} must have shape {dimensions}, got {shape}")
        for axis, dimension in constraints:
            expected = dimension if isinstance(dimension, int) else sizes.setdefault(dimension, shape[axis])
            if shape[axis] != expected:
                raise ValueError(f"{label} must have shape {dimensions} with {sizes}, got {shape}")
        flags = value.flags
        if not (flags.c_contiguous and flags.aligned):
            raise ValueError(f"{label} must be C-contiguous and aligned, got strides {value.strides}")
        if array_type.is_mutable and not flags.writeable:
            raise ValueError(f"{label} must be writable")
        items.append(value.ctypes.data)
        items.extend(shape)

    return append


def _create_struct_appender(label: str, layout: StructLayout) -> Callable[[Any, list, dict], None]:
    def append(value: Any, items: list, sizes: dict) -> None:
        if not isinstance(value, StructValue) or value._layout is not layout:
            raise TypeError(f"{label} must be a {layout.name}, got {type(value).__name__}")
        items.append(value._data)

    return append


def _create_scalar_appender(label: str, dtype_name: str) -> Callable[[Any, list, dict], None]:
    pack = struct.Struct(np.dtype(dtype_name).char).pack

    def append(value: Any, items: list, sizes: dict) -> None:
        try:
            pack(value)
        except struct.error as error:
            raise TypeError(f"{label} must be a scalar of {dtype_name}, got {value!r}") from error
        items.append(value)

    return append
