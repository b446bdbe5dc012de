"""Read a checkpoint in any format.

`native.py` reads mmweights' own, and `foreign.py` is the way in for all others:

1. `detect.py` finds the file that a path stands for, and tells its format.
2. `readers.py` hands it to that format's reader, which returns `Decoded` contents.
3. `keys.py` finds the model, the optimizers and the step, if the file is somebody's dict.
4. `as_checkpoint.py` gives the contents a manifest, so that one load serves every format.
5. `converted.py` fits that manifest's names to the live objects.

To add a format: write a module like `safetensors.py`, list it in `readers.py`, and give
`format/magic.py` its first bytes and its description.
"""
