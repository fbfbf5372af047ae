"""Converting images of more than 8 bits, which seldom fill their range, to 8 bits."""

from collections.abc import Iterable

import cv2
import numpy as np

from yolo9000.errors import warn_input

IntensityRange = tuple[float, float]
"""The value that becomes black, and the value that would become level 256."""

HIGH_DEPTH_TYPES = (np.uint16, np.int16, np.int32)
OUTLIER_PERCENT = 2  # of a set's images may exceed its range at each end
SENSOR_BITS = (8, 10, 12, 14)
# An image is scaled by its sensor's range if it then spans this many of the 256 levels, or the
# second number if that range is the full 16 bits. Otherwise its contrast is stretched.
MIN_LEVELS, MIN_FULL_RANGE_LEVELS = 100, 32
# If a smaller fraction of an image is non-zero, the zeros are its background and not missing data.
MIN_DATA_FRACTION = 0.25


def convert_to_8_bits(values: np.ndarray, intensity_range: IntensityRange | None) -> np.ndarray:
    """Scale (height, width, channels) integers to uint8, alike in all channels, so hues are kept.

    Without an `intensity_range`, it is measured on this image alone.
    """
    black, white = intensity_range or _choose_range(*_measure_extremes(values))
    step = (white - black) / 256
    pixels = ((values.astype(np.float32) - black) / step).clip(0, 255).astype(np.uint8)
    if intensity_range and (pixels.max() == 0 or pixels.min() == 255) and np.ptp(values):
        warn_input(
            f"An image lies outside the intensity range of the model's training images, "
            f"{black:.0f} to {white:.0f}, so the model sees it as blank."
        )
    return pixels


def measure_intensity_range(images: Iterable[np.ndarray]) -> IntensityRange | None:
    """One range for those of the images that have more than 8 bits. None if there are none."""
    extremes = [_measure_extremes(image) for image in images if image.dtype in HIGH_DEPTH_TYPES]
    if not extremes:
        return None
    lows, highs = np.transpose(extremes)
    low = np.percentile(lows, OUTLIER_PERCENT, method="lower")
    high = np.percentile(highs, 100 - OUTLIER_PERCENT, method="higher")
    return _choose_range(float(low), float(high))


def _measure_extremes(values: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest value, without dead pixels, hot pixels and missing data."""
    if values.dtype != np.uint16 and values.min() >= 0 and values.max() < 2**16:
        values = values.astype(np.uint16)
    unsigned = values.dtype == np.uint16
    if unsigned and values.any() and not (values % 257).any():  # 8 bits that are stored in 16
        return 0, 2**16 - 1
    # The median drops dead and hot pixels, and unlike a percentile keeps small objects.
    smooth = cv2.medianBlur(np.ascontiguousarray(values, None if unsigned else np.float32), 3)
    low, high = float(smooth.min()), float(smooth.max())
    if unsigned and low == 0:
        low = _find_lowest_valid(smooth.reshape(values.shape), high)
    return low, high


def _choose_range(low: float, high: float) -> IntensityRange:
    if low >= 0 and high < 2**16:
        bits = next((bits for bits in SENSOR_BITS if high < 2**bits), 16)
        if high - low >= 2 ** (bits - 8) * (MIN_FULL_RANGE_LEVELS if bits == 16 else MIN_LEVELS):
            return 0, 2**bits
    # A narrow band, as a thermal camera gives. A step below 1 would only amplify noise.
    step = max(1.0, (high - low) / 255)
    black = max(min(low, 0), (low + high - 255 * step) / 2)
    return black, black + 256 * step


def _find_lowest_valid(values: np.ndarray, high: float) -> float:
    """The lowest value, leaving out zeros that mark missing data in a warped or stitched image."""
    # Resampling blends the pixels next to a border with it, so those are left out too.
    has_data = cv2.erode(np.asarray(values.any(axis=2), np.uint8), np.ones((5, 5), np.uint8)) > 0
    if has_data.mean() < MIN_DATA_FRACTION:
        return 0
    low = float(values[has_data].min())
    return low if high / 2 < low < high else 0
