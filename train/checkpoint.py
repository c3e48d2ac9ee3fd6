"""The reader and the writer of checkpoints. They are safetensors files, so loading unpickles nothing.

The file's metadata has "format", the version; "record", the JSON of `serialize_metadata`; and optionally
"feature_ids". Its tensors are "model/NAME" for each entry of the model's state dict, and "TASK/PARAMETER_INDEX/NAME"
for each optimizer's state.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor, nn

from runtime.bundle import WEIGHTS_FILE, Bundle, compute_sha256, resolve_model_directory
from runtime.core.atomic import PathLike, atomic_write
from runtime.errors import InputError, ModelError
from train.feature_id import record_feature_id
from train.models import MODELS, Model
from train.settings import Settings
from train.task import TrainingTask

FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.safetensors"
MODEL_PREFIX = "model/"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingMetadata:
    """The provenance of a set of weights.

    Attributes:
        model_name: A key of `MODELS`.
        settings: That model's settings.
        dataset_names: The names of the `--data` directories, without their paths.
        command: The command that reproduces the run.
        step: The number of completed steps of the schedule.
        init_hash: The `Checkpoint.weights_hash` of the initial weights, if it is known.
    """

    model_name: str
    settings: Settings
    dataset_names: list[str]
    command: str
    step: int = 0
    init_hash: str | None = None


def serialize_metadata(metadata: TrainingMetadata) -> dict[str, Any]:
    """Return the JSON object that a checkpoint and a bundle's manifest store for `metadata`."""
    record = {
        "model": metadata.model_name,
        "settings": metadata.settings.serialize(),
        "data": metadata.dataset_names,
        "command": metadata.command,
        "step": metadata.step,
    }
    return record | ({"init": metadata.init_hash} if metadata.init_hash else {})


def parse_metadata(record: Mapping[str, Any], source: Path) -> TrainingMetadata:
    """Invert `serialize_metadata`.

    Args:
        record: The stored JSON object.
        source: The file or directory that it came from, for error messages.

    Returns:
        The metadata. A setting that `record` lacks has the default of its field.

    Raises:
        ModelError: a key is missing, or the model or a setting is unknown.
    """
    try:
        if record["model"] not in MODELS:
            raise InputError(f"model '{record['model']}' is not one of {', '.join(MODELS)}")
        settings_class = type(MODELS[record["model"]].defaults)
        return TrainingMetadata(
            model_name=record["model"],
            settings=settings_class().apply_overrides(record["settings"]),
            dataset_names=list(record["data"]),
            command=str(record["command"]),
            step=int(record["step"]),
            init_hash=record.get("init"),
        )
    except KeyError as error:
        raise ModelError(f"the training metadata of {source} has no key {error}") from error
    except (AttributeError, InputError, TypeError, ValueError) as error:
        raise ModelError(f"the training metadata of {source} is invalid: {error}") from error


