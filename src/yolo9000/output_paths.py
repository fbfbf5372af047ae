"""Checking where results will be written, which every command does before it starts work.

An output never replaces an input, nor any file that is not an earlier result of the same kind.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import permutations, product
from pathlib import Path

from yolo9000.earlier_results import has_recorded_checksum
from yolo9000.errors import InputError
from yolo9000.files import PathLike, get_temporary_path, is_new_or_empty
from yolo9000.output_locks import LOCK_SUFFIX, get_claims, get_file_state, is_claiming

_SNIFFED_BYTES = 2**20


@dataclass(frozen=True)
class OutputFileType:
    """A kind of result file.

    Attributes:
        name: What a message calls it.
        start: A pattern for how such a file begins. If it is None, no file is ever replaced.
        hint: What the user can do if a different file is already at the path.
        is_checksummed: Only a file that a command wrote, and that is unchanged, is replaced.
    """

    name: str
    start: bytes | None = None
    hint: str = "Name a new file"
    is_checksummed: bool = False

    def can_replace(self, path: Path) -> bool:
        if self.start is None:
            return False
        with path.open("rb") as file:
            content = file.read(_SNIFFED_BYTES)
        if not content:  # as from `mktemp`; but an empty .txt file may label a background image
            return path.suffix.lower() != ".txt"
        is_same_kind = bool(re.match(self.start, content))
        return is_same_kind and (not self.is_checksummed or has_recorded_checksum(path))


def build_json_prefix_pattern(*keys: str) -> bytes:
    """A pattern for a JSON object that starts with these keys. All but the last hold scalars."""
    scalar = r'(?:"(?:[^"\\]|\\.)*"|[\w.+-]+),\s*'
    return (r"\{\s*" + scalar.join(f'"{key}": ' for key in keys)).encode()


def check_destinations(
    files: Iterable[tuple[Path | None, OutputFileType]] = (),
    *,
    directories: Iterable[Path | None] = (),
    locked_directory: Path | None = None,
    new_directories: Iterable[Path | None] = (),
    resumed_directory: Path | None = None,
    inputs: Iterable[PathLike | None] = (),
) -> None:
    """Reject outputs that would overwrite a file or each other, or that cannot be written.

    Within `lock_outputs`, they are also locked against other commands. A path that is None is
    an output that the user did not ask for.

    Args:
        files: Each result file and its kind.
        directories: Directories that files will be added to, under unused names.
        locked_directory: One more of those, which no other command may use at the same time.
        new_directories: Directories that must be new or empty.
        resumed_directory: One of those that may hold an unfinished job's results.
        inputs: The files that the command reads.
    """
    sources = [Path(path).expanduser() for path in inputs if path]
    exclusive: list[Path] = []
    claims = get_claims()
    for path, kind in files:
        if path:
            with _translate_write_errors(path):
                state = get_file_state(path)
                if _check_file(path, kind, sources):
                    exclusive.append(path)
                    claims.states[_resolve_path(path)] = state
                    claims.checksummed.update([_resolve_path(path)] * kind.is_checksummed)
    for path in filter(None, new_directories):
        with _translate_write_errors(path):
            if path != resumed_directory and not is_new_or_empty(_resolve_path(path)):
                raise InputError(f"{path} exists. Name a new or empty directory.")
            _probe_writable(path)
        exclusive.append(path)
    shared = list(filter(None, (*directories, locked_directory)))
    for path in shared:
        with _translate_write_errors(path):
            _probe_writable(path / "result")
    for first, second in (*permutations(exclusive, 2), *product(exclusive, shared)):
        if _resolve_path(second).is_relative_to(_resolve_path(first)):
            raise InputError(f"Two outputs would go to {first}. Give each its own path.")
    if is_claiming():
        locks = {
            path: _resolve_path(path).with_name(f".{_resolve_path(path).name}{LOCK_SUFFIX}")
            for path in exclusive
        }
        locks |= (
            {locked_directory: _resolve_path(locked_directory) / LOCK_SUFFIX}
            if locked_directory
            else {}
        )
        for path, lock_path in locks.items():
            with _translate_write_errors(path):
                claims.lock(path, lock_path)


def _check_file(path: Path, kind: OutputFileType, inputs: list[Path]) -> bool:
    """Check one result file. Returns False for a pipe or a device, which outputs may share."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. {kind.hint}.")
    if path.is_file():
        if any(source.is_file() and path.samefile(source) for source in inputs):
            raise InputError(f"{path} is an input, and is never replaced. Name a new file.")
        if not kind.can_replace(path):
            other = f", and is not an earlier {kind.name}" if kind.start else ""
            other += ", or was edited" if kind.is_checksummed else ""
            raise InputError(f"{path} exists{other}. {kind.hint}.")
        if not os.access(path, os.W_OK):
            raise InputError(f"{path} is read-only. Name a new file.")
    elif path.exists():
        return False
    _probe_writable(path)
    return True


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _probe_writable(path: Path) -> None:
    """Try writing in the nearest existing directory, since permission bits miss many causes."""
    path = _resolve_path(path)
    probe = get_temporary_path(next(filter(Path.exists, path.parents), path.parent) / path.name)
    probe.touch()
    probe.unlink()


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
