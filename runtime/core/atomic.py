"""Atomic replacement of files and directories, and output to streams."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from runtime.errors import InputError

PathLike = str | os.PathLike[str]

STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
DESCRIPTOR_PATH = re.compile(r"(?:/dev|/proc/self)/fd/(\d+)")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, which replaces `path` if the block succeeds.

    Missing parent directories are created. A replaced file or directory keeps its permissions, and a symbolic link
    keeps pointing to it. If `path` is a stream, the complete file is copied to it.

    Raises:
        InputError: the block or the replacement raised an `OSError`.
    """
    with translate_write_errors(path):
        if is_stream(path):
            with tempfile.TemporaryDirectory() as directory:
                temporary_path = Path(directory, Path(path).name)
                yield temporary_path
                with temporary_path.open("rb") as source, open_stream(path) as stream:
                    shutil.copyfileobj(source, stream)
            return
        target = Path(os.path.realpath(path))
        # Writers select a format by the suffix, so the name's end is kept, within the file system's length limit.
        temporary_path = target.with_name(f".{os.urandom(4).hex()}.{target.name[-48:]}")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if target.is_file():  # the new content must never be more widely readable than the old
                temporary_path.touch(stat.S_IMODE(target.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
            yield temporary_path
            _replace_path(temporary_path, target)
        finally:
            if temporary_path.is_dir():
                shutil.rmtree(temporary_path)
            elif temporary_path.exists():
                temporary_path.unlink()


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Turn an `OSError` in the block into an `InputError` that names `path`. `BrokenPipeError` passes through."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(f"cannot write {path}: {reason}") from error


def is_stream(path: PathLike) -> bool:
    """Return whether `path` is a pipe, a device, or a name for an open file descriptor such as /dev/stdout."""
    return _get_descriptor(path) is not None or Path(path).is_char_device() or Path(path).is_fifo()


def open_stream(path: PathLike) -> BinaryIO:
    """Open the stream `path` for writing. A redirected descriptor keeps its file's content and its position."""
    descriptor = _get_descriptor(path)
    return open(path if descriptor is None else os.dup(descriptor), "wb")


def _get_descriptor(path: PathLike) -> int | None:
    absolute_path = os.path.abspath(path)
    match = DESCRIPTOR_PATH.fullmatch(absolute_path)
    return int(match[1]) if match else STANDARD_STREAMS.get(absolute_path)


def _replace_path(source: Path, target: Path) -> None:
    if target.exists() and source.is_dir() == target.is_dir():
        shutil.copymode(target, source)
    if source.is_dir() and target.is_dir():  # rename() does not replace a directory that has entries
        backup = target.rename(source.with_name(f"{source.name}.old"))
        source.rename(target)
        shutil.rmtree(backup)
    else:
        source.replace(target)
