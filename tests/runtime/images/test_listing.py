import pytest

from runtime import InputError
from runtime.images import list_images


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_names(directory):
    return [path.relative_to(directory).as_posix() for path in list_images(directory)]


def test_order_is_natural_and_hidden_files_are_ignored(tmp_path):
    expected = ["2.PNG", "10.avif", "13.25.png", "13.3.png", "d9/a.jfif", "d10/a.jp2"]
    create_files(tmp_path, [*expected, "notes.txt", "._2.PNG", ".cache/1.png"])
    assert list_names(tmp_path) == expected


def test_linked_directories_are_followed_without_cycles(tmp_path):
    create_files(tmp_path, ["root/a.png", "other/b.png"])
    (tmp_path / "root/link").symlink_to("../other")
    (tmp_path / "other/cycle").symlink_to("../root")
    assert list_names(tmp_path / "root") == ["a.png", "link/b.png"]


def test_skipped_entries_are_reported(tmp_path, caplog):
    create_files(tmp_path, ["a.HEIC"])
    (tmp_path / "unmounted").symlink_to("absent")
    with pytest.raises(InputError, match="contains no images"):
        list_images(tmp_path, required=True)
    assert "a.HEIC: unsupported" in caplog.text and "unmounted: broken" in caplog.text
