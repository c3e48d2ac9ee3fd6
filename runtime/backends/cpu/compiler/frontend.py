"""Translates a kernel module to target-independent LLVM IR with Numba.

`configure_numba` changes Numba for the whole process, so this module runs only in the compiler's own process.
"""

import importlib
import numbers
import re
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import base, callconv, cgutils, codegen, config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from runtime.backends.cpu import artifacts
from runtime.backends.cpu.abi import ERROR_SYMBOL, FunctionType, ModuleInterface, StructType
from runtime.backends.cpu.compiler import declarations, memory, values  # noqa: F401 (the cache key follows imports)


class _IrLibrary(codegen.JITCodeLibrary):
    """Collects IR without optimizing it for the host or generating machine code, which Numba does per function."""

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout
        pass_builder = binding.create_pass_builder(self._codegen._tm, binding.create_pipeline_tuning_options(1))
        pass_manager = binding.create_new_module_pass_manager()
        pass_manager.add_sroa_pass()
        pass_manager.add_dead_code_elimination_pass()
        pass_manager.run(module, pass_builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


def configure_numba(check_bounds: bool) -> None:
    """Make Numba emit only IR, and replace its exceptions.

    With `check_bounds`, a raise stores its message in ERROR_SYMBOL and returns. Otherwise it calls an undefined
    symbol that names it, so the build fails unless the optimizer proves that it is unreachable. So does
    any use of an address in this process.
    """

    def emit_raise(
        convention: Any, builder: ir.IRBuilder, exc: Any, exc_args: Any = None, loc: Any = None, func_name: Any = None
    ) -> None:
        message = f"{getattr(exc, '__name__', exc)} in {builder.module.name}: {', '.join(map(str, exc_args or ()))}"
        if check_bounds:
            error = builder.module.globals.get(ERROR_SYMBOL)
            error = error or ir.GlobalVariable(builder.module, values.POINTER, ERROR_SYMBOL)
            builder.store(convention.context.insert_const_string(builder.module, message), error)
            convention._return_errcode_raw(builder, callconv.RETCODE_EXC)
        else:
            function_type = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, function_type, message), [])
            builder.unreachable()

    def emit_object_address(context: Any, builder: ir.IRBuilder, address: int, info: str) -> ir.Value:
        name = f"address of the Python object {info}"
        return builder.module.globals.get(name) or ir.GlobalVariable(builder.module, values.I8, name)

    base.BaseContext.add_dynamic_addr = emit_object_address
    config.BOUNDSCHECK = check_bounds
    callconv.CPUCallConv.return_user_exc = emit_raise
    codegen.JITCPUCodegen._library_class = _IrLibrary
    codegen.JITCPUCodegen.set_env = lambda *arguments: None


@global_compiler_lock
def translate_module(module_name: str) -> tuple[ModuleInterface, bytes]:
    """Return the interface and the LLVM bitcode of the kernel module `module_name`."""
    members = _import_members(module_name)
    library = cpu_target.target_context.codegen().create_library(module_name)
    constants: dict[str, int | float] = {}
    structs = []
    functions = []
    for name, member in members.items():
        declaration = getattr(member, "declaration", None)
        if isinstance(declaration, StructType) and (declaration.module, declaration.name) == (module_name, name):
            structs.append(declaration)
        elif isinstance(declaration, FunctionType) and declaration.symbol == f"rfmatch_{module_name}_{name}":
            functions.append(declaration)
            _define_c_function(library, declaration, member.dispatcher)
        elif declaration is None:
            constants[name] = int(member) if isinstance(member, numbers.Integral) else float(member)
    library.finalize()

    module = library._final_module
    called_symbols = {function.name for function in module.functions if function.is_declaration}
    dependencies = {each.arguments.module for each in declarations.ENTRY_POINTS if each.symbol in called_symbols}
    interface = ModuleInterface(constants, tuple(structs), tuple(functions), tuple(sorted(dependencies)))
    return interface, module.as_bitcode()


def _import_members(module_name: str) -> dict[str, Any]:
    """Return the structs, entry points and public numeric constants in the source files of `module_name`, by name.

    Raises:
        ValueError: Two files of a package, which is one namespace in Python and C++, give one name different values.
    """
    members: dict[str, Any] = {}
    for path in artifacts.list_source_files(module_name):
        parts = path.relative_to(artifacts.KERNELS_DIRECTORY).with_suffix("").parts
        for name, member in vars(importlib.import_module(".".join([declarations.KERNELS_PACKAGE, *parts]))).items():
            is_constant = re.fullmatch("[A-Z][A-Z0-9_]*", name) and isinstance(member, numbers.Real)
            is_declared = isinstance(getattr(member, "declaration", None), (StructType, FunctionType))
            if (is_constant or is_declared) and members.setdefault(name, member) != member:
                raise ValueError(f"kernel module {module_name!r} has a second definition of {name} in {path.name}")
    return members


def _define_c_function(library: _IrLibrary, function_type: FunctionType, dispatcher: Any) -> None:
    """Add to `library` the C function that unpacks the arguments of `function_type` and calls `dispatcher`."""
    field_types = [value_type for _, value_type in function_type.arguments.fields]
    result_type = values.get_numba_type(function_type.result) if function_type.result else types.none
    signature = result_type(*map(values.get_numba_type, field_types))
    compiled = dispatcher.get_compile_result(signature)
    context = compiled.target_context

    module = library.create_ir_module(function_type.symbol)
    function = declarations.declare_c_function(module, function_type)
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = []
    for index, value_type in enumerate(field_types):
        value = builder.load(cgutils.gep_inbounds(builder, function.args[0], 0, index))
        arguments.append(values.convert_from_c(context, builder, value_type, value))
    _, result = context.call_internal_no_propagate(builder, compiled.fndesc, signature, arguments)
    if function_type.result:
        builder.ret(values.convert_to_c(context, builder, function_type.result, result_type, result))
    else:
        builder.ret_void()
    library.add_ir_module(module)
    library.add_linking_library(compiled.library)
