"""Export XFeat (Potje et al., CVPR 2024) as an ONNX graph, for `rfmatch bench --xfeat` and `rfmatch eval --xfeat`."""

import argparse
import sys
from pathlib import Path

from runtime.cli.common import handle_cli_errors, require_module
from runtime.core.atomic import atomic_write


@handle_cli_errors
def main(argv: list[str] | None = None) -> None:
    """Run the command.

    Args:
        argv: The arguments. None uses those of the process.
    """
    parser = argparse.ArgumentParser("python -m export.xfeat", description=__doc__)
    parser.add_argument("weights", type=Path, help="XFeat's PyTorch weights, such as xfeat.pt")
    parser.add_argument("out", type=Path, help="the ONNX file to write")
    arguments = parser.parse_args(argv)
    require_module("kornia", "peers")

    from export.graphs.xfeat import export_xfeat_graph

    graph = export_xfeat_graph(arguments.weights)
    with atomic_write(arguments.out) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())


if __name__ == "__main__":
    sys.exit(main())
