"""Marking and recognising what a command wrote, so that no later command takes it as input.

A directory of results has a marker file. Drawings that share a directory with the user's images
are listed in a manifest instead. A training run is recognised by its record. A CSV file, which
users edit and imitate, is recognised by a checksum.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from yolo9000.errors import format_list, warn_input
from yolo9000.unmarked_results import UnmarkedResults

MARKER = ".yolo9000-results"
MANIFEST = ".yolo9000-drawings"
_MARKER_TEXT = "yolo9000 reads this directory only if it is named, or if this file is deleted.\n"
_RUN_RECORD = "run.json"
_RUN_RECORD_START = re.compile(rb'\{\s*"format_version": \d+,\s*"settings": ')
_RUN_FILES = frozenset(
    "model.keras metrics.json run.json checkpoint.npz report.html curves.png samples.jpg".split()  # noqa: SIM905
)
# The tables of `audit`, `select` and reports have columns that would pass for labels.
_REVIEW_TABLE_START = re.compile(
    rb"\W*image\W+(issue\W+label\W+suggested|(rank|outcome)\W+label\W)"
)
_DEFAULT_PARENT = "runs"
_DEFAULT_DRAWINGS = re.compile(r"detect(-\d+)?")


def mark_directory(directory: Path) -> None:
    (directory / MARKER).write_text(_MARKER_TEXT, encoding="utf-8")


def add_to_manifest(path: Path) -> None:
    """List one file. Its size tells it from a file that the user saves under that name later."""
    with (path.parent / MANIFEST).open("a", encoding="utf-8") as manifest:
        manifest.write(json.dumps([path.name, path.stat().st_size]) + "\n")


def record_checksum(path: Path) -> None:
    """Store the checksum of a result in a hidden file beside it."""
    _get_checksum_path(path).write_text(_compute_checksum(path), encoding="utf-8")


def has_recorded_checksum(path: Path) -> bool:
    """Whether a file is still as it was when `record_checksum` was called."""
    stored = _get_checksum_path(path)
    return stored.is_file() and stored.read_bytes() == _compute_checksum(path).encode()


def _get_checksum_path(path: Path) -> Path:
    return (real := path.resolve()).with_name(f".{real.name}.sha256")


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ResultFilter:
    """Finds the earlier results below `root`, the directory that the user named.

    Attributes:
        ignored: The result directories and files that were found so far.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._unmarked = root, UnmarkedResults(root)
        self.ignored: set[Path] = set()
        self._visited: set[Path] = set()

    def select_inputs(self, directory: Path, file_names: list[str]) -> list[str] | None:
        """Those of a directory's `file_names` that are not results, or None if it is a result."""
        if directory != self._root and (
            _is_result_directory(directory, file_names)
            or (MANIFEST not in file_names and self._unmarked.recognise(directory, file_names))
        ):
            self.ignored.add(directory)
            return None
        results = _find_result_files(directory, file_names)
        self.ignored.update(directory / name for name in results)
        return [name for name in file_names if name not in results]

    def is_excluded(self, path: Path) -> bool:
        """Whether a path below `root`, such as a pattern's match, is a result or lies in one."""
        for parent in reversed(path.parents[: len(path.parts) - len(self._root.parts)]):
            if parent not in self._visited:
                self._visited.add(parent)
                self.select_inputs(parent, next(os.walk(parent), ("", [], []))[2])
            if parent in self.ignored:
                return True
        return path in self.ignored

    def warn_ignored(self) -> None:
        if self.ignored:
            paths = format_list(sorted(self.ignored), 5)
            warn_input(f"Ignored earlier results, which are read only if named: {paths}.")


def _is_result_directory(directory: Path, file_names: Collection[str]) -> bool:
    """Whether a directory that holds `file_names` is a run, or an output of `detect`."""
    if MARKER in file_names or _has_run_record(directory, file_names):
        return True
    return directory.absolute().parent.name == _DEFAULT_PARENT and (
        bool(_DEFAULT_DRAWINGS.fullmatch(directory.name)) or not _RUN_FILES.isdisjoint(file_names)
    )


def _find_result_files(directory: Path, file_names: Collection[str]) -> set[str]:
    """The names of the results that were written among the user's files, as by `--out .`."""
    tables = (name for name in file_names if name.lower().endswith(".csv"))
    results = {name for name in tables if _starts_with(directory / name, _REVIEW_TABLE_START)}
    if _has_run_record(directory, file_names) and any(
        path.name not in _RUN_FILES | results for path in directory.glob("[!.]*")
    ):
        results.update(_RUN_FILES.intersection(file_names))
    if MANIFEST in file_names:
        for line in (directory / MANIFEST).read_bytes().splitlines():
            with suppress(OSError, ValueError):  # a deleted drawing, or a truncated line
                name, size = json.loads(line)
                if (directory / name).stat().st_size == size:
                    results.add(name)
    return results


def _has_run_record(directory: Path, file_names: Collection[str]) -> bool:
    return _RUN_RECORD in file_names and _starts_with(directory / _RUN_RECORD, _RUN_RECORD_START)


def _starts_with(path: Path, pattern: re.Pattern[bytes]) -> bool:
    if path.is_file():  # opening a pipe would block
        with suppress(OSError), path.open("rb") as file:
            return bool(pattern.match(file.read(64)))
    return False
