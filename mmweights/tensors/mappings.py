"""Copy-on-write mappings of a checkpoint's files, for tensors that cost no memory until read."""

import weakref

from mmweights.format.records import Extent
from mmweights.store import memory
from mmweights.store.reader import Reader


class Mappings:
    """The mappings of one load. Each stays mapped for as long as a tensor uses it.

    A lasting mapping covers a whole file. A temporary one covers a single extent, so that at the
    end of the load it shows whether somebody has kept that extent's tensor.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # None stands for a mapping that was refused.
        self._of_files: dict[int, memory.Mapping | None] = {}  # By the file's number.
        self._of_extents: dict[tuple[int, int], memory.Mapping | None] = {}  # By that and offset.
        self._temporary: dict[int, weakref.ref[memory.Mapping]] = {}  # By address.

    def lasting(self, file_number: int, extent: Extent) -> memoryview | None:
        """Return an extent's bytes in a mapping of its whole file, or None if there can be none."""
        if file_number not in self._of_files:
            last = self._reader.manifest.files[file_number].extents[-1]
            fd = self._reader.file(file_number).fd
            self._of_files[file_number] = memory.map_private(fd, 0, last.offset + last.size)
        mapping = self._of_files[file_number]
        if mapping is None:
            return None
        return mapping.bytes()[extent.offset : extent.offset + extent.size]

    def temporary(self, file_number: int, extent: Extent) -> memoryview | None:
        """Return an extent's bytes in a mapping of their own, or None if there can be none."""
        key = (file_number, extent.offset)
        if key not in self._of_extents:
            fd = self._reader.file(file_number).fd
            self._of_extents[key] = memory.map_private(fd, extent.offset, extent.size)
        mapping = self._of_extents[key]
        if mapping is None:
            return None
        self._temporary[mapping.address] = weakref.ref(mapping)
        return mapping.bytes()

    def drop_pages(self, address: int) -> None:
        """Give back the pages of the temporary mapping at an address, if there is one."""
        reference = self._temporary.get(address)
        mapping = reference() if reference else None
        if mapping:
            mapping.drop_pages()

    def release_unused(self) -> None:
        """Stop keeping the mappings alive, so that only those that a tensor uses remain."""
        self._of_files = {}
        self._of_extents = {}

    def detach_temporary(self) -> None:
        """Turn each temporary mapping that remains into ordinary memory."""
        for reference in self._temporary.values():
            if mapping := reference():
                mapping.detach()
        self._temporary.clear()
