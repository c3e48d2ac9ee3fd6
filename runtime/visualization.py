"""Drawing of matches, tracks and detector maps."""

from pathlib import Path

import cv2
import numpy as np

from runtime.core.atomic import PathLike, atomic_write, is_stream
from runtime.core.frame import compute_downscaled_shape, rescale_points
from runtime.core.keypoints import DetectorMaps
from runtime.core.matches import Matches
from runtime.errors import InputError
from runtime.images import downscale_image, to_uint8
from runtime.tracker import Tracks

PANEL_MAX_SIDE = 900
LINE_COUNT = 80  # about this many matches are joined by a line
SCORE_PERCENTILE = 99.5  # scores above it saturate the colormap
TRACKED_COLOR = (80, 230, 80)
NEW_POINT_COLOR = (160, 160, 160)
CAPTION_COLOR = (255, 255, 255)
OUTPUT_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".ppm")


def draw_matches(image0: np.ndarray, image1: np.ndarray, matches: Matches) -> np.ndarray:
    """Return the two images side by side as uint8 BGR, with both points of each match in one color."""
    panel0 = downscale_image(_convert_to_bgr(image0), PANEL_MAX_SIDE)
    panel1 = downscale_image(_convert_to_bgr(image1), PANEL_MAX_SIDE)
    canvas = _stack_horizontally(panel0, panel1)
    points0 = rescale_points(matches.points0, image0.shape[1::-1], panel0.shape[1::-1])
    points1 = rescale_points(matches.points1, image1.shape[1::-1], panel1.shape[1::-1]) + np.array([panel0.shape[1], 0])
    palette = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_TURBO)[:, 0]
    colors = palette[(points0[:, 1] / len(panel0) * 255).astype(int).clip(0, 255)].tolist()
    line_stride = max(len(matches) // LINE_COUNT, 1)
    segments = zip(_round_points(points0), _round_points(points1), colors, strict=True)
    for index, (start, end, color) in enumerate(segments):
        if index % line_stride == 0:
            cv2.line(canvas, start, end, color, 1, cv2.LINE_AA)
        cv2.circle(canvas, start, 2, color, cv2.FILLED, cv2.LINE_AA)
        cv2.circle(canvas, end, 2, color, cv2.FILLED, cv2.LINE_AA)
    return canvas


def draw_maps(image0: np.ndarray, image1: np.ndarray, maps0: DetectorMaps, maps1: DetectorMaps) -> np.ndarray:
    """Return a row for each map that the detector predicts, as uint8 BGR of the width of `draw_matches`.

    Both images share each row's color scale. Orientation is the hue.
    """
    sizes = [compute_downscaled_shape(image.shape, PANEL_MAX_SIDE)[::-1] for image in (image0, image1)]
    max_score = max(float(np.percentile(maps.score, SCORE_PERCENTILE)) for maps in (maps0, maps1))
    rows = {"score": [_apply_colormap(maps.score, 0, max_score, cv2.COLORMAP_INFERNO) for maps in (maps0, maps1)]}
    if maps0.scale is not None and maps1.scale is not None:
        scales = maps0.scale, maps1.scale
        low = min(float(scale.min()) for scale in scales)
        high = max(float(scale.max()) for scale in scales)
        rows[f"scale {low:.2g} to {high:.2g}"] = [
            _apply_colormap(scale, low, high, cv2.COLORMAP_VIRIDIS) for scale in scales
        ]
    if maps0.orientation is not None and maps1.orientation is not None:
        rows["orientation"] = [
            _apply_colormap(angles % (2 * np.pi), 0, 2 * np.pi, cv2.COLORMAP_HSV)
            for angles in (maps0.orientation, maps1.orientation)
        ]
    canvases = []
    for caption, panels in rows.items():
        resized = [
            cv2.resize(panel, size, interpolation=cv2.INTER_AREA) for panel, size in zip(panels, sizes, strict=True)
        ]
        canvases.append(_draw_caption(_stack_horizontally(*resized), caption))
    return np.vstack(canvases)


def draw_tracks(image: np.ndarray, tracks: Tracks, caption: str) -> np.ndarray:
    """Return `image` as uint8 BGR, with each track's last displacement in green and new points in gray."""
    canvas = _convert_to_bgr(image).copy()
    new_points = tracks.points[tracks.ages == 0]
    _draw_segments(canvas, new_points, new_points, NEW_POINT_COLOR, thickness=2)
    _draw_segments(canvas, tracks.matches.points0, tracks.matches.points1, TRACKED_COLOR, thickness=1)
    _draw_segments(canvas, tracks.matches.points1, tracks.matches.points1, TRACKED_COLOR, thickness=4)
    return _draw_caption(canvas, caption)


def save_image(path: PathLike, image: np.ndarray) -> None:
    """Write `image` atomically in the format of `path`'s suffix; as PNG to a stream without one.

    Raises:
        InputError: the suffix is not in `OUTPUT_SUFFIXES`, or `path` cannot be written.
    """
    suffix = Path(path).suffix.lower() or (".png" if is_stream(path) else "")
    if suffix not in OUTPUT_SUFFIXES:
        raise InputError(f"cannot write {path}: its suffix must be one of {', '.join(OUTPUT_SUFFIXES)}")
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(suffix, image)[1].tobytes())


def _convert_to_bgr(image: np.ndarray) -> np.ndarray:
    pixels = to_uint8(image)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels


def _stack_horizontally(panel0: np.ndarray, panel1: np.ndarray) -> np.ndarray:
    height = max(len(panel0), len(panel1))
    return np.hstack([np.pad(panel, ((0, height - len(panel)), (0, 0), (0, 0))) for panel in (panel0, panel1)])


def _apply_colormap(values: np.ndarray, low: float, high: float, colormap: int) -> np.ndarray:
    return cv2.applyColorMap(to_uint8(values, (low, high if high > low else low + 1)), colormap)


def _draw_segments(
    canvas: np.ndarray, starts: np.ndarray, ends: np.ndarray, color: tuple[int, int, int], thickness: int
) -> None:
    """Draw all segments in one call. A segment of length zero is a disk."""
    segments = np.rint(np.stack([starts, ends], axis=1)).astype(np.int32)
    cv2.polylines(canvas, list(segments), False, color, thickness)


def _draw_caption(canvas: np.ndarray, caption: str) -> np.ndarray:
    (width, _), _ = cv2.getTextSize(caption, cv2.FONT_HERSHEY_SIMPLEX, 0.55, 1)
    canvas[:28, : width + 16] //= 3
    return cv2.putText(canvas, caption, (8, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.55, CAPTION_COLOR, 1, cv2.LINE_AA)


def _round_points(points: np.ndarray) -> list[list[int]]:
    return np.rint(points).astype(int).tolist()
