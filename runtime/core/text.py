"""Parsing of tables in text files."""

import re
from collections.abc import Callable
from itertools import dropwhile
from pathlib import Path

import numpy as np

from runtime.errors import InputError

FIELD = re.compile(r'"([^"]*)"|([^\s,;]+)')


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], is_value: Callable[[str], bool] | None = None
) -> list[tuple[int, list[str]]]:
    """Return the line number and the fields of each nonempty line of the UTF-8 file `path`.

    Spaces, tabs, commas and semicolons separate fields, double quotes enclose one, and `#` starts a comment.

    Args:
        path: The file.
        is_header: Selects the leading rows to drop, given a row's fields.
        is_value: Selects the fields that start with `#` but are not comments.

    Raises:
        InputError: `path` is unreadable or is not UTF-8.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    rows = []
    for line_number, line in enumerate(text.split("\n"), 1):
        fields = []
        for quoted_field, bare_field in FIELD.findall(line):
            if bare_field.startswith("#") and not (is_value and is_value(bare_field)):
                break
            if quoted_field or bare_field:
                fields.append(quoted_field or bare_field)
        if fields:
            rows.append((line_number, fields))
    return list(dropwhile(lambda row: is_header(row[1]), rows))


def parse_floats(fields: list[str], path: Path, line_number: int) -> np.ndarray:
    """Return `fields` as finite float64 values, or raise an `InputError` that names `path` and `line_number`."""
    try:
        values = np.array(fields, float)
    except ValueError as error:
        raise InputError(f"{path}, line {line_number}: {error}") from error
    if not np.isfinite(values).all():
        raise InputError(f"{path}, line {line_number}: a number is not finite")
    return values
