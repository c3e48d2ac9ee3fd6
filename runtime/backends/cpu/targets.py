"""The instruction sets that the kernels are compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """One variant of the machine code.

    Attributes:
        name: The identifier in file names and in RFMATCH_CPU_TARGET.
        architecture: "x86_64" or "aarch64".
        instruction_set: The family of intrinsics: "portable", "avx2", "vnni" or "dotprod".
        cpu: LLVM's name of the baseline processor.
        features: LLVM's names of the extensions beyond `cpu`.
        required_flags: The flags of /proc/cpuinfo that a processor needs to run this code.
    """

    name: str
    architecture: str
    instruction_set: str
    cpu: str
    features: str
    required_flags: tuple[str, ...]


_AVX2_FLAGS = ("avx2", "fma", "bmi1", "bmi2", "f16c", "movbe", "abm")
_AVX512_FLAGS = (*_AVX2_FLAGS, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512_vnni")

# Fastest first within each architecture.
TARGETS = (
    Target("x86_64_avx512vnni", "x86_64", "vnni", "x86-64-v4", "+avx512vnni", _AVX512_FLAGS),
    Target("x86_64_avxvnni", "x86_64", "vnni", "x86-64-v3", "+avxvnni", (*_AVX2_FLAGS, "avx_vnni")),
    Target("x86_64_avx2", "x86_64", "avx2", "x86-64-v3", "", _AVX2_FLAGS),
    Target("x86_64_portable", "x86_64", "portable", "x86-64", "", ()),
    Target("aarch64_dotprod", "aarch64", "dotprod", "generic", "+neon,+dotprod", ("asimddp",)),
    Target("aarch64_portable", "aarch64", "portable", "generic", "+neon", ()),
)
