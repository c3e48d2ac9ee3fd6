"""The training loop."""

import json
import logging
import math
import tempfile
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from runtime.core.interrupts import defer_interrupts, is_interrupt_pending
from runtime.errors import Error, InputError
from train.checkpoint import TrainingMetadata, write_checkpoint
from train.data.batches import BatchLoader
from train.data.dataset import TrainingData
from train.data.seeded_source import SeededSource
from train.distributed import DistributedContext
from train.models.model import Model
from train.task import Losses, TrainingTask

LOG_FILE = "log.jsonl"
LOG_INTERVAL = 25  # steps; reading a loss synchronizes the host with the GPU
LOSS_SMOOTHING = 0.98
VALIDATION_BATCH_COUNT = 8
VALIDATION_SEED_SEQUENCE = (0, 0)

Batch = Sequence[np.ndarray | Tensor]

logger = logging.getLogger(__name__)


class DivergedError(Error):
    """A loss is NaN or infinite."""


class LossModule(nn.Module):
    """A model whose `forward` computes a task's losses, as DistributedDataParallel requires.

    Args:
        model: The model.
        context: Provides the device and the autocast mode.
    """

    def __init__(self, model: Model, context: DistributedContext) -> None:
        super().__init__()
        self.model = model
        self.context = context

    def forward(self, task: TrainingTask, batch: Batch) -> Losses:
        """Return the losses of `task` on `batch`, which is first copied to the device."""
        tensors = [torch.as_tensor(array).to(self.context.device, non_blocking=True) for array in batch]
        with self.context.autocast():
            return task.compute_losses(*tensors)


