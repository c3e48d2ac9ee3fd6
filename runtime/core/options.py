"""The validated options of a `Matcher`."""

from dataclasses import dataclass

from runtime.core.validation import validate_choice, validate_finite_array, validate_integer, validate_positive
from runtime.errors import BackendError, InputError

MAX_KEYPOINTS = 32_000
MAX_THREADS = 1024
DEFAULT_MAX_SIDE = 1280
MIN_MAX_SIDE = 16

BACKEND_PRIORITY = ("tensorrt", "cuda", "cpu")
BACKENDS = ("auto", *BACKEND_PRIORITY)
PRECISIONS = ("int8", "fp16", "fp32")
PIXEL_FORMATS = (
    "bgr",
    "rgb",
    "nv12",
    "i420",
    "yuyv",
    "uyvy",
    "bayer_rggb",
    "bayer_bggr",
    "bayer_grbg",
    "bayer_gbrg",
)


@dataclass(frozen=True)
class MatcherOptions:
    """The arguments of `Matcher` other than `model`, which documents them. Construction validates them."""

    backend: str = "auto"
    max_keypoints: int = 1024
    threads: int | None = None
    precision: str | None = None
    max_side: int | None = DEFAULT_MAX_SIDE
    input_range: tuple[float, float] | None = None
    pixel_format: str = "bgr"
    upright: bool = False
    spread: bool = False
    ratio: float | None = None
    verify: bool = False
    build: bool = True

    def __post_init__(self) -> None:
        validate_choice("backend", self.backend, BACKENDS, BackendError)
        validate_choice("pixel_format", self.pixel_format, PIXEL_FORMATS)
        self._set_field("max_keypoints", validate_integer("max_keypoints", self.max_keypoints, maximum=MAX_KEYPOINTS))
        if self.precision is not None:
            validate_choice("precision", self.precision, PRECISIONS, BackendError)
        if self.threads is not None:
            self._set_field("threads", validate_integer("threads", self.threads, maximum=MAX_THREADS))
        if self.max_side is not None:
            self._set_field("max_side", validate_integer("max_side", self.max_side, minimum=MIN_MAX_SIDE))
        if self.ratio is not None:
            self._set_field("ratio", validate_positive("ratio", self.ratio))
        if self.input_range is not None:
            self._set_field("input_range", _validate_input_range(self.input_range))

    def _set_field(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def _validate_input_range(input_range: tuple[float, float]) -> tuple[float, float]:
    bounds = validate_finite_array("input_range", input_range, float)
    if bounds.shape != (2,) or bounds[0] >= bounds[1]:
        raise InputError(f"input_range must be (low, high) with low < high, got {input_range}")
    return float(bounds[0]), float(bounds[1])
