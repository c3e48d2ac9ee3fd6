"""Loaders for datasets in their published layouts."""

from runtime.evaluation.datasets.brown import BrownPatches
from runtime.evaluation.datasets.matrices import read_homography, read_matrix
from runtime.evaluation.datasets.pairs import (
    PlanarPair,
    PosedPair,
    load_hpatches_pairs,
    load_posed_pairs,
    load_registered_pairs,
)

__all__ = [
    "BrownPatches",
    "PlanarPair",
    "PosedPair",
    "load_hpatches_pairs",
    "load_posed_pairs",
    "load_registered_pairs",
    "read_homography",
    "read_matrix",
]
