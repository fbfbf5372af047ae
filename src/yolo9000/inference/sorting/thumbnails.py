"""Comparing photos by their thumbnails: motion within a burst, and similarity within a box."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np

THUMBNAIL_SIZE = (192, 144)
MARGIN_ROWS = 12  # at the top and bottom, where cameras print the time and the frame number
LIGHTING_SIDE, WIND_SIDE, BLOB_SIDE = 21, 43, 3  # of the filters' windows, in pixels
NOISE_LEVEL, LARGE_CHANGE = 4, 35  # grey levels
NOISE_RATIO = 0.27  # noise alone, relative to the surrounding change
PATCH_SIZE, PATCH_NOISE = (8, 8), 4  # pixels, and grey levels


def encode_thumbnail(pixels: np.ndarray) -> bytes:
    """A JPEG of about 15 kB."""
    thumbnail = cv2.resize(pixels, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    options = [cv2.IMWRITE_JPEG_QUALITY, 95]
    options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return cv2.imencode(".jpg", thumbnail, options)[1].tobytes()


def decode_thumbnail(content: bytes) -> np.ndarray:
    """(height, width, 3) float32."""
    return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR), np.float32)


def measure_motion(thumbnails: Sequence[bytes]) -> float:
    """How far the largest change between consecutive frames stands out: about 1 if none does."""
    if len(thumbnails) < 2:
        return 0.0
    return max(_compare_frames(*pair) for pair in pairwise(map(decode_thumbnail, thumbnails)))


def _compare_frames(first: np.ndarray, second: np.ndarray) -> float:
    """Wind changes whole areas, so a change is divided by the median around it, and the largest
    result by the 99th percentile. A large animal raises both, so a strong change counts too."""
    difference = (first - second)[MARGIN_ROWS:-MARGIN_ROWS]
    changes = np.abs(difference - cv2.blur(difference, (LIGHTING_SIDE,) * 2)).max(axis=2)
    surrounding = cv2.medianBlur(changes.clip(0, 255).astype(np.uint8), WIND_SIDE)
    ratios = cv2.blur(changes / (surrounding + np.float32(NOISE_LEVEL)), (BLOB_SIDE,) * 2)
    small_motion = ratios.max() / (np.quantile(ratios, 0.99) + NOISE_RATIO)
    return float(max(small_motion, cv2.blur(changes, (BLOB_SIDE,) * 2).max() / LARGE_CHANGE))


def correlate_region(first: np.ndarray, second: np.ndarray, xyxy: np.ndarray) -> float:
    """The correlation of two decoded thumbnails within a box whose corners are from 0 to 1.

    It ignores brightness and contrast, and is near 1 if both regions are uniform.
    """
    x0, y0 = start = np.minimum(xyxy[:2] * THUMBNAIL_SIZE, np.subtract(THUMBNAIL_SIZE, 1)).astype(
        int
    )
    x1, y1 = np.maximum(np.ceil(xyxy[2:] * THUMBNAIL_SIZE).astype(int), start + 1)
    vectors = []
    for thumbnail in (first, second):
        patch = cv2.resize(thumbnail[y0:y1, x0:x1], PATCH_SIZE, interpolation=cv2.INTER_AREA)
        grey = patch.mean(axis=2)
        vector = np.append(grey - grey.mean(), np.sqrt(grey.size) * PATCH_NOISE)
        vectors.append(vector / np.linalg.norm(vector))
    return float(np.dot(*vectors))
