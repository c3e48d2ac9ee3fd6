"""Features and matches in the HDF5 layout of hloc, the Hierarchical Localization toolbox."""

from runtime.hloc.extraction import extract_directory
from runtime.hloc.layout import read_features
from runtime.hloc.matching import match_pairs

__all__ = ["extract_directory", "match_pairs", "read_features"]
