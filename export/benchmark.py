"""The latency of a served model, beside that of the same work in eager PyTorch on the same device."""

from collections.abc import Callable
from dataclasses import replace

import cv2
import torch

from export.kernel_benchmark import BenchmarkCases, create_kernel_cases
from runtime import Matcher, samples
from runtime.backends.sessions import resolve_thread_count
from runtime.cli.common import format_table
from runtime.core.atomic import PathLike
from runtime.evaluation.timing import time_interleaved
from runtime.images import to_grey
from train.checkpoint import Checkpoint
from train.reference import Reference

IMAGE_SIZE = (640, 480)
MAX_KEYPOINTS = 1024
RUN_COUNT = 7


@torch.no_grad()
def benchmark_against_eager(bundle_path: PathLike, backend: str, thread_count: int | None) -> str:
    """Time `extract` and `match` on the sample images, and on a GPU also the sampling and softmax-NMS kernels.

    Args:
        bundle_path: A bundle's directory, or a pretrained model's name.
        backend: As in `Matcher`.
        thread_count: The number of CPU threads of both sides. It becomes PyTorch's setting for the process.

    Returns:
        A table of median times in ms.

    Raises:
        ModelError: the bundle is missing or corrupt, or holds a custom model.
        BackendError: the backend cannot run.
    """
    matcher = Matcher(bundle_path, backend, MAX_KEYPOINTS, thread_count)
    torch.set_num_threads(resolve_thread_count(thread_count))
    device = torch.device("cuda" if matcher.backend != "cpu" and torch.cuda.is_available() else "cpu")
    model = Checkpoint.open(bundle_path).create_model().to(device)
    reference = replace(Reference.from_model(model), config=matcher.bundle.config)
    grays = [
        cv2.resize(to_grey(path), IMAGE_SIZE, interpolation=cv2.INTER_AREA) for path in (samples.LEFT, samples.RIGHT)
    ]
    features0, features1 = matcher.extract_batch(grays)
    with device:
        cases: BenchmarkCases = {
            "extract": (
                lambda: matcher.extract(grays[0]),
                lambda: reference.extract(torch.tensor(grays[0]), MAX_KEYPOINTS),
            ),
            "match": (lambda: matcher.match(features0, features1), lambda: reference.match(features0, features1)),
        }
        if matcher.backend != "cpu":
            frame = torch.tensor(grays[0])
            cases |= create_kernel_cases(reference, frame, reference.extract(frame, MAX_KEYPOINTS))
        rows = [(name, *_time_case(served, eager, device)) for name, (served, eager) in cases.items()]
    header = ["Call", f"{matcher.backend} {matcher.precision}, ms", f"Eager PyTorch on {device}, ms", "Speedup"]
    return format_table(header, rows)


def _time_case(served: Callable[[], object], eager: Callable[[], object], device: torch.device) -> list[str]:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    times = time_interleaved({"served": served, "eager": lambda: (eager(), synchronize())}, RUN_COUNT)
    return [f"{times['served']:.2f}", f"{times['eager']:.2f}", f"{times['eager'] / times['served']:.1f}x"]
