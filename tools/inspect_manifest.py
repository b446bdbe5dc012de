#!/usr/bin/env python3
"""Show what a checkpoint holds: `mmweights inspect`, straight from a checkout."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    python = ROOT / ".venv" / "bin" / "python"
    ready = find_spec("msgpack") and find_spec("xxhash")
    if not ready and python.exists() and Path(sys.prefix) != ROOT / ".venv":
        os.execv(python, [str(python), *sys.argv])  # The environment that tools/run made.
    sys.path.insert(0, str(ROOT))
    from mmweights.cli.main import main

    sys.exit(main(["inspect", *sys.argv[1:]]))
