"""The parity check: a comparison of what is served with what PyTorch computes from the same weights.

Each stage gets the reference's inputs, so that an error shows where it arises. The whole pipeline is compared too.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
import torch

from export.bundle import create_rounded_model
from export.graphs.extractor import INPUT_NAME, export_extractor_graphs
from export.sessions import create_graph_session
from runtime import Features, Matcher, samples
from runtime.backends.sessions import create_session
from runtime.bundle import Bundle
from runtime.core.atomic import PathLike
from runtime.core.options import PRECISIONS
from runtime.core.request import MatchRequest, SearchWindow
from runtime.core.tolerances import TOLERANCES
from runtime.errors import InputError, ModelError
from runtime.evaluation.parity import ParityResult, compare_features, compare_matches, compute_cosine_error
from runtime.images import Image, downscale_image, to_grey
from train.checkpoint import Checkpoint
from train.models import Model
from train.ops.patches import build_pyramid, sample_patches
from train.reference import Reference

MAX_IMAGE_SIDE = 560
MAX_KEYPOINTS = 512
REQUEST = MatchRequest(verify=True)
VERIFIER_PAIR_COUNT = 128
WINDOW_RADIUS_PX = 48.0
MAX_SCORE_ERROR = 0.03  # relative, in any precision
OFFSET_RANGE_PX = 4.0
VERIFIER_TOLERANCE_FACTOR = 0.2  # of `Tolerances.values`, because the error is a mean


def check_parity(
    bundle_path: PathLike, model: Model | None = None, images: Sequence[Image] | None = None
) -> list[ParityResult]:
    """Compare the CPU backend in each precision, the bundle's graphs and the extractor graph with PyTorch.

    Args:
        bundle_path: A bundle's directory, or a pretrained model's name.
        model: The PyTorch model. None creates it from the bundle's weights, which is impossible for a custom one.
        images: Two views of one scene. None uses the sample images.

    Returns:
        Each error with its tolerance. The check passes if every result has `passed`.

    Raises:
        InputError: the model finds no keypoints in an image.
        ModelError: the bundle is missing or corrupt, or is custom and `model` is None.
    """
    check = ParityCheck(bundle_path, model, images)
    graphs = export_extractor_graphs(check.bundle, check.features[0].image_size, MAX_KEYPOINTS)
    return [*check.check_serving(), *check.check_matching(), *check.check_extractor_graphs(graphs)]


class ParityCheck:
    """The reference's results on a pair of images, and the comparisons with them.

    It has the arguments and the errors of `check_parity`.

    Attributes:
        bundle: The bundle.
        features: The reference's features of each image, after its downscaling to `MAX_IMAGE_SIDE`.
    """

    @torch.no_grad()
    def __init__(
        self, bundle_path: PathLike, model: Model | None = None, images: Sequence[Image] | None = None
    ) -> None:
        self.bundle = Bundle.open(bundle_path)
        if model is None and not self.bundle.training:
            raise ModelError(f"{self.bundle.directory} holds a custom model: pass its PyTorch model to check_parity")
        model = create_rounded_model(Checkpoint.open(bundle_path).create_model() if model is None else model)
        self._reference = replace(Reference.from_model(model), config=self.bundle.config)
        images = (samples.LEFT, samples.RIGHT) if images is None else images
        self._grays = [downscale_image(to_grey(image), MAX_IMAGE_SIDE) for image in images]
        self.features = [self._extract_reference(gray) for gray in self._grays]
        for index, features in enumerate(self.features):
            if not len(features):
                raise InputError(f"image {index} has no keypoints; the check needs two textured views of one scene")
        self._matches = self._reference.match(self.features[0], self.features[1], REQUEST)

        # The inputs and outputs of each stage on image 0. "describe" samples at the final points.
        pattern = self.bundle.config.pattern
        self._levels = build_pyramid(torch.tensor(self._grays[0]), pattern)
        self._score = self._reference.detect(self._levels[:1])[0].score.numpy()
        keypoints = (self.features[0].keypoints, self.features[0].sizes, self.features[0].angles)
        self._patches = sample_patches(self._levels, pattern, *map(torch.tensor, keypoints))
        self._descriptor_outputs = [output.numpy() for output in self._reference.descriptor(self._patches)]

    @torch.no_grad()
    def check_serving(self, precisions: Sequence[str] = PRECISIONS) -> Iterator[ParityResult]:
        """Yield the errors of the bundle's descriptor graphs, and of the CPU backend, in each of `precisions`."""
        for precision in precisions:
            matcher = self._create_matcher(precision)
            yield from self._check_descriptor_graph(precision)
            yield from self._check_extraction_stages(matcher, precision)
            if self._reference.verifier is not None:
                yield self._check_verifier(matcher, precision)
            features0, features1 = matcher.extract_batch(self._grays)
            yield from compare_features(f"extract {precision}", features0, self.features[0], precision)
            matches = matcher.match(features0, features1)
            yield compare_matches(f"extract and match {precision}", matches, self._matches, precision)

    @torch.no_grad()
    def check_matching(self) -> Iterator[ParityResult]:
        """Yield the errors of matching the reference's features: in full, in windows, and under a rotation."""
        matcher = self._create_matcher("fp32")
        features0, features1 = self.features
        yield compare_matches("match", matcher.match(features0, features1), self._matches, "fp32")

        # Each window is centered on the median displacement, so that it holds matches for any pair of images.
        displacement = np.median(self._matches.points1 - self._matches.points0, axis=0) if len(self._matches) else 0
        centers = (features0.keypoints + displacement).astype(np.float32)
        window = SearchWindow(centers, np.full_like(centers, WINDOW_RADIUS_PX))
        actual = matcher.match(features0, features1, guess=centers, radius=WINDOW_RADIUS_PX)
        expected = self._reference.match(features0, features1, replace(REQUEST, window=window))
        yield compare_matches("match in windows", actual, expected, "fp32")

        if self.bundle.config.sector_count > 1:
            rotated = self._extract_reference(np.ascontiguousarray(np.rot90(self._grays[1])))
            expected = self._reference.match(features0, rotated, REQUEST)
            yield compare_matches("match rotated", matcher.match(features0, rotated), expected, "fp32")

    def check_extractor_graphs(self, graphs: Mapping[str, onnx.ModelProto]) -> Iterator[ParityResult]:
        """Yield the errors of extractor `graphs`, by precision, for the size of image 0 and `MAX_KEYPOINTS`."""
        for precision, graph in graphs.items():
            feed = {INPUT_NAME: self._grays[0][None, None].astype(np.float32)}
            *outputs, [count] = create_graph_session(graph).run(None, feed)
            features = self._create_features(self._grays[0], [output[0, :count] for output in outputs])
            yield from compare_features(f"extractor graph {precision}", features, self.features[0], precision)

    def _check_descriptor_graph(self, precision: str) -> Iterator[ParityResult]:
        stage = f"descriptor graph {precision}"
        tolerances = TOLERANCES[precision]
        session = create_session(self.bundle.get_graph_path("descriptor", precision), None)
        actual = session.run(None, {"patches": self._patches.numpy()})
        expected = self._descriptor_outputs
        error = compute_cosine_error(actual[0], expected[0])
        yield ParityResult(stage, "1 - cosine, maximum", error, tolerances.descriptors)
        if len(expected) > 1:
            error = float(np.abs(actual[1] - expected[1]).max())
            yield ParityResult(stage, "offset error in px, maximum", error, OFFSET_RANGE_PX * tolerances.values)

    def _check_extraction_stages(self, matcher: Matcher, precision: str) -> Iterator[ParityResult]:
        tolerances = TOLERANCES[precision]
        border = self.bundle.config.selection.border - 1  # selection reads no score beyond this
        interior = np.s_[border : -border or None, border : -border or None]
        score_errors = np.abs(matcher.compute_maps(self._grays[0]).score - self._score)
        error = float(score_errors[interior].sum() / self._score[interior].sum())
        yield ParityResult(
            f"detect {precision}", "relative score error", error, min(tolerances.values, MAX_SCORE_ERROR)
        )

        features = self.features[0]
        described = matcher.describe(self._grays[0], features.keypoints, features.sizes, features.angles)
        error = compute_cosine_error(described.descriptors, self._descriptor_outputs[0])
        yield ParityResult(f"describe {precision}", "1 - cosine, maximum", error, tolerances.descriptors)

    def _check_verifier(self, matcher: Matcher, precision: str) -> ParityResult:
        pattern = self.bundle.config.verifier_pattern
        assert pattern is not None and self._reference.verifier is not None
        points0 = torch.tensor(self._matches.points0[:VERIFIER_PAIR_COUNT])
        points1 = torch.tensor(self._matches.points1[:VERIFIER_PAIR_COUNT])
        scales = torch.ones(len(points0))
        patches = [
            sample_patches(build_pyramid(torch.tensor(gray), pattern), pattern, points, scales, 0 * scales).round()
            for gray, points in zip(self._grays, (points0, points1), strict=True)
        ]
        # Each patch of image 1 is blended with another, since clear cases saturate the probability and hide errors.
        weights = torch.linspace(0, 1, len(points1))[:, None]
        patches[1] = patches[1].lerp(patches[1].roll(1, 0), weights).round()
        error = math.nan
        if len(points0):
            patch_size = math.isqrt(len(pattern))
            actual = matcher.score_patches(
                *(side.reshape(-1, patch_size, patch_size).byte().numpy() for side in patches)
            )
            error = float(np.abs(actual - self._reference.verifier(patches[0], patches[1]).numpy()).mean())
        tolerance = VERIFIER_TOLERANCE_FACTOR * TOLERANCES[precision].values
        return ParityResult(f"verify {precision}", "probability error, mean", error, tolerance)

    def _create_matcher(self, precision: str) -> Matcher:
        return Matcher(self.bundle.directory, "cpu", MAX_KEYPOINTS, precision=precision, verify=REQUEST.verify)

    def _extract_reference(self, gray: np.ndarray) -> Features:
        extracted = self._reference.extract(torch.tensor(gray), MAX_KEYPOINTS)
        return self._create_features(gray, [values.numpy() for values in extracted])

    def _create_features(self, gray: np.ndarray, arrays: Sequence[np.ndarray]) -> Features:
        keypoints, scores, descriptors, sizes, angles = arrays
        image_size = (gray.shape[1], gray.shape[0])
        return Features(
            keypoints, scores, descriptors, sizes, angles, image_size, self.bundle.name, self.bundle.feature_id, gray
        )
