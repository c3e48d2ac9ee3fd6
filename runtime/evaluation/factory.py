"""Creation of the methods that one run compares."""

from collections.abc import Sequence
from pathlib import Path

import cv2
from threadpoolctl import threadpool_limits

from runtime.backends.sessions import resolve_thread_count
from runtime.core.options import MatcherOptions
from runtime.evaluation.baselines import BASELINES, XFeat
from runtime.evaluation.methods import Method, RfmatchMethod
from runtime.matcher import Matcher


def create_methods(
    models: Sequence[str],
    baseline_names: Sequence[str],
    xfeat_path: Path | None,
    options: MatcherOptions,
    refine: bool = True,
) -> list[Method]:
    """Create the models, then the baselines, then XFeat, and set this process's OpenCV and BLAS thread counts.

    Args:
        models: Pretrained models' names or bundles' paths.
        baseline_names: Keys of `BASELINES`.
        xfeat_path: XFeat's ONNX graph, or None to omit it.
        options: For each `Matcher`. The baselines use its `max_keypoints`, `max_side` and `threads`.
        refine: The argument of `Matcher.match`.
    """
    cv2.setNumThreads(resolve_thread_count(options.threads))
    threadpool_limits(1, "blas")  # idle BLAS threads would spin while the next method is timed
    matchers = {model: Matcher(model, **vars(options)) for model in models}
    methods: list[Method] = [RfmatchMethod(matcher, model, refine) for model, matcher in matchers.items()]
    methods += [BASELINES[name](options.max_keypoints, options.max_side) for name in baseline_names]
    if xfeat_path:
        use_gpu = any(matcher.backend != "cpu" for matcher in matchers.values())
        methods.append(XFeat(options.max_keypoints, options.max_side, xfeat_path, options.threads, use_gpu))
    return methods
