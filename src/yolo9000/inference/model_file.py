"""Finding a model's file, and carrying it to another process in a pickle."""

import hashlib
import os
from pathlib import Path
from typing import Any

from yolo9000.downloads import BASE_SOURCES, get_cache_directory
from yolo9000.errors import InputError
from yolo9000.files import make_directory, write_atomically
from yolo9000.inference.engines import graph_cache
from yolo9000.presets import BASE, CROP_RULE_FILE
from yolo9000.wordtree.formats import list_shipped_trees

EXPORTED_SUFFIXES = (".onnx", ".xml", ".tflite")
_SELF_CONTAINED_SUFFIXES = (".keras", ".onnx", ".tflite")


class ModelFile:
    """A model's path. Its pickle holds the file's content, unless the model has several files.

    `base` is pickled by its name.
    """

    def __init__(self, path: Path) -> None:
        self.path = resolve_model_path(path)
        self._absolute_path = self.path.absolute()
        self._state = self._read_state()

    def _read_state(self) -> tuple[int, int] | None:
        if not self._absolute_path.exists():
            return None
        status = self._absolute_path.stat()
        return status.st_size, status.st_mtime_ns

    def __reduce__(self) -> tuple[Any, ...]:
        path = self._absolute_path
        if is_base_file(path):
            return _restore_base, ()
        if self._read_state() != self._state:
            raise InputError(
                f"{path} was changed or deleted after it was loaded, so another process cannot "
                "run this model. Load it again."
            )
        if path.suffix.lower() in _SELF_CONTAINED_SUFFIXES:
            return _restore_file, (str(path), path.read_bytes())
        return ModelFile, (path,)

    def get_key(self) -> tuple[Any, ...]:
        """Equal for two instances of one version of one file."""
        return self._absolute_path, self._state


def _restore_base() -> ModelFile:
    return ModelFile(_get_or_build_base_model())


def _restore_file(original_path: str, content: bytes) -> ModelFile:
    """The original file if this machine has it, or else a copy in the cache."""
    original = Path(original_path)
    name = hashlib.sha256(content).hexdigest()[:32] + original.suffix
    for path in (original, copy := get_cache_directory() / "unpickled" / name):
        if os.access(path, os.R_OK) and path.is_file() and path.read_bytes() == content:
            return ModelFile(path)
    with write_atomically(make_directory(copy.parent) / name) as temporary_path:
        temporary_path.write_bytes(content)
    return ModelFile(copy)


def is_base_file(path: Path) -> bool:
    return path.parent == get_cache_directory() / BASE


def resolve_model_path(path: Path) -> Path:
    if str(path).lower() == BASE and not (path / "model.keras").exists():
        return _get_or_build_base_model()
    if path.is_dir() and not is_exported(path):
        path /= "model.xml" if (path / "model.xml").is_file() else "model.keras"
    if not (path.is_file() or (is_exported(path) and path.exists())):
        raise InputError(
            f"There is no model at {path}. Give {BASE}, a model.keras, or Darknet's .weights."
        )
    return path


def _get_or_build_base_model() -> Path:
    """The ready-made model, which is built once from the hub's weights and the shipped ones."""
    row_map = list_shipped_trees()[BASE].with_suffix(".map")
    key = graph_cache.compute_shipped_key([CROP_RULE_FILE, row_map])
    path = get_cache_directory() / BASE / f"{key[:32]}.keras"
    if not path.is_file():
        for source in BASE_SOURCES:
            source.fetch()  # before importing Keras, so that a failure is reported at once
        from yolo9000.model.ready_made import build_base

        earlier = list(make_directory(path.parent).glob("[!.]*.keras"))
        with write_atomically(path) as temporary_path:
            build_base().save(temporary_path)
        for stale in set(earlier) - {path}:
            stale.unlink(missing_ok=True)
    return path


def is_exported(path: Path) -> bool:
    return path.suffix.lower() in EXPORTED_SUFFIXES or (path / "saved_model.pb").is_file()
