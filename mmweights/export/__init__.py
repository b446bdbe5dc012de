"""The files that `mmweights convert` writes."""
