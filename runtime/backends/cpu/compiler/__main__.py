"""Compile kernel modules into the cache, which $RFMATCH_KERNEL_CACHE relocates."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType


def register_empty_packages() -> None:
    """Make the compiler importable without the `__init__` files above it, whose dependencies a build lacks."""
    source_root = Path(__file__).resolve().parents[4]
    for name in ("runtime", "runtime.core", "runtime.backends", "runtime.backends.cpu"):
        package = ModuleType(name)
        package.__path__ = [str(source_root.joinpath(*name.split(".")))]
        sys.modules.setdefault(name, package)


def is_writable(directory: Path) -> bool:
    """Create `directory` if possible, and return whether files can be created in it."""
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)


def main() -> None:
    """Run the command."""
    register_empty_packages()
    from runtime.backends.cpu import artifacts
    from runtime.backends.cpu.compiler import build, header
    from runtime.backends.cpu.host import list_supported_targets
    from runtime.backends.cpu.targets import TARGETS

    targets_by_name = {target.name: target for target in TARGETS}
    architectures = sorted({target.architecture for target in TARGETS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help="names of files or packages in kernels/ (default: all)")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--target", choices=targets_by_name, help="default: the fastest for this processor")
    selection.add_argument("--architecture", choices=architectures, help="compile every target of this architecture")
    parser.add_argument("--check-bounds", action="store_true", help="check every array index")
    parser.add_argument("--assembly", action="store_true", help="print the assembly of the first target")
    parser.add_argument("--output-directory", type=Path, help="copy the objects and their interfaces here")
    parser.add_argument("--header", type=Path, help="write the C++ declarations to this file")
    arguments = parser.parse_args()

    if arguments.architecture:
        targets = [target for target in TARGETS if target.architecture == arguments.architecture]
    else:
        targets = [targets_by_name.get(arguments.target) or list_supported_targets()[0]]
    module_names = arguments.modules or artifacts.list_kernel_modules()
    with ExitStack() as stack:
        if not is_writable(artifacts.get_cache_root()):
            os.environ["RFMATCH_KERNEL_CACHE"] = stack.enter_context(tempfile.TemporaryDirectory())
        directories = build.compile_modules(module_names, targets, arguments.check_bounds)
        if arguments.output_directory:
            build.copy_objects(directories, targets, arguments.output_directory)
        if arguments.header:
            interfaces = {name: build.read_interface(directory) for name, directory in directories.items()}
            arguments.header.write_text(header.generate_header(interfaces, targets))
        if arguments.assembly:
            print(*(build.generate_assembly(directory, targets[0]) for directory in directories.values()))


if __name__ == "__main__":
    main()
