"""Format 1 of the HDF5 files: every stored name, with its reader and its writer.

Root attributes are strings: `format`, `model`, `weights`, and the settings that determine the content.
A feature file has a group per image, and a match file a group `NAME0/NAME1` per pair. A group's `stamp` attribute
fingerprints its input. An image's `source` and `content` hash its directory and its bytes; release 0.1.0 wrote neither.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import h5py
import numpy as np

from runtime.core.atomic import PathLike
from runtime.core.features import Features
from runtime.core.frame import compute_downscaled_shape
from runtime.errors import InputError
from runtime.matcher import Matcher

FORMAT_VERSION = "1"
FINGERPRINT_ATTRIBUTE = "stamp"
SOURCE_ATTRIBUTE = "source"
CONTENT_ATTRIBUTE = "content"
SETTING_DEFAULTS = {"mask": "None", "include_frame": "False"}  # for files of release 0.1.0


@dataclass(frozen=True)
class Group:
    """The content of one HDF5 group."""

    attributes: dict[str, str]
    datasets: dict[str, np.ndarray]
    dataset_attributes: dict[str, dict[str, float]] = field(default_factory=dict)


def get_feature_settings(matcher: Matcher, mask: np.ndarray | None, include_frame: bool) -> dict[str, str]:
    """Return the root attributes of a feature file."""
    options = matcher.options
    return _get_model_settings(matcher) | {
        "max_keypoints": str(options.max_keypoints),
        "max_side": str(options.max_side),
        "input_range": str(options.input_range),
        "spread": str(options.spread),
        "mask": "None" if mask is None else compute_fingerprint(mask.shape, np.packbits(mask != 0).tobytes()),
        "include_frame": str(include_frame),
    }


def get_match_settings(matcher: Matcher) -> dict[str, str]:
    """Return the root attributes of a match file."""
    options = matcher.options
    return _get_model_settings(matcher) | {
        "upright": str(options.upright),
        "ratio": str(options.ratio),
        "verify": str(options.verify),
    }


def encode_features(features: Features, max_side: int | None, attributes: dict[str, str]) -> Group:
    """Return the group of an image. It includes `features.frame` unless that is None."""
    datasets = {
        "keypoints": features.keypoints,
        "scores": features.scores,
        "descriptors": _transpose(features.descriptors),
        "sizes": features.sizes,
        "angles": features.angles,
        "image_size": np.array(features.image_size, np.int64),
    }
    if (frame := features.frame) is not None:
        datasets["frame"] = frame
    # hloc scales its geometric thresholds by the keypoints' uncertainty: one frame pixel, in image pixels.
    uncertainty = max(features.image_size) / max(compute_downscaled_shape(features.image_size, max_side))
    return Group(attributes, datasets, {"keypoints": {"uncertainty": uncertainty}})


def decode_features(file: h5py.File, name: str) -> Features:
    """Return the features of the image `name`, or raise an `InputError` if `file` has none."""
    try:
        group = file[name]
        width, height = _read_dataset(group, "image_size").tolist()
        return Features(
            keypoints=_read_dataset(group, "keypoints"),
            scores=_read_dataset(group, "scores"),
            descriptors=_transpose(_read_dataset(group, "descriptors")),
            sizes=_read_dataset(group, "sizes"),
            angles=_read_dataset(group, "angles"),
            image_size=(width, height),
            model=file.attrs["model"],
            weights=file.attrs["weights"],
            frame=_read_dataset(group, "frame") if "frame" in group else None,
        )
    except KeyError as error:
        raise InputError(f"{file.filename} has no features of an image '{name}'") from error


def encode_matches(indices: np.ndarray, scores: np.ndarray, keypoint_count: int, fingerprint: str) -> Group:
    """Return the group of a pair from (M, 2) `indices`. Image 0 has `keypoint_count` keypoints; -1 means unmatched."""
    match_indices = np.full(keypoint_count, -1, np.int16)
    match_indices[indices[:, 0]] = indices[:, 1]
    match_scores = np.zeros(keypoint_count, np.float32)
    match_scores[indices[:, 0]] = scores
    return Group({FINGERPRINT_ATTRIBUTE: fingerprint}, {"matches0": match_indices, "matching_scores0": match_scores})


def write_group(file: h5py.File, name: str, group: Group) -> None:
    """Store `group` as `name`, replacing any group of that name."""
    if name in file:
        del file[name]
    stored_group = file.create_group(name)
    stored_group.attrs.update(group.attributes)
    for dataset_name, array in group.datasets.items():
        # h5py's low-level interface: `create_dataset` costs more than matching a small pair.
        data_type = h5py.h5t.py_create(array.dtype)
        space = h5py.h5s.create_simple(array.shape)
        dataset_id = h5py.h5d.create(stored_group.id, dataset_name.encode(), data_type, space)
        dataset_id.write(h5py.h5s.ALL, h5py.h5s.ALL, np.ascontiguousarray(array), data_type)
        if dataset_name in group.dataset_attributes:
            h5py.Dataset(dataset_id).attrs.update(group.dataset_attributes[dataset_name])


def read_features(path: PathLike, name: str) -> Features:
    """Read one image's features from a file of `rfmatch extract`.

    Args:
        path: The HDF5 file.
        name: The image's path relative to the extracted directory.

    Returns:
        The features, with a `frame` only if the file stores one.

    Raises:
        InputError: `path` is not such a file, or has no image `name`.
    """
    with open_file(Path(path)) as file:
        return decode_features(file, name)


def read_model_name(path: Path) -> str:
    """Return the name of the model that wrote the file `path`."""
    with open_file(path) as file:
        return file.attrs["model"]


def list_stored_images(group: h5py.Group, prefix: str = "") -> Iterator[str]:
    """Yield the name of each image under `group`, the root of a feature file or one of its directories."""
    for name, child in group.items():
        if isinstance(child, h5py.Group):
            if FINGERPRINT_ATTRIBUTE not in child.attrs:
                yield from list_stored_images(child, f"{prefix}{name}/")
            elif "keypoints" in child:
                yield prefix + name


def compute_keypoint_fingerprint(file: h5py.File, name: str) -> str:
    """Return the hash of an image's keypoints, which its matches index."""
    return compute_fingerprint(_read_dataset(file, f"{name}/keypoints").tobytes())


