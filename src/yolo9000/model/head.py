"""The heads: from feature maps to boxes, objectness and class logits, and the WordTree softmax."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from yolo9000.boxes import Array
from yolo9000.data.edge_voting import SIDE_COUNT, vote_on_edges
from yolo9000.data.grid import Grid, compute_class_logits, compute_roi_pooling_weights
from yolo9000.data.head_configs import EdgeVoting
from yolo9000.data.targets import Targets
from yolo9000.model import backend
from yolo9000.model.layers import ConvBlock, Shape
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.hierarchy import Columns

BOX_OUTPUTS = 5  # tx, ty, tw, th and objectness
INITIAL_OBJECTNESS = -4.0  # a logit: nearly every anchor is on background
BOX_MEAN_GAIN = 0.25  # lowers the effective learning rate of a kernel with very many inputs


@keras.saving.register_keras_serializable("yolo9000")
class DetectionHead(keras.layers.Layer):
    """YOLO's final 1 x 1 convolution, with the class logits computed only on request.

    Calling it maps a (B, H, W, C) feature map to box outputs (B, H * W * anchors, 5) and features
    (B, H * W, C). `class_logits` then computes the logits of just the cells and classes needed.
    """

    def __init__(self, anchors: int, classes: int, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.anchors, self.classes = anchors, classes

    def build(self, input_shape: Shape) -> None:
        channels = input_shape[-1]
        self.box_kernel = self.add_weight(
            name="box_kernel",
            shape=(channels, self.anchors * BOX_OUTPUTS),
            initializer=keras.initializers.RandomNormal(stddev=0.1 / channels**0.5),
        )
        self.box_bias = self.add_weight(
            name="box_bias", shape=(self.anchors * BOX_OUTPUTS,), initializer="zeros"
        )
        self.box_bias.assign(np.tile([0, 0, 0, 0, INITIAL_OBJECTNESS], self.anchors))
        # With zeros, siblings that are never supervised stay equally likely, so a prediction stops
        # at their parent.
        self.class_kernel = self.add_weight(
            name="class_kernel", shape=(self.classes, self.anchors, channels), initializer="zeros"
        )
        self.class_bias = self.add_weight(
            name="class_bias", shape=(self.classes, self.anchors), initializer="zeros"
        )

    def call(self, maps: Array) -> tuple[Array, Array]:
        batch = ops.shape(maps)[0]
        features = ops.reshape(maps, (batch, -1, self.box_kernel.shape[0]))
        outputs = ops.matmul(features, self.box_kernel) + self.box_bias
        return ops.reshape(outputs, (batch, -1, BOX_OUTPUTS)), features

    def class_logits(self, features: Array, nodes: Array) -> Array:
        """The (rows, anchors, S) logits of (S,) classes, from the (rows, C) features of cells."""
        kernel, bias = (ops.take(x, nodes, axis=0) for x in (self.class_kernel, self.class_bias))
        return compute_class_logits(features, kernel, bias, ops)

    def compute_output_shape(self, input_shape: Shape) -> tuple[Shape, Shape]:
        batch, height, width, channels = input_shape
        cells = height and width and height * width
        return (batch, cells and cells * self.anchors, BOX_OUTPUTS), (batch, cells, channels)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "anchors": self.anchors, "classes": self.classes}


@keras.saving.register_keras_serializable("yolo9000")
class BoxMeanHead(keras.layers.Layer):
    """Computes further class logits for a box from a backbone's feature map, averaged over the box.

    The layer is linear, so it averages the logits of the cells, which are fewer than the features.
    """

    def __init__(self, classes: int, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.classes = classes

    def build(self, input_shape: Shape) -> None:
        shape = self.classes, input_shape[-1]
        self.class_kernel = self.add_weight(name="class_kernel", shape=shape, initializer="zeros")

    def call(self, maps: Array, images: Array, boxes: Array, nodes: Array) -> Array:
        """The (M, S) logits of (S,) classes for M boxes, from (B, H, W, C) feature maps.

        `images` is the (M,) batch index of each box, and `boxes` is (M, 4), from 0 to 1.
        """
        _, height, width, _ = ops.shape(maps)
        kernel = ops.take(self.class_kernel, nodes, axis=0) * BOX_MEAN_GAIN
        logits = ops.matmul(maps, ops.transpose(kernel))
        across, down = (
            compute_roi_pooling_weights(
                boxes[:, axis::2], ops.cast(ops.arange(count), "float32"), ops
            )
            for axis, count in enumerate((width, height))
        )
        columns = _sum_image_rows(images, down, logits)
        columns = ops.reshape(columns, (-1, width, ops.shape(nodes)[0]))
        return ops.sum(columns * across[..., None], axis=1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "classes": self.classes}


def _sum_image_rows(images: Array, weights: Array, maps: Array) -> Array:
    """(M, values in a row) sums of (B, H, ...) maps with (M, H) weights, each in its own image."""
    batch, height, *_ = ops.shape(maps)
    # With the images stacked vertically, one product serves every box.
    stacked = ops.one_hot(images, batch)[..., None] * weights[:, None]
    return ops.matmul(
        ops.reshape(stacked, (-1, batch * height)), ops.reshape(maps, (batch * height, -1))
    )


def build_edge_network(shape: Shape, channels: int) -> keras.Model:
    """From a feature map to its votes for `vote_on_edges`, which at first leave boxes in place."""
    maps = keras.Input(shape[1:])
    hidden = ConvBlock(channels, norm=False, activation="relu")(maps)
    last = ConvBlock(2 * SIDE_COUNT, 1, norm=False, activation="linear")
    network = keras.Model(maps, last(hidden), name="edge_network")
    last.kernel.assign(ops.zeros(last.kernel.shape))
    return network


@dataclass
class Predictions:
    """The heads' outputs for B images, from which the loss takes the class logits that it needs.

    Attributes:
        raw: (B, N, 5) box and objectness outputs of all anchors, in the grid's order.
        features: (B, cells, C) for each scale, followed by (B, H, W, C) for each of `mean_heads`,
            and by the votes if there is `edge_voting`.
    """

    raw: Array
    features: Sequence[Array]
    heads: Sequence[DetectionHead]
    grid: Grid
    mean_heads: Sequence[BoxMeanHead] = ()
    edge_voting: EdgeVoting | None = None

    def refine_boxes(self, images: Array, boxes: Array) -> Array:
        """Edge voting on (M, 4) boxes from 0 to 1, given the (M,) batch index of each."""
        assert self.edge_voting
        maps = self.features[-1]
        _, height, width, _ = ops.shape(maps)
        columns, rows = (ops.cast(ops.arange(count), "float32") for count in (width, height))

        def sum_rows(down: Array, values: Array) -> Array:
            return _sum_image_rows(images, down, values)

        return vote_on_edges(maps, boxes, (columns, rows), self.edge_voting, sum_rows, ops)

    def gather_raw_outputs(self, images: Array, anchors: Array) -> Array:
        """The (M, 5) outputs at M pairs of an image index and an anchor index."""
        rows = images * ops.shape(self.raw)[1] + anchors
        return ops.take(ops.reshape(self.raw, (-1, BOX_OUTPUTS)), rows, axis=0)

    def gather_class_logits(self, images: Array, anchors: Array, targets: Targets) -> Array:
        """The (M, S) logits of the targets' class columns at M pairs of an image and an anchor."""
        logits, start, nodes = 0.0, 0, targets.columns.nodes
        if self.mean_heads:
            raw = ops.stop_gradient(self.gather_raw_outputs(images, anchors))
            boxes = self.grid.decode(raw, ops.take(targets.priors, anchors, axis=0), ops)
            boxes = boxes / ops.tile(targets.input_size, [2])
            for head, maps in zip(self.mean_heads, self.features[len(self.heads) :], strict=False):
                logits += head(maps, images, boxes, nodes)
        for head, features in zip(self.heads, self.features, strict=False):
            _, cells, channels = ops.shape(features)
            local = anchors - start
            rows = images * cells + ops.clip(local // head.anchors, 0, cells - 1)
            gathered = ops.take(ops.reshape(features, (-1, channels)), rows, axis=0)
            start += cells * head.anchors
            on_this_scale = ops.cast((local >= 0) & (anchors < start), "float32")
            chosen = ops.one_hot(local % head.anchors, head.anchors) * on_this_scale[:, None]
            logits += ops.sum(head.class_logits(gathered, nodes) * chosen[..., None], axis=1)
        return logits

    def select_top_candidates(
        self, images: Array, count: int, targets: Targets
    ) -> tuple[Array, Array]:
        """The (L, K) anchors of the highest objectness in L images, and their (L, K, S) logits."""
        objectness = ops.stop_gradient(ops.take(self.raw[..., 4], images, axis=0))
        count = backend.limit_length(ops.shape(objectness)[1], count)
        anchors = ops.cast(ops.top_k(objectness, count, sorted=False)[1], "int32")
        rows = ops.repeat(images, count, axis=0), ops.reshape(anchors, (-1,))
        logits = self.gather_class_logits(*rows, targets)
        return anchors, ops.reshape(logits, (ops.shape(images)[0], count, -1))

    def compute_all_class_logits(self, images: Array, nodes: Array) -> Array:
        """The (L, N, S) logits of every anchor in L images, for a model without `mean_heads`."""
        shape = (ops.shape(images)[0], -1, ops.shape(nodes)[0])
        scales = []
        for head, features in zip(self.heads, self.features, strict=True):
            rows = ops.reshape(ops.take(features, images, axis=0), (-1, features.shape[-1]))
            scales.append(ops.reshape(head.class_logits(rows, nodes), shape))
        return ops.concatenate(scales, axis=1)


@keras.saving.register_keras_serializable("yolo9000")
class TreeSoftmax(keras.layers.Layer):
    """Maps (..., len(tree)) logits to P(node), or with `conditional` to P(node | parent).

    There is one softmax for each group of siblings, and P(node) is the product along its path.
    """

    def __init__(self, tree: WordTree, conditional: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self._columns, self.conditional = TreeColumns(tree), conditional
        paths = map(self._columns.tree.get_root_path, range(len(self._columns.tree)))
        self._paths = self._columns.build_path_table([p[-1:] if conditional else p for p in paths])

    def call(self, logits: Array) -> Array:
        steps = ops.take(self._columns.log_softmax(logits), self._paths, axis=1)
        return ops.reshape(ops.exp(ops.sum(steps, axis=-1)), ops.shape(logits))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        config = {"tree": self._columns.tree.to_config(), "conditional": self.conditional}
        return {**super().get_config(), **config}


class TreeColumns(Columns):
    """The S class columns of a whole tree, which may be given as its config."""

    def __init__(self, tree: WordTree | dict[str, Any]) -> None:
        self.tree = tree if isinstance(tree, WordTree) else WordTree(**tree)
        super().__init__(self.tree, range(len(self.tree)))

    def log_softmax(self, logits: Array) -> Array:
        """(..., len(tree)) logits to (rows, S + 1) log P(node | parent). The last column is 0."""
        rows = ops.reshape(ops.cast(logits, "float32"), (-1, len(self.tree)))
        rows = ops.take(rows, self.nodes.astype(np.int32), axis=1)
        groups = ops.convert_to_tensor(self.groups.astype(np.int32))
        log_p = compute_sibling_log_softmax(rows * ops.cast(self.has_logit, "float32"), groups)
        return ops.pad(log_p, [(0, 0), (0, 1)])

    def build_path_table(self, paths: Sequence[Sequence[int]]) -> np.ndarray:
        """(len(paths), longest) columns of `log_softmax`, padded with its column of zeros."""
        table = np.full((len(paths), max(map(len, paths))), len(self.nodes), np.int32)
        for row, path in zip(table, paths, strict=True):
            row[: len(path)] = self.get_column_indices(path)
        return table


def compute_sibling_log_softmax(logits: Array, groups: Array) -> Array:
    """log P(node | parent) for (rows, S) logits, whose (S,) sibling groups are numbered below S."""
    shifted = logits - backend.reduce_groups(ops.stop_gradient(logits), groups, "max")
    return shifted - ops.log(backend.reduce_groups(ops.exp(shifted), groups, "sum"))
