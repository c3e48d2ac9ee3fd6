"""`rfmatch build` and `rfmatch doctor`."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest

from runtime import Matcher
from runtime.cli import doctor, main
from tests.runtime.backends.gpu.runners import EmulatedEngine


@pytest.fixture(autouse=True)
def small_workload(monkeypatch):
    monkeypatch.setattr(doctor, "SAMPLE_SIZE", (192, 128))
    monkeypatch.setattr(doctor, "WARMUP_SHAPE", (24, 24))
    monkeypatch.setattr(doctor, "MIN_TIMING_ROUND_COUNT", 1)
    monkeypatch.setattr(doctor, "MIN_TIMING_SECONDS", 0)
    monkeypatch.setattr(
        doctor, "Matcher", lambda *arguments, **options: Matcher(*arguments, max_keypoints=200, **options)
    )


def test_build_fills_the_cache(emulated_driver, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RFMATCH_CACHE", str(tmp_path))
    assert main(["build", "fast"]) == 0
    assert "is ready" in capsys.readouterr().out
    assert Matcher(backend="tensorrt", build=False).precision == "fp16"


def test_json_report_has_versions_parity_and_latency(emulated_driver, capsys):
    assert main(["doctor", "--check", "--json", "--models", "fast"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["system"]["gpu"] == "Emulator (sm_87)"
    assert {"python", "opencv", "cuda-bindings", "cuda driver"} <= report["system"].keys()
    assert report["backends"]["tensorrt"] == {"works": True, "precision": "fp16"}
    stages = {"fast on tensorrt", "fast on cuda", "fast on cpu"}
    assert report["check"]["passed"]
    assert {result["stage"] for result in report["check"]["parity"]} == stages
    assert all(report["check"]["latency_ms"][stage]["match"] > 0 for stage in stages)


def test_check_fails_for_a_wrong_engine(emulated_driver, tmp_path, monkeypatch, capsys):
    Matcher(backend="tensorrt")
    compute_outputs = EmulatedEngine.compute_outputs
    monkeypatch.setattr(
        EmulatedEngine, "compute_outputs", lambda *arguments: [-each for each in compute_outputs(*arguments)]
    )
    monkeypatch.setattr(doctor, "BACKEND_PRIORITY", ("tensorrt",))
    assert main(["doctor", "--check", "--models", "fast", "--json", str(tmp_path / "report.json")]) == 1
    assert "FAILED" in capsys.readouterr().out
    assert not json.loads((tmp_path / "report.json").read_text())["check"]["passed"]


def test_unusable_backend_is_reported_with_its_cause(emulated_driver, capsys):
    emulated_driver.driver_version = 11040
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "backend cuda does not work: the NVIDIA driver supports CUDA 11.4" in output
    assert "backend cpu works" in output


@pytest.mark.parametrize("arguments", [["--models", "fast"], ["--check", "--models", "unknown"]])
def test_invalid_arguments_are_rejected(arguments, capsys):
    assert main(["doctor", *arguments]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("is_headless", [True, False])
def test_overwritten_opencv_package_is_detected(tmp_path, monkeypatch, capsys, is_headless):
    package_directory = tmp_path / "opencv_python-4.10.0.84.dist-info"
    package_directory.mkdir()
    (package_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: opencv-python\nVersion: 4.10.0.84\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cv2, "version", SimpleNamespace(headless=is_headless, contrib=False), raising=False)
    monkeypatch.setattr(doctor, "BACKEND_PRIORITY", ())
    assert main(["doctor"]) == 0
    repair = (
        "pip uninstall -y opencv-python-headless && pip install --force-reinstall --no-deps opencv-python==4.10.0.84"
    )
    assert (repair in capsys.readouterr().out) == is_headless


def test_documented_install_beside_opencv_lists_every_other_dependency():
    root = Path(__file__).parents[4]
    dependencies = re.search(r"^dependencies = \[(.*?)^]", (root / "pyproject.toml").read_text(), re.M | re.S)[1]
    names = set(re.findall(r'^ +"([\w-]+)', dependencies, re.M))
    command = re.search(r"pip install --no-deps \.\npip install (.*)", (root / "docs/gpu.md").read_text())[1]
    assert set(command.split()) == names - {"opencv-python-headless"}
