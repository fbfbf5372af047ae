"""Recognising drawings and crops that have no marker file, as release 0.3.0 wrote them.

A directory counts as a result only if three checks pass: its files have the names and the encoder
settings that `detect` uses, and their pixels are those of sources elsewhere under the same root.
"""

import heapq
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from yolo9000.file_types import is_video

# Pillow's JFIF header and the start of its first quantisation table, at quality 90 and 95.
_JPEG_HEADER = bytes.fromhex("ffd8ffe000104a46494600010100000100010000ffdb004300")
_DRAWING_HEADERS = (
    _JPEG_HEADER + bytes.fromhex("0302020302020303"),
    b"\0\0\0\x1cftypisom\0\0\2\0isomiso2mp41",  # OpenCV's MPEG-4 video
)
_CROP_HEADER = _JPEG_HEADER + bytes.fromhex("0201010101010201")
_DRAWING_NAME = re.compile(r"(?s)(.+?)(-\d+)?\.(?:jpg|mp4)")
_CROP_NAME = re.compile(r"(?s)(.+)_(?:id)?\d+(?:-\d+)?\.jpg")
_FRAME_NUMBER = re.compile(r"_\d{6}$")
_OTHER_OUTPUTS = (".json", ".csv")
_MIN_SIDE = 480  # pixels; smaller images were enlarged to this
_SAMPLE_COUNT = 50  # of a directory's files
_MAX_SOURCES = 8  # that are compared with one file
_MIN_DIFFERENCE = 48  # of a pixel's value, which JPEG's errors stay below
_MAX_DRAWN_FRACTION = 0.4  # of an image's pixels
_MIN_DRAWN_PIXELS = 100  # a label has more
_CLASS_COLOUR_RANGE: Any = (0, 80, 190), (180, 225, 255)  # HSV: bright, and partly saturated
_MIN_COLOUR_GAIN = 0.3  # the fraction of the changed pixels that have become such a colour
_MAX_CROP_ERROR = 25  # the mean squared difference from its source


class UnmarkedResults:
    """Tests directories against the files under `root`, which are listed only if needed."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def recognise(self, directory: Path, file_names: list[str]) -> bool:
        names = [n for n in file_names if not (n.startswith(".") or n.endswith(_OTHER_OUTPUTS))]
        if not all(name.endswith((".jpg", ".mp4")) for name in names):
            return False
        samples = [directory / name for name in heapq.nsmallest(_SAMPLE_COUNT, names)]
        with suppress(OSError):
            return self._has_drawings(samples) or self._has_crops(samples)
        return False

    def _has_drawings(self, samples: list[Path]) -> bool:
        if not all(_has_header(path, _DRAWING_HEADERS) for path in samples):
            return False
        for path in samples:
            match = _DRAWING_NAME.fullmatch(path.name)
            sources = list(self._find_sources(path, path.stem, match[1] if match else path.stem))
            verdicts = {_compare_drawing(path, source) for source in sources}
            if "drawn" in verdicts or verdicts == {"different"}:
                return "drawn" in verdicts
        return False

    def _has_crops(self, samples: list[Path]) -> bool:
        matches = [_CROP_NAME.fullmatch(path.name) for path in samples]
        if not (all(matches) and all(_has_header(path, _CROP_HEADER) for path in samples)):
            return False
        for path, match in zip(samples, filter(None, matches), strict=True):
            if sources := list(self._find_sources(path, match[1], _FRAME_NUMBER.sub("", match[1]))):
                return any(is_video(source) or _is_crop_of(path, source) for source in sources)
        return False

    def _find_sources(self, result: Path, *stems: str) -> Iterator[Path]:
        for stem in dict.fromkeys(stems):
            sources = (Path(path) for path in self._paths_by_stem.get(stem, ())[:_MAX_SOURCES])
            yield from (source for source in sources if source.parent != result.parent)

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for parent, _, names in os.walk(self._root):
            for name in names:
                paths[name.rpartition(".")[0]].append(f"{parent}{os.sep}{name}")
        return paths


def _has_header(path: Path, headers: bytes | tuple[bytes, ...]) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(headers)


def _read_pixels(path: Path) -> Any:
    """An image or a video's first frame, upright, or None if the file is neither."""
    import cv2
    import numpy as np

    if is_video(path):
        return cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG).read()[1]
    content = np.fromfile(path, np.uint8)
    return cv2.imdecode(content, cv2.IMREAD_COLOR) if content.size else None


def _compare_drawing(drawing: Path, source: Path) -> Literal["drawn", "similar", "different"]:
    """Whether `drawing` is `source` with boxes, the same image without any, or another one."""
    import cv2

    drawn = _read_pixels(drawing) if is_video(drawing) == is_video(source) else None
    if drawn is None or max(drawn.shape) < _MIN_SIDE or (original := _read_pixels(source)) is None:
        return "different"
    original = cv2.resize(original, drawn.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    changed = cv2.absdiff(drawn, original).max(axis=2) > _MIN_DIFFERENCE
    if changed.mean() > _MAX_DRAWN_FRACTION:
        return "different"
    if changed.sum() < _MIN_DRAWN_PIXELS:
        return "similar"
    drawn_fraction, original_fraction = (
        cv2.inRange(cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV), *_CLASS_COLOUR_RANGE)[changed].mean()
        for pixels in (drawn, original)
    )
    return "drawn" if drawn_fraction - original_fraction > 255 * _MIN_COLOUR_GAIN else "similar"


def _is_crop_of(crop: Path, source: Path) -> bool:
    import cv2

    part, whole = _read_pixels(crop), _read_pixels(source)
    if part is None or whole is None or any(map(int.__gt__, part.shape, whole.shape)):
        return False
    return bool(cv2.matchTemplate(whole, part, cv2.TM_SQDIFF).min() < _MAX_CROP_ERROR * part.size)
