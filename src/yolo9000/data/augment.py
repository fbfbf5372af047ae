"""Data augmentation: random views of a training image, in one style for each recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import cv2
import numpy as np

from yolo9000.arrays import repeat_indices
from yolo9000.boxes import clip_boxes, compute_box_areas, get_box_sizes
from yolo9000.data.images import GREY, Size, get_array_size

Flips = Literal["none", "mirror", "all"]
MIN_VISIBLE = 0.35  # a box that is cropped to a smaller fraction of its area is ignored
IMAGE_LEVEL_ZOOM = 1.2  # the largest zoom on a photo with an image-level label
_REPLICATE = cv2.BORDER_REPLICATE


@dataclass(frozen=True)
class View:
    """A training image as the network is given it, with its labels.

    Attributes:
        pixels: (height, width, 3) uint8 RGB.
        boxes: (n, 4) ground-truth boxes, as `x0, y0, x1, y1` in those pixels.
        labels: (n,) their tree nodes.
        ignored: (n,) true for a box that is trained neither as an object nor as background.
        image_labels: The tree nodes of its image-level labels.
        covers: The nodes whose objects all have boxes, if it is labelled for only some classes.
    """

    pixels: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
    image_labels: tuple[int, ...] = ()
    covers: frozenset[int] | None = None

    def transpose(self) -> "View":
        return replace(self, pixels=cv2.transpose(self.pixels), boxes=self.boxes[:, [1, 0, 3, 2]])

    def only(self, rows: np.ndarray) -> "View":
        """The same image with just these boxes."""
        return replace(
            self, boxes=self.boxes[rows], labels=self.labels[rows], ignored=self.ignored[rows]
        )


@dataclass(frozen=True, eq=False)
class DomainShift:
    """How one source of images with image-level labels differs from the images with boxes.

    Attributes:
        colours: A (3, 4) affine map of RGB from the images with boxes to that source. One map
            serves the whole set, so classes that differ in colour still do afterwards.
        source: The index of the source.
        scale: How much larger its objects are in the input, once training has measured that.
    """

    colours: np.ndarray
    source: int
    scale: float | None = None


@dataclass(frozen=True)
class DarknetAugmentation:
    """For the `paper` recipe: jitter each edge, stretch to the input, flip, distort in HSV."""

    flips: Flips = "mirror"
    jitter: float = 0.3
    hue: float = 0.1
    saturation: float = 1.5
    exposure: float = 1.5
    domain_shifts: ClassVar[tuple[DomainShift, ...]] = ()

    def __call__(
        self, view: View, size: Size, rng: np.random.Generator, batch: Sequence[View] = ()
    ) -> View:
        extent = np.array(get_array_size(view.pixels))
        near, far = rng.uniform(-self.jitter, self.jitter, (2, 2)) * extent
        zoom = size / (extent - near - far)
        view, _ = _warp_view(view, zoom, -near * zoom, size, _REPLICATE)
        view = _flip_view(
            view.only((get_box_sizes(view.boxes) / size >= 0.001).all(axis=1)), self.flips, rng
        )

        hsv = cv2.cvtColor(view.pixels.astype(np.float32), cv2.COLOR_RGB2HSV)
        hsv[..., 0] = (hsv[..., 0] + 360 * rng.uniform(-self.hue, self.hue)) % 360
        for channel, limit in ((1, self.saturation), (2, self.exposure)):
            hsv[..., channel] *= rng.uniform(1, limit) ** rng.choice([-1, 1])
        pixels = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).clip(0, 255).round().astype(np.uint8)
        return replace(view, pixels=pixels)


@dataclass(frozen=True)
class WindowAugmentation:
    """For the `fast` recipe: a random crop and zoom, flips, and colour jitter.

    Attributes:
        zoom, stretch: The largest factors on the size and on the aspect ratio.
        centred: Whether objects with boxes always lie at one position, which the network must not
            learn. Half of their views are then shifted and wrapped around, as is always done for
            images with image-level labels. On other data the seams of wrapping cost accuracy.
        colour: The strength of changes to brightness, contrast, saturation and tint. Images with
            image-level labels get half of it, since their labels may depend on colour.
        domain_shifts: The other cameras that images with image-level labels come from.
        domain_fraction: The fraction of the views with boxes that imitate one of those cameras.
            They take on its colours and the size of its objects, within a factor of `domain_zoom`.
    """

    flips: Flips = "mirror"
    zoom: float = 1.25
    stretch: float = 1.1
    centred: bool = False
    colour: float = 0.2
    domain_shifts: tuple[DomainShift, ...] = ()
    domain_fraction: float = 0.7
    domain_zoom: float = 1.8

    def __call__(
        self, view: View, size: Size, rng: np.random.Generator, batch: Sequence[View] = ()
    ) -> View:
        extent = np.array(get_array_size(view.pixels))
        image_level = bool(view.image_labels)
        colours, zoom_limit = (
            _sample_colour_matrix(self.colour / (2 if image_level else 1), rng),
            self.zoom,
        )
        scale = 1.0
        may_shift = bool(self.domain_shifts) and not image_level
        other_domain = may_shift and rng.random() < self.domain_fraction
        if other_domain:
            domain = self.domain_shifts[rng.integers(len(self.domain_shifts))]
            to_domain = np.vstack([domain.colours, [0, 0, 0, 1]])
            colours = _sample_colour_matrix(2 * self.colour, rng) @ to_domain
            zoom_limit, scale = self.domain_zoom, domain.scale or 1.0
        zoom = scale * zoom_limit ** rng.uniform(-1, 1) * self.stretch ** rng.uniform(-0.5, 0.5, 2)
        if image_level:  # the object could be anywhere, so nearly the whole image must stay
            zoom *= min(1, (size / extent).min() * 1.1)
        slack = size - extent * zoom
        # The range is too wide and then clipped, so that the image's own edges are often visible.
        shift = slack * np.clip(rng.uniform(-0.25, 1.25, 2), 0, 1)
        border = cv2.BORDER_CONSTANT
        if (image_level or self.centred or other_domain) and rng.random() < 0.5:
            border = cv2.BORDER_WRAP
            shift += extent * zoom * rng.uniform(-1, 1, 2) * (0.25 if image_level else 0.5)
        view, visible = _warp_view(view, zoom, shift, size, border)
        view = _flip_view(_drop_cropped(view, visible), self.flips, rng)
        return replace(view, pixels=cv2.transform(view.pixels, colours))


@dataclass(frozen=True)
class PhotoAugmentation:
    """For `fast` on a pretrained backbone: the whole image, a crop, or a mosaic of four.

    Most views are close to the whole image, as a short run has time for only a few views of each.

    Attributes:
        zoom, stretch, colour: As in `WindowAugmentation`.
        mosaic: The fraction of the views with boxes that are mosaics.
        mosaic_zoom: The range of the zoom on a mosaic's images.
    """

    flips: Flips = "mirror"
    zoom: float = 1.7
    stretch: float = 1.2
    colour: float = 0.15
    mosaic: float = 0.25
    mosaic_zoom: tuple[float, float] = (0.55, 0.9)
    domain_shifts: ClassVar[tuple[DomainShift, ...]] = ()

    def __call__(
        self, view: View, size: Size, rng: np.random.Generator, batch: Sequence[View]
    ) -> View:
        """A mosaic takes its other images from `batch`, which are decoded already."""
        image_level, (width, height) = bool(view.image_labels), size
        if not image_level and rng.random() < self.mosaic:
            # Images that are labelled for other classes would bring in unlabelled objects.
            others = [x for x in batch if not x.image_labels and x.covers == view.covers]
            others = [x for x in others if x is not view] or [view]
            images = [view, *(others[i] for i in np.resize(rng.permutation(len(others)), 3))]
            extent = rng.uniform(*self.mosaic_zoom) * np.array(size)
            x, y = rng.uniform(size - extent, extent).round().astype(int).tolist()
            tiles = [(0, 0, x, y), (0, y, x, height), (x, 0, width, y), (x, y, width, height)]
        else:
            # The object could be anywhere, so nearly the whole image must stay.
            zoom = (IMAGE_LEVEL_ZOOM if image_level else self.zoom) ** (rng.random() ** 2)
            extent = np.maximum(zoom * self.stretch ** rng.uniform(-0.5, 0.5, 2), 1) * size
            images, tiles = [view], [(0, 0, width, height)]
        view = _fill_tiles(images, np.array(tiles), extent, rng)
        colours = _sample_colour_matrix(self.colour / (2 if image_level else 1), rng)
        return _flip_view(
            replace(view, pixels=cv2.transform(view.pixels, colours)), self.flips, rng
        )


Augmentation = DarknetAugmentation | WindowAugmentation | PhotoAugmentation


def flip_boxes_horizontally(boxes: np.ndarray, width: int) -> np.ndarray:
    """(n, 4) boxes after a horizontal flip of an image of this width."""
    return boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]


def _flip_view(view: View, flips: Flips, rng: np.random.Generator) -> View:
    """Flip at random. The pixels are changed in place."""
    pixels, boxes = view.pixels, view.boxes
    width, height = get_array_size(pixels)
    mirror, upside_down = rng.random(2) < 0.5
    if mirror and flips != "none":
        pixels, boxes = cv2.flip(pixels, 1, pixels), flip_boxes_horizontally(boxes, width)
    if upside_down and flips == "all":
        pixels = cv2.flip(pixels, 0, pixels)
        boxes = boxes[:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, height, 0, height]
    return replace(view, pixels=pixels, boxes=boxes)


def _warp_view(
    view: View, zoom: np.ndarray, shift: np.ndarray, size: Size, border: int
) -> tuple[View, np.ndarray]:
    """Map x to zoom * x + shift. Also returns the fraction of each box that stays visible."""
    # OpenCV puts pixel centres on whole numbers, and boxes put pixel edges there.
    matrix = np.column_stack([np.diag(zoom), shift + (zoom - 1) / 2])
    pixels = cv2.warpAffine(view.pixels, matrix, size, borderMode=border, borderValue=(GREY,) * 3)
    boxes = view.boxes * np.tile(zoom, 2) + np.tile(shift, 2)
    if border == cv2.BORDER_WRAP:
        period = zoom * get_array_size(view.pixels)
        first, last = np.floor(-shift / period), np.ceil((size - shift) / period)
        tiles = np.mgrid[first[0] : last[0], first[1] : last[1]].reshape(2, -1).T
        view = view.only(np.tile(np.arange(len(boxes)), len(tiles)))
        boxes = (boxes + np.tile(tiles * period, 2)[:, None]).reshape(-1, 4)
    cut = clip_boxes(boxes, size)
    return replace(view, pixels=pixels, boxes=cut), compute_box_areas(cut) / compute_box_areas(
        boxes
    )


def _fill_tiles(
    images: Sequence[View], tiles: np.ndarray, extent: np.ndarray, rng: np.random.Generator
) -> View:
    """Fill each of (n, 4) tiles with a random crop of an image that is scaled to `extent` pixels.

    The last tile ends at the view's corner. Crops are of whole pixels, since `cv2.resize` is more
    than twice as fast as `cv2.warpAffine`.
    """
    image_sizes, tile_sizes = (
        np.array([get_array_size(tile.pixels) for tile in images]),
        get_box_sizes(tiles),
    )
    crop_sizes = np.rint(image_sizes * tile_sizes / extent).astype(int).clip(1, image_sizes)
    starts = rng.integers(image_sizes - crop_sizes, endpoint=True)
    pixels = np.empty((tiles[-1, 3], tiles[-1, 2], 3), np.uint8)
    crops = np.hstack([starts, starts + crop_sizes]).tolist()
    for image, (x0, y0, x1, y1), (left, top, right, bottom) in zip(
        images, crops, tiles.tolist(), strict=True
    ):
        crop, tile = image.pixels[y0:y1, x0:x1], pixels[top:bottom, left:right]
        cv2.resize(crop, get_array_size(tile), tile, interpolation=cv2.INTER_LINEAR)
    parts = ((tile.boxes, tile.labels, tile.ignored) for tile in images)
    boxes, labels, ignored = map(np.concatenate, zip(*parts, strict=True))
    rows = repeat_indices([len(tile.boxes) for tile in images])
    corners, limits = boxes.reshape(-1, 2, 2), tiles[rows].reshape(-1, 2, 2)
    corners = (corners - starts[rows, None]) * (tile_sizes / crop_sizes)[rows, None] + limits[:, :1]
    clipped = corners.clip(limits[:, :1], limits[:, 1:]).reshape(-1, 4)
    view = View(pixels, clipped, labels, ignored, images[0].image_labels, images[0].covers)
    return _drop_cropped(
        view, compute_box_areas(clipped) / compute_box_areas(corners.reshape(-1, 4))
    )


def _drop_cropped(view: View, visible: np.ndarray) -> View:
    """Ignore the boxes that are mostly cropped away, and drop those that are nearly gone."""
    view = replace(view, ignored=view.ignored | (visible < MIN_VISIBLE))
    return view.only(visible > MIN_VISIBLE / 2)


def _sample_colour_matrix(strength: float, rng: np.random.Generator) -> np.ndarray:
    """A random (3, 4) affine map of RGB."""
    brightness, contrast, saturation = np.exp(rng.uniform(-1, 1, 3) * strength)
    gains = brightness * np.exp(rng.uniform(-1, 1, (3, 1)) * strength / 4)
    mixing = contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
    return gains * np.column_stack([mixing, np.full(3, GREY * (1 - contrast))])
