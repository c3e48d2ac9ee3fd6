"""Selection of the image pairs to match: listed, sequential or retrieved."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from runtime.batch import ProgressCallback, map_in_threads
from runtime.core.atomic import atomic_write
from runtime.core.features import Features
from runtime.core.text import read_table
from runtime.core.validation import validate_integer
from runtime.errors import InputError
from runtime.images.listing import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from runtime.keyframe_index import KeyframeIndex
from runtime.matcher import Matcher

Pair = tuple[str, str]

NUMBER = re.compile(r"[-+\d.eE]+")  # a row index or a score


def generate_sequential_pairs(names: list[str], overlap: int) -> list[Pair]:
    """Pair each of `names` with the next `overlap`."""
    overlap = validate_integer("overlap", overlap)
    return [(name0, name1) for index, name0 in enumerate(names) for name1 in names[index + 1 : index + 1 + overlap]]


def generate_retrieval_pairs(
    matcher: Matcher, names: list[str], get_features: Callable[[str], Features], count: int, progress: ProgressCallback
) -> list[Pair]:
    """Pair each of `names` with the `count` most similar others in a `KeyframeIndex`. The pairs are not verified."""
    count = validate_integer("the retrieval count", count)
    index = KeyframeIndex(matcher)
    for name in progress(names, "indexing", len(names)):
        index.add(name, get_features(name))

    def find_pairs(name: str) -> list[Pair]:
        candidates = index.find_candidates(get_features(name), count + 1)
        return [(name, str(candidate)) for candidate in candidates if candidate != name][:count]

    pairs_by_query = progress(map_in_threads(matcher, find_pairs, names), "retrieving", len(names))
    return remove_duplicate_pairs(pair for pairs in pairs_by_query for pair in pairs)


def remove_duplicate_pairs(pairs: Iterable[Pair]) -> list[Pair]:
    """Return the first occurrence of each pair, counting both orders as one."""
    unique_pairs: dict[Pair, Pair] = {}
    for pair in pairs:
        unique_pairs.setdefault(min(pair, pair[::-1]), pair)
    return list(unique_pairs.values())


def read_pairs(path: Path, names: Iterable[str]) -> list[Pair]:
    """Return the distinct pairs in `path`, spelled as in `names`: each line's first two non-numeric fields.

    Raises:
        InputError: `path` is unreadable, lists no pair, or has a line without two of `names`.
    """
    known_names = set(names)
    names_by_normal_form = {_normalize_name(name): name for name in sorted(known_names)}

    def find_name(field: str) -> str | None:
        return field if field in known_names else names_by_normal_form.get(_normalize_name(field))

    def is_header(fields: list[str]) -> bool:
        return not any(Path(field).suffix.lower() in IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES for field in fields)

    pairs = []
    for line_number, fields in read_table(path, is_header, is_value=lambda field: find_name(field) is not None):
        listed_names = [field for field in fields if not NUMBER.fullmatch(field)]
        if len(listed_names) < 2:
            raise InputError(f"{path}, line {line_number}: expected two image names, got {fields}")
        name0, name1 = map(find_name, listed_names[:2])
        if name0 is None or name1 is None:
            raise InputError(
                f"{path}, line {line_number}: there is no image '{listed_names[name0 is not None]}'; "
                "enclose a name that contains a space or a comma in double quotes"
            )
        pairs.append((name0, name1))
    if not pairs:
        raise InputError(f"{path} lists no pairs of images")
    return remove_duplicate_pairs(pairs)


def write_pairs(path: Path, pairs: Iterable[Pair]) -> None:
    """Write `pairs` in hloc's text format. A name is quoted only if `read_pairs` requires it."""
    lines = (" ".join(f'"{name}"' if re.search(r"[\s,;]", name) else name for name in pair) for pair in pairs)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _normalize_name(name: str) -> str:
    """Unify Windows' separators and macOS's decomposed accents."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
