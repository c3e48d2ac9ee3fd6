"""Model bundles: a directory with `manifest.json` and the files that it lists."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from runtime.core.atomic import PathLike
from runtime.core.manifest import Manifest, parse_manifest
from runtime.core.options import PRECISIONS
from runtime.errors import BackendError, ModelError

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"
MODELS_DIRECTORY = Path(__file__).parent / "models"


def list_pretrained_models() -> list[str]:
    """Return the names of the bundles in the package."""
    return sorted(path.parent.name for path in MODELS_DIRECTORY.glob(f"*/{MANIFEST_FILE}"))


def resolve_model_directory(model: PathLike) -> Path:
    """Return the directory that `model` names.

    A string that equals a pretrained model's name is that model. Anything else, such as "./fast", is a path.
    """
    if isinstance(model, str) and model in list_pretrained_models():
        return MODELS_DIRECTORY / model
    return Path(str(model)).absolute()


def compute_sha256(content: bytes) -> str:
    """Return the hexadecimal SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True, eq=False)
class Bundle(Manifest):
    """A manifest, with verified access to the files that it lists."""

    directory: Path

    @classmethod
    def open(cls, model: PathLike) -> "Bundle":
        """Open the bundle that `model` names: a pretrained model's name, or a directory.

        Raises:
            ModelError: there is no such bundle, or its manifest is corrupt or has a later format.
        """
        directory = resolve_model_directory(model)
        path = directory / MANIFEST_FILE
        if not path.is_file():
            names = ", ".join(list_pretrained_models())
            raise ModelError(f"'{model}' is neither a pretrained model ({names}) nor a directory with {MANIFEST_FILE}")
        manifest = parse_manifest(_read_file(path), source=path)
        return cls(directory=directory, **vars(manifest))

    def has_graph(self, graph_name: str) -> bool:
        """Return whether the bundle has an ONNX graph named `graph_name`."""
        return graph_name in self.graphs

    def get_graph_path(self, graph_name: str, precision: str = "fp32") -> Path:
        """Return the path of an ONNX graph, after verifying it and its external data.

        Raises:
            BackendError: `precision` is unknown.
            ModelError: the graph is missing or corrupt.
        """
        if precision not in PRECISIONS:
            raise BackendError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
        if precision not in self.graphs.get(graph_name, {}):
            raise ModelError(f"{self.directory} has no '{graph_name}' graph in {precision}")
        file_names = self.graphs[graph_name][precision]
        for file_name in file_names:
            self.read_verified_file(file_name)
        return self.directory / file_names[0]

    def read_verified_file(self, file_name: str) -> bytes:
        """Return the content of one of the bundle's files.

        Raises:
            ModelError: the file is unreadable, or its hash differs from the manifest's.
        """
        path = self.directory / file_name
        content = _read_file(path)
        if compute_sha256(content) != self.file_hashes.get(file_name):
            raise ModelError(f"{path} is corrupt: its SHA-256 differs from the one in {MANIFEST_FILE}")
        return content


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
