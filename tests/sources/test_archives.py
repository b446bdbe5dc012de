"""A sound archive of another kind is named for what it is."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

from mmweights import CheckpointError, load, load_flat, open_flat, save_flat
from mmweights.cli.main import main
from tests.support import tiny_model


def zipped_run(folder):
    save_flat(tiny_model(), None, folder / "run")
    return shutil.make_archive(folder / "packed", "zip", folder / "run")


def zipped_file(folder):
    (folder / "inner").mkdir()
    torch.save(tiny_model().state_dict(), folder / "inner" / "last.pt")
    return shutil.make_archive(folder / "packed", "zip", folder / "inner")


def arrays(folder):
    np.savez_compressed(folder / "weights.npz", w=np.ones(3))
    return str(folder / "weights.npz")


def tarred_run(kind, folder):
    save_flat(tiny_model(), None, folder / "run")
    return shutil.make_archive(folder / "packed", kind, folder / "run")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (zipped_run, "zip archive that holds an mmweights checkpoint"),
        (zipped_file, "zip archive that holds last.pt"),
        (arrays, ".npz archive"),
        (partial(tarred_run, "gztar"), "compressed with gzip"),
        (partial(tarred_run, "tar"), "tar archive"),
    ],
)
def test_every_reader_says_what_it_is(tmp_path, make, words, capsys):
    path = make(tmp_path)
    for read in (load, open_flat, lambda path: load_flat(tiny_model(), None, path)):
        with pytest.raises(CheckpointError, match=words) as caught:
            read(path)
        assert "damaged" not in str(caught.value)
    for command in (["inspect", path], ["verify", path], ["convert", path, f"{tmp_path}/out.pt"]):
        assert main(command) == 1
        output = capsys.readouterr()
        assert words in output.err
        assert "damaged" not in (output.out + output.err).lower()