class Trainer:
    """Runs a model's schedule, and writes the checkpoint and the log.

    Args:
        model: The model, which is moved to the device.
        data: The training split and the validation split.
        run_directory: The directory of the checkpoint and the log.
        context: The device, the rank and the number of workers.
        feature_ids: Stored in each checkpoint; see `train.feature_id`.

    Attributes:
        tasks: The distinct tasks of the schedule.
        source: The training split, with this process's seed.
    """

    def __init__(
        self,
        model: Model,
        data: tuple[TrainingData, TrainingData],
        run_directory: Path,
        context: DistributedContext,
        feature_ids: Mapping[str, str],
    ) -> None:
        self._feature_ids = feature_ids
        self.model = model.to(context.device)
        self._run_directory = run_directory
        self._context = context
        self._schedule = model.create_schedule()
        self._task_steps: dict[TrainingTask, list[int]] = defaultdict(list)
        for step, task in enumerate(self._schedule):
            self._task_steps[task].append(step)
        self.tasks = list(self._task_steps)
        self.source = SeededSource(data[0], (model.settings.seed, context.rank))
        self._validation_source = SeededSource(data[1], VALIDATION_SEED_SEQUENCE)
        self._validation_batches: dict[TrainingTask, list[Batch]] = {}
        self._loss_module = LossModule(model, context)
        self._distributed_module = context.wrap_ddp(self._loss_module)
        self._running_losses: dict[TrainingTask, dict[str, float]] = {}
        self._update_counts: Counter[TrainingTask] = Counter()
        self._first_update_time: float | None = None

    def train(self, metadata: TrainingMetadata, save_interval: float, time_limit: float | None = None) -> None:
        """Run the schedule from `metadata.step` to its end.

        Under `handle_stop_signals`, an interrupt is raised after the current step is complete and saved.

        Args:
            metadata: Stored in each checkpoint, with the current step.
            save_interval: The time between checkpoints, in seconds.
            time_limit: If set, steps are skipped evenly so that the schedule ends after this many seconds.

        Raises:
            DivergedError: a loss is not finite. The previous checkpoint is kept.
            InputError: the run directory is not writable, or the data is unusable.
        """
        deadline = time.monotonic() + time_limit if time_limit is not None else math.inf
        if self._context.is_main_process:
            self._start_log(metadata.step)
        loader = BatchLoader([task.create_sampler for task in self._schedule], self.source, self._context.worker_count)
        batches = loader.iterate_batches(metadata.step, self._generate_steps(metadata.step, deadline))
        progress_bar = tqdm(
            total=len(self._schedule),
            initial=metadata.step,
            disable=None if self._context.is_main_process else True,
            mininterval=1,
        )
        save_time = time.monotonic()
        pending_losses: list[tuple[int, Losses]] = []
        with defer_interrupts(), progress_bar:
            for step, batch in batches:
                pending_losses.append((step, self.run_step(step, batch)))
                self._first_update_time = self._first_update_time or time.monotonic()
                must_stop = self._context.reduce_any(is_interrupt_pending()) or step == len(self._schedule) - 1
                must_save = must_stop or time.monotonic() - save_time >= save_interval
                if must_save or len(pending_losses) == LOG_INTERVAL:
                    self._update_running_losses(pending_losses)
                    pending_losses.clear()
                    progress_bar.set_postfix(self._running_losses[self._schedule[step]], refresh=False)
                    progress_bar.update(step + 1 - progress_bar.n)
                if must_save and self._context.is_main_process:
                    self._save(replace(metadata, step=step + 1))
                    save_time = time.monotonic()
                if must_stop:
                    break

    def run_step(self, step: int, batch: Batch) -> Losses:
        """Update the network of one step's task.

        Args:
            step: The index in the schedule, which determines the task and its learning rate.
            batch: A batch from that task's sampler.

        Returns:
            The detached losses before the update.
        """
        task = self._schedule[step]
        self.model.eval().requires_grad_(False)
        task.network.train().requires_grad_(True)
        progress = bisect_left(self._task_steps[task], step) / len(self._task_steps[task])
        for group in task.optimizer.param_groups:
            group["lr"] = task.optimizer.defaults["lr"] * task.lr_schedule(progress)
        losses = self._distributed_module(task, batch)
        _sum_losses(losses).backward()
        task.optimizer.step()
        task.optimizer.zero_grad()
        self._update_counts[task] += 1
        return {name: loss.detach() for name, loss in losses.items()}

    def _generate_steps(self, first_step: int, deadline: float) -> Iterator[int]:
        """Yield step indices up to the last, and skip those that the time until `deadline` does not allow."""
        last_step = len(self._schedule) - 1
        step = first_step
        while step < last_step:
            yield step
            step += 1
            if self._first_update_time is not None:
                elapsed_fraction = (time.monotonic() - self._first_update_time) / max(
                    deadline - self._first_update_time, 1e-9
                )
                step = max(step, first_step + int(elapsed_fraction * (last_step - first_step)))
        yield last_step

    def _start_log(self, first_step: int) -> None:
        """Check that the run directory is writable, and validate the initial weights of a new run."""
        entry = {} if first_step else self._validate(self.tasks, first_step)
        with self._translate_os_errors():
            self._run_directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._run_directory).close()
            (self._run_directory / LOG_FILE).open("a" if first_step else "w").close()
        if entry:
            self._write_log({"step": first_step} | entry)

    def _save(self, metadata: TrainingMetadata) -> None:
        entry: dict[str, float] = {"step": metadata.step}
        for task, losses in self._running_losses.items():
            entry |= {f"{task.name}/{name}": round(loss, 4) for name, loss in losses.items()}
            entry[f"{task.name}/updates"] = self._update_counts[task]
        entry |= self._validate(list(self._running_losses), metadata.step)
        write_checkpoint(self._run_directory, metadata, self.model, self.tasks, self._feature_ids)
        self._write_log(entry)
        self._running_losses.clear()
        self._update_counts.clear()

    def _write_log(self, entry: dict[str, float]) -> None:
        with self._translate_os_errors(), (self._run_directory / LOG_FILE).open("a") as file:
            file.write(json.dumps(entry) + "\n")
        logger.info(json.dumps(entry))

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write to {self._run_directory}: {error.strerror}") from error

    @torch.no_grad()
    def _validate(self, tasks: Sequence[TrainingTask], step: int) -> dict[str, float]:
        """Return the log entries with each task's mean total loss on the validation split."""
        self.model.eval()
        entry = {}
        for task in tasks:
            if task not in self._validation_batches:
                sampler = task.create_sampler(self._validation_source)
                self._validation_batches[task] = [sampler(index) for index in range(VALIDATION_BATCH_COUNT)]
            totals = [_sum_losses(self._loss_module(task, batch)) for batch in self._validation_batches[task]]
            loss = torch.stack(totals).mean().item()
            _check_finite(loss, f"{task.name} validation", step)
            entry[f"{task.name}/validation"] = round(loss, 4)
        return entry

    def _update_running_losses(self, pending_losses: Sequence[tuple[int, Losses]]) -> None:
        values = iter(torch.stack([loss for _, losses in pending_losses for loss in losses.values()]).tolist())
        for step, losses in pending_losses:
            task = self._schedule[step]
            means = self._running_losses.setdefault(task, {})
            for name in losses:
                value = next(values)
                _check_finite(value, task.name, step + 1)
                means[name] = LOSS_SMOOTHING * means.get(name, value) + (1 - LOSS_SMOOTHING) * value


def _sum_losses(losses: Losses) -> Tensor:
    return torch.stack(list(losses.values())).sum()


def _check_finite(loss: float, name: str, step: int) -> None:
    if not math.isfinite(loss):
        raise DivergedError(f"the {name} loss is not finite at step {step}; lower the learning rate")
