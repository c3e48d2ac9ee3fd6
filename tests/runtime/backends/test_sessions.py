"""The import of ONNX Runtime: its telemetry, its absence, and machines on which it would abort."""

import os
import subprocess
import sys

import pytest

from runtime import BackendError, Matcher
from runtime.backends import sessions

NETWORK_NAMESPACE = ["unshare", "--map-root-user", "--net"]


def run_offline(program, home):
    """Run `program` in a network namespace with no route, and return the files that it writes to `home`."""
    home.mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*NETWORK_NAMESPACE, sys.executable, "-c", program], env=environment, check=True, timeout=120)
    return [path for path in home.rglob("*") if path.is_file()]


def test_session_writes_no_telemetry(tmp_path):
    if subprocess.run([*NETWORK_NAMESPACE, "true"]).returncode != 0:
        pytest.skip("network namespaces are not available")
    if not run_offline("import onnxruntime", tmp_path / "control"):
        pytest.skip("this ONNX Runtime has no telemetry")
    program = """
from runtime.backends.sessions import create_session
from runtime.bundle import Bundle
create_session(Bundle.open("vggdet").get_graph_path("detector"), 1)
"""
    assert run_offline(program, tmp_path / "home") == []


def test_telemetry_variable_of_the_user_is_kept(monkeypatch):
    sessions.import_onnxruntime()  # with telemetry off; the second import does not read the variable
    monkeypatch.setenv(sessions.TELEMETRY_VARIABLE, "0")
    sessions.import_onnxruntime()
    assert os.environ[sessions.TELEMETRY_VARIABLE] == "0"


@pytest.mark.parametrize(("model", "precision"), [("vggdet", "int8"), ("fast", "fp32")])
def test_model_that_needs_onnxruntime_says_so(monkeypatch, model, precision):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BackendError, match=f"{model}.* needs ONNX Runtime.*pip install onnxruntime"):
        Matcher(model, "cpu", precision=precision)
    assert Matcher("fast", "cpu").precision == "int8"


@pytest.mark.parametrize(
    ("machine", "online", "version", "is_rejected"),
    [
        ("aarch64", "0-3", "1.23.2", True),
        ("aarch64", "0-7", "1.23.2", False),
        ("aarch64", "0-3", "1.27.0", False),
        ("x86_64", "0-3", "1.23.2", False),
    ],
)
def test_offline_cores_prevent_the_import_of_an_affected_version(
    monkeypatch, tmp_path, machine, online, version, is_rejected
):
    (tmp_path / "online").write_text(f"{online}\n")
    (tmp_path / "present").write_text("0-7\n")
    (tmp_path / "onnxruntime.py").touch()
    metadata_directory = tmp_path / f"onnxruntime-{version}.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: onnxruntime\nVersion: {version}\n")
    sessions.import_onnxruntime()  # so that monkeypatch restores the real module
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sessions, "CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr(sessions.platform, "machine", lambda: machine)
    if is_rejected:
        with pytest.raises(BackendError, match=r"offline.*nvpmodel"):
            sessions.import_onnxruntime()
    else:
        sessions.import_onnxruntime()
    assert ("onnxruntime" in sys.modules) != is_rejected
