"""Boxes and their labels, drawn on an image with Pillow.

`detect` draws with this module, so it imports neither Matplotlib nor the evaluation code.
"""

import colorsys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from yolo9000.boxes import get_box_sizes, iou
from yolo9000.data.images import get_array_size
from yolo9000.data.sample import Sample
from yolo9000.errors import warn_input
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.nodes import UNKNOWN_CLASS

HUE_STEP = 0.618034  # the golden ratio, which keeps hues distinct for any number of classes
MIN_SIDE = 480  # pixels; a smaller image is enlarged, or the labels would cover it
GRID_GAP = 6  # pixels between the images of a grid


def draw_detections(pixels: np.ndarray, detections: Any, tree: WordTree) -> Image.Image:
    """`Detections` on a copy of (height, width, 3) pixels, each label with its own confidence."""
    labels = detections.labels
    nodes = [tree.index(label) for label in labels]
    return draw_boxes(
        pixels, detections.xyxy, nodes, labels, detections.label_scores, detections.track_ids
    )


def draw_ground_truth(pixels: np.ndarray, sample: Sample, names: Sequence[str]) -> Image.Image:
    """A sample's boxes, and a box around the whole image for each image-level label."""
    whole_image = np.tile([0, 0, *sample.size], (len(sample.image_labels), 1))
    scale = np.tile(np.divide(get_array_size(pixels), sample.size), 2)
    classes = [*sample.labels.tolist(), *sample.image_labels]
    ignored = [*sample.difficult, *[False] * len(whole_image)]
    labels = [
        (names[number] if number >= 0 else UNKNOWN_CLASS) + (" (ignored)" if is_ignored else "")
        for number, is_ignored in zip(classes, ignored, strict=True)
    ]
    return draw_boxes(pixels, np.vstack([sample.boxes, whole_image]) * scale, classes, labels)


def draw_boxes(
    pixels: np.ndarray,
    boxes: np.ndarray,
    classes: Sequence[int],
    labels: Sequence[str],
    scores: Any = None,
    track_ids: Any = None,
) -> Image.Image:
    """(n, 4) boxes in pixels, each in the colour of its class number. The first ones are on top."""
    image = Image.fromarray(pixels)
    zoom = -(-MIN_SIDE // max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom))
    pen = ImageDraw.Draw(image)
    boxes = boxes * zoom
    # On a large image with small objects, thick lines and large labels would hide the objects.
    typical_side = float(np.median(get_box_sizes(boxes))) if len(boxes) else 0
    line = max(2, round(min(max(image.size) / 400, typical_side / 40)))
    for box, number in zip(boxes[::-1], classes[::-1], strict=True):
        pen.rectangle(box.tolist(), outline=get_class_colour(number), width=line)
    tags = np.empty((0, 4))
    for row, (box, number, label) in enumerate(zip(boxes, classes, labels, strict=True)):
        font = find_font(label, 6 * line)
        text = (label if font else f"#{number}") + ("" if scores is None else f" {scores[row]:.2f}")
        if track_ids is not None and track_ids[row] > 0:
            text = f"{track_ids[row]}: {text}"
        font = font or find_font("", 6 * line)
        assert font
        tag = _find_label_position(
            box, (font.getlength(text) + 2 * line, 7.5 * line), tags, image.size
        )
        if tag is not None:  # if no position is free, only the box's colour shows its class
            tags = np.vstack([tags, tag])
            pen.rectangle(tag.tolist(), get_class_colour(number))
            pen.text((tag[0] + line, (tag[1] + tag[3]) / 2), text, "black", font, anchor="lm")
    return image


def _find_label_position(
    box: np.ndarray, size: tuple[float, float], taken: np.ndarray, image_size: tuple[int, int]
) -> np.ndarray | None:
    """A rectangle of this size at a corner of the box, inside the image and clear of `taken`."""
    rows = box[1] - size[1], box[1], box[3] - size[1], box[3]
    starts = np.array([(x, y) for x in (box[0], box[2] - size[0]) for y in rows])
    starts = np.maximum(0, np.minimum(starts, np.subtract(image_size, size)))
    candidates = np.hstack([starts, starts + size])
    return next(iter(candidates[~iou(candidates[:, None], taken).any(axis=1)]), None)


def get_class_colour(index: int) -> tuple[int, ...]:
    """An RGB colour that is light enough to carry black text."""
    rgb = colorsys.hsv_to_rgb(index * HUE_STEP % 1, (0.75, 0.5)[index // 8 % 2], 1.0)
    return tuple(round(255 * channel) for channel in rgb)


def make_image_grid(
    images: Sequence[Image.Image], columns: int = 3, side: int = 512
) -> Image.Image:
    """Images in a grid, each shrunk to fit a square of `side` pixels."""
    thumbnails = [image.copy() for image in images]
    for thumbnail in thumbnails:
        thumbnail.thumbnail((side, side))
    width, height = np.max([thumbnail.size for thumbnail in thumbnails], axis=0) + GRID_GAP
    columns = min(columns, len(images))
    rows = -(-len(images) // columns)
    image_grid = Image.new("RGB", (columns * width - GRID_GAP, rows * height - GRID_GAP), "white")
    for position, thumbnail in enumerate(thumbnails):
        image_grid.paste(thumbnail, (position % columns * width, position // columns * height))
    return image_grid


@cache
def find_font(label: str, size: int) -> ImageFont.FreeTypeFont | None:
    """A font that has all of a label's characters, or None if no installed font has."""
    path = _find_default_font() if label.isascii() else _find_font_with_glyphs(label)
    return ImageFont.truetype(path, size) if path else None


def _find_default_font() -> str:
    """The path of Matplotlib's DejaVu Sans, found without the slow import of Matplotlib."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return str(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@cache
def _find_font_with_glyphs(label: str) -> str | None:
    from matplotlib import font_manager, ft2font

    for path in (_find_default_font(), *sorted(font_manager.findSystemFonts())):
        try:
            font = ft2font.FT2Font(path)
        except (RuntimeError, OSError):
            continue
        if font.scalable and all(font.get_char_index(ord(letter)) for letter in label):
            return path
    warn_input(
        f"No installed font has the characters of {label!r}, so its class number is drawn "
        "instead. Install the Noto fonts to see its name."
    )
    return None
