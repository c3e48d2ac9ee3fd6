import os
import stat

import pytest

from runtime import InputError
from runtime.core.atomic import atomic_write


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755])
def test_replacement_keeps_the_mode_and_never_widens_it(tmp_path, mode):
    path = tmp_path / "output"
    path.write_text("old")
    path.chmod(mode)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        assert not get_mode(temporary_path) & ~mode
    assert (path.read_text(), get_mode(path)) == ("new", mode)


def test_failure_keeps_the_old_content_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "output"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_directory_is_replaced_through_a_link(tmp_path):
    (tmp_path / "target/old").mkdir(parents=True)
    (tmp_path / "link").symlink_to("target")
    with atomic_write(tmp_path / "link") as temporary_path:
        (temporary_path / "new").mkdir(parents=True)
    assert os.listdir(tmp_path / "target") == ["new"] and (tmp_path / "link").is_symlink()
    assert sorted(os.listdir(tmp_path)) == ["link", "target"]


def test_name_of_maximum_length_is_written(tmp_path):
    path = tmp_path / "new" / ("x" * 255)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("content")
    assert path.read_text() == "content"


def test_pipe_is_written_and_not_replaced(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("content")
    assert os.read(reader, 99) == b"content" and path.is_fifo()
    os.close(reader)


def test_redirected_descriptor_is_appended_to(tmp_path):
    with open(tmp_path / "log", "wb", buffering=0) as log:
        log.write(b"before ")
        with atomic_write(f"/dev/fd/{log.fileno()}") as temporary_path:
            temporary_path.write_text("content")
        log.write(b" after")
    assert (tmp_path / "log").read_text() == "before content after"


def test_os_error_names_the_output(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"cannot write .*file/output"), atomic_write(tmp_path / "file/output"):
        pass
