"""The decorators and annotations with which a kernel module declares its functions and structs."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

from runtime.backends.cpu.abi import ArrayType, Dimension, FunctionType, StructType, ValueType
from runtime.backends.cpu.compiler import values
from runtime.backends.cpu.targets import TARGETS, Target

KERNELS_PACKAGE = "runtime.backends.cpu.kernels"
TARGET_INDEX_SYMBOL = "rfmatch_target_index"  # an index into TARGETS, which becomes a constant before optimization
ENTRY_POINTS: list[FunctionType] = []  # of every kernel module imported so far
_NUMBA_OPTIONS = {
    "error_model": "numpy",  # division by zero does not raise
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},  # NaN and infinity keep their meaning
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,  # no allocation and no reference counting
}


def Array(dtype: type, *dimensions: Dimension) -> ArrayType:
    """Annotate a C-contiguous input array of `dtype`, with one of `dimensions` per axis.

    A dimension is a fixed size, None for any size, or a name. The bindings check that the sizes with one name agree
    within a struct or a signature.
    """
    return ArrayType(np.dtype(dtype).name, dimensions, is_mutable=False)


def MutableArray(dtype: type, *dimensions: Dimension) -> ArrayType:
    """Annotate an `Array` that the kernel writes to."""
    return ArrayType(np.dtype(dtype).name, dimensions, is_mutable=True)


def kernel(function: Callable | None = None, /, **options: Any) -> Any:
    """Decorate a function that kernels call. It is compiled into each module that uses it. `options` go to Numba."""
    decorator = njit(**_NUMBA_OPTIONS | options)
    return decorator if function is None else decorator(function)


inline_kernel = partial(kernel, forceinline=True)


def struct(cls: type) -> Any:
    """Decorate a class of annotated fields, making it an immutable C struct that kernels, Python and C++ construct."""
    struct_type = _declare_struct(cls, inspect.get_annotations(cls))
    constructor = _create_intrinsic(struct_type, values.Struct(struct_type), lambda context, builder, value: value)
    constructor.declaration = struct_type
    return constructor


def entry_point(function: Callable | None = None, /, **options: Any) -> Any:
    """Decorate an annotated function that returns None or a scalar, exporting it to Python, C++ and other modules.

    A kernel that calls it calls its symbol, so its body is compiled only in its own module. `options` go to Numba.
    """
    if function is None:
        return partial(entry_point, **options)
    annotations = inspect.get_annotations(function)
    parameters = {name: annotations.get(name) for name in inspect.signature(function).parameters}
    result = annotations.get("return") and np.dtype(annotations["return"]).name
    function_type = FunctionType(_declare_struct(function, parameters), result)
    ENTRY_POINTS.append(function_type)

    def emit_call(context: Any, builder: ir.IRBuilder, arguments: ir.Value) -> ir.Value:
        pointer = cgutils.alloca_once_value(builder, arguments)
        value = builder.call(declare_c_function(builder.module, function_type), [pointer])
        return values.convert_from_c(context, builder, result, value) if result else context.get_dummy_value()

    result_type = values.get_numba_type(result) if result else types.none
    caller = _create_intrinsic(function_type.arguments, result_type, emit_call)
    caller.declaration = function_type
    caller.dispatcher = kernel(function, **options)
    return caller


def declare_c_function(module: ir.Module, function_type: FunctionType) -> ir.Function:
    """Return the declaration of the entry point `function_type` in the LLVM `module`."""
    result_type = values.get_llvm_type(function_type.result) if function_type.result else ir.VoidType()
    llvm_type = ir.FunctionType(result_type, [values.get_llvm_type(function_type.arguments).as_pointer()])
    return cgutils.get_or_insert_function(module, llvm_type, function_type.symbol)


def emit_per_target(builder: ir.IRBuilder, emit: Callable[[Target], ir.Value | None]) -> ir.Value | None:
    """Emit the code of an intrinsic once for each target, and return the value of the one that is compiled.

    Each call of `emit` appends to its own branch of a switch on the target, so Numba runs once for all targets.
    """
    target_index = builder.module.globals.get(TARGET_INDEX_SYMBOL)
    if target_index is None:
        target_index = ir.GlobalVariable(builder.module, values.I64, TARGET_INDEX_SYMBOL)
    blocks = [builder.append_basic_block(target.name) for target in TARGETS]
    end_block = builder.append_basic_block("end_target")
    switch = builder.switch(builder.load(target_index), blocks[0])
    results = []
    for index, (target, block) in enumerate(zip(TARGETS, blocks, strict=True)):
        switch.add_case(index, block)
        builder.position_at_end(block)
        result = emit(target)
        results.append((result, builder.block))
        builder.branch(end_block)
    builder.position_at_end(end_block)
    if result is None:
        return None
    merged = builder.phi(result.type)
    for result, block in results:
        merged.add_incoming(result, block)
    return merged


def _declare_struct(owner: Any, annotations: dict[str, Any]) -> StructType:
    """Return the struct of the fields of the class `owner`, or of the parameters of the function `owner`."""
    fields: list[tuple[str, ValueType]] = []
    for name, annotation in annotations.items():
        value_type = getattr(annotation, "declaration", annotation)
        if isinstance(value_type, (ArrayType, StructType)):
            fields.append((name, value_type))
        elif isinstance(value_type, type):
            fields.append((name, np.dtype(value_type).name))
        else:
            raise TypeError(f"{owner.__name__}: {name} must be a scalar type, an array or a struct, got {annotation!r}")
    module_name = owner.__module__.removeprefix(f"{KERNELS_PACKAGE}.").partition(".")[0]
    return StructType(module_name, owner.__name__, tuple(fields))


def _create_intrinsic(struct_type: StructType, result_type: Any, emit_result: Callable[..., ir.Value]) -> Any:
    """Return a Numba intrinsic that packs its arguments as `struct_type` and passes the struct to `emit_result`."""
    names = ["typing_context", *(name for name, _ in struct_type.fields)]
    signature = inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])

    def generate(context: Any, builder: ir.IRBuilder, call_signature: Any, arguments: list[ir.Value]) -> ir.Value:
        fields = zip(struct_type.fields, call_signature.args, arguments, strict=True)
        members = [values.convert_to_c(context, builder, field[1], *argument) for field, *argument in fields]
        return emit_result(context, builder, cgutils.make_anonymous_struct(builder, members))

    def resolve_types(*args: Any, **kwargs: Any) -> Any:
        _, *argument_types = signature.bind(*args, **kwargs).args
        for (name, value_type), argument_type in zip(struct_type.fields, argument_types, strict=True):
            if not values.is_assignable(value_type, argument_type):
                expected = values.get_numba_type(value_type)
                raise TypingError(f"{struct_type.name}: {name} must be {expected}, got {argument_type}")
        return result_type(*argument_types), generate

    resolve_types.__signature__ = signature  # type: ignore[attr-defined]
    resolve_types.__name__ = struct_type.name
    return intrinsic(resolve_types)
