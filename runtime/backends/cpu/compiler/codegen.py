"""Optimizes a kernel module's LLVM IR for one target, and checks what the object file needs from its host."""

import struct

from llvmlite import binding

from runtime.backends.cpu.abi import ModuleInterface
from runtime.backends.cpu.targets import TARGETS, Target

_LIBM_FUNCTIONS = (
    "acos asin atan atan2 cbrt ceil cos cosh erf exp exp2 exp10 expm1 floor fma fmax fmin fmod hypot ldexp log log10 "
    "log1p log2 nearbyint pow rint round sin sincos sinh sqrt tan tanh trunc"
)
_LIBC_FUNCTIONS = (
    "memcpy memmove memset getpid pthread_create pthread_join sem_init sem_post sem_trywait sem_wait sched_yield "
    "_GLOBAL_OFFSET_TABLE_"
)
ALLOWED_SYMBOLS = {
    *_LIBC_FUNCTIONS.split(),
    *(name + suffix for name in _LIBM_FUNCTIONS.split() for suffix in ("", "f")),
}
_ELF_SYMBOL = struct.Struct("<IBBHQQ")  # name offset, info, other, section index, value, size


class UndefinedSymbolError(Exception):
    """A kernel allocates, raises, or calls a function outside ALLOWED_SYMBOLS."""


def optimize_module(
    bitcode: bytes, interface: ModuleInterface, target: Target, speed_level: int
) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    """Return the module in `bitcode` optimized for `target`, and the machine that generates its code.

    The entry points get the suffix `_TARGET`, so that C++ links every target into one library.
    """
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = f"{target.architecture}-unknown-linux-gnu"
    machine = binding.Target.from_triple(triple).create_target_machine(
        target.cpu, target.features, opt=speed_level, reloc="pic", codemodel="small"
    )
    module = binding.parse_bitcode(bitcode)
    target_module = binding.parse_assembly(f"@rfmatch_target_index = constant i64 {TARGETS.index(target)}")
    for each in (module, target_module):
        each.triple = triple
        each.data_layout = str(machine.target_data)
    module.link_in(target_module)

    exported_symbols = {function.symbol for function in interface.functions}
    for value in [*module.functions, *module.global_variables]:
        if value.name in exported_symbols or (value.is_declaration and _is_entry_point(value.name, interface)):
            value.name = f"{value.name}_{target.name}"
        elif not value.is_declaration:
            value.linkage = "internal"

    options = binding.create_pipeline_tuning_options(speed_level)
    options.loop_vectorization = speed_level > 1
    options.slp_vectorization = speed_level > 1
    pass_builder = binding.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return module, machine


def check_undefined_symbols(object_code: bytes, interface: ModuleInterface) -> None:
    """Raise UndefinedSymbolError if `object_code` needs anything but ALLOWED_SYMBOLS and other entry points."""
    object_file = binding.ObjectFileRef.from_data(object_code)
    sections = {}
    for section in object_file.sections():
        if section.name() in (b".symtab", b".strtab"):
            sections[section.name()] = section.data()
    forbidden_names = []
    for name_offset, _, _, section_index, _, _ in _ELF_SYMBOL.iter_unpack(sections.get(b".symtab", b"")):
        name = sections[b".strtab"][name_offset:].partition(b"\0")[0].decode()
        if name and section_index == 0 and name not in ALLOWED_SYMBOLS and not _is_entry_point(name, interface):
            forbidden_names.append(name)
    if forbidden_names:
        raise UndefinedSymbolError(f"a kernel must not allocate, raise or call outside libm: {forbidden_names}")


def _is_entry_point(symbol: str, interface: ModuleInterface) -> bool:
    return symbol.startswith(tuple(f"rfmatch_{module_name}_" for module_name in interface.dependencies))
