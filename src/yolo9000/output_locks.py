"""Locks on a command's outputs, from the check of their paths until it ends.

A lock excludes other commands. Any other program may still write to such a path meanwhile, so its
state is recorded too, and compared before the result is moved into place.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from yolo9000.errors import InputError

LOCK_SUFFIX = ".yolo9000-lock"
FileState = tuple[int, int, int] | None


@dataclass
class OutputLocks:
    """The outputs of the running command.

    Attributes:
        states: For each result file's real path, the state in which it may be replaced.
        checksummed: The real paths of the results whose checksum is stored beside them.
        conflicts: A sentence for each result that had to be written under another name.
    """

    states: dict[Path, FileState] = field(default_factory=dict)
    checksummed: set[Path] = field(default_factory=set)
    conflicts: list[str] = field(default_factory=list)
    _cleanup: ExitStack = field(default_factory=ExitStack)
    _lock_paths: set[Path] = field(default_factory=set)

    def lock(self, output: Path, lock_path: Path) -> None:
        """Hold `lock_path`. The system releases it if the process is killed."""
        if lock_path in self._lock_paths:
            return
        for directory in reversed([parent for parent in lock_path.parents if not parent.exists()]):
            directory.mkdir(exist_ok=True)
            self._cleanup.callback(_remove_if_possible, directory)
        descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
        if not _acquire_lock(descriptor):
            os.close(descriptor)
            raise InputError(
                f"Another command is writing to {output}. Wait for it, or choose another path."
            )
        self._lock_paths.add(lock_path)
        self._cleanup.callback(_remove_if_possible, lock_path)
        self._cleanup.callback(os.close, descriptor)

    def record_conflict(self, path: Path, written: Path) -> None:
        self.conflicts.append(f"The existing {path} is kept. The new result is in {written.name}.")

    def keep_existing_files(self) -> None:
        """From now on no result replaces a file, not even an earlier result."""
        self.states = dict.fromkeys(self.states)


_CURRENT: ContextVar[OutputLocks | None] = ContextVar("claims", default=None)


def get_claims() -> OutputLocks:
    """The running command's locks. Outside a command, an empty temporary object."""
    return _CURRENT.get() or OutputLocks()


def is_claiming() -> bool:
    return _CURRENT.get() is not None


@contextmanager
def lock_outputs() -> Iterator[OutputLocks]:
    """Within this block, `check_destinations` also locks the paths that it checks."""
    token = _CURRENT.set(claims := OutputLocks())
    with claims._cleanup:
        try:
            yield claims
        finally:
            _CURRENT.reset(token)


def get_file_state(path: Path) -> FileState:
    """A value that changes whenever the file is written, or None if there is no file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _acquire_lock(descriptor: int) -> bool:
    """False if another process holds the lock. `filelock` would add 30 ms to every start."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error is from a file system without locks
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


def _remove_if_possible(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()
