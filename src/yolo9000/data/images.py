"""Reading images as upright 8-bit RGB, and resizing or letterboxing them to a network's input.

Every part of the library decodes images here, so all agree on EXIF orientation and bit depth.
"""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from yolo9000.data.bit_depth import HIGH_DEPTH_TYPES, IntensityRange, convert_to_8_bits
from yolo9000.data.image_sources import is_single_image, normalise_source
from yolo9000.errors import InputError, warn_input
from yolo9000.file_types import HEIC, VIDEO, describe_bytes, describe_file
from yolo9000.files import PathLike
from yolo9000.presets import round_to_stride

Size = tuple[int, int]
"""(width, height) in pixels."""
Resize = Literal["letterbox", "stretch", "area"]
ImageSource = PathLike | bytes | IO[bytes] | Image.Image | np.ndarray
"""A torch tensor is accepted too: see `normalise_source`."""
_FileSource = PathLike | bytes

IMAGE_SUFFIXES = frozenset(
    """.avif .bmp .gif .heic .heif .hif .j2c .j2k .jfif .jp2 .jpc .jpe .jpeg .jpf .jpg .jpx .mpo
    .png .tif .tiff .webp""".split()  # noqa: SIM905
)
JPEG_FORMATS = ("JPEG", "MPO")  # the second is a camera's JPEG with previews after it
JPEG_END = b"\xff\xd9"
JPEG_BLOCK = 16  # pixels
MAX_LOST_ROWS = 0.05  # the fraction of its rows that a large truncated JPEG may lack
GREY = 128  # the value of padding
LARGE_IMAGE = 4_000_000  # pixels
MAX_ASPECT_RATIO = 2  # of an input in its image's shape; a longer image is stretched to it

# The HEIC plugin raises the first two.
_READ_ERRORS = (
    EOFError, RuntimeError, OSError, SyntaxError, ValueError, Image.DecompressionBombError,
)  # fmt: skip

# For each EXIF orientation: whether to swap the axes, and then to mirror x and y.
_ORIENTATIONS = {
    1: (0, 0, 0), 2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1),
    5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1),
}  # fmt: skip


def read_image(source: ImageSource, intensity_range: IntensityRange | None = None) -> np.ndarray:
    """Upright RGB pixels, as (height, width, 3) uint8.

    An image of more bits is scaled by `intensity_range`, or else by its own.
    """
    return _convert_to_rgb(decode_image(source), intensity_range)


def decode_image(source: ImageSource) -> np.ndarray:
    """Upright (height, width, 1 or 3) integers, at the image's own bit depth."""
    source = normalise_source(source)
    if isinstance(source, np.ndarray):
        return _check_array(source)
    if isinstance(source, Image.Image):
        return _decode_pixels(source)
    if not isinstance(source, str | os.PathLike | bytes):
        raise InputError(
            "An image is a path, bytes, a file object, a PIL image, an array or a tensor, "
            f"not {type(source)}."
        )
    with _open_image(source) as image:
        return _decode_file(image, source)


def read_reduced(
    source: ImageSource,
    needed: Callable[[Size], Size],
    intensity_range: IntensityRange | None = None,
) -> tuple[np.ndarray, Size]:
    """Like `read_image`, but decodes a JPEG at a half to an eighth of its size if that is enough.

    `needed` maps the image's full upright size to the smallest size that the caller can use.
    Returns the pixels and the full size.
    """
    source = normalise_source(source)
    if not isinstance(source, str | os.PathLike | bytes):
        return (pixels := read_image(source, intensity_range)), get_array_size(pixels)
    with _open_image(source) as image:
        size = _get_sizes(image)[0]
        smallest: Any = needed(size)
        image.draft(None, smallest if size == image.size else smallest[::-1])
        return _convert_to_rgb(_decode_file(image, source), intensity_range), size


def has_deep_pixels(source: ImageSource) -> bool:
    """Whether an image has integers of more than 8 bits. Of a file, only the header is read."""
    if isinstance(source, str | os.PathLike):
        with _open_image(source) as image:
            return image.mode.startswith("I") or _is_16_bit_colour(image)
    return decode_image(source).dtype in HIGH_DEPTH_TYPES


