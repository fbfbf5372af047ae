"""Camera-trap photos with EXIF times, for the stub detector of squares."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from support.detectors import SIDE

HOUR = 3600
START = datetime(2024, 5, 1, 6)
RED, GREEN, GREY = (255, 0, 0), (0, 255, 0), (150, 150, 150)  # the detector misses grey


def write_photo(path, seconds=None, squares=(), camera="A"):
    """`squares` has (x, y, colour). `seconds` is from `START`, or else the EXIF tag's value."""
    pixels = np.zeros((96, 128, 3), np.uint8)
    for x, y, colour in squares:
        pixels[y : y + SIDE, x : x + SIDE] = colour
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = camera
    if isinstance(seconds, int):
        seconds = f"{START + timedelta(seconds=seconds):%Y:%m:%d %H:%M:%S}"
    if seconds is not None:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = seconds
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, exif=exif, quality=95, subsampling=0)
    return path
