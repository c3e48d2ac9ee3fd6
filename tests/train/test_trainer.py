"""The training loop: learning, interruption, resumption and data parallelism."""

import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from tests.train.helpers import create_arguments, get_small_settings, load_parameters, read_log, run_command
from train import dense, trainer
from train.checkpoint import CHECKPOINT_FILE, Checkpoint
from train.data.dataset import load_training_data
from train.distributed import DistributedContext
from train.models import MODELS
from train.trainer import Trainer

RANK_SCRIPT = """
import os, sys, torch, train.cli, train.trainer

train_schedule = train.trainer.Trainer.train

def train_and_save_state(self, *arguments):
    train_schedule(self, *arguments)
    torch.save([list(self.model.parameters()), self.source.seed_sequence], f"{sys.argv[0]}.{os.environ['RANK']}")

train.trainer.Trainer.train = train_and_save_state
sys.exit(train.cli.main())
"""


def intercept_step(monkeypatch, intercepted_step, transform_batch):
    run_step = Trainer.run_step

    def run_intercepted_step(self, step, batch):
        return run_step(self, step, transform_batch(batch) if step == intercepted_step else batch)

    monkeypatch.setattr(Trainer, "run_step", run_intercepted_step)


def freeze_peaks(find_peaks):
    """A detector's targets are its own peaks, which move as it learns, so return the first ones on every call."""
    results = {}
    return lambda scores, selection, count: results.setdefault(selection, find_peaks(scores, selection, count))


@pytest.mark.parametrize("model_name", ["fast", "rfnet", "vggdet", "spectral"])
def test_each_task_lowers_its_loss(model_name, photo_directory, tmp_path, monkeypatch):
    torch.manual_seed(0)
    overrides = {"steps": 200} | ({"descriptor_alone": 0.3, "depth": 4} if model_name == "rfnet" else {})
    model_class = MODELS[model_name]
    model = model_class.create(model_class.defaults.apply_overrides(get_small_settings(model_name) | overrides))
    runner = Trainer(
        model, load_training_data([photo_directory]), tmp_path, DistributedContext(torch.device("cpu")), {}
    )
    task_names = [task.name for task in model.create_schedule()]
    find_peaks = dense.find_peaks
    for task in runner.tasks:
        monkeypatch.setattr(dense, "find_peaks", freeze_peaks(find_peaks))
        step = [index for index, name in enumerate(task_names) if name == task.name][2]
        batch = task.create_sampler(runner.source)(0)
        totals = [sum(runner.run_step(step, batch).values()) for _ in range(10)]
        assert min(totals[-3:]) < 0.97 * totals[0], task.name


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stop_signal_saves_current_step(photo_directory, tmp_path, monkeypatch, request, signal_number):
    # A shell starts a background job with SIGINT ignored, and the commands leave an ignored signal ignored.
    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal_number, previous_handler))

    def send_signal(batch):
        signal.raise_signal(signal_number)
        return batch

    intercept_step(monkeypatch, 2, send_signal)
    assert run_command("fast", [photo_directory], tmp_path / "run", "--steps", 9) == 128 + signal_number
    assert Checkpoint.open(tmp_path / "run").metadata.step == 3


@pytest.mark.parametrize(("signal_number", "worker_count"), [(signal.SIGKILL, 0), (signal.SIGTERM, 2)])
def test_killed_run_resumes_to_identical_weights(photo_directory, tmp_path, signal_number, worker_count):
    def create_run_arguments(name):
        return "fast", [photo_directory], tmp_path / name, "--steps", 40, "--workers", worker_count

    command = [sys.executable, "-m", "train", *create_arguments(*create_run_arguments("killed")), "--save-every", "0"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment, start_new_session=True) as process:
        while process.poll() is None and not (tmp_path / "killed" / CHECKPOINT_FILE).exists():
            time.sleep(0.01)
        os.killpg(process.pid, signal_number)
        assert b"Traceback" not in process.stderr.read()
    assert Checkpoint.open(tmp_path / "killed").metadata.step < 40
    for name in "killed", "uninterrupted":
        assert run_command(*create_run_arguments(name)) == 0
    torch.testing.assert_close(load_parameters(tmp_path / "killed"), load_parameters(tmp_path / "uninterrupted"))


def test_time_limit_skips_steps_and_completes_schedule(photo_directory, tmp_path, monkeypatch):
    class MockClock:
        monotonic = itertools.count().__next__  # one second per reading

    monkeypatch.setattr(trainer, "time", MockClock)
    arguments = "--steps", 10_000, "--time-limit", 60
    assert run_command("vggdet", [photo_directory], tmp_path / "run", "detector_share=0.4", *arguments) == 0
    entry = read_log(tmp_path / "run")[-1]
    assert entry["step"] == 10_000
    assert 5 < entry["detector/updates"] < entry["repeatability/updates"] < 30


def test_nan_stops_run_and_keeps_previous_checkpoint(photo_directory, tmp_path, monkeypatch, capsys):
    intercept_step(monkeypatch, 2, lambda batch: [array * np.float32("nan") for array in batch])
    assert run_command("fast", [photo_directory], tmp_path / "run", "--steps", 5, "--save-every", 0) == 2
    assert "not finite at step 3" in capsys.readouterr().err
    assert Checkpoint.open(tmp_path / "run").metadata.step == 2
    assert load_parameters(tmp_path / "run").isfinite().all()


def test_two_processes_share_gradients(photo_directory, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(RANK_SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    arguments = create_arguments("rfnet", [photo_directory], tmp_path / "run", "depth=3", "--steps", 10)
    subprocess.run([*torchrun, "--nproc-per-node", "2", script, *arguments], check=True)
    parameters0, seed_sequence0 = torch.load(f"{script}.0")
    parameters1, seed_sequence1 = torch.load(f"{script}.1")
    assert seed_sequence0 != seed_sequence1
    assert all(map(torch.equal, parameters0, parameters1))
    assert Checkpoint.open(tmp_path / "run").metadata.step == 10
