"""Write a new COLMAP database with keypoints and verified matches, ready for `colmap mapper`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from runtime.cli import options
from runtime.cli.common import print_summary, require_module, show_progress
from runtime.core.geometry.camera import Camera
from runtime.core.interrupts import handle_stop_signals
from runtime.core.outputs import validate_outputs
from runtime.errors import InputError

DEFAULT_MAX_KEYPOINTS = 2048


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("images", type=Path, metavar="IMAGES", help="a directory, searched recursively")
    parser.add_argument("--out", type=Path, required=True, metavar="DATABASE.db", help="the database to create")
    add = parser.add_argument_group("pairs", "These combine. Without them, all pairs are matched.").add_argument
    add("--pairs", type=Path, metavar="PAIRS.txt", help="match the listed pairs, two image names a line")
    add("--sequential", type=options.parse_positive_int, metavar="N", help="match each image with the next N")
    add("--retrieval", type=options.parse_positive_int, metavar="N", help="match each image with the N most similar")
    add = parser.add_argument_group("camera").add_argument
    add("--single-camera", action="store_true", help="all images share their intrinsics")
    add("--camera-model", choices=("pinhole", "fisheye"), default="pinhole", help="the lens (default: pinhole)")
    add(
        "--intrinsics",
        type=float,
        nargs=4,
        metavar=("FX", "FY", "CX", "CY"),
        help="of all images, in pixels and OpenCV's convention (default: from EXIF, or estimated by the mapper)",
    )
    add(
        "--distortion",
        type=float,
        nargs="+",
        metavar="COEFFICIENT",
        help="with --intrinsics: k1 k2 p1 p2 [k3 [k4 k5 k6]] for pinhole, k1 k2 k3 k4 for fisheye",
    )
    options.add_model_options(parser)
    options.add_extraction_options(parser, DEFAULT_MAX_KEYPOINTS)
    options.add_matching_options(parser)


def run(arguments: Namespace) -> int:
    require_module("pycolmap", "colmap")
    camera = arguments.camera_model
    if arguments.intrinsics:
        fx, fy, cx, cy = arguments.intrinsics
        camera = Camera([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], arguments.distortion, arguments.camera_model)
    elif arguments.distortion:
        raise InputError("--distortion requires --intrinsics")
    validate_outputs({"--out": arguments.out}, [arguments.pairs, arguments.mask])

    import pycolmap

    from runtime.colmap import create_database

    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)  # each error is reported once, as an exception
    with handle_stop_signals():  # importing pycolmap replaced the handler of SIGTERM
        summary = create_database(
            options.create_matcher(arguments),
            arguments.images,
            arguments.out,
            pairs_path=arguments.pairs,
            overlap=arguments.sequential,
            retrieval_count=arguments.retrieval,
            camera=camera,
            single_camera=arguments.single_camera,
            mask=options.read_mask(arguments.mask),
            progress=show_progress,
        )
    print_summary(
        f"wrote {arguments.out}: {summary.image_count} images and {summary.verified_pair_count} verified pairs"
    )
    return int(bool(summary.skipped_names))
