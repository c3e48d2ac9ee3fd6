import pytest

from tests.helpers.datasets import write_photos
from train import trainer


@pytest.fixture(autouse=True)
def validate_on_one_batch(monkeypatch):
    monkeypatch.setattr(trainer, "VALIDATION_BATCH_COUNT", 1)


@pytest.fixture
def photo_directory(tmp_path):
    return write_photos(tmp_path / "photos")
