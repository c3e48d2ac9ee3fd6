"""Train a model on your images. To resume an interrupted run, repeat its command."""

import argparse
import math
from pathlib import Path

from runtime.cli.common import handle_cli_errors, require_module

MAX_WORKER_COUNT = 128


@handle_cli_errors
def main(argv: list[str] | None = None) -> None:
    """Run `rfmatch-train` with the arguments `argv`, or with those of the process."""
    require_module("torch", "train")
    from train.models import MODELS
    from train.run import RunOptions, run_training

    arguments = _create_parser(list(MODELS)).parse_args(argv)
    overrides = dict(assignment.partition("=")[::2] for assignment in arguments.set)
    overrides |= {key: value for key in ("steps", "seed") if (value := getattr(arguments, key)) is not None}
    options = RunOptions(
        model_name=arguments.model,
        data_directories=arguments.data,
        run_directory=arguments.out,
        init=arguments.init,
        preset=arguments.preset,
        overrides=overrides,
        worker_count=arguments.workers,
        save_interval=arguments.save_every,
        time_limit=arguments.time_limit,
    )
    run_training(options)


def _create_parser(model_names: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rfmatch-train", description=__doc__)
    parser.add_argument("model", choices=model_names, help="the architecture to train")
    parser.add_argument(
        "--data",
        type=Path,
        nargs="+",
        required=True,
        metavar="DIRECTORY",
        help="photos, HPatches sequences, registered pairs or Brown patch sets",
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="RUN", help="directory of the checkpoint and the log"
    )
    parser.add_argument("--init", metavar="MODEL", help="initial weights: a pretrained model, a bundle or a run")
    parser.add_argument("--preset", help="'paper' selects the published settings of rfnet, vggdet or spectral")
    parser.add_argument("--steps", type=int, help="length of the schedule (default: the model's)")
    parser.add_argument("--seed", type=int, help="seed of the initial weights and the batches (default: 0)")
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="override other settings"
    )
    parser.add_argument(
        "--workers",
        type=_parse_worker_count,
        metavar="N",
        help="processes that generate batches (default: up to 8 with a GPU, otherwise 0)",
    )
    parser.add_argument(
        "--save-every",
        type=_parse_seconds,
        default=120,
        metavar="SECONDS",
        help="time between checkpoints, each with a validation (default: 120)",
    )
    parser.add_argument(
        "--time-limit",
        type=_parse_seconds,
        metavar="SECONDS",
        help="skip steps evenly, so that the whole schedule, with its learning-rate decay, ends after this time",
    )
    return parser


def _parse_worker_count(text: str) -> int:
    if not text.isdecimal() or int(text) > MAX_WORKER_COUNT:
        raise argparse.ArgumentTypeError(f"expected an integer in [0, {MAX_WORKER_COUNT}], got '{text}'")
    return int(text)


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a non-negative number of seconds, got '{text}'")
    return seconds
