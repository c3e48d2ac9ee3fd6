"""The visual vocabulary of a keyframe index, and the `vocabulary.npz` in which a bundle stores it."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

VOCABULARY_FILE = "vocabulary.npz"


class Vocabulary(NamedTuple):
    """The visual words of one model. Each centroid stands for one word at each of its 8 cyclic shifts."""

    centroids: np.ndarray  # (512, D) int8
    centroid_scale: float  # a centroid is this x its stored value
    projection: np.ndarray  # (64, D) int8; a residual is binarized by the signs of its projection

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray]) -> "Vocabulary":
        """Return the vocabulary in the arrays of an .npz file. A missing array raises `KeyError`."""
        return cls(stored["centroids"], float(stored["centroid_scale"]), stored["projection"])

    def to_arrays(self) -> dict[str, Any]:
        """Return the arrays that `from_arrays` reads."""
        return {
            "centroids": self.centroids,
            "centroid_scale": np.float32(self.centroid_scale),
            "projection": self.projection,
        }


def parse_vocabulary(content: bytes) -> Vocabulary:
    """Return the vocabulary in `content`, a VOCABULARY_FILE whose hash the bundle has verified."""
    return Vocabulary.from_arrays(np.load(io.BytesIO(content)))


def serialize_vocabulary(vocabulary: Vocabulary) -> bytes:
    """Return the content of VOCABULARY_FILE, an uncompressed .npz archive."""
    buffer = io.BytesIO()
    np.savez(buffer, **vocabulary.to_arrays())
    return buffer.getvalue()
