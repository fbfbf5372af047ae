"""The directory of a run: its files, its lock, and its record.

The record, `run.json`, holds the settings, package versions and a fingerprint of the data. A run is
only resumed if the settings and the data still match it.
"""

import hashlib
import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from yolo9000.data.images import read_image
from yolo9000.data.known import get_builtin_dataset_name
from yolo9000.data.sample import Samples
from yolo9000.errors import InputError
from yolo9000.files import (
    PathLike,
    make_directory,
    make_unique_directory,
    read_text,
    write_atomically,
)
from yolo9000.report.html import MISCLASSIFIED, REPORT
from yolo9000.training.datasets import TrainingData
from yolo9000.training.settings import Settings, as_list

Record = dict[str, Any]

MODEL = "model.keras"
METRICS = "metrics.json"
RECORD = "run.json"
CHECKPOINT = "checkpoint.npz"
CURVES = "curves.png"
SAMPLES = "samples.jpg"
FILES = (MODEL, METRICS, RECORD, CHECKPOINT, REPORT, MISCLASSIFIED, CURVES, SAMPLES)
LOCK = ".lock"
RUNS = Path("runs")

FORMAT_VERSION = 3  # of the record
_PACKAGES = ("yolo9000", "keras", "torch", "tensorflow", "tensorflow-cpu", "numpy", "pillow")
_DATA_OPTIONS = ("data", "classify", "val", "tree")  # these may move: their fingerprint is compared
_FILE_OPTIONS = (*_DATA_OPTIONS, "model", "weights", "names")
_UNRECORDED_OPTIONS = ("out", "resume", "quiet", "image_memory", "workers")
_IMAGE_LABELLED_KEY = "image-labelled pictures"  # as stored in the fingerprint


def check_directory_unused(directory: Path) -> None:
    for name in FILES:
        if (directory / name).exists():
            or_resume = ", or add --resume" if is_unfinished(directory) else ""
            raise InputError(
                f"{directory} already holds a run ({name}). Choose another --out{or_resume}."
            )


def is_unfinished(directory: Path) -> bool:
    return (directory / RECORD).exists() and not (directory / METRICS).exists()


def find_resume_directory(out: PathLike | None) -> Path:
    """`out`, or else the unfinished run in `runs/` that was started last."""
    if out is not None:
        return Path(out).expanduser()
    records = [path for path in RUNS.glob(f"*/{RECORD}") if is_unfinished(path.parent)]
    if not records:
        raise InputError(f"There is no unfinished run in {RUNS}. Name its directory with --out.")
    return max(records, key=lambda path: path.stat().st_mtime).parent


