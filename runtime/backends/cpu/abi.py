"""The C interface of a kernel module, from which its Python binding and its C++ declarations are generated.

An entry point is the C function `rfmatch_MODULE_NAME_TARGET(const Arguments*)`, where `Arguments` is a C struct of
its parameters. An array is `{void* data; int64_t shape[ndim];}` and is C-contiguous. Structs nest by value.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

ERROR_SYMBOL = "rfmatch_error"  # a `const char*` that bounds-checked code sets before it returns early
ALIGNMENT_BYTES = 64  # of workspaces and of the arrays inside them

Dimension = int | str | None  # a fixed size, a name whose uses must agree, or any size


@dataclass(frozen=True)
class ArrayType:
    """A C-contiguous array of the NumPy type named `dtype`."""

    dtype: str
    dimensions: tuple[Dimension, ...]
    is_mutable: bool


@dataclass(frozen=True)
class StructType:
    """A C struct that the kernel module `module` declares. A scalar field's type is the name of a NumPy type."""

    module: str
    name: str
    fields: tuple[tuple[str, "ValueType"], ...]


ValueType = str | ArrayType | StructType


@dataclass(frozen=True)
class FunctionType:
    """An entry point. `arguments` carries its name and parameters, and `result` is a scalar type or None."""

    arguments: StructType
    result: str | None

    @property
    def symbol(self) -> str:
        """The name of the C function, without the suffix of a target."""
        return f"rfmatch_{self.arguments.module}_{self.arguments.name}"


@dataclass(frozen=True)
class ModuleInterface:
    """What a kernel module exports, and the `dependencies`: the other modules whose entry points it calls."""

    constants: dict[str, int | float]
    structs: tuple[StructType, ...]
    functions: tuple[FunctionType, ...]
    dependencies: tuple[str, ...]

    def to_json(self) -> str:
        """Return the text that `from_json` parses. It is a build artifact, read only by the code that wrote it."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ModuleInterface":
        """Return the interface that `to_json` serialized as `text`."""
        values = json.loads(text)
        structs = tuple(_parse_struct(struct) for struct in values["structs"])
        functions = tuple(
            FunctionType(_parse_struct(each["arguments"]), each["result"]) for each in values["functions"]
        )
        return cls(values["constants"], structs, functions, tuple(values["dependencies"]))


def _parse_struct(values: dict[str, Any]) -> StructType:
    fields = tuple((name, _parse_type(value_type)) for name, value_type in values["fields"])
    return StructType(values["module"], values["name"], fields)


def _parse_type(values: str | dict[str, Any]) -> ValueType:
    if isinstance(values, str):
        return values
    if "fields" in values:
        return _parse_struct(values)
    return ArrayType(values["dtype"], tuple(values["dimensions"]), values["is_mutable"])
