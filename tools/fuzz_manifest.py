"""Coverage-guided fuzzing of the manifest reader. Needs `pip install atheris`.

    python -m tools.fuzz_manifest -max_total_time=120

Each input is read as a whole file, and also sealed with valid checksums as a header and as a
body, which is how it reaches the checks behind them. Anything but CheckpointError is a finding.
"""

from __future__ import annotations

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import msgpack

with atheris.instrument_imports(include=["mmweights"]):
    from mmweights.errors import CheckpointError
    from mmweights.format import contents, manifest, values

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
HEADER = {"id": "0123abcd", "time": 0.0, "step": 1}
TENSORS = dict.fromkeys(("tensor", "parameter", "ndarray"), lambda *fields: fields)


def read(data: bytes) -> None:
    with suppress(CheckpointError):
        found = manifest.decode(data, "input")
        list(contents.rows(contents.weights(found.contents)))
        for node in found.contents.extra.values():
            with suppress(CheckpointError):
                values.describe(node, str)
                values.decode(node, TENSORS)


def try_input(data: bytes) -> None:
    read(data)
    read(manifest.seal(HEADER, data))
    with suppress(CheckpointError):
        sealed = manifest.pack(["mmweights", 1, data, manifest.checksum(data, seed=1), b""])
        manifest.decode_header(sealed, "input")


def main() -> None:
    with tempfile.TemporaryDirectory() as corpus:
        for n, path in enumerate(FIXTURES.rglob("manifest.msgpack")):
            whole = path.read_bytes()
            _, _, head, _, body = msgpack.unpackb(whole)
            for kind, data in {"whole": whole, "head": head, "body": body}.items():
                Path(corpus, f"{kind}-{n}").write_bytes(data)
        limits = ["-timeout=5", "-malloc_limit_mb=64", "-rss_limit_mb=1024", "-seed=1"]
        atheris.Setup([sys.argv[0], *limits, *sys.argv[1:], corpus], try_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
