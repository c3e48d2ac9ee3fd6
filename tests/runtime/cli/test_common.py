"""The behavior that all commands share."""

import os
import signal
import sys
from pathlib import Path

import pytest

from runtime import samples
from runtime.cli import COMMANDS, create_parser, main
from runtime.cli.common import handle_cli_errors
from tests.helpers.commands import assert_one_line_error, run_command

PAIR = [str(samples.LEFT), str(samples.RIGHT)]
TRUNCATED_PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture(autouse=True)
def isolated_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bad.png").write_bytes(TRUNCATED_PNG)


@pytest.mark.parametrize("arguments", [["match", "bad.png", PAIR[1]], ["track", "bad.png", "--out", "tracks.csv"]])
def test_decoders_add_nothing_to_the_error_line(arguments):
    assert_one_line_error(run_command(*arguments), "bad.png")
    assert os.listdir() == ["bad.png"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["match", "absent.png", PAIR[1]], "absent.png"),
        (["match", *PAIR, "--plot", "out.txt"], "out.txt"),
        (["match", *PAIR, "--plot", "bad.png/out.png"], "cannot write"),
        (["match", *PAIR, "-k", "99999"], "limit"),
        (["match", *PAIR, "--verify"], "fast has none"),
        (["match", *PAIR, "--maps"], "--maps requires --plot"),
        (["match", PAIR[0], "bad.png", "--plot", "bad.png"], "would overwrite"),
        (["match", *PAIR, "--mask", "bad.png", "--plot", "bad.png"], "would overwrite"),
        (["track", ".", "--out", "bad.png"], "would overwrite"),
        (["track", ".", "--out", "a.avi", "--video", "a.avi"], "both name"),
        (["track", ".", "--out", "a.csv", "--video", "a.gif"], "a.gif"),
        (["extract", ".", "--out", "."], "is a directory"),
        (["colmap", ".", "--out", "bad.png"], "already exists"),
        (["eval", ".", "--plot", "bad.png"], "would overwrite"),
        (["bench", "bad.png", "--json", "bad.png"], "would overwrite"),
    ],
)
def test_error_is_one_line_and_changes_no_file(capsys, arguments, expected_message):
    assert main(arguments) == 2
    stderr = capsys.readouterr().err
    assert stderr.count("\n") == 1 and expected_message in stderr
    assert os.listdir() == ["bad.png"] and Path("bad.png").read_bytes() == TRUNCATED_PNG


@pytest.mark.parametrize(
    "arguments",
    [
        *(["pairs", "f.h5", "p.txt", *option] for option in (["-k", "9"], ["--max-side", "99"], ["--spread"])),
        ["pairs", "f.h5", "p.txt", "--mask", "mask.png"],
        ["extract", ".", "--upright"],
    ],
)
def test_option_without_effect_is_rejected(capsys, arguments):
    with pytest.raises(SystemExit):
        main([*arguments, "--out", "out.h5"])
    assert "unrecognized arguments" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_has_help_text(command):
    subparser = create_parser()._subparsers._group_actions[0].choices[command]
    assert [action.dest for action in subparser._actions if not action.help] == []
    assert command in subparser.format_help()


def test_missing_extra_is_named_with_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert main(["extract", ".", "--out", "f.h5"]) == 2
    assert 'pip install ".[hloc]"' in capsys.readouterr().err


def test_signal_sets_the_exit_status():
    assert handle_cli_errors(lambda _: signal.raise_signal(signal.SIGTERM))() == 128 + signal.SIGTERM


def test_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = run_command("match", *PAIR, "--json", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")
