"""Match two images."""

import json
import math
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np

from runtime.cli import options
from runtime.cli.common import print_summary
from runtime.core.matches import Matches
from runtime.core.outputs import validate_outputs
from runtime.errors import InputError
from runtime.images import read_image
from runtime.matcher import Matcher
from runtime.visualization import draw_maps, draw_matches, save_image


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("images", type=Path, nargs=2, metavar="IMAGE", help="the two image files")
    add("--json", action="store_true", help="print the matches and their homography as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the matches into this .png or .jpg file")
    add("--maps", action="store_true", help="add the detector's score, scale and orientation maps to --plot")
    options.add_model_options(parser)
    options.add_extraction_options(parser, has_mask_per_image=True)
    options.add_matching_options(parser)


def run(arguments: Namespace) -> None:
    mask_paths = arguments.mask or [None]
    if len(mask_paths) > 2:
        raise InputError(f"--mask may be given once or twice, got {len(mask_paths)} masks")
    if arguments.maps and not arguments.plot:
        raise InputError("--maps requires --plot")
    outputs = {"--plot": arguments.plot, "--json": "/dev/stdout" if arguments.json else None}
    validate_outputs(outputs, [*arguments.images, *mask_paths])
    image0, image1 = map(read_image, arguments.images)
    masks = [options.read_mask(mask_paths[0]), options.read_mask(mask_paths[-1])]
    matcher = options.create_matcher(arguments)

    start_time = time.perf_counter()
    matches, keypoint_counts = _match_images(matcher, [image0, image1], masks)
    elapsed_ms = (time.perf_counter() - start_time) * 1000

    if arguments.plot:
        canvas = draw_matches(image0, image1, matches)
        if arguments.maps:
            maps_canvas = draw_maps(image0, image1, matcher.compute_maps(image0), matcher.compute_maps(image1))
            canvas = np.vstack([canvas, maps_canvas])
        save_image(arguments.plot, canvas)
    if arguments.json:
        print(json.dumps(_serialize_matches(matcher.bundle.name, keypoint_counts, matches)))
        return
    count0, count1 = keypoint_counts
    summary = f"{len(matches)} matches between {count0} and {count1} keypoints, in {elapsed_ms:.0f} ms"
    print_summary(f"{summary}\nwrote {arguments.plot}" if arguments.plot else summary, [arguments.plot])


def _match_images(
    matcher: Matcher, images: list[np.ndarray], masks: list[np.ndarray | None]
) -> tuple[Matches, list[int]]:
    """Return the matches and each image's keypoint count."""
    features = matcher.extract_batch(images, masks)
    sides: list[Any] = list(features)
    areas = [math.prod(image.shape[:2]) for image in images]
    larger_index = areas.index(max(areas))
    if areas[0] != areas[1] and masks[larger_index] is None:
        sides[larger_index] = images[larger_index]  # `match` searches for a crop or a template only in an image
    matches = matcher.match(*sides)
    # That search may extract more keypoints.
    index_bounds = matches.indices.max(axis=0, initial=-1) + 1
    return matches, np.maximum(list(map(len, features)), index_bounds).tolist()


def _serialize_matches(model_name: str, keypoint_counts: list[int], matches: Matches) -> dict[str, Any]:
    fit = matches.homography()
    return {
        "model": model_name,
        "keypoints": keypoint_counts,
        "count": len(matches),
        "points0": matches.points0.tolist(),
        "points1": matches.points1.tolist(),
        "indices": matches.indices.tolist(),
        "scores": matches.scores.tolist(),
        "homography": None if fit is None else {"matrix": fit.matrix.tolist(), "inliers": fit.inliers.tolist()},
    }
