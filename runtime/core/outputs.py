"""Validation of output paths before any work starts."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from runtime.core.atomic import PathLike, is_stream
from runtime.errors import InputError

REPORT_SUFFIXES = (".csv", ".json", ".pdf", ".svg")  # no command reads these from a directory


def validate_outputs(outputs: Mapping[str, PathLike | None], inputs: Iterable[PathLike | None] = ()) -> None:
    """Check that each output file is writable, and is neither an input nor another output. Links are followed.

    Args:
        outputs: The path of each output by its option's name, such as "--out". None is skipped.
        inputs: The files that are read. A directory stands for the files under it, except reports. None is skipped.

    Raises:
        InputError: names the option and the cause.
    """
    options_by_identity: dict[object, str] = {}
    conflicting_identities = {}
    for option, path in outputs.items():
        if path is None or os.path.realpath(path) == os.devnull:
            continue
        identity = _get_identity(path)
        if identity in options_by_identity:
            raise InputError(f"{options_by_identity[identity]} and {option} both name {path}")
        options_by_identity[identity] = option
        if os.path.isfile(path):
            target = Path(os.path.realpath(path))
            directories = () if target.suffix.lower() in REPORT_SUFFIXES else target.parents
            conflicting_identities[option] = {identity, *map(_get_identity, directories)}
        if not is_stream(path):
            _validate_writable(option, Path(path))
    for input_path in filter(None, inputs if conflicting_identities else ()):
        input_identity = _get_identity(input_path)
        for option, identities in conflicting_identities.items():
            if input_identity in identities:
                raise InputError(f"{option} {outputs[option]} would overwrite the input {input_path}")


def validate_free_space(path: Path, byte_count: int) -> None:
    """Raise an `OSError` unless the file `path` can grow by `byte_count`, for writers that crash on a full disk."""
    if hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=path.parent) as file:
            os.posix_fallocate(file.fileno(), path.stat().st_size if path.exists() else 0, byte_count)


def _get_identity(path: PathLike) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _validate_writable(option: str, path: Path) -> None:
    target = Path(os.path.realpath(path))
    ancestor = next(parent for parent in (*target.parents, target) if os.path.exists(parent))
    if os.path.isdir(target):
        reason = "it is a directory"
    elif not ancestor.is_dir():
        reason = f"{ancestor} is not a directory"
    elif not os.access(ancestor, os.W_OK | os.X_OK):
        reason = f"{ancestor} is not writable"
    elif target.exists() and not os.access(target, os.W_OK):
        reason = "it is read-only"
    else:
        return
    raise InputError(f"cannot write {option} {path}: {reason}")