@contextmanager
def lock_output_directory(out: Path | None, name: str, resuming: bool) -> Iterator[Path]:
    """Create the directory and lock it. If nothing is saved, it can be used again."""
    directory = make_unique_directory(RUNS / name) if out is None else make_directory(out)
    try:  # the system releases the lock when the process dies
        lock = FileLock(directory / LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is writing to {directory}. Stop it, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot start in {directory}: {error}. Choose another --out.") from None
    with lock:
        if not resuming:
            check_directory_unused(directory)
        for temporary_path in (
            path for file in FILES for path in directory.glob(f".[0-9]*.{file}")
        ):
            temporary_path.unlink()  # left by a process that was killed while writing
        try:
            yield directory
        finally:
            if not ((directory / MODEL).exists() or (directory / CHECKPOINT).exists()):
                (directory / RECORD).unlink(missing_ok=True)
            if not is_unfinished(directory):
                with suppress(OSError):
                    (directory / LOCK).unlink()


def save_model(model: Any, path: Path) -> None:
    """Write a Keras model atomically."""
    with write_atomically(path) as temporary_path:
        model.save(temporary_path)


def build_run_record(
    settings: Settings, data: TrainingData, backend: str, processes: int
) -> Record:
    """The content of run.json."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    options = {k: v for k, v in settings.to_dict().items() if k not in _UNRECORDED_OPTIONS}
    return {
        "format_version": FORMAT_VERSION,
        "settings": {name: _as_json(name, value) for name, value in options.items()},
        "backend": backend,
        "processes": processes,
        "versions": versions,
        "data": dict(_compute_fingerprint(data)),
        "validation_files": [
            str(Path(path).absolute())
            for images in (data.boxed_val.images, data.image_labelled_val.images)
            for path, pixels in zip(images.paths, images.pixels, strict=True)
            if pixels is None
        ],
    }


def _as_json(name: str, value: Any) -> Any:
    """As JSON: files by their absolute paths, and Python objects by their type alone."""
    if name == "size" and isinstance(value, int):
        return [value, value]
    if isinstance(value, str | os.PathLike):
        path = Path(value).expanduser()
        is_file = (
            name in _FILE_OPTIONS
            and path.exists()
            and not (name in _DATA_OPTIONS and get_builtin_dataset_name(value))
        )
        return str(path.absolute()) if is_file else os.fspath(value)
    if isinstance(value, list | tuple):
        return [_as_json("" if name == "size" else name, item) for item in value]
    if isinstance(value, Mapping):
        return {key: float(weight) for key, weight in value.items()}
    if value is None or isinstance(value, int | float | np.number):
        return np.asarray(value).item()
    return {"python_object": type(value).__name__}


def _compute_fingerprint(data: TrainingData) -> Iterator[tuple[str, str]]:
    yield "tree", _hash_parts([json.dumps(data.tree.to_config()).encode()])
    for name, samples in {
        "training images": data.boxed,
        _IMAGE_LABELLED_KEY: data.image_labelled,
        "validation images": Samples.concatenate([data.boxed_val, data.image_labelled_val]),
    }.items():
        boxes, tags = samples.boxes, samples.tags
        columns = (
            boxes.image_indices,
            boxes.labels,
            boxes.difficult,
            tags.image_indices,
            tags.labels,
            tags.kinds,
        )
        yield name, _hash_parts(_read_contents(samples))
        yield (
            f"labels of the {name}",
            _hash_parts(map(np.ascontiguousarray, (boxes.corners, *columns))),
        )


def _read_contents(samples: Samples) -> Iterator[Any]:
    """Each image's bytes; in a set too large to open, its name."""
    images = samples.images
    for path, pixels, opened in zip(images.paths, images.pixels, images.measured, strict=True):
        if pixels is not None:
            yield read_image(pixels)
        else:
            yield Path(path).read_bytes() if opened else os.fsencode(path.rpartition(os.sep)[2])


def _hash_parts(parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def read_record(path: Path) -> Record:
    try:
        record = dict(json.loads(read_text(path)))
        version, _, _ = record["format_version"] + 0, {**record["settings"]}, {**record["data"]}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not the record of a run. Start a new run.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}. Upgrade yolo9000 to resume it.")
    if version == 1 and not any(map(record["settings"].get, ("model", "weights", "backbone"))):
        record["chosen_model"] = "nano"  # the only default at that format
    return record


def merge_resume_options(record: Record, given: dict[str, Any]) -> dict[str, Any]:
    """The recorded options, updated with the given ones. Those must match, unless they are data."""
    stored = record["settings"]
    for name, value in stored.items():
        # `--model nano --out nano` gave a name at the start, and would give a path now.
        may_differ = name in _DATA_OPTIONS or (isinstance(value, str) and given.get(name) == value)
        if name in given and not may_differ and (now := _as_json(name, given[name])) != value:
            raise InputError(
                f"The run was started with {name} {value!r}, not {now!r}. Leave that out to resume "
                "it, or start a new run from its model with --weights."
            )
        if name not in given and any("python_object" in str(item) for item in as_list(value)):
            raise InputError(f"The run's {name} was a Python object. Pass it to `fit` again.")
    return dict(stored | given)


def check_same_run(record: Record, now: Record, lost_validation: bool) -> None:
    """Reject resuming with other data or another number of processes. A new run has no record.

    If validation images were deleted, the run evaluates its best model again, so they may differ.
    """
    if not record:
        return
    changed = [
        name.replace(_IMAGE_LABELLED_KEY, "images with image-level labels")
        for name, digest in now["data"].items()
        if record["data"].get(name) != digest and not (lost_validation and "validation" in name)
    ]
    if changed:
        raise InputError(
            f"These have changed since the run began: the {', the '.join(changed)}. Restore them, "
            "or start a new run from its model with --weights."
        )
    if record["processes"] != now["processes"]:
        raise InputError(f"The run had {record['processes']} processes. Resume it with as many.")
