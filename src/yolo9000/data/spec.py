"""A model's description apart from its network: how to preprocess images and decode outputs."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from yolo9000.data.bit_depth import IntensityRange
from yolo9000.data.class_means import ClassMeans
from yolo9000.data.format2_spec import migrate_config
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.head_configs import (
    AnyRoiHead,
    BoxVoting,
    CropClassification,
    Format2ImageNet,
    GridProposals,
    ProposalConfig,
    QueryProposals,
    SortingRule,
)
from yolo9000.data.images import (
    GREY,
    ImageSource,
    Letterboxed,
    Resize,
    Size,
    compute_min_decode_size,
    compute_resized_size,
    get_array_size,
    read_reduced,
)
from yolo9000.errors import InputError
from yolo9000.presets import round_to_stride
from yolo9000.wordtree import WordTree

FORMAT_VERSION = 3
DEFAULT_SCORE = 0.3  # the confidence threshold, unless validation chose one
DEFAULT_TREE_THRESHOLD = 0.5
_OPTIONAL_TUPLES = (
    "image_size",
    "large_object",
    "image_labels",
    "head_nodes",
    "intensity_range",
)
_DEFAULT_PROPOSALS = GridProposals()

Head = TypeVar("Head")


@dataclass(frozen=True)
class ModelSpec:
    """A model's labels, anchors and preprocessing. It is stored inside every model file.

    Attributes:
        tree: The labels.
        grid: The anchors. A classifier's grid has no scales.
        input_size: The (width, height) that images are resized to.
        resize: "letterbox" keeps an image's aspect ratio and pads it; "stretch" does not. "area"
            keeps it too, with no padding: the input gets the image's shape and `input_size`'s area.
        nms: The IoU above which the weaker of two detections is suppressed.
        boxed: The nodes that had boxes in training, if that is known.
        accuracy_curve: The validation accuracy at each tree threshold.
        independent_classes: Whether each class has a sigmoid, as in YOLOv3, instead of a softmax.
        darknet: The header of the `.weights` file and the cfg, for an unchanged Darknet model.
        selected: Whether it was trained on a selection of its dataset's classes. Evaluation then
            leaves out the other classes.
        image_size: The median (width, height) of the training images, if that is known.
        large_object: For an anchor-free model, the (width, height) of a large object in the input.
        image_labels: The nodes that had image-level labels in training, if that is known.
        head_nodes: The nodes that the heads predict, in ascending order, unless they predict all.
        means: The class statistics that let a model on a frozen backbone take on new classes.
        thresholds: The confidence thresholds that validation chose, one for each node that the
            tree had then. `score_thresholds` has one for every node.
        intensity_range: The values of a 16-bit image that become black and white, if the training
            images had 16 bits. Without it, each image is scaled by its own range.
        task: "detection", or "classification" of whole images.
        proposals: How a detector's outputs become boxes. By default they are decoded from `grid`,
            with box voting if that is anchor-free.
        roi_heads: What then refines those boxes and their classes, in order.
        cross_class_iou: The IoU above which two boxes are one object, even with unrelated classes.
        tree_threshold: The default probability above which a label goes down to a subclass.
        sorting: How a whole photo gets one label.
    """

    tree: WordTree
    grid: Grid
    input_size: Size
    resize: Resize = "letterbox"
    nms: float = 0.45
    boxed: tuple[int, ...] | None = None
    accuracy_curve: tuple[float, ...] = ()
    independent_classes: bool = False
    darknet: dict[str, str] | None = None
    selected: bool = False
    image_size: Size | None = None
    large_object: Size | None = None
    image_labels: tuple[int, ...] | None = None
    head_nodes: tuple[int, ...] | None = None
    means: ClassMeans | None = None
    thresholds: tuple[float, ...] = ()
    intensity_range: IntensityRange | None = None
    task: Literal["detection", "classification"] = "detection"
    proposals: ProposalConfig = _DEFAULT_PROPOSALS
    roi_heads: tuple[AnyRoiHead, ...] = ()
    cross_class_iou: float = 0.7
    tree_threshold: float = DEFAULT_TREE_THRESHOLD
    sorting: SortingRule = field(default_factory=SortingRule)

    def __post_init__(self) -> None:
        if self.proposals is _DEFAULT_PROPOSALS and self.grid.is_anchor_free:
            object.__setattr__(self, "proposals", GridProposals(voting=BoxVoting()))

    @cached_property
    def head_tree(self) -> WordTree:
        """The part of the tree that the heads predict."""
        return (
            self.tree if self.head_nodes is None else self.tree.restrict_to_nodes(self.head_nodes)
        )

    @cached_property
    def score_thresholds(self) -> np.ndarray:
        """(nodes,) the default confidence thresholds. A node added later has its parent's."""
        values = list(self.thresholds)
        for parent in self.tree.parents[len(values) :].tolist():
            values.append(values[parent] if parent >= 0 else DEFAULT_SCORE)
        return np.array(values)

    @property
    def is_detector(self) -> bool:
        return self.task == "detection"

    @property
    def cell_outputs(self) -> tuple[str, ...]:
        """The names of the (cells, C) outputs, one for each scale of the grid."""
        return tuple(f"cells_{index}" for index in range(len(self.grid.scales)))

    @property
    def pooled_maps(self) -> tuple[str, ...]:
        """The names of the (H, W, C) outputs that the proposal stage averages over boxes."""
        return self.proposals.pooled_maps if isinstance(self.proposals, GridProposals) else ()

    @property
    def head_outputs(self) -> tuple[str, ...]:
        """The names of the outputs that only ROI heads read."""
        return tuple(name for head in self.roi_heads for name in head.extra_outputs)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        """The names of the model's outputs, in their order."""
        if not self.is_detector:
            return ("logits",)
        if isinstance(self.proposals, QueryProposals):
            return ("boxes", "query_logits")
        return ("raw", *self.cell_outputs, *self.pooled_maps, *self.head_outputs)

    @property
    def is_ready_made(self) -> bool:
        """Whether it is `base`, with or without added classes."""
        return any(isinstance(h, CropClassification | Format2ImageNet) for h in self.roi_heads)

    def find_roi_head(self, kind: type[Head]) -> Head | None:
        """The settings of the model's ROI head of this type, if it has one."""
        return next((head for head in self.roi_heads if isinstance(head, kind)), None)

    def preprocess(self, image: ImageSource, own_size: bool = False) -> Letterboxed:
        """Resize an image to the input size, or with `own_size` to the nearest valid size."""

        def get_min_decode_size(size: Size) -> Size:
            if own_size or self.darknet:  # Darknet resizes the full image, without antialiasing
                return size
            return compute_min_decode_size(
                size, compute_resized_size(size, self.input_size, self.resize)
            )

        pixels, size = read_reduced(image, get_min_decode_size, self.intensity_range)
        spec = self.fix_input_size(tuple(map(round_to_stride, size))) if own_size else self
        return Letterboxed(pixels, spec.input_size, spec.resize, bool(self.darknet), size)

    def fix_input_size(self, size: Any = None) -> "ModelSpec":
        """A copy that gives every image one input size, by default `input_size`."""
        resize = "stretch" if self.resize == "area" else self.resize
        return replace(self, input_size=size or self.input_size, resize=resize)

    def preprocess_tile(self, pixels: np.ndarray, whole: Size) -> Letterboxed:
        """Preprocess a tile at the scale of a `whole` one, padding it if the image is smaller."""
        missing = np.subtract(whole, get_array_size(pixels))
        if not missing.any():
            return self.preprocess(pixels)
        padding = [(0, missing[1]), (0, missing[0]), (0, 0)]
        tile = self.preprocess(np.pad(pixels, padding, constant_values=GREY))
        tile.original_size = get_array_size(pixels)
        return tile

    def to_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "tree": self.tree.to_config(),
            "scales": [
                {
                    "stride": scale.stride,
                    "anchors": [list(anchor) for anchor in scale.anchors],
                    "centre_range": scale.centre_range,
                }
                for scale in self.grid.scales
            ],
            "centre_range": self.grid.centre_range,
            "coding": self.grid.coding,
            "input_size": list(self.input_size),
            "resize": self.resize,
            "nms": self.nms,
            "boxed": self.boxed and list(self.boxed),
            "accuracy_curve": list(self.accuracy_curve),
            "independent_classes": self.independent_classes,
            "darknet": self.darknet,
            "selected": self.selected,
            **{name: _convert_optional(list, getattr(self, name)) for name in _OPTIONAL_TUPLES},
            "means": self.means and self.means.to_config(),
            "thresholds": list(self.thresholds),
            "task": self.task,
            # Through JSON, as Keras would store a tuple as an object.
            "proposals": json.loads(msgspec.json.encode(self.proposals)),
            "roi_heads": json.loads(msgspec.json.encode(self.roi_heads)),
            "cross_class_iou": self.cross_class_iou,
            "tree_threshold": self.tree_threshold,
            "sorting": msgspec.to_builtins(self.sorting),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], feature_output_count: int = 0) -> "ModelSpec":
        """A config before format 3 also needs the number of its model's outputs after `raw`."""
        if config["format_version"] > FORMAT_VERSION:
            raise InputError(f"it has format {config['format_version']}; upgrade yolo9000")
        if config["format_version"] < 3:
            config = migrate_config(config, feature_output_count)
        scales = tuple(
            Scale(scale["stride"], tuple(map(tuple, scale["anchors"])), scale.get("centre_range"))
            for scale in config["scales"]
        )
        return cls(
            WordTree(**config["tree"]),
            Grid(scales, config["centre_range"], config.get("coding", "log")),
            tuple(config["input_size"]),
            config["resize"],
            config["nms"],
            None if config["boxed"] is None else tuple(config["boxed"]),
            tuple(config["accuracy_curve"]),
            config["independent_classes"],
            config["darknet"],
            config.get("selected", False),
            **{name: _convert_optional(tuple, config.get(name)) for name in _OPTIONAL_TUPLES},
            means=_convert_optional(ClassMeans.from_config, config.get("means")),
            thresholds=tuple(config.get("thresholds", ())),
            task=config["task"],
            proposals=msgspec.convert(config["proposals"], ProposalConfig),
            roi_heads=msgspec.convert(config["roi_heads"], tuple[AnyRoiHead, ...]),
            cross_class_iou=config["cross_class_iou"],
            tree_threshold=config["tree_threshold"],
            sorting=msgspec.convert(config.get("sorting", {}), SortingRule),
        )


def _convert_optional(convert: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else convert(value)
