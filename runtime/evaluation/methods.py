"""The interface through which models and baselines are measured, and its implementation for a `Matcher`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from runtime.bundle import MODELS_DIRECTORY
from runtime.core.features import Features
from runtime.core.matches import Matches
from runtime.core.profiling import StageCallback, ignore_stage
from runtime.errors import InputError
from runtime.matcher import Matcher


class Method(ABC):
    """A feature extractor with its matcher. Its features are any object with `keypoints` and `descriptors`."""

    name: str
    is_baseline: ClassVar[bool]

    @property
    def label(self) -> str:
        """The name, with the backend and the precision if the method has several."""
        return self.name

    @abstractmethod
    def extract(self, gray: np.ndarray, record_stage: StageCallback = ignore_stage) -> Any:
        """Return the features of a uint8 image."""

    @abstractmethod
    def match(self, features0: Any, features1: Any, record_stage: StageCallback = ignore_stage) -> Matches:
        """Return the matches on which accuracy is measured."""

    def match_for_timing(self, features0: Any, features1: Any, record_stage: StageCallback = ignore_stage) -> object:
        """Run the matcher that the method's users choose for real time."""
        return self.match(features0, features1, record_stage)

    def normalize_descriptors(self, descriptors: np.ndarray) -> np.ndarray:
        """Return `descriptors` as float32 vectors of unit length."""
        return descriptors

    def score_patches(self, patches0: np.ndarray, patches1: np.ndarray) -> np.ndarray:
        """Return the similarity of each pair of (N, 64, 64) uint8 patches."""
        raise InputError(f"{self.name} cannot score patch pairs")


class RfmatchMethod(Method):
    """A `Matcher`. A pretrained model is listed by its name and any other bundle by its path, so they never collide."""

    is_baseline = False

    def __init__(self, matcher: Matcher, model: str | None = None, refine: bool = True) -> None:
        self.matcher = matcher
        self._refine = refine
        bundle = matcher.bundle
        if bundle.directory.parent == MODELS_DIRECTORY:
            self.name = bundle.name
        else:
            path = model or str(bundle.directory)
            self.name = path if "/" in path else f"./{path}"

    @property
    def label(self) -> str:
        suffix = "" if self._refine else ", refine=False"
        return f"{self.name} ({self.matcher.backend}, {self.matcher.precision}{suffix})"

    def extract(self, gray: np.ndarray, record_stage: StageCallback = ignore_stage) -> Features:
        return self.matcher.extract(gray, record_stage=record_stage)

    def match(self, features0: Features, features1: Features, record_stage: StageCallback = ignore_stage) -> Matches:
        return self.matcher.match(features0, features1, refine=self._refine, record_stage=record_stage)

    def score_patches(self, patches0: np.ndarray, patches1: np.ndarray) -> np.ndarray:
        return self.matcher.score_patches(patches0, patches1)
