"""The on-disk cache of compiled kernels and engines. Each file starts with the SHA-256 of the rest of it."""

import hashlib
import os
from pathlib import Path

from runtime.core.atomic import atomic_write

CHECKSUM_BYTES = 32
KEY_LENGTH = 20


def get_cache_directory() -> Path:
    """Return `$RFMATCH_CACHE`, or else `rfmatch` in `$XDG_CACHE_HOME` or `~/.cache`."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("RFMATCH_CACHE") or Path(cache_home, "rfmatch"))


def compute_cache_key(*dependencies: object) -> str:
    """Return a hash of the `repr` of `dependencies`, for a file name."""
    return hashlib.sha256(repr(dependencies).encode()).hexdigest()[:KEY_LENGTH]


def read_cache_file(path: Path) -> bytes:
    """Return the content of a cache file, or no bytes if it is missing or corrupt."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    content = stored[CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == stored[:CHECKSUM_BYTES] else b""


def write_cache_file(path: Path, content: bytes) -> None:
    """Write a cache file atomically.

    Raises:
        InputError: `path` cannot be written.
    """
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
