"""Checks that the real bindings in a directory have each TensorRT name that the runners use. It needs no GPU.

pip install --no-deps --target DIRECTORY tensorrt-cu12-bindings==10.3.0
python tests/runtime/backends/gpu/tensorrt_names.py DIRECTORY
"""

import ast
import ctypes
import re
import subprocess
import sys
import tempfile
from functools import reduce
from importlib import import_module
from pathlib import Path

RUNNER_DIRECTORY = Path(__file__).parents[4] / "runtime/backends/gpu/runners"
SOURCE_PATHS = [RUNNER_DIRECTORY / "engine_builder.py", RUNNER_DIRECTORY / "tensorrt.py"]
# The classes of the variables that hold TensorRT's objects. Those for TensorRT-RTX alone start with `rtx`.
CLASS_NAMES = {
    "trt": None,
    "builder": "Builder",
    "parser": "OnnxParser",
    "builder_config": "IBuilderConfig",
    "optimization_profile": "IOptimizationProfile",
    "timing_cache": "ITimingCache",
    "context": "IExecutionContext",
    "self._runtime": "Runtime",
    "self._engine": "ICudaEngine",
}


def import_bindings(directory):
    """The bindings import once empty libraries define the few C symbols that they link to."""
    [module_path] = Path(directory).glob("tensorrt_bindings/tensorrt*.so")
    symbols = subprocess.check_output(["nm", "-Du", module_path], text=True)
    names = re.findall(r" U (\w*(?:_INTERNAL|[iI]nfer|Registry|Onnx|Plugin|Logger)\w*)$", symbols, re.MULTILINE)
    source = "".join(f"long {name}(void) {{ return 0; }}\n" for name in names)
    with tempfile.TemporaryDirectory() as stub_directory:
        for library in re.findall(r"\[(libnv.*)\]", subprocess.check_output(["readelf", "-d", module_path], text=True)):
            command = [
                "gcc",
                "-shared",
                "-fPIC",
                "-xc",
                "-",
                f"-Wl,-soname,{library}",
                "-o",
                f"{stub_directory}/{library}",
            ]
            subprocess.run(command, input=source, text=True, check=True)
            ctypes.CDLL(f"{stub_directory}/{library}", ctypes.RTLD_GLOBAL)
    sys.path.insert(0, directory)
    return import_module("tensorrt_bindings")


def check_names(trt):
    used_names = {
        ast.unparse(node)
        for path in SOURCE_PATHS
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
    }
    name_count = 0
    for variable, class_name in CLASS_NAMES.items():
        chains = [
            name.removeprefix(f"{variable}.") for name in used_names if re.fullmatch(rf"{variable}(\.\w+)+", name)
        ]
        assert chains, f"the source no longer has the variable {variable}"
        for chain in chains:
            reduce(getattr, chain.split("."), getattr(trt, class_name) if class_name else trt)
        name_count += len(chains)
    print(f"TensorRT {trt.__version__} has all {name_count} names")


if __name__ == "__main__":
    check_names(import_bindings(sys.argv[1]))
