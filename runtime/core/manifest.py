"""The reader and writer of a bundle's `manifest.json`. Every stored key is a literal in this module."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime.core.config import (
    CornerHead,
    Head,
    MatchingConfig,
    ModelConfig,
    SamplingPattern,
    SelectionConfig,
    SoftmaxNmsHead,
    VotingHead,
)
from runtime.errors import ModelError

FORMAT_VERSION = 2

# The keys of "matching". Each is also the name of a MatchingConfig field.
MATCHING_KEYS = (
    "use_guided_matching",
    "reference_image_area",
    "distinctive_ratio",
    "min_second_similarity",
    "window_probe_count",
    "map_max_ratio",
    "static_radius_px",
    "static_match_weight",
    "max_rotation_margin",
    "skip_rotation_min_fraction",
    "rotation_query_count",
    "rotation_candidate_count",
    "rotation_inverse_temperature",
    "tilt_count",
    "tilt_factor",
    "tilt_min_match_count",
    "skip_tilt_min_fraction",
    "skip_verifier_min_matches",
    "verifier_weight",
    "max_seed_count",
    "seed_radius_px",
    "irls_scales_px",
    "min_seed_weight",
    "inlier_tolerance_px",
    "local_residual_weight",
    "tolerance_growth_rate",
    "tolerance_growth_ratio",
    "always_accept_ratio",
    "unsupported_max_ratio",
    "max_guide_match_count",
    "max_local_residual_px",
    "guided_search_radius_px",
    "guided_inlier_radius_px",
    "guided_min_similarity",
    "refinement_patch_size",
    "refinement_spacing_px",
    "refinement_blur_sigma_px",
    "refinement_iteration_count",
    "refinement_damping",
    "refinement_affine_damping",
    "refinement_max_shift",
    "refinement_min_correlation",
)

JsonObject = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Manifest:
    """The description of a bundle."""

    name: str
    feature_id: str  # identifies the extractor's weights; `Features.weights` carries it
    config: ModelConfig
    orientation_weights: np.ndarray  # (C,) complex, for `normalize_orientation`; empty if the model has one sector
    graphs: dict[str, dict[str, list[str]]]  # graph name -> precision -> [ONNX file, external data file if any]
    file_hashes: dict[str, str]  # file name -> SHA-256
    training: JsonObject  # the training metadata, which `train.checkpoint` parses


def parse_manifest(content: bytes, source: object) -> Manifest:
    """Parse a manifest of any released format. `source` names it in error messages.

    Raises:
        ModelError: `content` is corrupt, or has a later format.
    """
    try:
        stored = json.loads(content)
        if stored["format"] == 1:
            stored = _migrate_format_1(stored)
        if stored["format"] != FORMAT_VERSION:
            raise ModelError(
                f"{source}: 'format' is {stored['format']!r}, expected at most {FORMAT_VERSION}; upgrade rfmatch"
            )
        return Manifest(
            name=stored["name"],
            feature_id=stored["weights"],
            config=_parse_model_config(stored["recipe"], stored["matching"]),
            orientation_weights=np.array(stored["compass"], float).view(complex),
            graphs=stored["graphs"],
            file_hashes=stored["files"],
            training=stored["training"],
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{source} is corrupt: {error!r}") from error


def serialize_manifest(manifest: Manifest) -> bytes:
    """Return `manifest` as JSON in the current format, with one top-level key per line."""
    stored = {
        "format": FORMAT_VERSION,
        "name": manifest.name,
        "weights": manifest.feature_id,
        "training": manifest.training,
        "graphs": manifest.graphs,
        "files": manifest.file_hashes,
        "compass": np.array(manifest.orientation_weights, complex).view(float).round(6).tolist(),
        "recipe": _serialize_model_config(manifest.config),
        "matching": _serialize_matching_config(manifest.config.matching),
    }
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in stored.items())
    return f"{{\n{lines}\n}}\n".encode()


def _migrate_format_1(stored: JsonObject) -> JsonObject:
    """Format 1 has no "matching" object. Its bundles use guided matching if they have a graph named "guide"."""
    matching = MatchingConfig(use_guided_matching="guide" in stored["graphs"])
    return stored | {"format": 2, "matching": _serialize_matching_config(matching)}


def _parse_model_config(stored: JsonObject, matching: JsonObject) -> ModelConfig:
    selection = stored["selection"]
    verifier_pattern = stored["verifier_pattern"]
    return ModelConfig(
        head=_parse_head(stored["head"]),
        selection=SelectionConfig(
            threshold=selection["threshold"],
            nms_window_size=selection["window"],
            border=selection["border"],
            level_weights=tuple(selection["gains"]),
        ),
        pattern=_parse_pattern(stored["pattern"]),
        descriptor_dim=stored["dimensions"],
        sector_count=stored["sectors"],
        verifier_pattern=None if verifier_pattern is None else _parse_pattern(verifier_pattern),
        matching=_parse_matching_config(matching),
    )


def _serialize_model_config(config: ModelConfig) -> JsonObject:
    return {
        "head": _serialize_head(config.head),
        "selection": {
            "threshold": config.selection.threshold,
            "window": config.selection.nms_window_size,
            "border": config.selection.border,
            "gains": config.selection.level_weights,
        },
        "pattern": _serialize_pattern(config.pattern),
        "dimensions": config.descriptor_dim,
        "sectors": config.sector_count,
        "verifier_pattern": None if config.verifier_pattern is None else _serialize_pattern(config.verifier_pattern),
    }


def _parse_head(stored: JsonObject) -> Head:
    match stored["kind"]:
        case "Corners":
            return CornerHead()
        case "SoftmaxNms":
            return SoftmaxNmsHead(
                scales=tuple(stored["scales"]),
                window_size=stored["window"],
                inverse_temperature=stored["sharpness"],
                layer_inverse_temperature=stored["layer_sharpness"],
            )
        case "Votes":
            return VotingHead(stride=stored["stride"], origin=stored["origin"])
    raise ValueError(f"unknown head kind {stored['kind']!r}")


def _serialize_head(head: Head) -> JsonObject:
    match head:
        case CornerHead():
            return {"kind": "Corners"}
        case SoftmaxNmsHead():
            return {
                "kind": "SoftmaxNms",
                "scales": head.scales,
                "window": head.window_size,
                "sharpness": head.inverse_temperature,
                "layer_sharpness": head.layer_inverse_temperature,
            }
        case VotingHead():
            return {"kind": "Votes", "stride": head.stride, "origin": head.origin}


def _parse_pattern(stored: JsonObject) -> SamplingPattern:
    return SamplingPattern(
        samples=np.array(stored["samples"], np.float32).reshape(-1, 3),
        max_scale=stored["max_scale"],
        log_offset=stored["knee"],
        variance_epsilon=stored["noise_floor"],
    )


def _serialize_pattern(pattern: SamplingPattern) -> JsonObject:
    return {
        "samples": pattern.samples.ravel().tolist(),
        "max_scale": pattern.max_scale,
        "knee": pattern.log_offset,
        "noise_floor": pattern.variance_epsilon,
    }


def _parse_matching_config(stored: JsonObject) -> MatchingConfig:
    values: JsonObject = {key: stored[key] for key in MATCHING_KEYS}
    values["irls_scales_px"] = tuple(values["irls_scales_px"])
    return MatchingConfig(**values)


def _serialize_matching_config(config: MatchingConfig) -> JsonObject:
    return {key: getattr(config, key) for key in MATCHING_KEYS}