def read_image_header(path: PathLike) -> tuple[Size, Size, int]:
    """A file's upright size, its stored size, and its EXIF orientation."""
    with _open_image(path) as image:
        return *_get_sizes(image), _read_orientation(image)


def read_exif_tags(path: PathLike) -> tuple[Size, dict[int, Any]]:
    """A file's stored size, and its main EXIF tags and those of the camera's settings."""
    with _open_image(path) as image:
        exif = _read_exif(image)
        return image.size, {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}


def read_image_size(path: PathLike) -> Size:
    """The upright size of an image file."""
    return read_image_header(path)[0]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def as_series(images: Any) -> Iterable[Any]:
    """`images`, or a list of it if it is a single one, whose rows or characters are no images."""
    return [images] if is_single_image(images) else images


def get_array_size(pixels: np.ndarray) -> Size:
    return pixels.shape[1], pixels.shape[0]


def apply_exif_to_boxes(
    boxes: np.ndarray, upright_sizes: np.ndarray, orientation: int
) -> np.ndarray:
    """Map (n, 4) boxes in the stored pixels to the upright images, whose sizes are (n, 2)."""
    swapped, *mirrored = _ORIENTATIONS[orientation]
    boxes = boxes[:, [1, 0, 3, 2] if swapped else [0, 1, 2, 3]]
    for axis in np.flatnonzero(mirrored):
        boxes[:, [axis, axis + 2]] = upright_sizes[:, [axis]] - boxes[:, [axis + 2, axis]]
    return boxes


class Letterboxed:
    """An image letterboxed or stretched to a network's input, and the mapping of its boxes.

    Attributes:
        pixels: (input height, input width, 3) uint8, padded with grey.
        original_size: The (width, height) of the image.
        zoom: (2,) the image's pixels for each pixel of the input, along x and y.
    """

    def __init__(
        self,
        image: np.ndarray,
        input_size: Size,
        resize: Resize,
        like_darknet: bool = False,
        original_size: Size | None = None,
    ) -> None:
        self.original_size = original_size or get_array_size(image)
        width, height = compute_resized_size(self.original_size, input_size, resize, like_darknet)
        size = width, height
        input_size = size if resize == "area" else input_size
        scaled = (
            _resize_like_darknet(image, size, resize) if like_darknet else resize_image(image, size)
        )
        left, top = (input_size[0] - width) // 2, (input_size[1] - height) // 2
        self.pixels = np.full((input_size[1], input_size[0], 3), GREY, np.uint8)
        self.pixels[top : top + height, left : left + width] = scaled
        self._offset = np.array([left, top] * 2, np.float32)
        self.zoom = np.divide(self.original_size, (width, height)).astype(np.float32)

    def to_original(self, boxes: np.ndarray) -> np.ndarray:
        """Map (n, 4) boxes in the input to pixels of the original image, without clipping."""
        return (boxes - self._offset) * np.tile(self.zoom, 2)

    def to_normalised(self, boxes: np.ndarray) -> np.ndarray:
        """Map (n, 4) boxes in the original image to coordinates from 0 to 1 in the input."""
        size = np.array(get_array_size(self.pixels) * 2, np.float32)
        return (boxes / np.tile(self.zoom, 2) + self._offset) / size


def compute_resized_size(size: Size, input_size: Size, resize: Resize, floor: bool = False) -> Size:
    """The size of an image inside the network's input, without padding. Darknet rounds down."""
    if resize != "letterbox":
        return fit_aspect_ratio(input_size, size) if resize == "area" else input_size
    zoom = min(input_size[0] / size[0], input_size[1] / size[1])
    width, height = (max(1, int(side * zoom + (1e-6 if floor else 0.5))) for side in size)
    return width, height


