"""docs/format.md is enough to write a reader from."""

import re
from itertools import pairwise

import msgpack
import torch
from xxhash import xxh3_64_intdigest as xxh3

from mmweights import save_flat
from mmweights.format import values
from mmweights.tensors import codec
from tests.support import ROOT, frozen, python, tiny_run

PAGE = (ROOT / "docs" / "format.md").read_text()


def test_its_reader_needs_only_msgpack_and_numpy(run):
    model, opt = tiny_run(steps=2)
    model.register_buffer("turned", torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last))
    model.register_buffer("part", model[1].weight.detach()[2:, 1])
    model.register_buffer("empty", torch.empty(0, 2))
    script = re.search(r"```py\n(.*?)```", PAGE, re.DOTALL)[1]
    script += "import sys\nprint({n: (w.shape, w.tobytes()) for n, w in read_weights(sys.argv[1])})"
    script += "\nassert not {'torch', 'mmweights', 'xxhash'} & set(sys.modules)"
    read = eval(python("-c", script, save_flat(model, opt, run).path).stdout)
    assert read == {name: frozen(tensor)[1:] for name, tensor in model.state_dict().items()}


def test_the_checksums_are_as_it_says(run):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(1500, 1500))
    path = save_flat(model, path=run).path
    _, version, header, expected, body = msgpack.unpackb((path / "manifest.msgpack").read_bytes())
    assert xxh3(header, seed=version) == expected
    assert xxh3(body) == msgpack.unpackb(header)["body"]
    body = msgpack.unpackb(body)
    (file,) = body["files"]
    data = (path / file["name"]).read_bytes()
    assert [len(checksums) for *_, checksums in file["extents"]] == [1, 1, 3, 1]
    for offset, size, checksums in file["extents"]:
        inside = [at for at in range(0, offset + size, body["window"]) if at > offset]
        cuts = [offset, *inside, offset + size]
        assert [xxh3(data[a:b]) for a, b in pairwise(cuts)] == checksums


def test_it_lists_every_tag():
    tags = {*values._TYPES, *values.NEW_TAGS, *codec._BUILDERS, *codec.READING} - {"typed"}
    assert tags <= set(re.findall(r"`([\w.]+)`", PAGE.partition("## Values\n")[2]))
