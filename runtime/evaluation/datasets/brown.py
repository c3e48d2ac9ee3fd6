"""The Brown patch sets (Liberty, Notre Dame, Yosemite), in their published layout."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from runtime.core.text import parse_floats, read_table
from runtime.errors import InputError
from runtime.images import list_images, to_grey

PATCH_SIZE = 64
PATCHES_PER_ROW = 16
PATCHES_PER_MOSAIC = PATCHES_PER_ROW**2
MAX_CACHED_MOSAICS = 2560  # 1 MiB each; the largest set has 2,475


class BrownPatches:
    """The mosaics `patches*.bmp` of a directory, and `info.txt`, whose lines start with each patch's 3D point id.

    Raises:
        InputError: `info.txt` is malformed, or lists more patches than the mosaics contain.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.mosaic_paths = [path for path in list_images(directory) if path.name.lower().startswith("patches")]
        self.point_ids = _read_integer_table(directory / "info.txt", column_count=1)[:, 0]
        patch_count = len(self.mosaic_paths) * PATCHES_PER_MOSAIC
        if len(self.point_ids) > patch_count:
            raise InputError(
                f"{directory / 'info.txt'} lists {len(self.point_ids)} patches, but the mosaics contain {patch_count}"
            )

    @staticmethod
    def is_dataset_directory(directory: Path) -> bool:
        """Return whether `directory` has the layout of a Brown patch set."""
        return (directory / "info.txt").is_file() and any(directory.glob("patches*"))

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        """Return the (N, 64, 64) uint8 patches at `indices`."""
        locations = (divmod(index, PATCHES_PER_MOSAIC) for index in indices)
        return np.stack([_load_mosaic(self.mosaic_paths[mosaic])[offset] for mosaic, offset in locations])

    def load_test_pairs(self) -> np.ndarray:
        """Return (N, 2) patch indices from the standard list of 100,000 pairs, or else the longest `m50_*.txt`."""
        paths = list(self.directory.glob("m50_100000_*.txt")) or list(self.directory.glob("m50_*.txt"))
        if not paths:
            raise InputError(f"{self.directory} has no list of test pairs, m50_*.txt")
        path = max(paths, key=lambda path: path.stat().st_size)
        pairs = _read_integer_table(path, column_count=4)[:, [0, 3]]
        if pairs.min() < 0 or pairs.max() >= len(self.point_ids):
            raise InputError(f"{path} has a patch index outside the {len(self.point_ids)} patches of info.txt")
        return pairs


def _read_integer_table(path: Path, column_count: int) -> np.ndarray:
    rows = read_table(path, is_header=lambda fields: fields[0][0].isalpha())
    for line_number, fields in rows or [(1, [])]:
        if len(fields) < column_count:
            raise InputError(f"{path}, line {line_number}: expected at least {column_count} numbers, got {len(fields)}")
    return np.array([parse_floats(fields[:column_count], path, line_number) for line_number, fields in rows], int)


@lru_cache(maxsize=MAX_CACHED_MOSAICS)
def _load_mosaic(path: Path) -> np.ndarray:
    gray = to_grey(path)
    mosaic_size = PATCH_SIZE * PATCHES_PER_ROW
    if gray.shape != (mosaic_size, mosaic_size):
        raise InputError(f"{path} is {gray.shape[1]}x{gray.shape[0]}, expected {mosaic_size}x{mosaic_size}")
    grid = gray.reshape(PATCHES_PER_ROW, PATCH_SIZE, PATCHES_PER_ROW, PATCH_SIZE)
    return grid.swapaxes(1, 2).reshape(-1, PATCH_SIZE, PATCH_SIZE)
