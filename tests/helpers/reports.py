"""Running the commands that write a JSON report."""

import json

import cv2

from runtime.cli import main


def run_command(*arguments):
    """Return the exit status of `rfmatch` with `arguments`, and restore OpenCV's thread count, which it sets."""
    thread_count = cv2.getNumThreads()
    try:
        return main(list(map(str, arguments)))
    finally:
        cv2.setNumThreads(thread_count)


def run_json_report(directory, *arguments):
    """Return the report that `rfmatch` with `arguments` writes to `directory`/report.json."""
    assert run_command(*arguments, "--json", directory / "report.json") == 0
    return json.loads((directory / "report.json").read_text())
