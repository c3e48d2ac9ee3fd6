"""Inputs for the commands, and their execution in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import av
import cv2
import numpy as np

import runtime
from tests.helpers.images import load_stereo_pair

PAN_STEP_PX = 6


def start_command(*arguments, max_file_bytes=None, **options):
    """Start `rfmatch`. With `max_file_bytes`, a write beyond that size fails as on a full disk."""
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, [{max_file_bytes}] * 2)" if max_file_bytes else ""
    program = f"import resource, sys\nfrom runtime.cli import main\n{limit}\nsys.exit(main())"
    environment = os.environ | {"PYTHONPATH": str(Path(runtime.__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen(
        [sys.executable, "-c", program, *map(str, arguments)], env=environment, text=True, **options
    )


def run_command(*arguments, **options):
    process = start_command(*arguments, **options)
    stdout, stderr = process.communicate(timeout=120)
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def assert_one_line_error(result, expected_message):
    assert result.returncode == 2, result.stderr
    assert result.stderr.count("\n") == 1 and expected_message in result.stderr, result.stderr


def make_panning_frames(count=12):
    """Return 200x150 gray frames in which the scene moves left by `PAN_STEP_PX` a frame."""
    scene = load_stereo_pair((480, 324))[0]
    offsets = [index * PAN_STEP_PX % 280 for index in range(count)]
    return [scene[80:230, offset : offset + 200].copy() for offset in offsets]


def write_images(directory, images_by_name):
    for name, image in images_by_name.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cv2.imencode(".png", image)[1])
    return Path(directory)


def write_video(path, frames, codec="ffv1", pixel_format="gray", rate=30, rotation=0, options=None):
    source_format = "bgr24" if frames[0].ndim == 3 else "gray" if frames[0].dtype == np.uint8 else pixel_format
    with av.open(str(path), "w", options=options) as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream(codec, rate, width=width, height=height, pix_fmt=pixel_format)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, source_format)))
        container.mux(stream.encode(None))
    return path


def read_tracks(path):
    """Return the frame, id, x and y columns of a CSV of `rfmatch track`."""
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(4))
