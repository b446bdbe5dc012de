"""Anything that can be read as a checkpoint. To add a format, list its reader in detect.py."""
