"""The options that several commands share. A command declares only the groups that it honors."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from runtime.bundle import list_pretrained_models
from runtime.core.options import BACKENDS, DEFAULT_MAX_SIDE, PRECISIONS, MatcherOptions
from runtime.errors import InputError
from runtime.images.conversion import convert_mask
from runtime.images.loading import load_mask
from runtime.matcher import Matcher


def add_backend_options(parser: ArgumentParser) -> None:
    """Add --backend and --precision."""
    add = parser.add_argument_group("backend").add_argument
    add("--backend", choices=BACKENDS, default="auto", help="where to run (default: auto, the fastest available)")
    add("--precision", choices=PRECISIONS, help="of the networks (default: the backend's fastest)")


def add_model_options(parser: ArgumentParser, default_model: str | None = "fast") -> None:
    """Add --model, --threads and the backend's options."""
    add = parser.add_argument_group("model").add_argument
    models = ", ".join(list_pretrained_models())
    default_text = default_model or "the one that extracted the features"
    add("--model", default=default_model, help=f"{models} or a bundle's path (default: {default_text})")
    add("--threads", type=int, metavar="N", help="CPU threads (default: up to 4)")
    add_backend_options(parser)


def add_extraction_options(
    parser: ArgumentParser, max_keypoints: int = MatcherOptions.max_keypoints, has_mask_per_image: bool = False
) -> None:
    """Add the options that affect keypoints and descriptors. With `has_mask_per_image`, --mask gives a list."""
    add = parser.add_argument_group("extraction").add_argument
    add(
        "-k",
        "--max-keypoints",
        type=int,
        default=max_keypoints,
        metavar="K",
        help="keypoints per image (default: %(default)s)",
    )
    add(
        "--max-side",
        type=int,
        default=DEFAULT_MAX_SIDE,
        metavar="PIXELS",
        help="downscale images to this long side; 0 never downscales (default: %(default)s)",
    )
    add(
        "--input-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the values of black and white in images of more than 8 bits (default: estimated per image)",
    )
    add("--spread", action="store_true", help="distribute the keypoints evenly over the image")
    add(
        "--mask",
        type=Path,
        action="append" if has_mask_per_image else "store",
        metavar="IMAGE",
        help="an image of the inputs' size that is black where no keypoint may lie"
        + ("; give it twice for one per image" if has_mask_per_image else ""),
    )


def add_matching_options(parser: ArgumentParser, supports_verifier: bool = True) -> None:
    """Add the options that affect only matching."""
    add = parser.add_argument_group("matching").add_argument
    add("--upright", action="store_true", help="assume no in-plane rotation between images")
    if supports_verifier:
        add("--verify", action="store_true", help="rescore hard pairs with the model's verifier, as spectral has")


def create_matcher(arguments: Namespace) -> Matcher:
    """Return the `Matcher` for the option groups that the command declared."""
    names = [field.name for field in fields(MatcherOptions) if field.name in arguments]
    options: dict[str, Any] = {name: getattr(arguments, name) for name in names}
    if options.get("max_side") == 0:
        options["max_side"] = None
    matcher = Matcher(arguments.model, **options)
    if options.get("verify") and matcher.bundle.config.verifier_pattern is None:
        raise InputError(f"--verify requires a model with a verifier, and {matcher.bundle.name} has none")
    return matcher


def read_mask(path: Path | None) -> np.ndarray | None:
    """Return the --mask file as an (H, W) uint8 array, or None without one."""
    return None if path is None else convert_mask(load_mask(path)).view(np.uint8)


def parse_positive_int(text: str) -> int:
    """An argparse type for an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected an integer of at least 1, got '{text}'")
    return int(text)


def parse_size(text: str) -> tuple[int, int]:
    """An argparse type for WIDTHxHEIGHT."""
    width, separator, height = text.lower().partition("x")
    if not separator:
        raise ArgumentTypeError(f"expected WIDTHxHEIGHT, got '{text}'")
    return parse_positive_int(width), parse_positive_int(height)
