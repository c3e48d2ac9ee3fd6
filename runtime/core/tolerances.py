"""The tolerances of the parity check, `rfmatch doctor --check` and the check of each new engine."""

from typing import NamedTuple


class Tolerances(NamedTuple):
    """The largest errors that pass the parity check at one precision."""

    keypoints: float  # the fraction that only one implementation finds
    descriptors: float  # 1 - cosine
    matches: float  # the fraction that only one implementation finds
    values: float  # of a network's other outputs, as a fraction of their range


TOLERANCES = {
    "fp32": Tolerances(keypoints=0.005, descriptors=1e-4, matches=0.03, values=1e-3),
    "fp16": Tolerances(keypoints=0.02, descriptors=5e-3, matches=0.05, values=0.03),
    "int8": Tolerances(keypoints=0.02, descriptors=0.02, matches=0.06, values=0.15),
}
