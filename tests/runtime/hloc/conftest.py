import pytest

from tests.helpers.commands import write_images
from tests.helpers.images import load_small_pair


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch):
    """Change to an empty directory, and write `images/{a.png, db/b.png, z.png}` there."""
    monkeypatch.chdir(tmp_path)
    left, right = load_small_pair()
    return write_images(tmp_path / "images", {"a.png": left, "db/b.png": right, "z.png": left[::-1]})
