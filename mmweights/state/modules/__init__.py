"""Modules: capture their weights, match saved weights by name, and load them."""
