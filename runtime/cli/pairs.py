"""Match pairs of `rfmatch extract`'s images into an HDF5 file in hloc's layout. Run it again to resume."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from runtime.bundle import list_pretrained_models
from runtime.cli import options
from runtime.cli.common import print_summary, require_module, show_progress
from runtime.core.outputs import validate_outputs
from runtime.errors import InputError
from runtime.pairs import write_pairs


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("features", type=Path, metavar="FEATURES.h5", help="the output of rfmatch extract")
    add("pairs", type=Path, nargs="?", metavar="PAIRS.txt", help="two image names a line; omit it with --retrieval")
    add("--retrieval", type=options.parse_positive_int, metavar="N", help="match each image with the N most similar")
    add("--out", type=Path, required=True, metavar="MATCHES.h5", help="the match file to create or extend")
    add("--out-pairs", type=Path, metavar="PAIRS.txt", help="also write the matched pairs, as hloc reads them")
    options.add_model_options(parser, default_model=None)
    options.add_matching_options(parser)


def run(arguments: Namespace) -> None:
    require_module("h5py", "hloc")
    from runtime.hloc import match_pairs
    from runtime.hloc.layout import read_model_name

    if (arguments.pairs is None) == (arguments.retrieval is None):
        raise InputError("give either PAIRS.txt or --retrieval N")
    outputs = {"--out": arguments.out, "--out-pairs": arguments.out_pairs}
    validate_outputs(outputs, [arguments.features, arguments.pairs])
    if arguments.model is None:
        arguments.model = read_model_name(arguments.features)
        if arguments.model not in list_pretrained_models():
            raise InputError(f"{arguments.features} has features of '{arguments.model}'; pass its bundle as --model")
    pairs, matched_count = match_pairs(
        options.create_matcher(arguments),
        arguments.features,
        arguments.pairs,
        arguments.out,
        retrieval_count=arguments.retrieval,
        progress=show_progress,
    )
    if arguments.out_pairs:
        write_pairs(arguments.out_pairs, pairs)
    print_summary(f"matched {matched_count} new pairs; {arguments.out} is complete", outputs.values())
