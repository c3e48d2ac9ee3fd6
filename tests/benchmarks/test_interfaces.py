import cv2
import numpy as np

from benchmarks import interfaces
from tests.helpers.images import load_small_pair


def test_reports_a_ratio_for_every_interface(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(interfaces, "MIN_SECONDS", 0)
    monkeypatch.setattr(interfaces, "MIN_ROUND_COUNT", 1)
    for index in range(3):
        cv2.imwrite(str(tmp_path / f"{index}.png"), load_small_pair()[index % 2])
    assert interfaces.main([str(tmp_path), "--models", "fast", "--sizes", "160x120", "-k", "64"]) == 0
    rows = [line.split("|")[2:4] for line in capsys.readouterr().out.splitlines()[2:]]
    assert [name.strip() for name, _ in rows] == ["python", "color", "tracker", "command", "directory", "colmap"]
    assert all(0 < float(ratio) < np.inf for _, ratio in rows)
