"""ONNX Runtime sessions of graphs in memory."""

from typing import TYPE_CHECKING

import numpy as np
import onnx

from runtime.backends.sessions import create_session_options, import_onnxruntime

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

FeedDict = dict[str, np.ndarray]  # the inputs of a graph, by name


def create_graph_session(model: onnx.ModelProto) -> "InferenceSession":
    """Load a graph on the CPU.

    Args:
        model: A graph with no external data.

    Returns:
        The session.

    Raises:
        BackendError: ONNX Runtime cannot be imported.
    """
    onnxruntime = import_onnxruntime("exporting a model")
    options = create_session_options(None)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
