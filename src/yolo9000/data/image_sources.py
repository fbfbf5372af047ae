"""Images that other libraries pass: buffers, file objects and torch tensors."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image

from yolo9000.errors import InputError

_CHANNEL_COUNTS = (1, 3, 4)


def is_single_image(images: Any) -> bool:
    """Whether it is one image or one camera's number, although it may be iterable."""
    types = str | int | os.PathLike | bytes | bytearray | memoryview | Image.Image
    return isinstance(images, types) or _is_file(images) or getattr(images, "ndim", 4) in (0, 2, 3)


def normalise_source(source: Any) -> Any:
    """A buffer or a file object as bytes, and a tensor as an array. Any other source is kept."""
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    if _is_file(source):
        return _read_file(source)
    return _convert_tensor(source) if hasattr(source, "detach") else source


def _is_file(source: Any) -> bool:
    return isinstance(source, io.IOBase) or (
        hasattr(source, "read") and not hasattr(source, "shape")
    )


def _read_file(file: Any) -> bytes:
    """From its start, as Pillow reads it, so that a buffer that was just written needs no seek."""
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        content = None if isinstance(file, io.TextIOBase) else file.read()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the image from {file!r}: {error}") from None
    if not isinstance(content, bytes):
        raise InputError(f"{file!r} gives no bytes. Open the image in binary mode, 'rb'.")
    return content


def _convert_tensor(tensor: Any) -> np.ndarray:
    """(channels, height, width) or a batch of one such image, as (height, width, channels)."""
    tensor = tensor.detach().cpu()
    pixels = np.asarray((tensor.float() if tensor.is_floating_point() else tensor).numpy())
    pixels = pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else pixels
    if pixels.ndim == 4:
        raise InputError(
            f"A tensor of shape {pixels.shape} is a batch. Call the detector itself, or its "
            "`detect_each`."
        )
    is_channels_first = pixels.ndim == 3 and len(pixels) in _CHANNEL_COUNTS
    return pixels.transpose(1, 2, 0) if is_channels_first else pixels
