"""When and with which camera a photo was taken, and grouping photos into bursts by that."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

import numpy as np
from PIL.ExifTags import Base as Tag

from yolo9000.arrays import subsample_evenly
from yolo9000.data.head_configs import BurstLimits
from yolo9000.data.images import read_exif_tags
from yolo9000.errors import InputError
from yolo9000.files import PathLike

_TIME_TAGS = (Tag.DateTimeOriginal, Tag.DateTimeDigitized, Tag.DateTime)
_DEVICE_TAGS = (Tag.Make, Tag.Model, Tag.BodySerialNumber)
_PROBED_IMAGES = 16

Item = TypeVar("Item")


@dataclass(frozen=True)
class Capture:
    """A photo's EXIF time, and a key that is equal for all photos of one camera and size."""

    time: datetime | None = None
    device: str = ""


def read_capture(path: PathLike) -> Capture:
    size, tags = read_exif_tags(path)
    times = (_parse_time(tags.get(tag)) for tag in _TIME_TAGS)
    return Capture(next(filter(None, times), None), ascii([size, *map(tags.get, _DEVICE_TAGS)]))


def _parse_time(value: object) -> datetime | None:
    """EXIF specifies `2024:05:01 18:30:00`. Cameras also write other separators, or only zeros."""
    with suppress(ValueError):
        year, month, day, hour, minute, second = map(int, re.findall(r"\d{1,4}", str(value))[:6])
        return datetime(year, month, day, hour, minute, second)
    return None


def group_bursts(
    items: Iterable[Item],
    get_key: Callable[[Item], tuple[Hashable, datetime | None]],
    limits: BurstLimits,
) -> Iterator[list[Item]]:
    """Group items that are sorted by their (camera, time) keys. One without a time stays alone."""
    burst: list[Item] = []
    for item in items:
        if burst:
            (camera, time), (last_camera, last_time) = get_key(item), get_key(burst[-1])
            is_close = time and last_time and (time - last_time).total_seconds() <= limits.max_gap
            if not is_close or camera != last_camera or len(burst) == limits.max_length:
                yield burst
                burst = []
        burst.append(item)
    if burst:
        yield burst


def find_burst_indices(paths: Sequence[str]) -> np.ndarray | None:
    """(images,) the index of the first photo of each one's burst, however long that is.

    It is None if most of a few probed images have no time, which saves opening the others.
    """

    def read_or_skip(path: str) -> Capture:
        with suppress(InputError):
            return read_capture(path)
        return Capture()

    probed = subsample_evenly(paths, _PROBED_IMAGES)
    if 2 * sum(read_or_skip(path).time is not None for path in probed) <= len(probed):
        return None
    keys = [(capture.device, capture.time) for capture in map(read_or_skip, paths)]
    order = sorted(range(len(paths)), key=lambda index: (keys[index][0], str(keys[index][1])))
    indices = np.empty(len(paths), int)
    for burst in group_bursts(order, keys.__getitem__, BurstLimits(max_length=len(paths))):
        indices[burst] = burst[0]
    return indices
