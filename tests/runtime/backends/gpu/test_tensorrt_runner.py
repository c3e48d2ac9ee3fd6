"""The check of new engines and the memory of their contexts, on the emulator."""

import sys

import numpy as np
import pytest

from runtime import BackendError, Matcher
from tests.helpers.images import load_small_pair
from tests.runtime.backends.gpu import runners
from tests.runtime.backends.gpu.runners import ACTIVATION_BYTES_PER_INPUT, EmulatedContext, EmulatedEngine


@pytest.mark.parametrize(
    ("model", "output_name", "corrupt", "message"),
    [
        ("fast", "descriptors", lambda values: 0.98 * values, "descriptors: 1 - cosine is 0.02, tolerance 0.005"),
        ("fast", "offsets", lambda values: values[:, ::-1], "offsets: error / range is 0"),
        ("vggdet", "maps", lambda values: np.where(values == values.max(), np.inf, values), "range is nan"),
        ("spectral", "probabilities", lambda values: 1 - values, "probabilities: error / range is"),
    ],
)
def test_engine_outside_the_tolerance_never_enters_the_cache(
    emulated_driver, tmp_path, monkeypatch, model, output_name, corrupt, message
):
    compute_outputs = EmulatedEngine.compute_outputs

    def compute_wrong_outputs(engine, inputs):
        outputs = zip(engine.output_names, compute_outputs(engine, inputs), strict=True)
        return [corrupt(values) if name == output_name else values for name, values in outputs]

    monkeypatch.setenv("RFMATCH_CACHE", str(tmp_path))
    monkeypatch.setattr(EmulatedEngine, "compute_outputs", compute_wrong_outputs)
    with pytest.raises(BackendError, match=f"was rejected: .*{message}"):
        Matcher(model, "tensorrt")
    with pytest.raises(BackendError, match="is missing"):
        Matcher(model, "tensorrt", build=False)


def test_cached_engine_serves_frames_without_onnxruntime(emulated_driver, monkeypatch):
    Matcher(backend="tensorrt")
    create_session = runners.create_session

    def create_emulator_session(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "onnxruntime", onnxruntime)
            return create_session(*arguments)

    onnxruntime = sys.modules["onnxruntime"]
    monkeypatch.setattr(runners, "create_session", create_emulator_session)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert len(Matcher(backend="tensorrt", max_keypoints=64).match(*load_small_pair())) > 10
    with pytest.raises(BackendError, match="the check of a new TensorRT engine needs ONNX Runtime"):
        Matcher("vggdet", "tensorrt", max_side=99)


def test_contexts_share_memory_for_the_actual_shape(emulated_driver, monkeypatch):
    matcher = Matcher("vggdet", "tensorrt", 8)
    buffers = []
    set_device_memory = EmulatedContext.set_device_memory

    def record_buffer(context, address, size):
        buffers.append((address, size))
        set_device_memory(context, address, size)

    monkeypatch.setattr(EmulatedContext, "set_device_memory", record_buffer)
    image = load_small_pair()[0]
    matcher.extract_batch([image[:80, :100], image[:60, :60]])
    assert buffers == [(buffers[0][0], 80 * 100 * ACTIVATION_BYTES_PER_INPUT)] * 4
