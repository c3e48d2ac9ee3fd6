"""Export of a model as a bundle."""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from export.calibration import fit_orientation_weights, generate_calibration_data
from export.graphs.networks import export_network
from export.storage import serialize_graphs
from export.vocabulary import collect_descriptors, fit_vocabulary
from runtime import Matcher, samples
from runtime.bundle import MANIFEST_FILE, WEIGHTS_FILE, Bundle, compute_sha256
from runtime.core.atomic import PathLike, atomic_write
from runtime.core.manifest import JsonObject, Manifest, serialize_manifest
from runtime.core.vocabulary import VOCABULARY_FILE
from runtime.errors import InputError, ModelError
from runtime.images import to_grey
from train.checkpoint import Checkpoint, serialize_metadata
from train.feature_id import compute_feature_id, round_weights
from train.models import Model


def export_checkpoint(checkpoint: Checkpoint, output_directory: PathLike, name: str | None = None) -> None:
    """Export a training run, or export a bundle again.

    A bundle keeps its orientation weights and its vocabulary, because users' stored results may depend on them.

    Args:
        checkpoint: The run or the bundle.
        output_directory: As in `export_bundle`.
        name: The new bundle's name. None keeps the name of the source's model.

    Raises:
        InputError: `name` or `output_directory` is invalid.
        ModelError: the weights do not fit the model, or are not finite.
    """
    source = Bundle.open(checkpoint.source) if checkpoint.source.is_dir() else None
    has_vocabulary = source is not None and VOCABULARY_FILE in source.file_hashes
    if name is None:
        name = source.name if source else checkpoint.metadata.model_name
    export_bundle(
        checkpoint.create_model(),
        output_directory,
        name,
        training=serialize_metadata(checkpoint.metadata),
        feature_ids=checkpoint.feature_ids,
        orientation_weights=source.orientation_weights if source else None,
        vocabulary=source.read_verified_file(VOCABULARY_FILE) if source and has_vocabulary else None,
    )


def export_bundle(
    model: Model,
    output_directory: PathLike,
    name: str,
    *,
    training: JsonObject | None = None,
    feature_ids: Mapping[str, str] | None = None,
    orientation_weights: np.ndarray | None = None,
    vocabulary: bytes | None = None,
) -> None:
    """Write a model as a bundle, atomically.

    Args:
        model: The networks and the configuration. It is not modified.
        output_directory: A new directory, an empty one, or one that holds only a bundle, which is replaced.
        name: The bundle's name, which `Features.model` carries.
        training: The manifest's training metadata.
        feature_ids: The identifiers that were assigned earlier, as in `train.feature_id`.
        orientation_weights: None fits them on views of the sample images.
        vocabulary: The content of the place-recognition vocabulary's file. None fits it on views of the sample images.

    Raises:
        InputError: `name` is blank or not printable, or `output_directory` holds other files or cannot be written.
        ModelError: a weight is not finite, or a network cannot be exported.
    """
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"name must be printable and not blank, got {name!r}")
    _validate_output_directory(Path(output_directory))
    model = create_rounded_model(model)
    feeds = generate_calibration_data(model)
    if orientation_weights is None:
        orientation_weights = fit_orientation_weights(model, feeds)
    graphs = {
        network_name: export_network(network_name, network, feeds) for network_name, network in model.named_children()
    }
    graph_index, files = serialize_graphs(graphs)
    files[WEIGHTS_FILE] = save(round_weights(model.state_dict()))
    manifest = Manifest(
        name=name,
        feature_id=compute_feature_id(model.state_dict(), feature_ids or {}),
        config=model.config,
        orientation_weights=orientation_weights,
        graphs=graph_index,
        file_hashes={},
        training=training or {},
    )
    with atomic_write(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        if vocabulary is None:  # it is fitted on the descriptors that the bundle serves
            _write_files(temporary_directory, manifest, files)
            matcher = Matcher(temporary_directory, "cpu")
            vocabulary = fit_vocabulary(collect_descriptors(matcher, [to_grey(samples.LEFT), to_grey(samples.RIGHT)]))
        _write_files(temporary_directory, manifest, files | {VOCABULARY_FILE: vocabulary})


def create_rounded_model(model: Model) -> Model:
    """Copy a model, with its weights rounded to the types in which a bundle stores them.

    Args:
        model: The model. It is not modified.

    Returns:
        The copy, on the CPU and in evaluation mode.

    Raises:
        ModelError: a weight is not finite after rounding.
    """
    weights = round_weights(model.state_dict())
    for weight_name, tensor in weights.items():
        if not torch.isfinite(tensor).all():
            raise ModelError(f"the weight {weight_name} is not finite, or exceeds the range of FP16")
    rounded_model = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    rounded_model.load_state_dict(weights)
    return rounded_model


def _validate_output_directory(directory: Path) -> None:
    if not directory.exists():
        return
    try:
        bundle_file_names = {MANIFEST_FILE, *json.loads((directory / MANIFEST_FILE).read_bytes())["files"]}
    except (OSError, KeyError, TypeError, ValueError):
        bundle_file_names = set()
    if not directory.is_dir() or not bundle_file_names.issuperset(path.name for path in directory.iterdir()):
        raise InputError(f"{directory} exists and is not just a bundle, so it is not replaced; choose another path")


def _write_files(directory: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Write `files`, and `manifest` with their hashes."""
    for file_name, content in files.items():
        (directory / file_name).write_bytes(content)
    file_hashes = {file_name: compute_sha256(content) for file_name, content in files.items()}
    (directory / MANIFEST_FILE).write_bytes(serialize_manifest(replace(manifest, file_hashes=file_hashes)))
