"""Extraction and matching of many images on several threads."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from runtime.backends.sessions import resolve_thread_count
from runtime.core.features import Features
from runtime.errors import InputError
from runtime.images import list_images, read_image
from runtime.matcher import Matcher

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
# Takes the items of one stage, the stage's label and the item count, and returns the same items.
ProgressCallback = Callable[[Iterable[Any], str, int], Iterable[Any]]

PENDING_ITEMS_PER_THREAD = 2


def ignore_progress(items: Iterable[Item], label: str, total: int) -> Iterable[Item]:
    """The `ProgressCallback` that reports nothing."""
    return items


def list_image_names(directory: Path) -> tuple[list[str], list[str]]:
    """Return the relative paths of the images under `directory`, and those skipped because they are not UTF-8.

    Raises:
        InputError: `directory` contains no image.
    """
    names = []
    skipped_names = []
    for path in list_images(directory, required=True):
        name = path.relative_to(directory).as_posix()
        if name.encode(errors="ignore").decode() == name:
            names.append(name)
        else:
            logger.warning("skipped %s: hloc and COLMAP require UTF-8 file names", name)
            skipped_names.append(name)
    return names, skipped_names


def map_in_threads(matcher: Matcher, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function` of each item in order, computed on `matcher`'s thread count. `items` is consumed lazily."""
    thread_count = resolve_thread_count(matcher.options.threads)
    if thread_count == 1:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(thread_count)
    try:
        futures = (executor.submit(function, item) for item in items)
        pending_futures: deque[Future[Result]] = deque(islice(futures, PENDING_ITEMS_PER_THREAD * thread_count))
        while pending_futures:
            yield pending_futures.popleft().result()
            pending_futures.extend(islice(futures, 1))
    finally:
        executor.shutdown(cancel_futures=True)


def extract_images(
    matcher: Matcher,
    directory: Path,
    names: list[str],
    mask: np.ndarray | None,
    include_frame: bool,
    progress: ProgressCallback,
) -> Iterator[tuple[str, Features]]:
    """Yield the name and the features of each image. One that cannot be extracted is skipped with a logged warning.

    Orientation tags are ignored, as in COLMAP and hloc.

    Args:
        matcher: The extractor.
        directory: The directory that `names` are relative to.
        names: The images, in output order.
        mask: The mask of every image, or None.
        include_frame: Keep `Features.frame`.
        progress: Reports the stage "extracting".

    Raises:
        InputError: `matcher` has a `pixel_format`, which does not apply to decoded files.
    """
    if matcher.options.pixel_format != "bgr":
        raise InputError(f"image files require pixel_format='bgr', got {matcher.options.pixel_format!r}")

    def extract_image(name: str) -> Features | InputError:
        try:
            features = matcher.extract(read_image(directory / name, apply_exif_orientation=False), mask)
        except InputError as error:
            return error
        return features if include_frame else replace(features, frame=None)

    results = progress(map_in_threads(matcher, extract_image, names), "extracting", len(names))
    for name, result in zip(names, results, strict=True):
        if isinstance(result, InputError):
            logger.warning("skipped %s: %s", name, result)
        else:
            yield name, result
