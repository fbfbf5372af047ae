"""The bounding box of each kind of Label Studio region. Its coordinates are in per cent."""

import base64
import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from PIL import Image

from yolo9000.data.formats import annotations
from yolo9000.data.formats.annotations import Corners

_CHANNELS = 4  # a brush mask is RGBA


class _Vertex(msgspec.Struct):
    x: float
    y: float


class _Geometry(msgspec.Struct):
    """The part of a result's `value` that locates it, and the image's size."""

    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radiusX: float | None = None
    radiusY: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] = []
    vertices: list[_Vertex] = []
    closed: bool | None = None
    rle: list[int] = []
    imageDataURL: str = ""
    original_width: float | None = None
    original_height: float | None = None


GEOMETRY_KEYS = tuple(key for key in _Geometry.__struct_fields__ if "original" not in key)


def compute_corners(value: dict[str, Any]) -> Corners | None:
    """A region's box in fractions of the image, or None if it has no area that can be read."""
    region = msgspec.convert(value, _Geometry, strict=False)
    if points := region.points or [(v.x, v.y) for v in region.vertices if region.closed]:
        return annotations.compute_bounding_box(
            [number / 100 for point in points for number in point]
        )
    if region.rle or region.imageDataURL:
        with suppress(ValueError, OSError, ArithmeticError, Image.DecompressionBombError):
            return (
                _compute_brush_bounds(region)
                if region.rle
                else _compute_bitmask_bounds(region.imageDataURL)
            )
    if region.x is None or region.y is None:
        return None
    # A rotation applies to pixels, so it depends on the image's aspect ratio.
    x_scale, y_scale = (region.original_width or 1) / 100, (region.original_height or 1) / 100
    x, y, degrees = region.x * x_scale, region.y * y_scale, region.rotation or 0
    if region.radiusX is not None and region.radiusY is not None:
        box = annotations.compute_ellipse_bounds(
            x, y, region.radiusX * x_scale, region.radiusY * y_scale, degrees
        )
    elif region.width is not None and region.height is not None:
        box = x, y, x + region.width * x_scale, y + region.height * y_scale
        box = annotations.compute_rotated_bounds(box, degrees, about_corner=True)
    else:
        return None
    return [number / side / 100 for number, side in zip(box, (x_scale, y_scale) * 2, strict=True)]


def _compute_bitmask_bounds(url: str) -> Corners | None:
    """The box of the opaque pixels of a PNG file in a `data:` URL."""
    with Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=["PNG"]) as mask:
        box = mask.getbbox()
    return box and [number / side for number, side in zip(box, mask.size * 2, strict=True)]


def _compute_brush_bounds(region: _Geometry) -> Corners | None:
    """The box of the pixels of a brush mask whose alpha is not 0."""
    width, height = int(region.original_width or 0), int(region.original_height or 0)
    points: list[float] = []
    for start, end in _decode_runs(bytes(region.rle), width * height * _CHANNELS):
        # Alpha is each pixel's last value.
        if (first := start // _CHANNELS) <= (last := end // _CHANNELS - 1):
            (top, left), (bottom, right) = divmod(first, width), divmod(last, width)
            left, right = (left, right) if top == bottom else (0, width - 1)
            points += [left / width, top / height, (right + 1) / width, (bottom + 1) / height]
    return annotations.compute_bounding_box(points) if points else None


def _decode_runs(content: bytes, expected_count: int) -> Iterator[tuple[int, int]]:
    """The start and end of each run of values that are not 0. Truncated content is a ValueError.

    The header has the number of values, their bit width, and four bit widths for run lengths. Each
    run then has a flag for repetition, the index of a width, its length, and its value or values.
    """
    bits = io.StringIO(f"{int.from_bytes(content):0{8 * len(content)}b}")

    def read_bits(count: int) -> int:
        return int(bits.read(count), 2)

    if read_bits(32) != expected_count:
        raise ValueError("the mask's size is not the image's")
    value_width, position = read_bits(5) + 1, 0
    length_widths = [read_bits(4) + 1 for _ in range(4)]
    while position < expected_count:
        is_repeated, length = read_bits(1), read_bits(length_widths[read_bits(2)]) + 1
        for count in [length] if is_repeated else [1] * length:
            if read_bits(value_width):
                yield position, position + count
            position += count
