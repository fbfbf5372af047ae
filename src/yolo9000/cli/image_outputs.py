"""The drawings, crops and labelled copies that `detect` writes, one result at a time."""

import io
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
from PIL import Image

from yolo9000.earlier_results import add_to_manifest, mark_directory
from yolo9000.files import (
    create_file,
    find_free_directory,
    find_identical_file,
    find_unused_path,
    get_temporary_path,
    make_directory,
    move_to_unused_name,
)
from yolo9000.inference.containers import inspect_container
from yolo9000.inference.detections import NO_TRACK
from yolo9000.inference.result_names import LabelDirectories, ResultNames
from yolo9000.inference.video import Video
from yolo9000.wordtree import WordTree

Writer = Callable[[Any], object]
MAX_TIME_BASE = 2**16 - 1  # the largest numerator of a frame rate in MPEG-4


def _save_jpeg(image: Image.Image, path: Path, resume: bool, **options: Any) -> Path:
    """With `resume`, a file that the interrupted command wrote is not written a second time."""
    # Pillow does not notice a short write to a file, so the image is encoded in memory.
    image.save(content := io.BytesIO(), "JPEG", **options)
    earlier = find_identical_file(path, content.getvalue()) if resume else None
    return earlier or create_file(path, content.getvalue())


@contextmanager
def open_crop_writer(out: Path, names: ResultNames, resume: bool) -> Iterator[Writer]:
    """A crop of every box. When tracking, each object's best crop, under its latest label."""
    best: dict[int, tuple[float, Path]] = {}
    directories, last = LabelDirectories(out), None

    def get_label_directory(label: str) -> Path:
        if not directories.by_label:
            mark_directory(make_directory(out))
        return directories.get_directory(label)

    def save(pixels: np.ndarray, label: str, name: str) -> Path:
        image = Image.fromarray(pixels)
        return _save_jpeg(
            image, get_label_directory(label) / name, resume, quality=95, subsampling=0
        )

    def add(result: Any) -> None:
        nonlocal last
        detections, stem = result.detections, names.get_flat_name(result)
        if not result.is_same_video(last):
            best.clear()
        last = result
        if detections.track_ids is None:
            stem += "" if result.frame is None else f"_{result.frame:06}"
            for row, pixels in enumerate(detections.crops() if len(detections) else ()):
                save(pixels, detections.labels[row], f"{stem}_{row + 1}.jpg")
            return
        detections = detections[detections.track_ids != NO_TRACK]
        columns = detections.track_ids, detections.labels, detections.scores, detections.crops()
        for track, label, score, pixels in zip(*columns, strict=True):
            top, path = best.get(track, (-1.0, None))
            if score > top:
                if path:
                    path.unlink(missing_ok=True)
                best[track] = score, save(pixels, label, f"{stem}_id{track}.jpg")
            elif path and path.parent != get_label_directory(label) and path.exists():
                best[track] = top, move_to_unused_name(path, get_label_directory(label) / path.name)

    yield add
    for directory in directories.by_label.values():
        if directory.is_dir() and not any(directory.iterdir()):  # its objects were relabelled
            directory.rmdir()
    print(f"Crops are in {make_directory(out)}")


@contextmanager
def open_label_writer(
    out: Path, layout: str, tree: WordTree, names: ResultNames
) -> Iterator[Writer]:
    from yolo9000.data.formats.dataset_io import write_predictions

    predictions: dict[str, tuple[str, np.ndarray, np.ndarray, np.ndarray]] = {}

    def add(result: Any) -> None:
        detections = result.detections
        columns = detections.xyxy, detections.class_ids, detections.scores
        predictions[result.source] = names.get_flat_name(result), *columns

    yield add
    stems, boxes, nodes, scores = zip(*predictions.values(), strict=True)
    with TemporaryDirectory() as directory:
        paths = [
            _create_alias(*pair, Path(directory)) for pair in zip(predictions, stems, strict=True)
        ]
        out = find_free_directory(out)
        write_predictions(out, layout, tree.labels, paths, boxes, nodes, scores)
    mark_directory(out)
    print(f"Images and their predicted labels are in {out}")


