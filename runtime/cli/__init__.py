"""Find corresponding points in images and video."""

import argparse
import sys
import warnings
from importlib import import_module

import cv2

import runtime
from runtime.cli.common import handle_cli_errors

COMMANDS = ("match", "track", "extract", "pairs", "colmap", "eval", "bench", "build", "doctor")


def create_parser(command_names: tuple[str, ...] = COMMANDS) -> argparse.ArgumentParser:
    """Return the parser of `rfmatch`, importing the module of each of `command_names`."""
    parser = argparse.ArgumentParser("rfmatch", description=__doc__)
    parser.add_argument("--version", action="version", version=runtime.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in command_names:
        module = import_module(f"runtime.cli.{name}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


@handle_cli_errors
def main(argv: list[str] | None = None) -> int | None:
    """Run `rfmatch` with `argv`, by default the process's arguments, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    command_names = (argv[0],) if argv and argv[0] in COMMANDS else COMMANDS
    arguments = create_parser(command_names).parse_args(argv)
    # Each error is reported once, as an exception.
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)
    warnings.filterwarnings("ignore", module="PIL")
    return arguments.run(arguments)
