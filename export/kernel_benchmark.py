"""Benchmarks of single GPU kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from runtime.core.config import SoftmaxNmsHead
from train.ops.heads import apply_head
from train.ops.patches import build_pyramid, sample_patches
from train.reference import Extracted, Reference

BenchmarkCases = dict[str, tuple[Callable[[], object], Callable[[], object]]]  # name -> the served call, PyTorch's


def create_kernel_cases(reference: Reference, frame: Tensor, extracted: Extracted) -> BenchmarkCases:
    """Return the patch sampling and the softmax-NMS alone, on inputs that are on the device already.

    Args:
        reference: The model.
        frame: An (H, W) uint8 image.
        extracted: Its features.
    """
    from runtime.backends.gpu.cuda.driver import get_device
    from runtime.backends.gpu.cuda.memory import allocate_tensor
    from runtime.backends.gpu.cuda.stream import Stream
    from runtime.backends.gpu.pyramid import Pyramid
    from runtime.backends.gpu.sampling import PatchSampler, pack_keypoints
    from runtime.backends.gpu.scoring import SoftmaxNmsStage
    from runtime.backends.gpu.selection import DeviceKeypoints

    config = reference.config
    shape = tuple(frame.shape)
    levels = build_pyramid(frame, config.pattern)
    rows = pack_keypoints(*(values.cpu().numpy() for values in (extracted.points, extracted.scales, extracted.angles)))

    def run_to_completion(enqueue_work: Callable[[], None]) -> None:
        with get_device():
            enqueue_work()
            stream.synchronize()

    with get_device():
        stream = Stream()
        gray = stream.create_tensor(frame.cpu().numpy())
        pyramid = Pyramid(stream, config.pattern, shape)
        pyramid.build(gray)
        keypoints = DeviceKeypoints(stream.create_tensor(rows), stream.create_tensor(np.array(len(rows), np.int32)))
        patches = allocate_tensor((len(rows), len(config.pattern)))
        sampler = PatchSampler(stream, config.pattern)
        cases: BenchmarkCases = {
            "sampling kernel": (
                partial(run_to_completion, partial(sampler.sample_patches, pyramid, keypoints, 0, patches)),
                partial(sample_patches, levels, config.pattern, extracted.points, extracted.scales, extracted.angles),
            )
        }
        if reference.detector and isinstance(config.head, SoftmaxNmsHead):
            maps = reference.detector(levels[0][None, None])
            stage = SoftmaxNmsStage(stream, config.head, shape)
            stage.maps = stream.create_tensor(maps.cpu().numpy())
            cases["softmax-NMS kernel"] = (
                partial(run_to_completion, partial(stage.compute_scores, pyramid.levels)),
                partial(apply_head, config.head, maps, shape),
            )
    return cases
