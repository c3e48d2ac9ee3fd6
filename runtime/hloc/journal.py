"""The finished groups of an HDF5 file that is not yet complete.

HDF5 does not survive a killed writer, so groups are first committed to an SQLite database. Its exclusive lock also
keeps a second process from writing the same output.
"""

import json
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from runtime.core.atomic import translate_write_errors
from runtime.errors import InputError
from runtime.hloc.layout import Group

logger = logging.getLogger(__name__)

JOURNAL_SUFFIX = ".rfmatch-journal"
SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA synchronous = OFF;
    PRAGMA page_size = 16384;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS groups (name TEXT PRIMARY KEY, settings TEXT, header TEXT, data BLOB);
    COMMIT;
"""


class Journal:
    """A persistent mapping from group names to groups, all computed with the same `settings`."""

    def __init__(self, connection: sqlite3.Connection, settings: dict[str, str]) -> None:
        self._connection = connection
        self._settings = json.dumps(settings)
        discarded_count = connection.execute("DELETE FROM groups WHERE settings != ?", [self._settings]).rowcount
        if discarded_count:
            logger.warning("discarded %d results of an interrupted run with other settings", discarded_count)
        rows = connection.execute("SELECT name, header FROM groups")
        self.attributes: dict[str, dict[str, str]] = {name: json.loads(header)["attributes"] for name, header in rows}

    def add_group(self, name: str, group: Group) -> None:
        """Commit `group`, replacing any of that name."""
        header = {
            "attributes": group.attributes,
            "dataset_attributes": group.dataset_attributes,
            "datasets": [(key, array.dtype.str, array.shape) for key, array in group.datasets.items()],
        }
        data = b"".join(array.tobytes() for array in group.datasets.values())
        row = name, self._settings, json.dumps(header), data
        self._connection.execute("INSERT OR REPLACE INTO groups VALUES (?, ?, ?, ?)", row)
        self.attributes[name] = group.attributes

    def count_data_bytes(self) -> int:
        """Return the total size of all datasets."""
        return int(self._connection.execute("SELECT total(length(data)) FROM groups").fetchone()[0])

    def read_groups(self) -> Iterator[tuple[str, Group]]:
        """Yield each name and group in the order of insertion."""
        for name, header_text, data in self._connection.execute("SELECT name, header, data FROM groups"):
            header = json.loads(header_text)
            datasets = {}
            offset = 0
            for key, dtype, shape in header["datasets"]:
                datasets[key] = np.ndarray(shape, dtype, data, offset)
                offset += datasets[key].nbytes
            yield name, Group(header["attributes"], datasets, header["dataset_attributes"])


@contextmanager
def open_journal(output_path: Path, settings: dict[str, str]) -> Iterator[Journal]:
    """Lock the journal of `output_path`. It is deleted if the block succeeds, or if it is empty.

    Raises:
        InputError: another process has the lock, or the journal cannot be written.
    """
    target = output_path.resolve()
    path = target.with_name(target.name + JOURNAL_SUFFIX)
    with translate_write_errors(output_path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)
    is_obsolete = False
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as connection:
            connection.executescript(SCHEMA)
            journal = Journal(connection, settings)
            try:
                yield journal
                is_obsolete = True
            finally:
                is_obsolete = is_obsolete or not journal.attributes
    except sqlite3.Error as error:
        if "locked" in str(error):
            raise InputError(f"another process is writing {output_path}") from error
        raise InputError(f"cannot write {path}: {error}") from error
    finally:
        if is_obsolete:
            path.unlink(missing_ok=True)
