"""Extraction of a directory into a feature file."""

import hashlib
import logging
from pathlib import Path

import numpy as np

from runtime.batch import ProgressCallback, extract_images, ignore_progress, list_image_names
from runtime.core.atomic import PathLike
from runtime.core.features import Features
from runtime.errors import InputError
from runtime.hloc import layout
from runtime.hloc.layout import CONTENT_ATTRIBUTE, FINGERPRINT_ATTRIBUTE, SOURCE_ATTRIBUTE
from runtime.hloc.writer import ResumableWriter, open_resumable_writer
from runtime.matcher import Matcher

logger = logging.getLogger(__name__)

HASH_CHUNK_BYTES = 1 << 20
SAME_IMAGE_MIN_FRACTION = 0.25  # of the keypoints, matched within SAME_IMAGE_RADIUS_PX of their own position
SAME_IMAGE_RADIUS_PX = 0.5


def extract_directory(
    matcher: Matcher,
    directory: PathLike,
    output_path: PathLike,
    *,
    mask: np.ndarray | None = None,
    include_frame: bool = False,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Add the features of the images under `directory` that the HDF5 file `output_path` lacks, or that have changed.

    An interrupted call keeps its finished images in a journal beside `output_path`, and the next call resumes there.

    Args:
        matcher: The extractor.
        directory: The images, which are named by their paths relative to it.
        output_path: The feature file, which may exist.
        mask: The mask of every image.
        include_frame: Also store each downscaled image, masked regions included, for the verifier and refinement.
        overwrite: Replace the features of a different image that has the same name and came from another directory.
        progress: Reports progress.

    Returns:
        The names of the images that were skipped, each with a logged warning.

    Raises:
        InputError: the file has other settings or another writer, or a name collides and `overwrite` is False.
    """
    directory = Path(directory)
    output_path = Path(output_path)
    names, skipped_names = list_image_names(directory)
    source = layout.compute_fingerprint(str(directory.resolve()))
    with open_resumable_writer(output_path, layout.get_feature_settings(matcher, mask, include_frame)) as writer:
        # Fingerprints precede the extraction, so that a file that changes during it is extracted again next time.
        fingerprints = {name: _compute_file_fingerprint(directory / name) for name in names}
        stale_attributes = _find_stale_images(writer, directory, source, fingerprints)
        for name, stored in stale_attributes.items():
            if stored and stored.get(SOURCE_ATTRIBUTE, source) != source and not overwrite:
                raise _make_collision_error(output_path, name)

        for name, features in extract_images(matcher, directory, list(stale_attributes), mask, include_frame, progress):
            stored = stale_attributes.pop(name)
            if stored and SOURCE_ATTRIBUTE not in stored and not overwrite:
                if not _is_same_image(matcher, layout.decode_features(writer.file, name), features):
                    raise _make_collision_error(output_path, name)
                continue
            if stored:
                logger.warning("%s has changed: replaced its features, so its pairs must be matched again", name)
            attributes = {
                FINGERPRINT_ATTRIBUTE: fingerprints[name],
                SOURCE_ATTRIBUTE: source,
                CONTENT_ATTRIBUTE: _hash_file(directory / name),
            }
            writer.add_group(name, layout.encode_features(features, matcher.options.max_side, attributes))
    return skipped_names + list(stale_attributes)


def _find_stale_images(
    writer: ResumableWriter, directory: Path, source: str, fingerprints: dict[str, str]
) -> dict[str, dict[str, str] | None]:
    """Return the stored attributes, or None, of each image that is new or not known to be unchanged."""
    stale_attributes = {}
    for name, fingerprint in fingerprints.items():
        stored = writer.get_attributes(name)
        is_current = stored is not None and (
            (stored.get(FINGERPRINT_ATTRIBUTE) == fingerprint and stored.get(SOURCE_ATTRIBUTE, source) == source)
            or stored.get(CONTENT_ATTRIBUTE) == _hash_file(directory / name)
        )
        if not is_current:
            stale_attributes[name] = stored
    return stale_attributes


def _is_same_image(matcher: Matcher, stored_features: Features, features: Features) -> bool:
    """Tell a copied image from a different one in a file of release 0.1.0, which has no hash of the content."""
    if stored_features.image_size != features.image_size:
        return False
    matches = matcher.match(stored_features, features, refine=False)
    distances = np.linalg.norm(matches.points1 - matches.points0, axis=1)
    same_count = np.count_nonzero(distances <= SAME_IMAGE_RADIUS_PX)
    return bool(same_count >= SAME_IMAGE_MIN_FRACTION * max(len(stored_features), len(features)))


def _make_collision_error(output_path: Path, name: str) -> InputError:
    return InputError(
        f"{output_path} already has a different image named '{name}'; extract from a common parent directory, "
        "choose another --out, or pass --overwrite"
    )


def _compute_file_fingerprint(path: Path) -> str:
    """Return a hash of the size and the modification time, or "" if `path` is unreadable."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return layout.compute_fingerprint(status.st_size, status.st_mtime_ns)


def _hash_file(path: Path) -> str:
    """Return a hash of the content, or "" if `path` is unreadable."""
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while chunk := file.read(HASH_CHUNK_BYTES):
                digest.update(chunk)
    except OSError:
        return ""
    return digest.hexdigest()[:24]
