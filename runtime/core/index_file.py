"""The reader and writer of a keyframe index's file, an uncompressed .npz archive. docs/slam.md lists its arrays."""

import json
import zipfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from runtime.core.atomic import PathLike, atomic_write
from runtime.core.vocabulary import Vocabulary
from runtime.errors import InputError

FORMAT_VERSION = 1
RECORDS_MEMBER = "records.npy"  # streamed one keyframe at a time, so that an index is never in memory twice

Key = str | int


class Keyframe(NamedTuple):
    """The compressed features of one image."""

    key: Key
    image_size: tuple[int, int]  # width, height
    records: np.ndarray  # (N, record size) uint8, one row per keypoint


@dataclass(frozen=True, eq=False)
class IndexContent:
    """Everything that an index's file holds."""

    model: str
    feature_id: str
    vocabulary: Vocabulary
    record_size: int  # bytes
    keyframes: list[Keyframe]
    global_descriptors: np.ndarray  # (keyframes, size) uint8


def write_index(path: PathLike, content: IndexContent) -> None:
    """Write `content` to exactly `path`, atomically.

    Raises:
        InputError: `path` cannot be written.
    """
    keyframes = content.keyframes
    counts = [len(keyframe.records) for keyframe in keyframes]
    stored: dict[str, Any] = {
        "index_format": FORMAT_VERSION,
        "model": content.model,
        "weights": content.feature_id,
        "keys": np.frombuffer(json.dumps([keyframe.key for keyframe in keyframes]).encode(), np.uint8),
        "image_sizes": np.array([keyframe.image_size for keyframe in keyframes], np.int64).reshape(-1, 2),
        "keypoint_counts": np.array(counts, np.int64),
        "global_descriptors": content.global_descriptors,
        **content.vocabulary.to_arrays(),
    }
    header = {"descr": "|u1", "fortran_order": False, "shape": (sum(counts), content.record_size)}
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, value in stored.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value)
        with archive.open(RECORDS_MEMBER, "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for keyframe in keyframes:
                member.write(keyframe.records.tobytes())


def read_index(path: PathLike) -> IndexContent:
    """Read a file written by `write_index`. Nothing is unpickled.

    Raises:
        InputError: `path` is unreadable, is corrupt, or has a later format.
    """
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as stored:
            version = int(stored["index_format"])
            if version == FORMAT_VERSION:
                return _read_content(stored)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError, NotImplementedError) as error:
        raise InputError(f"{path} is corrupt or not a keyframe index: {error!r}") from error
    raise InputError(f"{path}: 'index_format' is {version}, expected {FORMAT_VERSION}; upgrade rfmatch")


def _read_content(stored: Any) -> IndexContent:
    keys = json.loads(stored["keys"].tobytes())
    if len(set(keys)) != len(keys):
        raise ValueError("'keys' has duplicates")
    keyframes = []
    with stored.zip.open(RECORDS_MEMBER) as member:
        np.lib.format.read_magic(member)
        (_, record_size), _, _ = np.lib.format.read_array_header_1_0(member)
        rows = zip(keys, stored["image_sizes"].tolist(), stored["keypoint_counts"].tolist(), strict=True)
        for key, (width, height), count in rows:
            records = np.frombuffer(member.read(count * record_size), np.uint8).reshape(count, record_size)
            keyframes.append(Keyframe(key, (width, height), records))
        if member.read(1):  # reading to the end also verifies the checksum
            raise ValueError("'records' has more rows than 'keypoint_counts' sums to")
    return IndexContent(
        model=str(stored["model"]),
        feature_id=str(stored["weights"]),
        vocabulary=Vocabulary.from_arrays(stored),
        record_size=record_size,
        keyframes=keyframes,
        global_descriptors=stored["global_descriptors"],
    )
