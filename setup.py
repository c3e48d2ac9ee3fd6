"""The build steps that pyproject.toml cannot express: compiling the CPU core, and the platform tag of the wheel."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import setuptools

MIN_SETUPTOOLS_VERSION = 77
CPU_PACKAGE = Path("runtime/backends/cpu")

# pip 22.0 on Ubuntu 22.04 (JetPack 6) builds with the system's setuptools, which would ignore pyproject.toml and
# install an empty package named UNKNOWN.
if int(setuptools.__version__.partition(".")[0]) < MIN_SETUPTOOLS_VERSION:
    sys.exit(
        f"error: rfmatch needs setuptools {MIN_SETUPTOOLS_VERSION} or later, but this build uses "
        f"{setuptools.__version__}. Run 'python3 -m pip install --upgrade pip', then install again."
    )
if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
    sys.exit(f"error: rfmatch needs Linux on x86_64 or aarch64, got {sys.platform} on {platform.machine()}")

from setuptools.command.bdist_wheel import bdist_wheel  # noqa: E402
from setuptools.command.build_py import build_py  # noqa: E402


class BuildWithKernels(build_py):
    """Also compiles the kernels for every target of this architecture. It needs Numba, but no C compiler."""

    def run(self) -> None:
        if not self.editable_mode:  # files from an earlier build of another commit would end up in the wheel
            shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()
        output_directory = Path("." if self.editable_mode else self.build_lib, CPU_PACKAGE, "objects")
        options = ["--architecture", platform.machine(), "--output-directory", output_directory]
        subprocess.run([sys.executable, CPU_PACKAGE / "compiler", *options], check=True)


class PlatformWheel(bdist_wheel):
    """The objects depend on the architecture, but not on the version of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", f"linux_{platform.machine()}"


setuptools.setup(cmdclass={"build_py": BuildWithKernels, "bdist_wheel": PlatformWheel})