@dataclass(frozen=True)
class Checkpoint:
    """Stored weights with their metadata.

    Attributes:
        source: The checkpoint file or the bundle directory.
        metadata: The provenance of the weights.
        tensors: The weights and, for a run, the optimizer states, by their stored names.
        feature_ids: The feature identifiers that were assigned earlier; see `train.feature_id`.
    """

    source: Path
    metadata: TrainingMetadata
    tensors: dict[str, Tensor]
    feature_ids: dict[str, str]

    @classmethod
    def open(cls, source: PathLike) -> "Checkpoint":
        """Read the weights of a pretrained model, a bundle or a run.

        Args:
            source: A name or a directory, which `resolve_model_directory` resolves.

        Returns:
            The checkpoint.

        Raises:
            ModelError: `source` does not exist, is corrupt or has a later format.
        """
        path = resolve_model_directory(source) / CHECKPOINT_FILE
        if path.exists():
            return _read_checkpoint_file(path)
        bundle = Bundle.open(source)
        weights = load(bundle.read_verified_file(WEIGHTS_FILE))
        tensors = {MODEL_PREFIX + name: tensor for name, tensor in weights.items()}
        metadata = parse_metadata(bundle.training, bundle.directory)
        return cls(bundle.directory, metadata, tensors, record_feature_id(weights, bundle.feature_id))

    @property
    def weights_hash(self) -> str:
        """16 hexadecimal digits of the SHA-256 of the model's tensors."""
        return compute_sha256(save(_select_tensors(self.tensors, MODEL_PREFIX)))[:16]

    def create_model(self) -> Model:
        """Build the model and load its weights.

        Returns:
            The model, on the CPU and in evaluation mode.

        Raises:
            ModelError: a tensor is missing, unexpected or has the wrong shape.
        """
        model = MODELS[self.metadata.model_name].create(self.metadata.settings)
        self._load_weights(model, _select_tensors(self.tensors, MODEL_PREFIX))
        return model.eval()

    def initialize_model(self, model: Model) -> None:
        """Copy each network that this checkpoint and `model` both have.

        If a network's architecture settings differ from the stored ones, only the tensors that still fit are copied.

        Args:
            model: The model to initialize. It may be of another class than the stored one.

        Raises:
            ModelError: the stored tensors of any other common network have other names or shapes.
        """
        for network_name, network in model.named_children():
            stored = _select_tensors(self.tensors, f"{MODEL_PREFIX}{network_name}.")
            current = network.state_dict()
            weights = {name: tensor for name, tensor in stored.items() if name in current}
            stored_architecture = self.metadata.settings.get_architecture(network_name)
            if (
                model.name == self.metadata.model_name
                and model.settings.get_architecture(network_name) != stored_architecture
            ):
                weights = {name: tensor for name, tensor in weights.items() if tensor.shape == current[name].shape}
                message = "the %s of --init has another architecture: copying %d of %d tensors"
                logger.warning(message, network_name, len(weights), len(current))
                weights = current | weights
            if stored:
                self._load_weights(network, weights)

    def restore_training_state(self, model: Model, tasks: Sequence[TrainingTask]) -> None:
        """Load the weights and the optimizer states.

        Args:
            model: A model with the stored settings.
            tasks: The distinct tasks of its schedule.

        Raises:
            ModelError: a tensor is missing, unexpected or has the wrong shape.
        """
        self._load_weights(model, _select_tensors(self.tensors, MODEL_PREFIX))
        for task in tasks:
            state: dict[int, dict[str, Tensor]] = {}
            for key, tensor in _select_tensors(self.tensors, f"{task.name}/").items():
                parameter_index, name = key.split("/")
                state.setdefault(int(parameter_index), {})[name] = tensor
            task.optimizer.load_state_dict(task.optimizer.state_dict() | {"state": state})

    def _load_weights(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        try:
            module.load_state_dict(weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()
            raise ModelError(f"the weights in {self.source} do not fit {type(module).__name__}: {cause}") from error


def write_checkpoint(
    run_directory: Path,
    metadata: TrainingMetadata,
    model: Model,
    tasks: Sequence[TrainingTask],
    feature_ids: Mapping[str, str],
) -> None:
    """Replace a run's checkpoint atomically.

    Args:
        run_directory: The directory of the file.
        metadata: The provenance, with the current step.
        model: The source of the weights.
        tasks: The sources of the optimizer states.
        feature_ids: Those of the checkpoint from which the run started.

    Raises:
        InputError: the file cannot be written.
    """
    tensors = {MODEL_PREFIX + name: tensor for name, tensor in model.state_dict().items()}
    for task in tasks:
        for parameter_index, state in task.optimizer.state_dict()["state"].items():
            tensors |= {f"{task.name}/{parameter_index}/{name}": tensor for name, tensor in state.items()}
    header = {
        "format": str(FORMAT_VERSION),
        "record": json.dumps(serialize_metadata(metadata)),
        "feature_ids": json.dumps(dict(feature_ids)),
    }
    content = save({name: tensor.contiguous() for name, tensor in tensors.items()}, header)
    with atomic_write(run_directory / CHECKPOINT_FILE) as temporary_path:
        temporary_path.write_bytes(content)


def _read_checkpoint_file(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata()
            if header["format"] != str(FORMAT_VERSION):
                raise ModelError(f"{path} has format {header['format']}, expected {FORMAT_VERSION}; upgrade rfmatch")
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        record = json.loads(header["record"])
        if "feature_ids" in header:
            feature_ids = dict(json.loads(header["feature_ids"]))
        else:
            feature_ids = record_feature_id(_select_tensors(tensors, MODEL_PREFIX))
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is corrupt: {error}") from error
    return Checkpoint(path, parse_metadata(record, path), tensors, feature_ids)


def _select_tensors(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
