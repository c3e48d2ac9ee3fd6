"""`Matcher`: it validates its arguments, then calls the pipeline."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from runtime.backends import create_backend
from runtime.bundle import Bundle
from runtime.core.atomic import PathLike
from runtime.core.features import Features
from runtime.core.frame import Frame, validate_image_size
from runtime.core.geometry.transforms import is_inside_image
from runtime.core.keypoints import DetectorMaps
from runtime.core.matches import Matches
from runtime.core.options import DEFAULT_MAX_SIDE, MAX_KEYPOINTS, MatcherOptions
from runtime.core.profiling import StageCallback, ignore_stage
from runtime.core.request import MatchRequest, SearchWindow
from runtime.core.validation import validate_integer, validate_points, validate_values
from runtime.errors import InputError, ModelError
from runtime.images import Image
from runtime.pipeline.extraction import describe_points, extract_frames
from runtime.pipeline.matching import match_features
from runtime.pipeline.patches import preprocess_patches
from runtime.pipeline.preprocessing import preprocess_image
from runtime.pipeline.templates import get_search_options
from runtime.pipeline.windows import create_guess_window, create_stereo_window

MAX_BATCH_SIZE = 16  # images that extract_batch decodes and submits at once
WARMUP_RADIUS_PX = 8


class Matcher:
    """Finds the same points in two images. It is thread-safe and can be pickled.

    An image is an array, a path, a PIL image or a GPU array. Points are float32 (x, y) in the caller's image, where the
    center of the top-left pixel is (0, 0). Every method raises an `InputError` for an invalid argument.

    Args:
        model: A pretrained model's name, or a bundle's path.
        backend: "auto", "cpu", "cuda" or "tensorrt". A named backend never falls back to another.
        max_keypoints: The maximum number of keypoints per image, up to 32,000.
        threads: The number of CPU threads. None uses up to four.
        precision: "int8", "fp16" or "fp32". None uses the backend's fastest.
        max_side: Images with a longer side are downscaled to it, and their points are mapped back. None disables that.
        input_range: The (low, high) values that map to black and white in images other than uint8. None estimates
            them for each image.
        pixel_format: The layout of arrays: "bgr", "rgb", "nv12", "i420", "yuyv", "uyvy" or a "bayer_*" pattern.
        upright: The camera does not roll between images, so no rotation is searched for.
        spread: Distribute the keypoints over a grid.
        ratio: Filter matches by a plain ratio test at this value, with no consensus, guided search or refinement.
        verify: Run the model's verifier, if it has one, on pairs with few distinctive matches.
        build: Allow the tensorrt backend to build a missing engine.

    Raises:
        InputError: an argument is invalid.
        ModelError: the bundle is missing or corrupt.
        BackendError: the backend or the precision cannot run on this machine.
    """

    def __init__(
        self,
        model: PathLike = "fast",
        backend: str = "auto",
        max_keypoints: int = 1024,
        threads: int | None = None,
        *,
        precision: str | None = None,
        max_side: int | None = DEFAULT_MAX_SIDE,
        input_range: tuple[float, float] | None = None,
        pixel_format: str = "bgr",
        upright: bool = False,
        spread: bool = False,
        ratio: float | None = None,
        verify: bool = False,
        build: bool = True,
    ) -> None:
        self.options = MatcherOptions(
            backend=backend,
            max_keypoints=max_keypoints,
            threads=threads,
            precision=precision,
            max_side=max_side,
            input_range=input_range,
            pixel_format=pixel_format,
            upright=upright,
            spread=spread,
            ratio=ratio,
            verify=verify,
            build=build,
        )
        self.bundle = Bundle.open(model)
        self._backend = create_backend(self.bundle, self.options)

    @property
    def backend(self) -> str:
        """The name of the backend that runs."""
        return self._backend.name

    @property
    def precision(self) -> str:
        """The precision in which the networks run."""
        return self._backend.precision

    @property
    def max_keypoints(self) -> int:
        """The maximum number of keypoints per image."""
        return self.options.max_keypoints

    @property
    def max_side(self) -> int | None:
        """The long side to which larger images are downscaled."""
        return self.options.max_side

    def __repr__(self) -> str:
        return f"Matcher({self.bundle.name!r}, backend={self.backend!r}, precision={self.precision!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Matcher, self.bundle.directory, **vars(self.options)), ()

    def extract(
        self, image: Image, mask: Image | None = None, *, record_stage: StageCallback = ignore_stage
    ) -> Features:
        """Detect and describe the keypoints of an image.

        Args:
            image: The image.
            mask: An image of the same size. Keypoints lie only where it is nonzero.
            record_stage: Called at the end of each stage, for profiling.

        Returns:
            Up to `max_keypoints` keypoints, by descending score.
        """
        return self._extract(image, mask, self.options, record_stage)

    def extract_batch(self, images: Iterable[Image], masks: Iterable[Image | None] | None = None) -> list[Features]:
        """Return `extract` of each of `images`, with its mask. They may differ in size. A GPU overlaps their work."""
        images = list(images)
        masks = [None] * len(images) if masks is None else list(masks)
        if len(masks) != len(images):
            raise InputError(f"masks has {len(masks)} elements, expected one for each of the {len(images)} images")
        features = []
        for start in range(0, len(images), MAX_BATCH_SIZE):
            batch = zip(images[start : start + MAX_BATCH_SIZE], masks[start : start + MAX_BATCH_SIZE], strict=True)
            frames = [preprocess_image(image, mask, self.options) for image, mask in batch]
            features += extract_frames(self._backend, self.bundle, frames, self.options, ignore_stage)
        return features

    def extract_frame(self, frame: Frame) -> Features:
        """Return the features of a `Frame` from `preprocess_image`, for callers that also read its pixels."""
        return extract_frames(self._backend, self.bundle, [frame], self.options, ignore_stage)[0]

    def describe(
        self, image: Image, keypoints: ArrayLike, sizes: ArrayLike | None = None, angles: ArrayLike | None = None
    ) -> Features:
        """Describe the caller's own points.

        Args:
            image: The image.
            keypoints: (N, 2) points inside it.
            sizes: (N,), as `Features.sizes`. They are clipped to the model's range. None uses the detector's.
            angles: (N,), as `Features.angles`. None uses the detector's.

        Returns:
            The features at exactly these points, in the same order.
        """
        frame = preprocess_image(image, None, self.options)
        points = validate_points("keypoints", keypoints)
        validate_integer("the number of keypoints", len(points), minimum=0, maximum=MAX_KEYPOINTS)
        is_inside = is_inside_image(points, frame.size)
        if not is_inside.all():
            width, height = frame.size
            raise InputError(f"the keypoint {points[~is_inside][0].tolist()} is outside the {width}x{height} image")
        sizes = None if sizes is None else validate_values("sizes", sizes, len(points))
        angles = None if angles is None else validate_values("angles", angles, len(points))
        return describe_points(self._backend, self.bundle, frame, points, sizes, angles)

    def compute_maps(self, image: Image) -> DetectorMaps:
        """Return the detector's score, scale and orientation for each pixel of `image`, after its downscaling."""
        return self._backend.compute_maps(preprocess_image(image, None, self.options))

    def match(
        self,
        a: Image | Features,
        b: Image | Features,
        *,
        guess: ArrayLike | None = None,
        radius: ArrayLike | None = None,
        refine: bool = True,
        record_stage: StageCallback = ignore_stage,
    ) -> Matches:
        """Find the points that two images have in common.

        If one side is a crop or a template of the other, and the larger side is an image, that image may be extracted
        again at the smaller one's scale and keypoint density. `indices` then refer to that extraction.

        Args:
            a: Image 0, or its features.
            b: Image 1, or its features.
            guess: (N, 2), where each keypoint of `a` is expected in `b`; by default its own position. A keypoint whose
                guess is NaN is searched for in the whole image. It requires `radius`.
            radius: Search only this many pixels from the guess, along x and along y. A number, or one per keypoint.
            refine: Align `points1` with image 0, if the model does that and both sides have a `frame`. False leaves
                them on their keypoints.
            record_stage: Called at the end of each stage, for profiling.

        Returns:
            One-to-one matches, possibly none.

        Raises:
            ModelError: the two sides' features come from different models.
        """
        features0 = self._resolve_features(a)
        features1 = self._resolve_features(b)
        window = create_guess_window(features0, features1, guess, radius)
        matches = self._match(features0, features1, window, refine, record_stage)
        if window is not None:
            return matches
        if not isinstance(b, Features) and (options := self._get_search_options(features0, features1, matches)):
            features1 = self._extract(b, None, options, record_stage)
        elif not isinstance(a, Features) and (options := self._get_search_options(features1, features0, matches)):
            features0 = self._extract(a, None, options, record_stage)
        else:
            return matches
        return max(matches, self._match(features0, features1, None, refine, record_stage), key=len)

    def match_stereo(
        self,
        left: Image | Features,
        right: Image | Features,
        max_disparity: float | None = None,
        tolerance: float = 2.0,
    ) -> Matches:
        """Match along the rows of a rectified pair.

        Args:
            left: The left image, or its features.
            right: The right image, or its features.
            max_disparity: The largest x0 - x1, in pixels. None is the image's width.
            tolerance: The maximum distance in pixels from the row, and from the range of disparities.

        Returns:
            One-to-one matches, possibly none.

        Raises:
            ModelError: the two sides' features come from different models.
        """
        left_features = self._resolve_features(left)
        right_features = self._resolve_features(right)
        window = create_stereo_window(left_features, max_disparity, tolerance)
        return self._match(left_features, right_features, window, True, ignore_stage)

    def score_patches(self, first: ArrayLike, second: ArrayLike) -> np.ndarray:
        """Return the verifier's (N,) probabilities that pairs of patches show one point.

        Args:
            first: (N, 64, 64) patches, uint8 or floats from 0 to 1.
            second: The other patch of each pair.

        Raises:
            ModelError: the model has no verifier.
        """
        pattern = self.bundle.config.verifier_pattern
        if pattern is None:
            raise ModelError(f"the model {self.bundle.name} has no verifier; 'spectral' has one")
        patch_size = math.isqrt(len(pattern))
        patches0 = preprocess_patches("first", first, patch_size)
        patches1 = preprocess_patches("second", second, patch_size)
        if len(patches0) != len(patches1):
            raise InputError(f"first has {len(patches0)} patches, but second has {len(patches1)}")
        return self._backend.score_patches(patches0, patches1) if len(patches0) else np.empty(0, np.float32)

    def warmup(self, shape: tuple[int, ...]) -> None:
        """Build, compile and allocate now what the first uint8 arrays of `shape`, (height, width[, channels]), need."""
        shape = tuple(validate_integer("each element of shape", side) for side in shape)
        if len(shape) not in (2, 3) or math.prod(shape[2:]) > 4:
            raise InputError(f"shape must be (height, width) or (height, width, channels), got {shape}")
        validate_image_size(shape[1], shape[0], "shape")
        noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        for _ in range(2):
            features = self.extract(noise)
        self.match(features, self.extract(noise[::-1]))
        self.match(features, features, radius=WARMUP_RADIUS_PX)

    def _extract(
        self, image: Image, mask: Image | None, options: MatcherOptions, record_stage: StageCallback
    ) -> Features:
        frame = preprocess_image(image, mask, options)
        record_stage("preprocess")
        return extract_frames(self._backend, self.bundle, [frame], options, record_stage)[0]

    def _resolve_features(self, source: Image | Features) -> Features:
        return source if isinstance(source, Features) else self.extract(source)

    def _get_search_options(self, template: Features, image: Features, matches: Matches) -> MatcherOptions | None:
        return get_search_options(self.bundle, self.options, template, image, len(matches))

    def _match(
        self,
        features0: Features,
        features1: Features,
        window: SearchWindow | None,
        refine: bool,
        record_stage: StageCallback,
    ) -> Matches:
        options = self.options
        request = MatchRequest(window, options.upright, options.ratio, options.verify, refine)
        return match_features(self._backend, features0, features1, request, record_stage)
