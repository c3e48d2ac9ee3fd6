"""Write the features of a directory's images to an HDF5 file in hloc's layout. Run it again to resume."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from runtime.cli import options
from runtime.cli.common import print_summary, require_module, show_progress
from runtime.core.outputs import validate_outputs


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("images", type=Path, metavar="IMAGES", help="a directory, searched recursively")
    add("--out", type=Path, required=True, metavar="FEATURES.h5", help="the feature file to create or extend")
    add("--include-frame", action="store_true", help="also store each image in gray, masked regions included")
    add("--overwrite", action="store_true", help="replace stored features that another image of the same name has")
    options.add_model_options(parser)
    options.add_extraction_options(parser)


def run(arguments: Namespace) -> int:
    require_module("h5py", "hloc")
    from runtime.hloc import extract_directory

    validate_outputs({"--out": arguments.out}, [arguments.mask])
    skipped_names = extract_directory(
        options.create_matcher(arguments),
        arguments.images,
        arguments.out,
        mask=options.read_mask(arguments.mask),
        include_frame=arguments.include_frame,
        overwrite=arguments.overwrite,
        progress=show_progress,
    )
    print_summary(
        f"{arguments.out} lacks {len(skipped_names)} skipped images"
        if skipped_names
        else f"{arguments.out} is complete"
    )
    return int(bool(skipped_names))
