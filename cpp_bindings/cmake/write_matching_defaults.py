"""Writes the header at `sys.argv[1]` with the default `MatchingConfig`, which bundles of format 1 do not store."""

import importlib
import json
import runpy
import sys
from dataclasses import asdict
from pathlib import Path

compiler = runpy.run_path(str(Path(__file__).parents[2] / "runtime/backends/cpu/compiler/__main__.py"))
compiler["register_empty_packages"]()
defaults = json.dumps(asdict(importlib.import_module("runtime.core.config").MatchingConfig()))
Path(sys.argv[1]).write_text(f'#pragma once\ninline constexpr char DEFAULT_MATCHING_JSON[] = R"({defaults})";\n')
