"""Track keypoints through a video, a directory of frames, a ROS bag or a camera's frames."""

import inspect
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from runtime.cli import options
from runtime.cli.common import print_summary, show_progress
from runtime.cli.track_table import open_track_table
from runtime.core.interrupts import defer_interrupts
from runtime.core.outputs import validate_outputs
from runtime.tracker import Tracker
from runtime.video import Frames, open_video_writer
from runtime.visualization import draw_tracks

Writer = TypeVar("Writer")


@dataclass
class _Statistics:
    frame_count: int = 0
    match_count: int = 0
    tracking_seconds: float = 0.0

    @property
    def fps(self) -> float:
        return self.frame_count / self.tracking_seconds if self.frame_count else 0.0


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a video file, a directory of frames, a ROS 1 or 2 bag, or a camera's index")
    add("--topic", metavar="NAME", help="the image topic of a bag (default: its only one)")
    add("--out", type=Path, metavar="CSV", help="write frame,id,x,y for each point, and a bag's timestamp")
    add("--video", type=Path, metavar="FILE", help="draw the tracks into this .mp4, .mov, .mkv or .avi file")
    add("--radius", type=float, metavar="PIXELS", help="the maximum motion between frames (default: unlimited)")
    add(
        "--max-missed-frames",
        type=int,
        default=inspect.signature(Tracker).parameters["max_missed_frames"].default,
        metavar="N",
        help="end a track after it is missing for more frames than this (default: %(default)s)",
    )
    add("--frames", type=options.parse_positive_int, metavar="N", help="stop after N frames (default: at the end)")
    options.add_model_options(parser)
    options.add_extraction_options(parser)
    options.add_matching_options(parser, supports_verifier=False)


def run(arguments: Namespace) -> None:
    is_camera = arguments.source.isdecimal() and not Path(arguments.source).exists()
    frames = Frames(int(arguments.source) if is_camera else arguments.source, arguments.topic)
    outputs = {"--out": arguments.out, "--video": arguments.video}
    validate_outputs(outputs, [*frames.paths, arguments.mask])
    statistics = _Statistics()
    try:
        _track_frames(arguments, frames, statistics)
    except KeyboardInterrupt:  # the normal way to stop a camera
        if not statistics.frame_count:
            raise
    mean_match_count = statistics.match_count / max(statistics.frame_count - 1, 1)
    summary = (
        f"{statistics.frame_count} frames at {statistics.fps:.0f} frames/s, "
        f"with {mean_match_count:.0f} points tracked per frame"
    )
    with suppress(OSError):  # after SIGHUP there is no terminal
        print_summary(summary, outputs.values())


def _track_frames(arguments: Namespace, frames: Frames, statistics: _Statistics) -> None:
    tracker = Tracker(options.create_matcher(arguments), arguments.radius, arguments.max_missed_frames)
    mask = options.read_mask(arguments.mask)
    total = min(filter(None, (arguments.frames, frames.count)), default=None)
    with ExitStack() as stack:
        append_rows = append_video_frame = None
        if arguments.out:
            table = open_track_table(arguments.out, has_timestamps=frames.timestamp_ns is not None)
            append_rows = stack.enter_context(_keep_finished_frames(table, statistics))
        if arguments.video:
            video = open_video_writer(arguments.video, frames.fps)
            append_video_frame = stack.enter_context(_keep_finished_frames(video, statistics))
        for frame in show_progress(islice(frames, arguments.frames), "tracking", total):
            start_time = time.perf_counter()
            tracks = tracker.update(frame, mask)
            statistics.tracking_seconds += time.perf_counter() - start_time
            with defer_interrupts():  # so that every output ends with the same whole frame
                if append_rows:
                    append_rows(statistics.frame_count, tracks, frames.timestamp_ns)
                statistics.frame_count += 1
                statistics.match_count += len(tracks.matches)
                if append_video_frame:
                    caption = f"{len(tracks.matches)} tracks, {statistics.fps:.0f} frames/s"
                    append_video_frame(draw_tracks(frame, tracks, caption))


@contextmanager
def _keep_finished_frames(output: AbstractContextManager[Writer], statistics: _Statistics) -> Iterator[Writer]:
    """Enter `output`, and complete it even if the block raises, unless no frame is finished by then."""
    with ExitStack() as stack:
        writer = stack.enter_context(output)
        try:
            yield writer
        finally:
            if statistics.frame_count:
                with defer_interrupts():
                    stack.close()
