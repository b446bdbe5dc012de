"""State that no state_dict shows: save and restore it, refuse it, or else name it."""
