"""The plain values of `extra`: fill the caller's tensors and containers with the saved ones."""
