"""Resumable, atomic updates of a feature file or a match file."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py

from runtime.core.atomic import atomic_write, is_stream
from runtime.core.outputs import validate_free_space
from runtime.errors import InputError
from runtime.hloc.journal import Journal, open_journal
from runtime.hloc.layout import SETTING_DEFAULTS, Group, open_file, write_group

MAX_METADATA_BYTES_PER_GROUP = 6000


@dataclass(frozen=True)
class ResumableWriter:
    """The groups of an output: those in its `file`, if it exists, and those that await it in the journal."""

    file: h5py.File | None
    journal: Journal

    def get_attributes(self, name: str) -> dict[str, str] | None:
        """Return the attributes of the group `name`, or None if there is no such group."""
        if name in self.journal.attributes:
            return self.journal.attributes[name]
        if self.file is None or name not in self.file:
            return None
        return dict(self.file[name].attrs)

    def add_group(self, name: str, group: Group) -> None:
        """Add or replace a group. It survives the end of the process."""
        self.journal.add_group(name, group)


@contextmanager
def open_resumable_writer(path: Path, settings: dict[str, str]) -> Iterator[ResumableWriter]:
    """Yield a writer whose groups are merged into the HDF5 file `path` if the block succeeds.

    Raises:
        InputError: `path` is a stream, has other `settings`, is being written by another process, or is unwritable.
    """
    if is_stream(path):
        raise InputError(f"cannot write {path}: a resumable HDF5 output must be a regular file")
    with open_journal(path, settings) as journal:
        with ExitStack() as stack:
            file = stack.enter_context(open_file(path)) if path.exists() else None
            if file is not None:
                _validate_settings(file, settings)
            yield ResumableWriter(file, journal)
        if journal.attributes:
            _merge_journal(path, journal, settings)


def _validate_settings(file: h5py.File, settings: dict[str, str]) -> None:
    stored_settings = SETTING_DEFAULTS | dict(file.attrs)
    if not stored_settings.keys() >= settings.keys():
        raise InputError(f"{file.filename} is another command's output; choose another --out")
    if stored_settings["weights"] == settings["weights"]:  # a renamed bundle gives the same features
        stored_settings["model"] = settings["model"]
    if settings.get("verify") == "False":  # release 0.1.0 stored True for every model, with or without a verifier
        stored_settings["verify"] = "False"
    for name, value in settings.items():
        if stored_settings[name] != value:
            raise InputError(
                f"{file.filename} was written with {name} {stored_settings[name]}, not {value}; choose another --out"
            )


def _merge_journal(path: Path, journal: Journal, settings: dict[str, str]) -> None:
    with atomic_write(path) as temporary_path:
        added_bytes = journal.count_data_bytes() + MAX_METADATA_BYTES_PER_GROUP * len(journal.attributes)
        if path.exists():
            shutil.copyfile(path, temporary_path)
        validate_free_space(temporary_path, added_bytes)  # after a failed write, HDF5 cannot even close the file
        with h5py.File(temporary_path, "r+" if path.exists() else "w") as file:
            file.attrs.update(settings)
            for name, group in journal.read_groups():
                write_group(file, name, group)
