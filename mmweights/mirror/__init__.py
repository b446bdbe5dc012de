"""A second copy of a run, in a bucket or a directory. Start at remote.py."""
