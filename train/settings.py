"""The hyperparameters of a training run. Each model extends `Settings`."""

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, TypeVar

from runtime.errors import InputError

SettingsType = TypeVar("SettingsType", bound="Settings")
BOOLEAN_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def define_setting(
    key: str, default: Any, minimum: float = 0, maximum: float = math.inf, network: str | None = None
) -> Any:
    """Declare a field of a `Settings` class.

    Args:
        key: The setting's name in `--set`, in checkpoints and in manifests. It is part of the file formats.
        default: The value for a stored run that lacks `key`. The values for a new run are in `Model.defaults`.
        minimum: The smallest valid value.
        maximum: The largest valid value.
        network: The name of the network whose architecture the setting defines, if any.

    Returns:
        The dataclass field. The setting has the type of `default`.
    """
    return field(default=default, metadata={"key": key, "range": (minimum, maximum), "network": network})


@dataclass(frozen=True)
class Settings:
    """The settings that all models have.

    Raises:
        InputError: a value is outside its range.
    """

    step_count: int = define_setting("steps", 100_000, minimum=1)  # over all tasks
    seed: int = define_setting("seed", 0, maximum=2**63 - 1)
    learning_rate: float = define_setting("rate", 6e-3)  # the peak for the descriptor
    batch_size: int = define_setting("batch", 512, minimum=2)  # patch pairs per descriptor step
    view_width: int = define_setting("width", 320, minimum=64, maximum=4096)
    view_height: int = define_setting("height", 240, minimum=64, maximum=4096)

    def __post_init__(self) -> None:
        for key, setting in self._get_fields().items():
            value = getattr(self, setting.name)
            minimum, maximum = setting.metadata["range"]
            if not minimum <= value <= maximum or math.isinf(value):
                expected = f"finite and at least {minimum}" if math.isinf(maximum) else f"in [{minimum}, {maximum}]"
                raise InputError(f"setting '{key}' must be {expected}, got {value}")

    @property
    def view_size(self) -> tuple[int, int]:
        """The (width, height) of a training view, in pixels."""
        return self.view_width, self.view_height

    def serialize(self) -> dict[str, Any]:
        """Return the value of each setting by its key."""
        return {key: getattr(self, setting.name) for key, setting in self._get_fields().items()}

    def get_architecture(self, network_name: str) -> dict[str, Any]:
        """Return, by key, the settings that define the architecture of the network named `network_name`."""
        return {
            key: getattr(self, setting.name)
            for key, setting in self._get_fields().items()
            if setting.metadata["network"] == network_name
        }

    def apply_overrides(self: SettingsType, overrides: Mapping[str, Any]) -> SettingsType:
        """Replace some values.

        Args:
            overrides: Values by key. A string is parsed as the setting's type.

        Returns:
            A copy with those values.

        Raises:
            InputError: a key is unknown, or a value has the wrong type or is outside its range.
        """
        settings = self._get_fields()
        values = {}
        for key, value in overrides.items():
            if key not in settings:
                raise InputError(f"unknown setting '{key}'; expected one of {', '.join(settings)}")
            value_type: Any = type(settings[key].default)
            try:
                parsed = BOOLEAN_VALUES[str(value).lower()] if value_type is bool else value_type(value)
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"setting '{key}' must have type {value_type.__name__}, got '{value}'") from error
            values[settings[key].name] = parsed
        return replace(self, **values)

    def _get_fields(self) -> dict[str, Field[Any]]:
        return {setting.metadata["key"]: setting for setting in fields(self)}
