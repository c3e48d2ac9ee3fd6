"""Image pairs with known geometry. Each loader raises an `InputError` that names a missing or malformed file."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.core.text import parse_floats, read_table
from runtime.errors import InputError
from runtime.evaluation.datasets.matrices import read_homography
from runtime.images import list_images

POSED_PAIR_FIELD_COUNT = 38


@dataclass(frozen=True, eq=False)
class PlanarPair:
    """Two images that a homography relates."""

    group: str  # the name of the sequence or category
    path0: Path
    path1: Path
    homography: np.ndarray | None  # from image 0 to image 1; None if they are registered


@dataclass(frozen=True, eq=False)
class PosedPair:
    """Two images from calibrated cameras with a known relative pose."""

    group: str  # the name of the scene
    path0: Path
    path1: Path
    intrinsics: np.ndarray  # (2, 3, 3)
    T_0to1: np.ndarray  # (4, 4), from the coordinates of camera 0 to those of camera 1


def load_hpatches_pairs(root: Path) -> list[PlanarPair]:
    """Return the pairs under `root` in the HPatches layout: images `1` to `n`, and `H_1_k` from image 1 to image k."""
    pairs = []
    for homography_path in sorted(root.rglob("[Hh]_1_*")):
        name_match = re.fullmatch(r"h_1_(\d+)(\.txt)?", homography_path.name.lower())
        if name_match is None:
            continue
        stem1 = name_match[1]
        paths_by_stem = {path.stem: path for path in list_images(homography_path.parent)}
        if missing_stems := {"1", stem1} - paths_by_stem.keys():
            raise InputError(f"{homography_path}: its directory has no image named {min(missing_stems)}")
        group = homography_path.resolve().parent.name
        pairs.append(PlanarPair(group, paths_by_stem["1"], paths_by_stem[stem1], read_homography(homography_path)))
    return pairs


def load_registered_pairs(root: Path) -> list[PlanarPair]:
    """Return the pairs `NAME_a`, `NAME_b` under `root`, or none unless most of its images have such names."""
    paths = list_images(root)
    paths_by_pair: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    for path in paths:
        name, _, suffix = path.stem.lower().rpartition("_")
        if suffix in ("a", "b"):
            paths_by_pair[path.parent, name][suffix] = path
    if 2 * sum(map(len, paths_by_pair.values())) <= len(paths):
        return []

    pairs = []
    for (directory, _), paths_by_suffix in paths_by_pair.items():
        if len(paths_by_suffix) == 1:
            [(suffix, path)] = paths_by_suffix.items()
            missing_suffix = "b" if suffix == "a" else "a"
            raise InputError(f"{path} has no matching image {path.stem[:-1]}{missing_suffix}")
        pairs.append(PlanarPair(directory.resolve().name, paths_by_suffix["a"], paths_by_suffix["b"], None))
    return pairs


def load_posed_pairs(pairs_path: Path) -> list[PosedPair]:
    """Return the pairs of a file with lines `name0 name1 rot0 rot1 K0(9) K1(9) T_0to1(16)`, relative to that file."""
    pairs = []
    for line_number, fields in read_table(pairs_path, is_header=_has_no_number):
        location = f"{pairs_path}, line {line_number}"
        if len(fields) != POSED_PAIR_FIELD_COUNT:
            raise InputError(f"{location}: expected 2 names and 36 numbers, got {len(fields)} fields")
        rotations, intrinsics, T_0to1 = np.split(parse_floats(fields[2:], pairs_path, line_number), [2, 20])
        if rotations.any():
            raise InputError(f"{location}: rot0 and rot1 must be 0, got {rotations.tolist()}; store the images upright")
        pair = PosedPair(
            group=pairs_path.resolve().parent.name,
            path0=pairs_path.parent / fields[0],
            path1=pairs_path.parent / fields[1],
            intrinsics=intrinsics.reshape(2, 3, 3),
            T_0to1=T_0to1.reshape(4, 4),
        )
        pairs.append(pair)
    return pairs


def _has_no_number(fields: list[str]) -> bool:
    return not any(re.fullmatch(r"[-+.\d]+", field) for field in fields)
