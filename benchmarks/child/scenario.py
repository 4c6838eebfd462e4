"""`python -m benchmarks.child.scenario MODULE FUNCTION FILE` writes the figures there as JSON."""

import json
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from tools.servers import Server

if __name__ == "__main__":  # A scenario's own child processes import this again.
    module, function, path = sys.argv[1:]
    with Server() as server:
        figures = [asdict(figure) for figure in getattr(import_module(module), function)(server)]
    Path(path).write_text(json.dumps(figures))
