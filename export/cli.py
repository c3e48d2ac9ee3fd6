"""Export a model as a bundle or as one ONNX graph, or compare a served model with PyTorch."""

import argparse
import tempfile
from pathlib import Path

from runtime.bundle import MANIFEST_FILE, Bundle, resolve_model_directory
from runtime.cli.common import handle_cli_errors, require_module
from runtime.cli.options import parse_positive_int, parse_size
from runtime.cli.parity_report import print_report
from runtime.core.atomic import atomic_write
from runtime.core.options import BACKENDS
from runtime.core.outputs import validate_outputs
from runtime.errors import InputError

DEFAULT_SIZE = (640, 480)
DEFAULT_MAX_KEYPOINTS = 1024
# The action to which each option applies.
OPTION_ACTIONS = {
    "name": "out",
    "size": "onnx",
    "max_keypoints": "onnx",
    "precision": "onnx",
    "images": "check",
    "backend": "time",
    "threads": "time",
}


@handle_cli_errors
def main(argv: list[str] | None = None) -> int:
    """Run `rfmatch-export`.

    Args:
        argv: The arguments. None uses those of the process.

    Returns:
        The exit status: 0, 1 if the parity check fails, or 2 for an error.
    """
    arguments = _create_parser().parse_args(argv)
    for option, action in OPTION_ACTIONS.items():
        if getattr(arguments, option) is not None and not getattr(arguments, action):
            raise InputError(f"--{option.replace('_', '-')} applies only to --{action}")
    for module in "torch", "onnx", "onnxscript", "safetensors":
        require_module(module, "train")

    if arguments.check:
        from export.parity import check_parity

        return print_report(check_parity(arguments.model, images=arguments.images))
    if arguments.time:
        from export.benchmark import benchmark_against_eager

        print(benchmark_against_eager(arguments.model, arguments.backend or "auto", arguments.threads))
        return 0
    if arguments.onnx:
        _write_extractor_graph(arguments)
    else:
        _write_bundle(arguments.model, arguments.out, arguments.name)
    print(f"wrote {arguments.onnx or arguments.out}")
    return 0


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rfmatch-export", description=__doc__)
    parser.add_argument("model", help="a pretrained model's name, a bundle's directory or a training run's directory")
    add_action = parser.add_mutually_exclusive_group(required=True).add_argument
    add_action("--out", type=Path, metavar="BUNDLE", help="write a bundle to this directory")
    add_action("--onnx", type=Path, metavar="FILE", help="write one fixed-shape graph from an image to its features")
    add_action("--check", action="store_true", help="compare a bundle with PyTorch, and exit with 1 on a failure")
    add_action("--time", action="store_true", help="time a bundle beside eager PyTorch")

    add_option = parser.add_argument_group("options of --out").add_argument
    add_option("--name", help="the bundle's name (default: that of the model)")
    add_option = parser.add_argument_group("options of --onnx").add_argument
    add_option("--size", type=parse_size, metavar="WxH", help="the image's size in pixels (default: 640x480)")
    add_option(
        "-k",
        "--max-keypoints",
        type=parse_positive_int,
        metavar="K",
        help=f"the number of rows of each output (default: {DEFAULT_MAX_KEYPOINTS})",
    )
    add_option("--precision", choices=("fp32", "fp16"), help="the type of the networks' layers (default: fp32)")
    add_option = parser.add_argument_group("options of --check").add_argument
    add_option("--images", type=Path, nargs=2, metavar=("A", "B"), help="two views of a scene (default: the samples)")
    add_option = parser.add_argument_group("options of --time").add_argument
    add_option("--backend", choices=BACKENDS, help="the backend to time (default: auto)")
    add_option("--threads", type=parse_positive_int, help="the number of CPU threads (default: up to 4)")
    return parser


def _write_bundle(model: str, output_directory: Path, name: str | None = None) -> None:
    from export.bundle import export_checkpoint
    from train.checkpoint import Checkpoint

    checkpoint = Checkpoint.open(model)
    if output_directory.exists() and output_directory.samefile(checkpoint.source):
        raise InputError(f"--out {output_directory} would overwrite the input {model}")
    export_checkpoint(checkpoint, output_directory, name)


def _write_extractor_graph(arguments: argparse.Namespace) -> None:
    from export.graphs.extractor import export_extractor_graphs
    from train.checkpoint import CHECKPOINT_FILE

    bundle_directory = resolve_model_directory(arguments.model)
    is_run = (bundle_directory / CHECKPOINT_FILE).exists()
    input_names = [CHECKPOINT_FILE] if is_run else [MANIFEST_FILE, *Bundle.open(arguments.model).file_hashes]
    validate_outputs({"--onnx": arguments.onnx}, [bundle_directory / name for name in input_names])
    with tempfile.TemporaryDirectory() as temporary_directory:
        if is_run:
            bundle_directory = Path(temporary_directory, "bundle")
            _write_bundle(arguments.model, bundle_directory)
        size = arguments.size or DEFAULT_SIZE
        max_keypoints = arguments.max_keypoints or DEFAULT_MAX_KEYPOINTS
        graphs = export_extractor_graphs(Bundle.open(bundle_directory), size, max_keypoints)
    with atomic_write(arguments.onnx) as temporary_path:
        temporary_path.write_bytes(graphs[arguments.precision or "fp32"].SerializeToString())
