"""The names of the drawings, crops and copies that `detect` makes from its sources."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from yolo9000.files import make_directory
from yolo9000.inference.sources import get_named_directory
from yolo9000.inference.streaming import Result
from yolo9000.inference.video import is_live

MAX_NAME_BYTES = 200
_MAX_ADDRESS_LENGTH = 60
_FORBIDDEN_IN_NAMES = re.compile(r'[<>:"/\\|?*]|^[._]|\.$')
_WINDOWS_DEVICE = re.compile(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?= *(\.|$))")
_TO_FULL_WIDTH = 0xFEE0


class ResultNames:
    """Names each source file by its path below the directory that all `sources` share."""

    def __init__(self, sources: Sequence[str]) -> None:
        directories = {get_named_directory(source) for source in sources if not is_live(source)}
        levels = zip(*map(_split_path, directories), strict=False)
        self._shared_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))

    def get_parts(self, result: Result) -> list[str]:
        """The directories to keep, and then the stem."""
        if result.live or is_live(result.source):
            name = re.sub(r"\W+", "-", result.source.rpartition("://")[2]).strip("-")
            return [name[:_MAX_ADDRESS_LENGTH] or "stream"]
        path = Path(result.source)
        return [*self._get_directories(path), path.stem]

    def get_flat_name(self, result: Result) -> str:
        """`get_parts` as one stem, such as `cam1_IMG_1`."""
        return _join_parts(self.get_parts(result))

    def get_copy_name(self, path: Path) -> str:
        """A flat name with its suffix, and with at least the file's own directory."""
        directories = self._get_directories(path) or _split_path(path.parent)[-1:]
        return _join_parts([*directories, path.stem]) + path.suffix

    def get_relative_path(self, path: Path) -> str:
        """With forward slashes."""
        return "/".join([*self._get_directories(path), path.name])

    def _get_directories(self, path: Path) -> list[str]:
        return _split_path(path.parent)[self._shared_depth :]


class LabelDirectories:
    """A directory in `root` for each label, made on first use. None has a reserved name."""

    def __init__(self, root: Path, reserved_names: Sequence[str] = ()) -> None:
        self._root, self._reserved_names = root, reserved_names
        self.by_label: dict[str, Path] = {}

    def get_directory(self, label: str) -> Path:
        if label not in self.by_label:
            name = make_directory_name(label)
            while name.casefold() in self._reserved_names or self._is_taken(self._root / name):
                name += "_"
            self.by_label[label] = make_directory(self._root / name)
        return self.by_label[label]

    def _is_taken(self, path: Path) -> bool:
        """`K` and `k` collide on a disk that ignores case."""
        return path.exists() and any(
            map(path.samefile, filter(Path.exists, self.by_label.values()))
        )


def _join_parts(parts: Sequence[str]) -> str:
    """A long name loses its start."""
    name = os.fsencode("_".join(parts))
    if len(name) > MAX_NAME_BYTES:
        return name[-MAX_NAME_BYTES:].decode(errors="ignore").lstrip(".")
    return os.fsdecode(name).lstrip(".")


def _split_path(directory: Path) -> list[str]:
    """The names in its absolute path. A Windows drive counts as a directory with its letter."""
    anchor, *names = Path(os.path.abspath(directory)).parts  # noqa: PTH100 (links keep their names)
    return [re.sub(r"\W", "", anchor), *names]


def make_directory_name(label: str) -> str:
    """A label as a directory name that is valid on every system, and reads back as the same label.

    Forbidden characters take their full-width form, and Windows' device names get an underscore.
    A tree ignores both changes when it compares labels.
    """
    name = "".join(letter if letter.isprintable() else " " for letter in label)
    name = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip()
    name = _FORBIDDEN_IN_NAMES.sub(lambda mark: chr(ord(mark[0]) + _TO_FULL_WIDTH), name)
    return _WINDOWS_DEVICE.sub(r"\1_", name) or "_"
