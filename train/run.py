"""Starting and resuming a run: which settings and weights apply, and which options conflict with a checkpoint."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import torch

from runtime.bundle import list_pretrained_models
from runtime.errors import InputError
from train.checkpoint import CHECKPOINT_FILE, Checkpoint, TrainingMetadata
from train.data.dataset import load_training_data
from train.distributed import init_distributed
from train.models import MODELS
from train.trainer import Trainer

NETWORK_NAMES = "detector", "descriptor", "verifier"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    """The options of `rfmatch-train`.

    Attributes:
        model_name: A key of `MODELS`.
        data_directories: The datasets.
        run_directory: The directory of the checkpoint and the log. If it has a checkpoint, that run is resumed.
        init: The initial weights: a pretrained model's name, a bundle directory or a run directory.
        preset: A key of the model's `presets`.
        overrides: Settings by key, which take precedence over the preset.
        worker_count: The number of batch workers. None keeps a resumed run's, or selects one for the device.
        save_interval: The time between checkpoints, in seconds.
        time_limit: The time after which the schedule must end, in seconds.
    """

    model_name: str
    data_directories: Sequence[Path]
    run_directory: Path
    init: str | None = None
    preset: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    worker_count: int | None = None
    save_interval: float = 120
    time_limit: float | None = None

    @property
    def dataset_names(self) -> list[str]:
        """The names of `data_directories`, without their paths."""
        return [directory.resolve().name for directory in self.data_directories]


def run_training(options: RunOptions) -> None:
    """Start a run, or resume the one in `options.run_directory`.

    Args:
        options: The model, the data and the settings.

    Raises:
        InputError: an option or the data is invalid, or an option conflicts with the existing run.
        ModelError: the initial weights or the existing checkpoint are corrupt or do not fit the model.
        DivergedError: a loss is not finite.
    """
    if options.time_limit is not None and torch.distributed.is_torchelastic_launched():
        raise InputError("--time-limit cannot be used with torchrun, whose processes must run the same steps")
    initial = None if options.init is None else Checkpoint.open(options.init)
    resumed = None
    if (options.run_directory / CHECKPOINT_FILE).exists():
        resumed = Checkpoint.open(options.run_directory.absolute())
        metadata = _create_resumed_metadata(options, resumed.metadata, initial)
    else:
        metadata = _create_new_metadata(options, initial)
    data = load_training_data(options.data_directories)
    if metadata.step >= metadata.settings.step_count:
        logger.info("%s is already complete, at step %d", options.run_directory, metadata.step)
        return

    cv2.setNumThreads(1)  # the images are too small for OpenCV's thread pool
    torch.manual_seed(metadata.settings.seed)
    model = MODELS[options.model_name].create(metadata.settings)
    if initial and not resumed:
        initial.initialize_model(model)
    parent = resumed or initial
    worker_option = _get_option(metadata.command, "--workers")
    with init_distributed(None if worker_option is None else int(worker_option)) as context:
        trainer = Trainer(model, data, options.run_directory, context, parent.feature_ids if parent else {})
        if resumed:
            resumed.restore_training_state(model, trainer.tasks)
        trainer.train(metadata, options.save_interval, options.time_limit)


def _create_new_metadata(options: RunOptions, initial: Checkpoint | None) -> TrainingMetadata:
    """Apply to the model's defaults the architecture of `initial`, then the preset, then the overrides."""
    settings = MODELS[options.model_name].defaults
    if initial and initial.metadata.model_name == options.model_name:
        for network_name in NETWORK_NAMES:
            settings = settings.apply_overrides(initial.metadata.settings.get_architecture(network_name))
    return TrainingMetadata(
        model_name=options.model_name,
        settings=settings.apply_overrides(_get_overrides(options)),
        dataset_names=options.dataset_names,
        command=_format_command(options),
        init_hash=initial.weights_hash if initial else None,
    )


def _create_resumed_metadata(
    options: RunOptions, stored: TrainingMetadata, initial: Checkpoint | None
) -> TrainingMetadata:
    """Return `stored` with the options that a resumed run can honor, and reject the others."""

    def reject(conflict: str) -> InputError:
        return InputError(f"{options.run_directory} holds another run ({stored.command}): {conflict}")

    if options.model_name != stored.model_name:
        raise reject("the model differs; choose a new --out")
    if options.dataset_names != stored.dataset_names:
        raise reject("--data differs; choose a new --out")
    stored_values = stored.settings.serialize()
    for key, value in stored.settings.apply_overrides(_get_overrides(options)).serialize().items():
        if value != stored_values[key]:
            raise reject(f"setting '{key}' is {stored_values[key]}, not {value}; choose a new --out")
    if initial and options.init:
        # A checkpoint without `init_hash` identifies its initial weights only by the name in its command.
        is_same_name = Path(options.init).name == _get_option(stored.command, "--init")
        if not (initial.weights_hash == stored.init_hash if stored.init_hash else is_same_name):
            raise reject(f"it did not start from --init {options.init}; omit --init, or choose a new --out")
    command = stored.command
    for option, value in _get_execution_options(options).items():
        if value != _get_option(command, option):
            if stored.step >= stored.settings.step_count:
                raise reject(f"it is complete, so {option} {value} would have no effect")
            command += f" {option} {value}"
    return replace(stored, command=command)


def _get_overrides(options: RunOptions) -> dict[str, Any]:
    presets = MODELS[options.model_name].presets
    if options.preset is not None and options.preset not in presets:
        raise InputError(
            f"{options.model_name} has no preset '{options.preset}'; it has {', '.join(presets) or 'none'}"
        )
    return {**presets.get(options.preset or "", {}), **options.overrides}


def _get_execution_options(options: RunOptions) -> dict[str, str]:
    """Return the given options that affect the weights, but may change when a run is resumed."""
    values = {"--workers": options.worker_count, "--time-limit": options.time_limit}
    return {option: f"{value:g}" for option, value in values.items() if value is not None}


def _format_command(options: RunOptions) -> str:
    """Return the command that reproduces the run. Bundles publish it, so it has names in place of paths."""
    arguments = ["rfmatch-train", options.model_name, "--data", *options.dataset_names, "--out", "RUN"]
    if options.init:
        init_name = Path(options.init).name
        is_shadowed = init_name != options.init and init_name in list_pretrained_models()
        arguments += ["--init", f"./{init_name}" if is_shadowed else init_name]
    if options.preset:
        arguments += ["--preset", options.preset]
    for option, value in _get_execution_options(options).items():
        arguments += [option, value]
    if options.overrides:
        arguments += ["--set", *(f"{key}={value}" for key, value in options.overrides.items())]
    return shlex.join(arguments)


def _get_option(command: str, option: str) -> str | None:
    """Return the value of the last occurrence of `option` in `command`."""
    arguments = shlex.split(command)
    return dict(pairwise(arguments)).get(option)
