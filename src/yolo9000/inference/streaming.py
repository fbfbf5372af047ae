"""Files, directories, patterns, videos, cameras and arrays as one stream, in constant memory."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image

from yolo9000.data.image_sources import is_single_image
from yolo9000.data.images import ImageSource, as_series
from yolo9000.errors import InputError
from yolo9000.file_types import is_video
from yolo9000.inference.detections import Counts, Detections, attach_image, copy_image_source
from yolo9000.inference.predictor import Stages
from yolo9000.inference.sources import list_media_files
from yolo9000.inference.tracking import Tracker
from yolo9000.inference.video import (
    DEFAULT_FRAME_RATE,
    Video,
    format_source_name,
    is_live,
)
from yolo9000.parallel import iterate_latest


@dataclass(frozen=True, eq=False)
class Result:
    """One image of a stream, and what was detected in it.

    Attributes:
        source: Its file, "camera 0", an address without its password, or "" for an array or a
            PIL image.
        image: That path or PIL image, a copy of that array, or a video frame's RGB pixels.
        frame: Its number in a video, from 0. The numbers of damaged and dropped frames are skipped.
        frame_rate: That video's frames per second.
        detections: The detected objects; None if there is an `error`.
        error: Why the file could not be read.
        seconds: The frame's timestamp. For a live source, the time from the first frame's arrival
            to this one's.
        objects: When tracking, the counts of the objects in its video so far.
        live: Whether it is from a live source, which drops stale frames.
    """

    source: str
    image: ImageSource
    frame: int | None = None
    frame_rate: float | None = None
    detections: Detections | None = None
    error: str | None = None
    seconds: float | None = None
    objects: Counts | None = None
    live: bool = False

    @property
    def video(self) -> str:
        """The name of its video. The image files of one directory count as one video."""
        return str(Path(self.source).parent) if self.source and self.frame is None else self.source

    def is_same_video(self, previous: "Result | None") -> bool:
        """Whether both are frames of one video."""
        if previous is None or self.video != previous.video:
            return False
        return self.frame is None or self.frame > (previous.frame or 0)


_Item = tuple[Result, ImageSource | InputError]
"""A result that lacks its detections, and the image to detect in or the reason there is none."""


def detect_each(stages: Stages, images: Iterable[ImageSource]) -> Iterator[Detections]:
    """See `Detector.detect_each`."""
    results = stages.run(map(copy_image_source, as_series(images)))
    return (attach_image(detections, image) for image, detections in results)


def detect_one_or_many(detector: Any, images: Any, options: dict[str, Any]) -> Any:
    """See `Detector.__call__`."""
    if is_single_image(images):
        return detector.detect(images, **options)
    return list(detector.detect_each(images, **options))


def stream(stages: Stages, sources: Any, live: bool) -> Iterator[Result]:
    """See `Detector.stream`."""
    if live and (is_live(sources) or isinstance(sources, str | os.PathLike)):
        raise InputError("live=True is for an iterable of frames. Leave it out.")
    return _detect_items(stages, _iterate_live_items(sources) if live else _iterate_items(sources))


def _detect_items(stages: Stages, items: Iterator[_Item]) -> Iterator[Result]:
    for are_live, group in groupby(items, lambda item: item[0].live):
        # Live frames go one at a time, as prefetching and batching would wait for later frames.
        for series in ([item] for item in group) if are_live else [group]:
            for result, image, detections in stages.run_with_errors(series):
                if isinstance(detections, InputError):
                    yield replace(result, error=str(detections))
                else:
                    yield replace(result, detections=attach_image(detections, image))


def track_results(results: Iterable[Result], tracker: Tracker) -> Iterator[Result]:
    """The results with track ids and counts of objects. The tracker restarts with each video."""
    previous = None
    for result in results:
        if result.detections is not None:
            if not result.is_same_video(previous):
                tracker.start(result.frame_rate or DEFAULT_FRAME_RATE)
            detections = tracker.update(result.detections, result.frame)
            previous = result = replace(
                result, detections=detections, objects=tracker.count_objects()
            )
        yield result


def _iterate_items(sources: Any) -> Iterator[_Item]:
    for source in as_series(sources):
        if is_live(source):
            yield from _iterate_video_items(source)
        elif isinstance(source, str | os.PathLike):
            for path in list_media_files(os.fspath(source)):
                yield from (
                    _iterate_video_items(path) if is_video(path) else [(Result(path, path), path)]
                )
        else:
            image = copy_image_source(source)
            yield Result("", source if isinstance(source, Image.Image) else image), image


def _iterate_video_items(source: str | int) -> Iterator[_Item]:
    name = format_source_name(source)
    try:
        video = Video(source)
        for number, seconds, pixels in video.read_frames():
            result = Result(
                name, pixels, number, video.rate, seconds=seconds, live=video.is_endless
            )
            yield result, pixels
    except InputError as error:
        yield Result(name, name), error


def _iterate_live_items(frames: Iterable[ImageSource]) -> Iterator[_Item]:
    for number, seconds, image in iterate_latest(map(copy_image_source, as_series(frames))):
        yield Result("", image, number, DEFAULT_FRAME_RATE, seconds=seconds, live=True), image
