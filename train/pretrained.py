"""Trained networks as PyTorch modules."""

from torch import nn

from runtime.core.atomic import PathLike
from runtime.errors import ModelError
from train.checkpoint import Checkpoint


def load_network(model: PathLike, network_name: str) -> nn.Module:
    """Load one network of a model.

    Args:
        model: A pretrained model's name, a bundle directory or a run directory.
        network_name: "detector", "descriptor" or "verifier".

    Returns:
        The network with its FP32 weights, on the CPU and in evaluation mode.

    Raises:
        ModelError: `model` does not exist or is corrupt, or it has no such network.
    """
    networks = dict(Checkpoint.open(model).create_model().named_children())
    if network_name not in networks:
        raise ModelError(f"model '{model}' has no network '{network_name}'; it has {', '.join(networks)}")
    return networks[network_name]
