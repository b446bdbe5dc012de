"""Turn live objects into a checkpoint's contents, and load those into live objects again.

A save starts in capture.py. A load starts in match.py, which changes nothing, and goes on in
restore.py. Both hand each object to its module in handlers/.
"""
