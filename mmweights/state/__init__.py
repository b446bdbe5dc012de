"""Live modules, optimizers and generators to a state tree and back."""
