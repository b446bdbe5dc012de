"""Bytes between tensors and files, on any device. Start at copies.py."""
