"""Error handling, logging and terminal output for all commands."""

import functools
import importlib.util
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from runtime.core.atomic import is_stream
from runtime.core.interrupts import handle_stop_signals
from runtime.errors import Error

Arguments = list[str] | None
Item = TypeVar("Item")

LOGGED_PACKAGES = ("runtime", "train", "export")
ERROR_STATUS = 2
SIGNAL_STATUS_OFFSET = 128
BROKEN_PIPE_STATUS = 141  # as after SIGPIPE


def handle_cli_errors(run: Callable[[Arguments], int | None]) -> Callable[..., int]:
    """Wrap a command's entry point so that it returns an exit status.

    An `Error`, `OSError` or `MemoryError` prints one line and gives status 2. SIGINT, SIGTERM and SIGHUP raise
    `KeyboardInterrupt` and give 128 plus the signal's number. Log records from level INFO go to standard error.
    """

    @functools.wraps(run)
    def main(argv: Arguments = None) -> int:
        try:
            with _log_to_stderr(), handle_stop_signals():
                status = run(argv) or 0
                sys.stdout.flush()
                return status
        except BrokenPipeError:
            _discard_unwritable_output()
            return BROKEN_PIPE_STATUS
        except (Error, OSError, MemoryError) as error:
            _discard_unwritable_output()
            print("error:", *(str(error) or "out of memory").splitlines(), file=sys.stderr)
            return ERROR_STATUS
        except KeyboardInterrupt as interrupt:
            return SIGNAL_STATUS_OFFSET + getattr(interrupt, "signal_number", signal.SIGINT)

    return main


def require_module(module: str, extra: str) -> None:
    """Raise an `Error` with the command that installs `extra`, unless `module` is installed."""
    if importlib.util.find_spec(module) is None:
        raise Error(f'{module} is not installed; in the rfmatch checkout, run pip install ".[{extra}]"')


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a Markdown table with aligned columns."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def print_summary(text: str, output_paths: Iterable[Path | None] = ()) -> None:
    """Print `text`, to standard error if one of `output_paths` is a stream, whose data it must not corrupt."""
    has_stream = any(path is not None and is_stream(path) and str(path) != os.devnull for path in output_paths)
    printable_text = text.encode(errors="backslashreplace").decode()  # a file name may not be UTF-8
    print(printable_text, file=sys.stderr if has_stream else sys.stdout)


def show_progress(items: Iterable[Item], label: str, total: int | None) -> Iterable[Item]:
    """Return `items`, with a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    return tqdm(items, label, total)


class _ConsoleHandler(logging.Handler):
    """Prints each record to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        message = record.getMessage().encode(errors="backslashreplace").decode()
        try:
            tqdm.write(prefix + message, sys.stderr)
        except OSError:  # the terminal has closed
            self.handleError(record)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    handler = _ConsoleHandler()
    previous_levels = {logger: logger.level for logger in map(logging.getLogger, LOGGED_PACKAGES)}
    for logger in previous_levels:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, level in previous_levels.items():
            logger.removeHandler(handler)
            logger.setLevel(level)


def _discard_unwritable_output() -> None:
    """Redirect standard output to the null device if it cannot be flushed, which would fail again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
