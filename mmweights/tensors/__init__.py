"""Tensors to bytes and back, window by window."""
