"""A simulated accelerator for a CPU-only build of torch, and the tests that count on it."""
