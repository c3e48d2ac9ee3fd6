"""Training tasks, with their optimizers and learning-rate schedules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from train.data.batches import SamplerFactory

LrSchedule = Callable[[float], float]  # the task's progress in [0, 1] -> the factor on its learning rate
Losses = dict[str, Tensor]  # scalars by name; training minimizes their sum

WARMUP_FRACTION = 0.03


def linear_warmup_decay(progress: float) -> float:
    """Return the learning-rate factor at `progress` in [0, 1]: a linear rise to 1, then a linear decay."""
    return min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION)) + 1e-3


@dataclass(frozen=True, eq=False)
class TrainingTask:
    """One network, trained on one type of batch.

    Attributes:
        name: The prefix of the task's optimizer state in a checkpoint, and of its entries in the log.
        network: The module that is trained. The rest of the model is frozen during the task's steps.
        optimizer: The optimizer of that module.
        create_sampler: Creates the function that generates the batches.
        compute_losses: Takes the arrays of a batch, as tensors on the training device.
        lr_schedule: The factor on the optimizer's learning rate.
    """

    name: str
    network: nn.Module
    optimizer: Optimizer
    create_sampler: SamplerFactory
    compute_losses: Callable[..., Losses]
    lr_schedule: LrSchedule = linear_warmup_decay


def create_optimizer(
    network: nn.Module, learning_rate: float, sgd_schedule: LrSchedule | None = None
) -> tuple[Optimizer, LrSchedule]:
    """Create AdamW with `linear_warmup_decay`, or the papers' SGD with momentum 0.9.

    Args:
        network: The module to optimize.
        learning_rate: The peak learning rate.
        sgd_schedule: The schedule for SGD. None selects AdamW.

    Returns:
        The optimizer and its schedule.
    """
    if sgd_schedule:
        return SGD(network.parameters(), learning_rate, momentum=0.9), sgd_schedule
    return AdamW(network.parameters(), learning_rate, fused=True), linear_warmup_decay


def build_schedule(
    step_count: int, phases: Sequence[tuple[TrainingTask, float]], final_cycle: Sequence[TrainingTask]
) -> list[TrainingTask]:
    """Assign a task to each step.

    Args:
        step_count: The total number of steps.
        phases: The tasks that run first, in order, each with its fraction of the steps.
        final_cycle: The tasks that alternate over the remaining steps.

    Returns:
        `step_count` tasks.
    """
    schedule = [task for task, fraction in phases for _ in range(int(step_count * fraction))]
    return schedule + list(islice(cycle(final_cycle), step_count - len(schedule)))
