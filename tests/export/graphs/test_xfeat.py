import numpy as np
import onnx
import pytest
import torch
from kornia.feature import XFeat
from kornia.feature.xfeat import InterpolateSparse2d

from export.sessions import create_graph_session
from export.xfeat import main
from runtime.evaluation.parity import compute_cosine_error, find_common_rows
from tests.helpers.images import load_stereo_pair


@torch.no_grad()
def test_the_graph_extracts_the_same_features_as_kornia(tmp_path):
    torch.manual_seed(0)
    extractor = XFeat()
    extractor.interpolator = InterpolateSparse2d("bilinear")
    # Batch statistics keep the random network's activations at unit variance, and the gain gives it distinct peaks.
    for _ in range(50):
        extractor.net.train()(torch.randn(2, 1, 64, 64))
    extractor.net.eval().keypoint_head[-1].weight.mul_(4)
    torch.save(extractor.net.state_dict(), tmp_path / "xfeat.pt")
    assert main([str(tmp_path / "xfeat.pt"), str(tmp_path / "xfeat.onnx")]) == 0
    session = create_graph_session(onnx.load(tmp_path / "xfeat.onnx"))

    for size in (224, 160), (96, 192):
        gray = load_stereo_pair(size)[0]
        keypoints, descriptors = session.run(None, {"frame": gray, "limit": np.array(100)})
        [expected] = extractor.detectAndCompute(torch.tensor(gray / 255).float()[None, None], top_k=100)
        actual_rows, expected_rows = find_common_rows(keypoints, expected["keypoints"].numpy())
        assert len(keypoints) == 100
        assert len(actual_rows) >= 95  # kornia gives no keypoints on the edge of the image
        assert compute_cosine_error(descriptors[actual_rows], expected["descriptors"][expected_rows].numpy()) < 1e-4


@pytest.mark.parametrize("content", [b"", b"not weights"])
def test_other_files_are_rejected(content, tmp_path, capsys):
    (tmp_path / "xfeat.pt").write_bytes(content)
    assert main([str(tmp_path / "xfeat.pt"), str(tmp_path / "xfeat.onnx")]) == 2
    assert "does not hold XFeat's weights" in capsys.readouterr().err
