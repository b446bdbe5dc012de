"""Turn tensors into the bytes of a checkpoint, and back.

A save goes from table.py through plan.py to writer.py and files.py. A load starts at loader.py.
"""
