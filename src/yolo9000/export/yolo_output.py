"""`output0`, the single output of a standard export, in the form that most YOLO tools read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolo9000.boxes import Array, get_box_centres, get_box_sizes
from yolo9000.data.head_configs import CropClassification, QueryProposals
from yolo9000.data.spec import ModelSpec
from yolo9000.export.tracing import AddNode, BatchedAddNode, SymbolicArray
from yolo9000.presets import INPUT_MULTIPLE
from yolo9000.roi_heads.base import BatchContext, Proposals
from yolo9000.wordtree import WordTree

MAX_SCORES = 2**21  # enough for every anchor of YOLOv3 at 608 px
MAX_PADDED_LABELS = 1500  # padded to a square, their scores take 9 MB
# An anchor-free model averages the backbone's maps over each box, so it keeps only the likeliest.
DEFAULT_CANDIDATES, CANDIDATE_FRACTION = 1000, 0.2
MIN_CANDIDATES = 400
CROP_COUNT = 6  # a graph classifies this many boxes in every image, whatever it shows


def _count_candidates(spec: ModelSpec) -> int:
    """The boxes in `output0`: all that are predicted, or as many of the likeliest as is cheap."""
    if isinstance(spec.proposals, QueryProposals):
        return spec.proposals.count
    total = sum(spec.grid.counts(spec.input_size))
    count = min(
        spec.proposals.max_count or total, max(MIN_CANDIDATES, MAX_SCORES // len(spec.tree))
    )
    if not spec.proposals.voting:
        return min(count, total)
    return min(count, total, max(DEFAULT_CANDIDATES, int(total * CANDIDATE_FRACTION)))


@dataclass(frozen=True)
class OutputLayout:
    """The labels and the shape of `output0`.

    Many readers, Frigate among them, take its longer axis for that of the boxes. So it is padded
    with empty boxes until it has more of them than rows. That costs the square of the number of
    labels, so a large tree has only its top levels there, and the classes it was trained on.

    Attributes:
        nodes: (labels,) the nodes that have scores, in the order of their rows.
        per_class: Whether each is scored as objectness times P(node), as in `detect --classes`.
        batch_size: None leaves it free.
        image_shape: The shape of `output0` without its batch axis.
    """

    nodes: np.ndarray
    per_class: bool
    batch_size: int | None
    image_shape: tuple[int, ...]

    @classmethod
    def from_spec(
        cls,
        spec: ModelSpec,
        all_labels: bool = False,
        classes: Sequence[str] | None = None,
        batch_size: int | None = 1,
    ) -> "OutputLayout":
        """More than `MAX_PADDED_LABELS` labels that the caller asks for are not padded."""
        tree, per_class = spec.tree, classes is not None
        if classes is not None:
            nodes = np.array(list(dict.fromkeys(map(tree.index, classes))))
        elif all_labels or not spec.is_detector:
            nodes = np.arange(len(tree))
        else:
            nodes = _choose_default_nodes(spec)
        if not spec.is_detector:
            return cls(nodes, per_class, batch_size, (len(nodes),))
        rows, columns = 4 + len(nodes), _count_candidates(spec)
        if len(nodes) <= MAX_PADDED_LABELS or not (all_labels or per_class):
            columns = max(columns, rows + 2)  # never 6, which Ultralytics reads as boxes after NMS
        return cls(nodes, per_class, batch_size, (rows, columns))

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (self.batch_size, *self.image_shape)

    def build_metadata(self, spec: ModelSpec) -> dict[str, Any]:
        """The metadata that other YOLO tools read, and the settings needed to match `detect`."""
        return {
            "names": dict(enumerate(spec.tree.labels[node] for node in self.nodes)),
            "imgsz": list(spec.input_size[::-1]),
            "task": "detect" if spec.is_detector else "classify",
            "stride": INPUT_MULTIPLE,
            "batch": self.batch_size or 1,
            "channels": 3,
            "resize": spec.resize,
            "iou": spec.nms,
            "thresholds": spec.score_thresholds[self.nodes].tolist(),
        }


def _choose_default_nodes(spec: ModelSpec) -> np.ndarray:
    """The whole levels that fit in `MAX_PADDED_LABELS`, and the classes that were trained."""
    depths = spec.tree.depths
    if len(depths) <= MAX_PADDED_LABELS:
        return np.arange(len(depths))
    depth = max(int(np.sort(depths)[MAX_PADDED_LABELS]) - 1, 1)
    added = spec.means.classes.find_added_nodes() if spec.means else []
    trained = list(spec.tree.add_ancestors([*(spec.head_nodes or ()), *added]))
    return np.union1d(np.flatnonzero(depths <= depth), trained).astype(int)


@dataclass(frozen=True)
class NetworkTensors:
    """A graph up to its network's outputs.

    Attributes:
        add: Adds a node to it.
        images: Its (B, 3, H, W) input, from 0 to 1.
        outputs, shapes: The network's tensors, and their shapes for a batch of one.
        add_crop_network: Adds that network for (n, 3, side, side) crops, and returns its outputs.
    """

    add: AddNode
    images: Any
    outputs: Sequence[Any]
    shapes: Sequence[tuple[int, ...]]
    add_crop_network: Callable[[Any], Sequence[Any]]


Decode = Callable[[Array, Sequence[Array], BatchContext], Proposals]
"""Gives the proposals from one image's pixels and from the network's outputs."""


def _trace_proposals(
    spec: ModelSpec, decode: Decode, network: NetworkTensors, outputs: Sequence[Array]
) -> Proposals:
    add, (width, height) = outputs[0].add, spec.input_size
    options = BatchContext(max_proposals=_count_candidates(spec), max_crops=CROP_COUNT)
    if (head := spec.find_roi_head(CropClassification)) is None:
        return decode(SymbolicArray(add, None, (height, width, 3)), outputs, options)

    def run_crop_network(crops: SymbolicArray) -> list[Array]:
        rows = network.add("Reshape", crops.tensor, (-1, head.side, 3, head.side))
        tensors = network.add_crop_network(network.add("Transpose", rows, perm=[0, 2, 1, 3]))
        widths = sum(head.feature_widths), len(head.row_nodes)
        pairs = zip(tensors, widths, strict=True)
        features, logits = (SymbolicArray.from_tensor(add, x, (len(crops), n)) for x, n in pairs)
        # OpenVINO drops a tensor that output0 does not depend on, and the engines read both.
        return [features, logits + features[:, :1] * 0]

    planes = SymbolicArray.from_tensor(add, network.images, (3, height, width))
    pixels = planes.swapaxes(0, 1).swapaxes(1, 2)
    return decode(pixels, outputs, replace(options, run_crop_network=run_crop_network))


def build_standard_output(
    spec: ModelSpec,
    decode: Decode,
    network: NetworkTensors,
    layout: OutputLayout,
    box_unit: tuple[int, int] = (1, 1),
) -> Any:
    """Add the decoding to a graph, and return its last tensor.

    `box_unit` is the (width, height) in input pixels that boxes are measured in.
    """
    add = network.add if layout.batch_size == 1 else BatchedAddNode(network.add)
    tree, first = spec.tree, 1 if layout.batch_size == 1 else -1
    arrays = [
        SymbolicArray.from_tensor(add, x, shape[1:])
        for x, shape in zip(network.outputs, network.shapes, strict=True)
    ]
    if not spec.is_detector:
        scores: Array = tree.probabilities(arrays[0][None])[:, layout.nodes]
        scores = scores if layout.per_class else scores * (tree.heights[:-1] == 0)
        return network.add("Reshape", scores.tensor, (first, *layout.image_shape))
    proposals = _trace_proposals(spec, decode, network, arrays)
    boxes, probabilities = proposals.boxes, proposals.probabilities[:, layout.nodes]
    if not layout.per_class:
        scored_tree = tree.restrict_to_nodes(layout.nodes.tolist())
        probabilities = _compute_label_scores(scored_tree, probabilities, spec.tree_threshold)
    scores = proposals.objectness[:, None] * probabilities
    scale = np.divide(spec.input_size, box_unit)
    parts = [get_box_centres(boxes) * scale, get_box_sizes(boxes) * scale, scores]
    table: Array = np.concatenate(parts, axis=1).T
    if missing := layout.image_shape[1] - len(boxes):
        table = np.hstack([table, table[:, :1] * np.zeros((1, missing))])
    return network.add("Reshape", table.tensor, (first, *layout.image_shape))


def _compute_label_scores(tree: WordTree, probabilities: Array, threshold: float) -> Array:
    """(n, nodes): each top-level probability, moved to the label that `detect` gives below it.

    So a box's highest column is its label, and holds its score. The other labels on that path get
    0; otherwise a reader would always report the top-level label, and never a subclass.
    """
    if tree.depths.max() == 1:
        return probabilities
    # The nodes above a threshold of 0.5 or more form one path, which is the one `descend` follows.
    tops = tree.depths == 1
    eligible = ~tops & (tree.implicit_other | ~tree.only_children)
    on_path = (probabilities > threshold) * eligible + tops.astype(np.float32)
    return probabilities[:, tree.roots] * on_path * (tree.sum_subtrees(on_path) < 1.5)
