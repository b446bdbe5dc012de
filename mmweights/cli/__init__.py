"""The `mmweights` command."""