def compute_fingerprint(*values: object) -> str:
    """Return a hash of `values` that is stable across runs and releases."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def escape_name(name: str) -> str:
    """Return an image's name as hloc spells it in a match file."""
    return name.replace("/", "-")


@contextmanager
def open_file(path: Path) -> Iterator[h5py.File]:
    """Open a feature or match file for reading, or raise an `InputError` that names the cause."""
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        cause = "it is corrupt or not HDF5" if error.errno is None else os.strerror(error.errno)
        raise InputError(f"cannot read {path}: {cause}") from error
    with file:
        version = file.attrs.get("format")
        if version is None:
            raise InputError(f"{path} was not written by rfmatch: it has no HDF5 attribute 'format'")
        if str(version) != FORMAT_VERSION:
            raise InputError(f"{path}: HDF5 attribute 'format' is {version!r}, expected {FORMAT_VERSION!r}")
        yield file


def _read_dataset(group: h5py.Group, name: str) -> np.ndarray:
    """Return `group[name][()]` at a fraction of its overhead."""
    dataset_id = h5py.h5d.open(group.id, name.encode())
    array = np.empty(dataset_id.shape, dataset_id.dtype)
    dataset_id.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return array


def _transpose(matrix: np.ndarray) -> np.ndarray:
    """Return a contiguous transpose. OpenCV's is blocked, so it is several times faster than NumPy's copy."""
    return cv2.transpose(matrix) if matrix.size else matrix.T


def _get_model_settings(matcher: Matcher) -> dict[str, str]:
    return {"format": FORMAT_VERSION, "model": matcher.bundle.name, "weights": matcher.bundle.feature_id}
