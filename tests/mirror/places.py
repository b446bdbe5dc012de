"""Look at what a mirror holds, whether it is a directory or a bucket."""

from mmweights.arguments import to_location
from mmweights.mirror.remote import Mirror


def backend_of(mirror):
    """Return the object that reads and writes the files of this mirror."""
    return Mirror.at(to_location(mirror)).backend


def keys(mirror):
    """Return the paths of all files in this mirror, relative to it and sorted."""
    return sorted(backend_of(mirror).items())
