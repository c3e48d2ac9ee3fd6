"""Listing of the image files in a directory."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from runtime.core.atomic import PathLike
from runtime.errors import InputError

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .exr .j2k .jfif .jp2 .jpe .jpeg .jpg .pbm .pfm .pgm .png .pnm .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
UNSUPPORTED_SUFFIXES = frozenset(
    ".arw .cr2 .cr3 .dng .gif .heic .heif .jxl .nef .orf .raf .rw2".split()  # noqa: SIM905
)
INTEGER = re.compile(r"(?<![\d.])\d+")  # not the fraction of a timestamp, which sorts as text


def list_images(directory: PathLike, required: bool = False) -> list[Path]:
    """Return the image files under `directory` in natural order: 2.png precedes 10.png.

    Symbolic links are followed, and hidden entries are ignored. Unreadable subdirectories, broken links and images of
    an unsupported format are skipped with a logged warning.

    Args:
        directory: The root of the search.
        required: Raise if there is no image.

    Raises:
        InputError: `directory` is not a directory, or `required` is set and it contains no image.
    """
    root = Path(directory)
    if not root.is_dir():
        raise InputError(f"{root} is not a directory")
    paths = []
    unsupported_paths = []
    for entry in _walk_files(str(root), ancestors=frozenset()):
        suffix = os.path.splitext(entry.name)[1].lower()
        if suffix in IMAGE_SUFFIXES:
            paths.append(entry.path)
        elif suffix in UNSUPPORTED_SUFFIXES:
            unsupported_paths.append(entry.path)
        elif not os.path.exists(entry):
            logger.warning("skipped %s: broken symbolic link", entry.path)
    for path in sorted(unsupported_paths):
        logger.warning("skipped %s: unsupported image format", path)
    if required and not paths:
        raise InputError(f"{root} contains no images")
    paths.sort(key=lambda path: (INTEGER.sub(lambda digits: digits[0].zfill(24), path), path))
    return list(map(Path, paths))


def _walk_files(directory: str, ancestors: frozenset[str]) -> Iterator[os.DirEntry[str]]:
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a cycle of links: its files are listed already
        return
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except OSError as error:
        logger.warning("skipped %s: %s", directory, error.strerror)
        return
    for entry in entries:
        if os.path.isdir(entry):
            yield from _walk_files(entry.path, ancestors | {real_path})
        else:
            yield entry
