"""Place recognition: finding the keyframes that show the same place as a query image."""

import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from runtime.backends.cpu.retrieval import (
    Retriever,
    compress_features,
    decompress_features,
    generate_vocabulary,
    get_record_size,
)
from runtime.backends.sessions import resolve_thread_count
from runtime.bundle import Bundle
from runtime.core.atomic import PathLike
from runtime.core.features import Features
from runtime.core.index_file import IndexContent, Key, Keyframe, read_index, write_index
from runtime.core.matches import Matches
from runtime.core.validation import validate_integer
from runtime.core.vocabulary import VOCABULARY_FILE, Vocabulary, parse_vocabulary
from runtime.errors import InputError, ModelError
from runtime.matcher import Matcher

logger = logging.getLogger(__name__)

CAPACITY_GROWTH_FACTOR = 1.5


@dataclass(frozen=True, eq=False)
class QueryResult:
    """A keyframe that shows the same place as the query."""

    key: Key
    score: float  # the number of matches that are not on an overlay
    matches: Matches  # image 0 is the query, and image 1 is the keyframe with its keypoints as they were added


class KeyframeIndex:
    """Finds the keyframes that show the same place as a query, at any roll. It is safe to share between threads.

    It keeps each keyframe's keypoints with 4-bit descriptors, and no image. `len`, `in` and iteration cover its keys.

    Args:
        matcher: Matches a query with its candidates. Every keyframe and query comes from its model. None uses
            `Matcher()`.

    Raises:
        InputError: `matcher` is not a `Matcher`.
    """

    def __init__(self, matcher: Matcher | None = None) -> None:
        self.matcher = Matcher() if matcher is None else matcher
        if not isinstance(self.matcher, Matcher):
            raise InputError(f"matcher must be a Matcher, got {type(matcher).__name__}")
        self._dimension = self.matcher.bundle.config.descriptor_dim
        self._thread_count = resolve_thread_count(self.matcher.options.threads)
        self._retriever = Retriever(_load_vocabulary(self.matcher.bundle), self._thread_count)
        self._lock = threading.Lock()
        self._rows: dict[Key, int] = {}
        self._keyframes: list[Keyframe] = []  # by row
        self._global_descriptors = np.empty((0, self._retriever.kernels.GLOBAL_DESCRIPTOR_SIZE), np.uint8)

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[Key]:
        with self._lock:
            return iter(list(self._rows))

    def __repr__(self) -> str:
        return f"KeyframeIndex({len(self)} keyframes, model={self.matcher.bundle.name!r})"

    def add(self, key: Key, features: Features) -> None:
        """Add a keyframe.

        Args:
            key: A string or an integer, which queries return.
            features: Of one image, from `Matcher.extract` or `Tracks.features`.

        Raises:
            InputError: `key` is already in the index or has another type, or `features` are not those of one image.
            ModelError: `features` come from another model.
        """
        key = _validate_key(key)
        self._validate_features(features)
        keyframe = Keyframe(key, features.image_size, compress_features(features))
        global_descriptor = self._retriever.encode(features)
        with self._lock:
            if key in self._rows:
                raise InputError(f"the key {key!r} is already in the index; remove it first")
            row = len(self._keyframes)
            if row == len(self._global_descriptors):
                grown = np.empty((int(row * CAPACITY_GROWTH_FACTOR) + 1, len(global_descriptor)), np.uint8)
                grown[:row] = self._global_descriptors
                self._global_descriptors = grown
            self._global_descriptors[row] = global_descriptor
            self._keyframes.append(keyframe)
            self._rows[key] = row

    def remove(self, key: Key) -> None:
        """Remove the keyframe `key`.

        Raises:
            InputError: `key` is not in the index.
        """
        with self._lock:
            row = self._get_row(key)
            del self._rows[key]
            last = self._keyframes.pop()
            if row < len(self._keyframes):
                self._global_descriptors[row] = self._global_descriptors[len(self._keyframes)]
                self._keyframes[row] = last
                self._rows[last.key] = row

    def get_features(self, key: Key) -> Features:
        """Return the features of the keyframe `key`, with the descriptors as stored and no `frame`.

        Raises:
            InputError: `key` is not in the index.
        """
        with self._lock:
            keyframe = self._keyframes[self._get_row(key)]
        return self._decompress(keyframe)

    def query(self, features: Features, count: int = 5) -> list[QueryResult]:
        """Find the keyframes whose matches with `features` support a homography or a fundamental matrix.

        Args:
            features: Of one image.
            count: The maximum number of results.

        Returns:
            The results by descending score. There are none for a place that no keyframe shows.

        Raises:
            InputError: `count` is not positive, or `features` are not those of one image.
            ModelError: `features` come from another model.
        """
        count = validate_integer("count", count)
        policy = self._retriever.kernels
        results: list[QueryResult] = []
        max_rejected_count = policy.MAX_REJECTED_CANDIDATES
        for rank, keyframe in enumerate(self._search(features, count + max_rejected_count)):
            if len(results) == count or rank - len(results) >= max_rejected_count:
                break
            matches = self.matcher.match(features, self._decompress(keyframe))
            if matches.homography() is not None or matches.fundamental() is not None:
                results.append(QueryResult(keyframe.key, float(np.count_nonzero(~matches.is_overlay)), matches))
                max_rejected_count = policy.MAX_REJECTED_CANDIDATES_WITH_RESULT
        return sorted(results, key=lambda result: -result.score)

    def find_candidates(self, features: Features, count: int = 5) -> list[Key]:
        """Rank the keyframes by their similarity to `features`, with no matching or verification.

        Args:
            features: Of one image.
            count: The number of keys.

        Returns:
            The `count` best keys, best first, however dissimilar. There are none if `features` is empty.

        Raises:
            InputError: `count` is not positive, or `features` are not those of one image.
            ModelError: `features` come from another model.
        """
        return [keyframe.key for keyframe in self._search(features, validate_integer("count", count))]

    def save(self, path: PathLike) -> None:
        """Write the index to exactly `path`. An interrupted save leaves the previous file as it was.

        Raises:
            InputError: `path` cannot be written.
        """
        with self._lock:
            content = IndexContent(
                model=self.matcher.bundle.name,
                feature_id=self.matcher.bundle.feature_id,
                vocabulary=self._retriever.vocabulary,
                record_size=get_record_size(self._dimension),
                keyframes=self._keyframes,
                global_descriptors=self._global_descriptors[: len(self._keyframes)],
            )
            write_index(path, content)

    @classmethod
    def load(cls, path: PathLike, matcher: Matcher | None = None) -> "KeyframeIndex":
        """Read a file written by `save`.

        Args:
            path: The file.
            matcher: Runs the model that the index was built with. None uses `Matcher()`.

        Returns:
            The index, with the vocabulary that the file holds.

        Raises:
            InputError: `path` is unreadable, is corrupt, or has a later format.
            ModelError: the index was built with another model.
        """
        index = cls(matcher)
        content = read_index(path)
        index._validate_model(f"{path} is an index of", content.model, content.feature_id)
        if not index._has_expected_layout(content):
            raise InputError(f"{path} is corrupt: its arrays have unexpected shapes or dtypes")
        index._retriever = Retriever(content.vocabulary, index._thread_count)
        index._rows = {keyframe.key: row for row, keyframe in enumerate(content.keyframes)}
        index._keyframes = content.keyframes
        index._global_descriptors = content.global_descriptors
        return index

    def _has_expected_layout(self, content: IndexContent) -> bool:
        """Return whether the arrays of a file have the dtypes and shapes that the kernels read."""
        expected_shape = (len(content.keyframes), self._global_descriptors.shape[1])
        arrays = zip(
            content.vocabulary.to_arrays().values(), self._retriever.vocabulary.to_arrays().values(), strict=True
        )
        return (
            content.record_size == get_record_size(self._dimension)
            and (content.global_descriptors.dtype, content.global_descriptors.shape) == (np.uint8, expected_shape)
            and all((actual.dtype, actual.shape) == (expected.dtype, expected.shape) for actual, expected in arrays)
        )

    def _search(self, features: Features, count: int) -> list[Keyframe]:
        self._validate_features(features)
        sector_count = 1 if self.matcher.options.upright else self.matcher.bundle.config.sector_count
        with self._lock:
            global_descriptors = self._global_descriptors[: len(self._keyframes)]
            rows = self._retriever.search(global_descriptors, features, count, sector_count)
            return [self._keyframes[row] for row in rows.tolist()]

    def _decompress(self, keyframe: Keyframe) -> Features:
        bundle = self.matcher.bundle
        arrays = decompress_features(keyframe.records, self._dimension)
        return Features(image_size=keyframe.image_size, model=bundle.name, weights=bundle.feature_id, **arrays)

    def _get_row(self, key: Key) -> int:
        if _validate_key(key) not in self._rows:
            raise InputError(f"the key {key!r} is not in the index")
        return self._rows[key]

    def _validate_features(self, features: Features) -> None:
        if not isinstance(features, Features):
            raise InputError(f"features must be Features from Matcher.extract, got {type(features).__name__}")
        self._validate_model("features come from", features.model, features.weights)
        if not features.is_single_image:
            raise InputError("features must be those of one image, got the result of Features.concatenate")
        if features.descriptors.shape[1] != self._dimension:
            raise InputError(f"descriptors have {features.descriptors.shape[1]} dimensions, expected {self._dimension}")

    def _validate_model(self, subject: str, name: str, feature_id: str) -> None:
        bundle = self.matcher.bundle
        if feature_id != bundle.feature_id:
            raise ModelError(
                f"{subject} the model {name} ({feature_id}), but the matcher runs {bundle.name} ({bundle.feature_id})"
            )


def _validate_key(key: object) -> Key:
    if isinstance(key, str):
        return str(key)
    if isinstance(key, Integral) and not isinstance(key, bool):
        return int(key)
    raise InputError(f"key must be a string or an integer, got {key!r}")


def _load_vocabulary(bundle: Bundle) -> Vocabulary:
    if VOCABULARY_FILE in bundle.file_hashes:
        return parse_vocabulary(bundle.read_verified_file(VOCABULARY_FILE))
    logger.info("%s has no %s; export it again for a higher recall", bundle.directory, VOCABULARY_FILE)
    return generate_vocabulary(bundle.config.descriptor_dim)
