"""A disk cache of ONNX graphs and compiled graphs, so that a model starts fast next time."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from yolo9000.downloads import get_cache_directory
from yolo9000.errors import InputError
from yolo9000.files import make_directory, write_atomically
from yolo9000.wordtree.formats import list_shipped_names, list_shipped_trees

MAX_BYTES = 2 * 2**30
GRAPH, COMPILED = ".onnx", ".compiled"
_PIECE_BYTES = 2**18


def compute_cache_key(model: Path, darknet: Mapping[str, Any]) -> str:
    """A digest of every file that the graph depends on, including this package's code."""
    given = {key: value for key, value in sorted(darknet.items()) if value}
    inputs = [model, *filter(Path.is_file, (Path(str(value)) for value in given.values()))]
    if model.suffix.lower() != ".keras":
        directories = sorted({path.parent for path in inputs})
        inputs += [
            p for f in directories for kind in ("*.cfg", "*.names") for p in sorted(f.glob(kind))
        ]
        given["name"] = model.name  # it decides which cfg is taken
    return derive_cache_key(_hash_package(), given, _hash_files(inputs))


def compute_shipped_key(files: list[Path]) -> str:
    """A digest of this package's code and of these files that it ships."""
    return derive_cache_key(_hash_package(), _hash_files(files))


def derive_cache_key(key: str, *details: Any) -> str:
    """A new key, derived from this key and these details."""
    return hashlib.sha256(repr((key, details)).encode()).hexdigest()


@cache
def _hash_package() -> str:
    """A digest of all of the package's source files, and of the labels that it ships."""
    sources = sorted(Path(str(resources.files("yolo9000"))).rglob("*.py"))
    return derive_cache_key(
        "", _hash_files([*sources, *list_shipped_trees().values(), *list_shipped_names().values()])
    )


def _hash_files(paths: list[Path]) -> list[tuple[str, str]]:
    def hash_file(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return [(path.name, hash_file(path)) for path in paths]


def _get_entry_path(key: str, pieces: Iterable[Any], suffix: str) -> Path:
    """An entry's path. It includes a checksum, since a graph with damaged weights still runs."""
    length = checksum = 0
    for piece in pieces:
        length, checksum = length + len(piece), zlib.crc32(piece, checksum)
    return get_cache_directory() / "graphs" / f"{key[:32]}-{length}-{checksum:08x}{suffix}"


def _list_entries(key: str, suffix: str) -> Iterator[Path]:
    return (get_cache_directory() / "graphs").glob(f"{key[:32]}-*{suffix}")


def find(key: str) -> Path | None:
    """The path of the cached graph, if it exists and is undamaged."""
    with suppress(OSError):
        for path in _list_entries(key, GRAPH):
            with path.open("rb") as file:
                if path == _get_entry_path(key, iter(partial(file.read, _PIECE_BYTES), b""), GRAPH):
                    return path
    return None


def read(key: str) -> np.ndarray | None:
    """The bytes of the cached compiled graph, if it exists and is undamaged.

    They are memory-mapped, as a copy of `base` would take longer than detecting in a photo.
    """
    with suppress(OSError):
        for path in _list_entries(key, COMPILED):
            content = (
                np.memmap(path, np.uint8, "c") if path.stat().st_size else np.empty(0, np.uint8)
            )
            if path == _get_entry_path(key, [content], COMPILED):
                return content
            del content  # Windows cannot delete a mapped file
            path.unlink()  # compiling again may give other bytes, and so would not replace it
    return None


def store(key: str, content: bytes | memoryview, suffix: str = GRAPH) -> None:
    """Add an entry, and drop the oldest beyond `MAX_BYTES`. A failure only slows later starts."""
    entry_path = _get_entry_path(key, [content], suffix)
    with suppress(OSError, InputError):
        make_directory(entry_path.parent)
        with write_atomically(entry_path) as temporary_path:
            temporary_path.write_bytes(content)
        total = 0
        for path in sorted(entry_path.parent.glob("[!.]*"), key=os.path.getmtime, reverse=True):
            if (total := total + path.stat().st_size) > MAX_BYTES and path != entry_path:
                path.unlink()
