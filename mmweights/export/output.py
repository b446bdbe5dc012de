"""What the writers of all formats have in common: their result, and a file that shows progress."""

from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mmweights.store.windows import Progress


class Exported(NamedTuple):
    """What a writer wrote."""

    files: list[Path]  # The last is the one that a reader opens, such as an index.
    notes: list[str]  # What the user should know about them.


class ReportingFile:
    """A file that reports how many of `total` bytes are written, with `done` in earlier files."""

    def __init__(
        self, file: BinaryIO, progress: Progress | None, total: int, done: int = 0
    ) -> None:
        self._file = file
        self._progress = progress
        self._total = total
        self._done = done
        # The first that a write raised. torch.save turns it into a RuntimeError that says nothing.
        self.error: BaseException | None = None

    def write(self, data: Any) -> int:
        try:
            count = self._file.write(data)
            self._done += count
            if self._progress:
                self._progress(min(self._done, self._total), self._total)
        except BaseException as error:
            self.error = self.error or error
            raise
        return count

    def flush(self) -> None:
        self._file.flush()
