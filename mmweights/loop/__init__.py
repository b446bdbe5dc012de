"""A training loop that looks after itself. Start at checkpointer.py."""
