"""A disk that promises no more than POSIX does.

A file's bytes are durable once it is synced. A change to a directory is durable once that
directory is synced; until then it may survive a power cut or not, whatever became of the others.
"""

import os
from dataclasses import dataclass

MARKS = (".retired", ".rollback-")
READS = {"stat", "list_directory", "read_some", "free_space", "is_sole_user", "lock", "close"}


@dataclass
class Moment:
    """What was in the cache just after a call. Files and directories go by inode."""

    directories: dict
    files: dict
    site: str = ""
    synced: int | None = None


class Recorder:
    def __init__(self, root):
        self.root, self.moments, self._pinned = root, [], {}
        self.look()

    def look(self, site="", synced=None):
        moment = Moment({}, {}, site, synced)
        self.top = self._walk(self.root, moment)
        self.moments.append(moment)

    def _walk(self, path, moment):
        inode = path.lstat().st_ino
        if inode not in self._pinned:  # So that no later file gets the same number.
            self._pinned[inode] = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        if path.is_symlink():
            moment.files[inode] = os.readlink(path)
        elif path.is_dir():
            moment.directories[inode] = {p.name: self._walk(p, moment) for p in path.iterdir()}
        else:
            moment.files[inode] = path.read_bytes()
        return inode

    def __call__(self, name, site, real, *args):
        result = real(*args)
        if name.startswith("sync"):
            self.look(site, os.stat(args[0]).st_ino)
        elif name not in READS:
            self.look()
        return result

    def close(self):
        for fd in self._pinned.values():
            os.close(fd)

    def outcomes(self, without=None):
        """For each moment, what a power cut may leave. The syncs at site `without` do nothing."""
        last = self.moments[0]
        directories, files, pending = dict(last.directories), dict(last.files), []
        cached = dict(files)
        for moment in self.moments:
            cached.update(moment.files)
            for inode, entries in moment.directories.items():
                directories.setdefault(inode, {})
                before = last.directories.get(inode, {})
                names = [n for n in {*before, *entries} if before.get(n) != entries.get(n)]
                if names:
                    pending.append((inode, {name: entries.get(name) for name in names}))
            if moment.site != without:
                if moment.synced in moment.files:
                    files[moment.synced] = moment.files[moment.synced]
                elif moment.synced in moment.directories:
                    directories[moment.synced] = moment.directories[moment.synced]
                    pending = [change for change in pending if change[0] != moment.synced]
            links = {inode: to for inode, to in cached.items() if isinstance(to, str)}
            yield {
                _image(self.top, _applied(directories, survivors), data)
                for survivors in _subsets(pending)
                for data in ({**files, **links}, cached)
            }
            last = moment


def _subsets(changes):
    """None, all, each alone, all but each, and each beginning."""
    yield from (changes[:n] for n in range(len(changes) + 1))
    for n, change in enumerate(changes):
        yield from ([change], changes[:n] + changes[n + 1 :])


def _applied(directories, changes):
    directories = dict(directories)
    for inode, change in changes:
        directories[inode] = {**directories[inode], **change}
    return directories


def _image(inode, directories, files):
    """What a reader can see: nested (name, content) pairs, without hidden names but for marks."""
    if inode not in directories:
        return files.get(inode, b"")
    named = directories[inode].items()
    visible = [(n, i) for n, i in named if i and (n[0] != "." or n.startswith(MARKS))]
    return tuple((name, _image(child, directories, files)) for name, child in sorted(visible))


def restore(image, path):
    if isinstance(image, bytes):
        path.write_bytes(image)
    elif isinstance(image, str):
        path.symlink_to(image)
    else:
        path.mkdir()
        for name, child in image:
            restore(child, path / name)
