"""A file with each image's detections so far, from which `detect --resume` continues.

A resumed job replays those results in order, so every output is written as in an unbroken one. The
file has a JSON line that identifies the job, and then one for each image.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from yolo9000.errors import InputError, warn_input
from yolo9000.files import get_temporary_path, make_directory
from yolo9000.inference.detections import Detections, attach_image
from yolo9000.inference.streaming import Result
from yolo9000.wordtree import WordTree

JOURNAL_SUFFIX = ".yolo9000-journal"
_OUTPUT_ORDER = ("summary", "megadetector", "json", "csv", "table", "sort", "crops", "labels")


def find_journal_path(output_paths: Mapping[str, Path], resume: bool) -> Path | None:
    """A hidden file beside the first output that is no pipe or device, or else inside `out`."""
    for path in filter(None, map(output_paths.get, _OUTPUT_ORDER)):
        if path.is_file() or path.is_dir() or not path.exists():
            return (real := path.resolve()).with_name(f".{real.name}{JOURNAL_SUFFIX}")
    if "out" in output_paths:
        return output_paths["out"] / JOURNAL_SUFFIX
    if resume:
        raise InputError("resume continues a named output. Give one, such as --summary FILE.csv.")
    return None


class Journal:
    """Without a `file`, it records nothing.

    Attributes:
        done_count: The number of images, from the start, whose results it replays.
        remaining_paths: The images after those.
        has_results: Whether it holds anything but errors.
        is_complete: Set it to False if the job stops early, so that the file is kept.
    """

    def __init__(self, file: BinaryIO | None, paths: Sequence[str], tree: WordTree) -> None:
        """`file` is positioned after its first line. It is cut at its first stale entry."""
        self._file, self._tree, self.done_count, self.is_complete = file, tree, 0, True
        if file:
            self._start = end = file.tell()
            for path, line in zip(paths, file, strict=False):
                if _parse_line(line).get("file") != _describe_file(path):
                    break
                self.done_count, end = self.done_count + 1, end + len(line)
            file.truncate(end)
        self._paths, self.remaining_paths = paths, paths[self.done_count :]
        self.has_results = self.done_count > 0

    def merge_results(self, remaining_results: Iterable[Result]) -> Iterator[Result]:
        """The stored results, and then those of `remaining_paths`, which are stored in turn."""
        if not (file := self._file):
            yield from remaining_results
            return
        file.seek(self._start)
        for path, line in zip(self._paths, islice(file, self.done_count), strict=False):
            entry = json.loads(line)
            detections = _decode_detections(entry["detections"], self._tree)
            detections = None if detections is None else attach_image(detections, path)
            yield Result(path, path, detections=detections, error=entry["error"])
        for result in remaining_results:
            entry = {"file": _describe_file(result.source), "error": result.error}
            _write_line(file, entry | {"detections": _encode_detections(result.detections)})
            self.has_results |= result.error is None
            yield result


@contextmanager
def open_journal(
    path: Path | None,
    detector: Any,
    options: Mapping[str, Any],
    image_paths: Sequence[str],
    resume: bool,
    output_paths: Mapping[str, Path],
) -> Iterator[Journal]:
    """The file is deleted once the job is complete, or if it fails before any image is read.

    Args:
        options: Everything besides the detector's spec that the results depend on.
    """
    if path is None:
        yield Journal(None, image_paths, detector.tree)
        return
    specs = [member.spec.to_config() for member in getattr(detector, "detectors", [detector])]
    job = hashlib.sha256(json.dumps([specs, options], sort_keys=True, default=str).encode())
    is_finished = False
    (make_directory(path.parent) / path.name).touch()
    with path.open("r+b") as file:
        _start_journal(file, job.hexdigest(), resume, output_paths)
        journal = Journal(file, image_paths, detector.tree)
        try:
            yield journal
            is_finished = journal.is_complete
        finally:
            if is_finished or not journal.has_results:
                file.close()
                path.unlink()


def _start_journal(
    file: BinaryIO, job: str, resume: bool, output_paths: Mapping[str, Path]
) -> None:
    """Check the first line, and write it again with this process's id, at the same length."""
    header = _parse_line(file.readline())
    earlier_job = header.get("job")
    if resume and earlier_job not in (None, job):
        raise InputError(
            "The unfinished job had another model or other options. Give the same ones, or leave "
            "out resume to start again."
        )
    if earlier_job:
        _remove_partial_outputs(output_paths.values(), int(header["process"]))
    if resume and not earlier_job:
        warn_input("There is no unfinished job to resume, so it starts with the first image.")
    if earlier_job and not resume:
        warn_input("An unfinished job starts again. With --resume, such a job would continue.")
    file.seek(0)
    if not (resume and earlier_job):
        file.truncate()
    _write_line(file, {"job": job, "process": f"{os.getpid():020}"})


def _remove_partial_outputs(paths: Iterable[Path], process_id: int) -> None:
    """Delete the temporary files and directories that a killed process left beside `paths`."""
    for path in paths:
        partial = get_temporary_path(path.resolve(), process_id)
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def _write_line(file: BinaryIO, content: dict[str, Any]) -> None:
    file.write(json.dumps(content).encode() + b"\n")
    file.flush()


def _parse_line(line: bytes) -> dict[str, Any]:
    """Empty for a line that was not completely written."""
    with suppress(ValueError):
        if line.endswith(b"\n") and isinstance(content := json.loads(line), dict):
            return content
    return {}


def _describe_file(path: str) -> list[Any]:
    """Its name and size. A card that is mounted again may have other inodes and times."""
    with suppress(OSError):
        return [path, os.path.getsize(path)]  # noqa: PTH202
    return [path, None]


def _encode_detections(detections: Detections | None) -> list[Any] | None:
    if detections is None:
        return None
    arrays: Any = detections.xyxy, detections.scores, detections.class_ids
    columns = [[array.tolist(), array.dtype.str] for array in arrays]
    weak = _encode_detections(detections.weak)
    rows = detections.probabilities
    likely = None if rows is None else [list(row.items()) for row in rows]
    lists = detections.labels, detections.paths, likely
    return [columns, *lists, detections.per_class, detections.image_size, weak]


def _decode_detections(content: list[Any] | None, tree: WordTree) -> Detections | None:
    if content is None:
        return None
    columns, labels, paths, likely, per_class, image_size, weak = content
    xyxy, scores, class_ids = (np.array(*column) for column in columns)
    paths = [list(map(tuple, path)) for path in paths]
    return Detections(
        *(xyxy.reshape(-1, 4), scores, labels, paths, class_ids),
        probabilities=likely and list(map(dict, likely)),
        tree=tree,
        per_class=per_class,
        image_size=tuple(image_size),
        weak=_decode_detections(weak, tree),
    )
