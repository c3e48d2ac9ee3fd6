"""Where compiled kernel modules are stored: in the package if it was built, otherwise in a cache keyed by content."""

import ast
import hashlib
import os
from functools import cache
from pathlib import Path

CPU_DIRECTORY = Path(__file__).resolve().parent
SOURCE_ROOT = CPU_DIRECTORY.parents[2]
KERNELS_DIRECTORY = CPU_DIRECTORY / "kernels"
COMPILER_DIRECTORY = CPU_DIRECTORY / "compiler"
PACKAGED_DIRECTORY = CPU_DIRECTORY / "objects"
INTERFACE_FILE_NAME = "interface.json"
SOURCES_HASH_FILE_NAME = "sources.sha256"


def list_kernel_modules() -> list[str]:
    """Return the names of the kernel modules: the files and the packages in `kernels/`. Each becomes one object."""
    file_names = [path.stem for path in KERNELS_DIRECTORY.glob("[!_]*.py")]
    package_names = [path.parent.name for path in KERNELS_DIRECTORY.glob("*/__init__.py")]
    return sorted(file_names + package_names)


def list_source_files(module_name: str) -> list[Path]:
    """Return the source file of the kernel module `module_name`, or those of its package except `__init__.py`."""
    if (KERNELS_DIRECTORY / module_name / "__init__.py").exists():
        return sorted((KERNELS_DIRECTORY / module_name).glob("[!_]*.py"))
    return [KERNELS_DIRECTORY / f"{module_name}.py"]


def compute_sources_hash() -> str:
    """Return a hash of every file that can affect any kernel. It is cheap enough to compute at each start."""
    paths = [*KERNELS_DIRECTORY.rglob("*.py"), *COMPILER_DIRECTORY.glob("*.py")]
    paths += [CPU_DIRECTORY / name for name in ("abi.py", "artifacts.py", "targets.py")]
    paths.append(SOURCE_ROOT / "runtime/core/constants.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths) if path.exists())).hexdigest()


@cache
def has_packaged_objects() -> bool:
    """Return whether the package contains objects that were compiled from its present sources."""
    path = PACKAGED_DIRECTORY / SOURCES_HASH_FILE_NAME
    return path.exists() and path.read_text() == compute_sources_hash()


def get_cache_directory(module_name: str, check_bounds: bool) -> Path:
    """Return the cache directory of the kernel module `module_name`, which may not exist yet.

    Its name covers the code of the module, of the compiler, and of all that either imports from this package.
    """
    pending = [*list_source_files(module_name), COMPILER_DIRECTORY / "frontend.py", COMPILER_DIRECTORY / "codegen.py"]
    code_by_path: dict[Path, str] = {}
    while pending:
        path = pending.pop()
        if path not in code_by_path:
            code_by_path[path], imported_paths = _parse_source(path)
            pending += imported_paths
    code = "".join(code_by_path[path] for path in sorted(code_by_path))
    digest = hashlib.sha256(code.encode()).hexdigest()[:20]
    return get_cache_root() / f"{module_name}-{digest}{'-checked' if check_bounds else ''}"


def get_cache_root() -> Path:
    """Return $RFMATCH_KERNEL_CACHE, or by default `rfmatch/kernels` in the user's cache directory."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("RFMATCH_KERNEL_CACHE") or Path(user_cache, "rfmatch", "kernels"))


@cache
def _parse_source(path: Path) -> tuple[str, list[Path]]:
    """Return the code of `path` without docstrings, comment lines and blank lines, and the files that it imports."""
    text = path.read_text(encoding="utf-8")
    lines = text.splitlines()
    imported_names = []
    for node in ast.walk(ast.parse(text, path)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            for index in range(node.lineno - 1, node.end_lineno or node.lineno):
                lines[index] = ""
        elif isinstance(node, ast.Import):
            imported_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported_names += [node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names)]
    code = "\n".join(line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    paths = [SOURCE_ROOT / f"{name.replace('.', '/')}.py" for name in imported_names if name.startswith("runtime.")]
    return code, [each for each in paths if each.exists()]
