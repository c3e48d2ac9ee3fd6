"""The interface between a model and the trainer or the exporter."""

from typing import Any, ClassVar

from torch import nn

from runtime.core.config import ModelConfig
from train.settings import Settings
from train.task import TrainingTask


class Model(nn.Module):
    """The networks of one matcher.

    Args:
        settings: The hyperparameters.
        config: The stages around the networks.
        descriptor: Maps (N, P) patches to a tuple of (N, D) unit descriptors and, optionally, (N, 2) offsets.
        detector: Maps a (1, 1, H, W) frame to the input of `config.head`. None for a `CornerHead`.
        verifier: Maps two sets of (N, P) patches to (N,) probabilities that they match.

    Attributes:
        name: The name on the command line.
        defaults: The settings of a new run.
        presets: For each `--preset`, overrides by setting key.
    """

    name: ClassVar[str]
    defaults: ClassVar[Settings]
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    def __init__(
        self,
        settings: Settings,
        config: ModelConfig,
        descriptor: nn.Module,
        detector: nn.Module | None = None,
        verifier: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.config = config
        self.detector = detector
        self.descriptor = descriptor
        self.verifier = verifier

    @classmethod
    def create(cls, settings: Settings) -> "Model":
        """Return an instance of this class of `MODELS` with `settings` and random weights."""
        return cls(settings)  # type: ignore[call-arg]

    def create_schedule(self) -> list[TrainingTask]:
        """Return the task of each of the `settings.step_count` steps, with new optimizers."""
        raise NotImplementedError
