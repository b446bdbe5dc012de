"""Optimizers: capture their state, match it by parameter name, and load it.

An optimizer is standard if its state_dict is laid out as torch's are. match.py and load.py deal
with one of those. A load starts in wrapped.py, which also deals with any optimizers inside it.
"""
