"""Matching of the images of a feature file into a match file."""

import logging
from collections import defaultdict
from functools import cache, lru_cache, partial
from pathlib import Path

from runtime.batch import ProgressCallback, ignore_progress, map_in_threads
from runtime.core.atomic import PathLike
from runtime.core.features import Features
from runtime.errors import InputError
from runtime.hloc import layout
from runtime.hloc.writer import open_resumable_writer
from runtime.matcher import Matcher
from runtime.pairs import Pair, generate_retrieval_pairs, read_pairs

logger = logging.getLogger(__name__)

CACHED_IMAGE_COUNT = 128


def match_pairs(
    matcher: Matcher,
    features_path: PathLike,
    pairs_path: PathLike | None,
    output_path: PathLike,
    *,
    retrieval_count: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> tuple[list[Pair], int]:
    """Add the pairs that the HDF5 file `output_path` lacks, or whose features have changed.

    Matches on a static overlay are omitted. An interrupted call resumes as `extract_directory` does.

    Args:
        matcher: The matcher.
        features_path: A file of `extract_directory`.
        pairs_path: A text file with two image names a line, or None with `retrieval_count`.
        output_path: The match file, which may exist.
        retrieval_count: Pair each image with this many similar ones, instead of reading `pairs_path`.
        progress: Reports progress.

    Returns:
        All selected pairs, and the number that this call matched.

    Raises:
        InputError: an input is invalid, the output has other settings or another writer, or two names are equal in
            hloc's spelling.
    """
    if (pairs_path is None) == (retrieval_count is None):
        raise InputError("exactly one of a pair list and a retrieval count is required")
    with (
        layout.open_file(Path(features_path)) as file,
        open_resumable_writer(Path(output_path), layout.get_match_settings(matcher)) as writer,
    ):
        names = list(layout.list_stored_images(file))
        if not names:
            raise InputError(f"{features_path} contains no features; expected the output of 'rfmatch extract'")
        load_features = lru_cache(CACHED_IMAGE_COUNT)(partial(layout.decode_features, file))
        if matcher.options.verify and load_features(names[0]).frame is None:
            raise InputError(
                f"the verifier requires images, and {features_path} has none; extract with --include-frame"
            )
        if pairs_path is not None:
            pairs = read_pairs(Path(pairs_path), names)
        else:
            pairs = generate_retrieval_pairs(matcher, names, load_features, retrieval_count or 0, progress)
        _validate_distinct_names(names, pairs)

        get_fingerprint = cache(partial(layout.compute_keypoint_fingerprint, file))
        pending_pairs = []
        stale_count = 0
        for pair in pairs:
            group_name = "/".join(map(layout.escape_name, pair))
            fingerprint = "/".join(map(get_fingerprint, pair))
            stored = writer.get_attributes(group_name)
            if stored is None or stored.get(layout.FINGERPRINT_ATTRIBUTE) != fingerprint:
                pending_pairs.append((pair, group_name, fingerprint))
                stale_count += stored is not None
        if stale_count:
            logger.warning("replacing the matches of %d pairs whose features have changed", stale_count)

        def match_pair(item: tuple[Features, Features, str]) -> layout.Group:
            features0, features1, fingerprint = item
            matches = matcher.match(features0, features1, refine=False)
            is_scene = ~matches.is_overlay
            return layout.encode_matches(
                matches.indices[is_scene], matches.scores[is_scene], len(features0), fingerprint
            )

        items = (
            (load_features(name0), load_features(name1), fingerprint)
            for (name0, name1), _, fingerprint in pending_pairs
        )
        groups = progress(map_in_threads(matcher, match_pair, items), "matching", len(pending_pairs))
        for (_, group_name, _), group in zip(pending_pairs, groups, strict=True):
            writer.add_group(group_name, group)
    return pairs, len(pending_pairs)


def _validate_distinct_names(names: list[str], pairs: list[Pair]) -> None:
    """Reject a paired image that shares its escaped name with another, as x/1.jpg does with x-1.jpg."""
    names_by_escaped_name = defaultdict(list)
    for name in names:
        names_by_escaped_name[layout.escape_name(name)].append(name)
    paired_names = {name for pair in pairs for name in pair}
    for escaped_name, colliding_names in names_by_escaped_name.items():
        if len(colliding_names) > 1 and not paired_names.isdisjoint(colliding_names):
            name0, name1 = colliding_names[:2]
            raise InputError(f"hloc stores the matches of both '{name0}' and '{name1}' as '{escaped_name}'; rename one")