def fit_aspect_ratio(input_size: Size, size: Size) -> Size:
    """A valid input size of about the area of `input_size`, in the shape of an image of `size`."""
    ratio = min(max(size[0] / size[1], 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO)
    width = math.sqrt(math.prod(input_size) * ratio)
    return round_to_stride(width), round_to_stride(width / ratio)


def compute_min_decode_size(size: Size, fitted: Size) -> Size:
    """The smallest size at which to decode an image that will then be shrunk to `fitted`.

    Reduced decoding changes the pixels slightly, so it is used only on large photos, where it is
    4 times as fast.
    """
    return (2 * fitted[0], 2 * fitted[1]) if size[0] * size[1] > LARGE_IMAGE else size


def resize_image(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Bilinear resizing, with antialiasing when it shrinks by a factor of 2 or more."""
    # Halving averages pixels exactly and is far quicker than INTER_AREA at other ratios.
    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:
        half = pixels.shape[1] // 2, pixels.shape[0] // 2
        pixels = cv2.resize(pixels, half, interpolation=cv2.INTER_LINEAR)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def _resize_like_darknet(pixels: np.ndarray, size: Size, resize: Resize) -> np.ndarray:
    """Bilinear resizing without antialiasing. Darknet's letterbox aligns the corner pixels."""
    if resize == "stretch":
        return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
    steps = np.subtract(get_array_size(pixels), 1) / np.maximum(np.subtract(size, 1), 1)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        pixels, np.eye(2, 3) * steps[:, None], size, flags=flags, borderMode=cv2.BORDER_REPLICATE
    )


@contextmanager
def _open_image(source: _FileSource) -> Iterator[Image.Image]:
    name = _format_source(source)
    try:
        with _open_with_plugins(source) as image:
            if image.format not in JPEG_FORMATS and getattr(image, "is_animated", False):
                warn_input(f"{name} has several pages or frames, and only the first is read.")
            yield image
    except _READ_ERRORS as error:
        raise InputError(
            f"Cannot read the image {name}: {_describe_error(source, error)}"
        ) from None


def _format_source(source: _FileSource) -> str:
    return f"<{len(source)} bytes>" if isinstance(source, bytes) else str(source)


def _describe_type(source: _FileSource) -> str | None:
    return describe_bytes(source) if isinstance(source, bytes) else describe_file(Path(source))


def _open_with_plugins(source: _FileSource) -> Image.Image:
    """`Image.open`. The HEIC plugin is imported only once a file's content needs it."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        if _describe_type(source) != HEIC:
            raise
    try:
        from pi_heif import register_heif_opener
    except ImportError:
        raise InputError(
            f"it is {HEIC}, which needs an extra: pip install 'yolo9000[heic]'."
        ) from None
    register_heif_opener()
    return Image.open(file)


def _describe_error(source: _FileSource, error: Exception) -> str:
    """The cause and a hint. A decoder's failure does not prove that a file is damaged."""
    if isinstance(error, InputError):
        return str(error)
    path = "" if isinstance(source, bytes) else source
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if a name is too long)
        return "it is a directory. Give one image, or pass the directory to `stream`."
    if "://" in str(path):
        return "it is an address. Pass it to `stream`."
    if reason := getattr(error, "strerror", None):
        return f"{reason}. Check the path and its permissions."
    reason = str(error).strip().rstrip(".")
    if isinstance(error, Image.DecompressionBombError):
        return f"{reason}. Split it into smaller images, or raise PIL.Image.MAX_IMAGE_PIXELS."
    if isinstance(error, Image.UnidentifiedImageError):
        if (description := _describe_type(source)) == VIDEO:
            return "it is a video. Pass it to `stream`."
        if description not in (None, HEIC):
            return f"it is {description}. Give a JPEG, PNG, TIFF or another supported image."
        reason = "it is damaged, or of an unsupported type"
    return f"{reason}. If an image viewer opens it, save it as a PNG."


def _read_exif(image: Image.Image) -> Image.Exif:
    # A PNG decodes all its pixels to look for EXIF that its header does not have.
    return image.getexif() if image.format != "PNG" or "exif" in image.info else Image.Exif()


