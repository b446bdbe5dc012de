"""Write the files of `mmweights convert`.

To add a format: write a module like `torch_file.py`, whose `write` returns `Exported`. Give it a
`Format` and its suffixes in `destination.py`, and call it from `_write_drafts` in `convert.py`.
"""
