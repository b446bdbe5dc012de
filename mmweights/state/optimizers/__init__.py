"""Optimizers: capture their state, match it by parameter name, and load it."""
