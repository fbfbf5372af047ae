"""What sorting keeps of each image, and a temporary table that holds it on disk."""

import os
import pickle
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from yolo9000.data.bursts import Capture, read_capture
from yolo9000.data.images import read_reduced
from yolo9000.errors import InputError
from yolo9000.inference.detections import Detections
from yolo9000.inference.sorting.thumbnails import encode_thumbnail
from yolo9000.inference.streaming import Result

EMPTY, UNCERTAIN = "empty", "uncertain"
_MIN_DECODE_SIZE = (256, 192)


@dataclass(frozen=True, eq=False)
class Box:
    """One detection in a photo.

    Attributes:
        xyxy: (4,) corners, from 0 to 1 across the image.
        path: (label, confidence) from the top of the tree down to its label.
        is_confident: Whether it passed the confidence threshold.
    """

    xyxy: np.ndarray
    score: float
    path: tuple[tuple[str, float], ...]
    is_confident: bool

    @property
    def top_label(self) -> str:
        return self.path[0][0]


@dataclass(frozen=True, eq=False)
class Photo:
    """One image and its label.

    Attributes:
        image: Its file.
        label: A class, "empty" or "uncertain"; None if there is an `error`.
        confidence: In that class. For "uncertain" it is the burst's highest score, and for
            "empty" 1 minus that.
        count: Its own confident boxes under the same top-level label as `label`.
        path: The labels from the top of the tree down to the class. Empty if it has no class.
        boxes: Its detections, including the weak ones but not the static ones.
        error: Why the file could not be read.
    """

    image: str
    label: str | None = None
    confidence: float | None = None
    count: int | None = None
    path: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = field(default=(), repr=False)
    error: str | None = None
    capture: Capture = field(default=Capture(), repr=False)
    thumbnail: bytes = field(default=b"", repr=False)

    @property
    def time(self) -> datetime | None:
        """When it was taken, by its EXIF data."""
        return self.capture.time


def create_photo(result: Result) -> Photo:
    """A photo with all of a result's boxes, and no label yet."""
    if (detections := result.detections) is None:
        return Photo(result.source, error=result.error)
    capture, thumbnail = Capture(), b""
    try:
        if result.source:
            capture = read_capture(result.source)
        if capture.time:
            thumbnail = encode_thumbnail(read_reduced(result.source, lambda _: _MIN_DECODE_SIZE)[0])
    except InputError as error:
        return Photo(result.source, error=str(error))
    boxes = _create_boxes(detections, True)
    boxes += _create_boxes(detections.weak, False) if detections.weak else ()
    return Photo(result.source, boxes=boxes, capture=capture, thumbnail=thumbnail)


def _create_boxes(detections: Detections, is_confident: bool) -> tuple[Box, ...]:
    boxes = []
    columns = detections.xyxyn, detections.scores.tolist(), detections.lineages(), detections.paths
    for xyxy, score, lineage, path in zip(*columns, strict=True):
        objectness = score / max(path[-1 if detections.per_class else 0][1], 1e-9)
        confidences = (min(objectness * probability, 1.0) for _, probability in path)
        boxes.append(Box(xyxy, score, tuple(zip(lineage, confidences, strict=True)), is_confident))
    return tuple(boxes)


class PhotoTable:
    """Photos by row number, in a private temporary file, so that memory stays constant."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute(
            "CREATE TABLE photos (row INTEGER PRIMARY KEY, device, directory, time, content)"
        )

    def append(self, photo: Photo, directory: str) -> None:
        """Photos of one device and `directory` count as those of one camera."""
        key = photo.capture.device, os.fsencode(directory), str(photo.time)
        self._execute("INSERT INTO photos VALUES (NULL, ?, ?, ?, ?)", *key, pickle.dumps(photo))

    def update(self, row: int, photo: Photo) -> None:
        self._execute("UPDATE photos SET content = ? WHERE row = ?", pickle.dumps(photo), row)

    def __iter__(self) -> Iterator[Photo]:
        """In the order in which they were appended."""
        rows = self._execute("SELECT content FROM photos ORDER BY row")
        return (pickle.loads(content) for (content,) in rows)

    def iterate_by_camera(self) -> Iterator[tuple[int, tuple[str, bytes], Photo]]:
        """Each row number, camera and photo, sorted by camera and time."""
        query = "SELECT row, device, directory FROM photos ORDER BY device, directory, time, row"
        for row, device, directory in self._execute(query):
            (content,) = self._execute("SELECT content FROM photos WHERE row = ?", row).fetchone()
            yield row, (device, directory), pickle.loads(content)

    def close(self) -> None:
        self._database.close()

    def _execute(self, query: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(query, values)
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot write to the directory for temporary files: {error}.") from None
