"""Live objects to a checkpoint's contents (capture.py) and back (restore.py)."""