def _create_alias(source: str, stem: str, directory: Path) -> Path:
    """A path to `source` with this stem, since `Dataset.save` names each copy after its path."""
    if (path := Path(source).absolute()).stem == stem:
        return path
    alias = find_unused_path(directory / f"{stem}{path.suffix}")
    (shutil.copyfile if os.name == "nt" else os.symlink)(
        path, alias
    )  # links need a privilege there
    return alias


@contextmanager
def open_drawing_writer(
    make_out: Callable[[], Path], is_shared: bool, names: ResultNames, resume: bool
) -> Iterator[Writer]:
    """Each image or video with its boxes. With `is_shared`, the user's images are there too."""
    video: _AnnotatedVideo | None = None
    last = None

    @cache
    def get_out() -> Path:
        out = make_out()
        if not is_shared:
            mark_directory(out)
        return out

    def get_path(result: Any, suffix: str) -> Path:
        *directories, stem = names.get_parts(result)
        return make_directory(get_out().joinpath(*directories)) / f"{stem}{suffix}"

    def record(path: Path) -> None:
        if is_shared:
            add_to_manifest(path)

    def finish_video() -> None:
        nonlocal video
        finished, video = video, None
        if finished:
            record(finished.finish())

    def add(result: Any) -> None:
        nonlocal video, last
        drawn = result.detections.plot()
        if not result.is_same_video(last):
            finish_video()
        last = result
        if result.frame is None:
            record(_save_jpeg(drawn, get_path(result, ".jpg"), resume, quality=90))
            return
        video = video or _AnnotatedVideo(get_path(result, ".mp4"), result.frame_rate, drawn.size)
        video.add(drawn, result.seconds * result.frame_rate if result.live else result.frame)

    try:
        yield add
    finally:
        finish_video()
    print(f"Images with their boxes drawn are in {get_out()}")


class _AnnotatedVideo:
    """An MP4 file that gets its name only once it is complete."""

    def __init__(self, path: Path, frame_rate: float, size: tuple[int, int]) -> None:
        self._path, self._temporary_path = path, get_temporary_path(path.with_name("video.mp4"))
        self._rate, self._size = _round_frame_rate(frame_rate), size
        self._written_count = self._next_position = 0
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        self._writer = cv2.VideoWriter(
            str(self._temporary_path.absolute()), codec, self._rate, size
        )
        if not self._writer.isOpened():
            self._temporary_path.unlink(missing_ok=True)
            raise self._make_error()

    def add(self, image: Image.Image, position: float) -> None:
        """Write a frame, repeated to fill a gap of up to a second before frame `position`."""
        if image.size != self._size:  # a camera may reconnect with another resolution
            image = image.resize(self._size)
        pixels = cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)
        due_count = max(1, round(position + 1 - self._next_position))
        self._next_position += due_count
        for _ in range(min(due_count, math.ceil(self._rate))):
            self._writer.write(pixels)
            self._written_count += 1

    def finish(self) -> Path:
        """OpenCV reports no failed write, so the file is read back. Returns its path."""
        self._writer.release()
        try:
            is_truncated = inspect_container(self._temporary_path).is_truncated
            if is_truncated or Video(str(self._temporary_path)).stated_count != self._written_count:
                raise self._make_error()
            return move_to_unused_name(self._temporary_path, self._path)
        finally:
            self._temporary_path.unlink(missing_ok=True)

    def _make_error(self) -> OSError:
        return OSError(f"Cannot write the video {self._path}. Check the free space on its disk.")


def _round_frame_rate(rate: float) -> float:
    """OpenCV writes 120.043 as 120043/1000, so keep only as many decimals as fit."""
    rate = min(rate, MAX_TIME_BASE)
    return round(rate, int(math.log10(MAX_TIME_BASE / rate)))
