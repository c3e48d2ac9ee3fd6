"""The options of `rfmatch-train`, and its errors."""

import shutil

import cv2
import numpy as np
import pytest
import torch

from tests.helpers.datasets import write_brown, write_photos, write_registered, write_sequence
from tests.train.helpers import load_parameters, read_log, rewrite_checkpoint, run_command
from train.checkpoint import CHECKPOINT_FILE, Checkpoint
from train.models import MODELS
from train.trainer import Trainer


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    photo_directory = write_photos(directory / "photos")
    assert (
        run_command("fast", [photo_directory], directory / "run", "--steps", 2, "--init", "fast", "--workers", 0) == 0
    )
    return directory / "run"


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_fine_tunes_on_every_layout(model, photo_directory, tmp_path):
    writers = write_sequence, write_registered, write_brown
    data_directories = [photo_directory, *(write(tmp_path / write.__name__) for write in writers)]
    assert run_command(model, data_directories, tmp_path / "run", "--init", model, "--steps", 8) == 0
    assert 0.95 < torch.cosine_similarity(load_parameters(tmp_path / "run"), load_parameters(model), 0) < 1
    initial_entry, final_entry = read_log(tmp_path / "run")
    assert (initial_entry["step"], final_entry["step"]) == (0, 8)
    assert initial_entry["descriptor/validation"] != final_entry["descriptor/validation"]
    assert str(tmp_path) not in str(Checkpoint.open(tmp_path / "run").metadata)


@pytest.mark.parametrize("model_name", ["rfnet", "vggdet", "spectral"])
def test_paper_preset_runs(model_name, photo_directory, tmp_path):
    assert run_command(model_name, [photo_directory], tmp_path / "run", "--preset", "paper", "--steps", 3) == 0
    rate_key = "verifier_rate" if model_name == "spectral" else "detector_rate"
    stored_settings = Checkpoint.open(tmp_path / "run").metadata.settings.serialize()
    assert stored_settings[rate_key] == MODELS[model_name].presets["paper"][rate_key]


def test_init_adopts_architecture(photo_directory, tmp_path):
    assert run_command("rfnet", [photo_directory], tmp_path / "shallow", "depth=2", "--steps", 1) == 0
    assert run_command("rfnet", [photo_directory], tmp_path / "run", "--init", tmp_path / "shallow", "--steps", 1) == 0
    assert len(Checkpoint.open(tmp_path / "run").create_model().detector.layers) == 2


def test_init_with_changed_architecture_copies_fitting_tensors(photo_directory, tmp_path, capsys):
    arguments = "verifier_width=4", "rate=0", "verifier_rate=0", "--init", "spectral", "--steps", 1
    assert run_command("spectral", [photo_directory], tmp_path / "run", *arguments) == 0
    assert "the verifier of --init has another architecture" in capsys.readouterr().err
    actual, expected = (Checkpoint.open(source).create_model().verifier for source in (tmp_path / "run", "spectral"))
    assert actual.blocks[0][0].out_channels == 4
    assert torch.equal(actual.decision.classes, expected.decision.classes)


def remove_images(directory):
    for path in directory.iterdir():
        path.unlink()


def blank_images(directory):
    for path in directory.iterdir():
        cv2.imwrite(str(path), np.zeros((1, 1), np.uint8))


@pytest.mark.parametrize(
    ("write", "corrupt", "expected_message"),
    [
        (write_photos, remove_images, "no images"),
        (write_photos, lambda directory: (directory / "2.png").write_text("text"), "2.png"),
        (write_photos, blank_images, "texture"),
        (write_registered, lambda directory: (directory / "1_B.jpg").unlink(), "1_a.png"),
        (write_sequence, lambda directory: (directory / "v_bike/H_1_3").write_text("1 2 3"), "H_1_3"),
        (write_sequence, lambda directory: (directory / "v_bike/2.pgm").unlink(), "H_1_2"),
        (write_brown, lambda directory: None, "only patch sets"),
    ],
)
def test_invalid_data_stops_before_training(tmp_path, capsys, write, corrupt, expected_message):
    corrupt(write(tmp_path / "data"))
    assert run_command("fast", [tmp_path / "data"], tmp_path / "run", "batch=4000", "width=64", "--steps", 1) == 2
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("model_name", "arguments", "expected_message"),
    [
        ("fast", ["rte=1"], "unknown setting 'rte'"),
        ("fast", ["rate=x"], "'rate' must have type float"),
        ("fast", ["rate=nan"], "'rate' must be finite and at least 0, got nan"),
        ("fast", ["--preset", "paper"], "fast has no preset 'paper'"),
        ("fast", ["--init", "accurate"], "do not fit PolarNet"),
        ("fast", ["--init", "absent"], "'absent' is neither"),
        ("spectral", ["depth=6"], "'depth' must be in [1, 5], got 6"),
        ("rfnet", ["descriptor_alone=0.9"], "must be at most 1"),
    ],
)
def test_invalid_option_is_rejected(photo_directory, tmp_path, capsys, model_name, arguments, expected_message):
    assert run_command(model_name, [photo_directory], tmp_path / "run", *arguments) == 2
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize("relative_path", ["file", "file/run", "blocked"])
def test_unwritable_output_fails_before_first_step(photo_directory, tmp_path, capsys, monkeypatch, relative_path):
    (tmp_path / "file").touch()
    (tmp_path / "blocked/log.jsonl").mkdir(parents=True)
    monkeypatch.setattr(Trainer, "run_step", lambda *arguments: pytest.fail("a step ran"))
    assert run_command("fast", [photo_directory], tmp_path / relative_path, "--steps", 1) == 2
    assert f"cannot write to {tmp_path / relative_path}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--steps", 3], "setting 'steps' is 2, not 3"),
        (["--init", "spectral"], "did not start from --init spectral"),
        (["--workers", 2], "--workers 2 would have no effect"),
        (["--time-limit", 5], "--time-limit 5 would have no effect"),
    ],
)
def test_finished_run_rejects_changed_option(run_directory, photo_directory, capsys, arguments, expected_message):
    assert run_command("fast", [photo_directory], run_directory, *arguments) == 2
    assert expected_message in capsys.readouterr().err


def test_finished_run_accepts_its_own_command(run_directory, photo_directory, capsys):
    expected = (run_directory / CHECKPOINT_FILE).read_bytes()
    assert run_command("fast", [photo_directory], run_directory, "--steps", 2, "--init", "fast", "--workers", 0) == 0
    assert "already complete" in capsys.readouterr().err
    assert (run_directory / CHECKPOINT_FILE).read_bytes() == expected


def test_resumed_run_honors_workers_and_rejects_other_init(run_directory, photo_directory, tmp_path, capsys):
    rewrite_checkpoint(run_directory, lambda header, record, tensors: record.update(step=1))
    other_directory = shutil.copytree(run_directory, tmp_path / "fast")
    assert run_command("fast", [photo_directory], run_directory, "--init", other_directory) == 2
    assert "did not start from" in capsys.readouterr().err
    assert run_command("fast", [photo_directory], run_directory, "--workers", 2) == 0
    assert run_command("fast", [photo_directory], other_directory) == 0
    assert Checkpoint.open(run_directory).metadata.command.endswith("--workers 2")
    assert not torch.equal(load_parameters(run_directory), load_parameters(other_directory))