def _read_orientation(image: Image.Image) -> int:
    value: Any = _read_exif(image).get(ExifTags.Base.Orientation)
    return int(value) if value in _ORIENTATIONS else 1


def _get_sizes(image: Image.Image) -> tuple[Size, Size]:
    """The upright size and the stored size. Pillow's `size` is the first only for a TIFF."""
    if not _ORIENTATIONS[_read_orientation(image)][0]:
        return image.size, image.size
    swapped = image.height, image.width
    return (image.size, swapped) if image.format == "TIFF" else (swapped, image.size)


def _apply_exif_orientation(image: Any) -> Image.Image:
    if image.format == "TIFF":
        # Pillow maps a plain TIFF into memory if it has a name, and scrambles one that is rotated.
        name, image.filename = image.filename, ""
        image.load()
        image.filename = name
    return ImageOps.exif_transpose(image)


def _decode_file(image: Image.Image, source: _FileSource) -> np.ndarray:
    try:
        return _decode_pixels(image)
    except OSError:
        if image.format not in JPEG_FORMATS or (repaired := _repair_jpeg(source)) is None:
            raise
    name = _format_source(source)
    warn_input(f"{name} lacks its last bytes. It is read, but its bottom edge may be wrong.")
    return _decode_pixels(repaired)


def _repair_jpeg(source: _FileSource) -> Image.Image | None:
    """A truncated JPEG with its end marker added, or None if more than its bottom edge is lost.

    It is decoded with two different fillers for the missing bytes. The first row in which the two
    results differ is the first that is lost.
    """
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    content = content.removesuffix(b"\xff")
    repaired, filled = (
        Image.open(io.BytesIO(content + filler + JPEG_END)) for filler in (b"", bytes(range(255)))
    )
    changed = (np.asarray(repaired) != np.asarray(filled)).reshape(repaired.height, -1).any(axis=1)
    lost = np.logical_or.accumulate(changed).sum()
    last_blocks = repaired.height % JPEG_BLOCK + JPEG_BLOCK + 1  # colours bleed by one row
    allowed = min(max(last_blocks, MAX_LOST_ROWS * repaired.height), repaired.height / 2)
    return repaired if lost <= allowed else None


def _decode_pixels(image: Image.Image) -> np.ndarray:
    if _is_16_bit_colour(image) and not image.tell():
        return _read_16_bit_colour(image)
    if _read_orientation(image) != 1:
        image = _apply_exif_orientation(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips 16-bit values at 255
        values = np.asarray(image)
        return _check_array(values.astype(values.dtype.newbyteorder("="), copy=False))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _check_array(pixels: np.ndarray) -> np.ndarray:
    """Validate an array, drop its alpha channel, and convert floats to uint8."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise InputError(f"An image array is (height, width, 3) in RGB order, not {pixels.shape}.")
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels * 255).astype(np.uint8)
    elif pixels.dtype not in (np.uint8, *HIGH_DEPTH_TYPES):
        raise InputError(
            f"This image holds {pixels.dtype} from {pixels.min()} to {pixels.max()}. "
            "Give uint8, uint16, or floats from 0 to 1."
        )
    return pixels[..., :3]


def _convert_to_rgb(pixels: np.ndarray, intensity_range: IntensityRange | None) -> np.ndarray:
    if pixels.dtype != np.uint8:
        pixels = convert_to_8_bits(pixels, intensity_range)
    return np.ascontiguousarray(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels)


def _is_16_bit_colour(image: Any) -> bool:
    """Whether it has 16-bit channels that are not yet decoded. Pillow would keep only 8 bits."""
    if image.mode not in ("RGB", "RGBA") or not getattr(image, "tile", None):
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return bool(image.format == "PNG" and ";16" in image.tile[0].args)


def _read_16_bit_colour(image: Any) -> np.ndarray:
    """Decode it with OpenCV, to upright (height, width, 3) uint16."""
    image.fp.seek(0)
    content = np.frombuffer(image.fp.read(), np.uint8)
    pixels = cv2.imdecode(content, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise OSError("its pixels are damaged")
    return pixels[..., ::-1]
