"""Run other people's load_state_dict without a second copy, a cast or a half-made change."""
