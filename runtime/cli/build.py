"""Build and check a model's TensorRT engines for this GPU, so that no later start has to."""

from argparse import ArgumentParser, Namespace

from runtime.bundle import list_pretrained_models
from runtime.core.options import DEFAULT_MAX_SIDE
from runtime.matcher import Matcher


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help="a pretrained model or a bundle's path (default: all pretrained)"
    )
    parser.add_argument(
        "--precision", choices=["fp16", "fp32"], default="fp16", help="the precision of the engines (default: fp16)"
    )
    parser.add_argument(
        "--max-side",
        type=int,
        default=DEFAULT_MAX_SIDE,
        metavar="PIXELS",
        help=f"the Matcher's max_side, which bounds a detector's engine; 0 for None (default: {DEFAULT_MAX_SIDE})",
    )


def run(arguments: Namespace) -> None:
    """Build the engines that are missing from the cache.

    Raises:
        BackendError: TensorRT cannot run here, or an engine failed its check.
    """
    for model in arguments.models or list_pretrained_models():
        matcher = Matcher(model, "tensorrt", precision=arguments.precision, max_side=arguments.max_side or None)
        print(f"{matcher!r} is ready")
