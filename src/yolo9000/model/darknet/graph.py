"""Building the Keras model that a cfg describes, section by section, with random weights."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
from keras import layers

from yolo9000.data.grid import Grid
from yolo9000.data.spec import ModelSpec
from yolo9000.files import PathLike
from yolo9000.model.darknet.cfg import Section, read_anchors, read_cfg, read_labels, read_scale
from yolo9000.model.head import BOX_OUTPUTS
from yolo9000.model.layers import LEAKY_SLOPE, ChannelGroup, ConvBlock, PoolPadding, Reorg
from yolo9000.model.models import ClassificationModel, DetectionModel, SpecModel
from yolo9000.model.networks import BACKBONE_PREFIX

HEADS = ("region", "yolo", "softmax")
ACTIVATIONS = ("leaky", "linear", "relu", "relu6", "sigmoid", "tanh", "elu", "mish", "silu")
MAX_WEIGHTS = 2**29  # 2 GB; YOLOv3 has an eighth of this
LUMA = (0.299, 0.587, 0.114)  # OpenCV's weights of red, green and blue, which Darknet uses
CALLER_FRAMES = 500  # the part of the recursion limit that is left for the rest of the call stack


def build_darknet(
    cfg: Path,
    weights: Path | None = None,
    names: PathLike | None = None,
    anchors: PathLike | None = None,
    class_map: PathLike | None = None,
) -> SpecModel:
    """The model of a cfg. `weights` is not read; it is where to look for a `.names` file."""
    sections = read_cfg(cfg)
    graph = _Graph(sections)
    first, features = graph.heads[0]
    assert features.logits
    classifier = first.kind == "softmax"
    count = (
        features.logits.get_integer("filters", 1)
        if classifier
        else first.get_integer("classes", 20)
    )
    tree, boxed = read_labels(first, count, weights or cfg, names, class_map)
    for head, _ in graph.heads[1:]:
        for key in ("classes", "new_coords", "tree", "softmax"):
            if (
                classifier
                or head.kind != first.kind
                or _get_head_option(head, key) != _get_head_option(first, key)
            ):
                raise head.make_error("differs from the first head, which is not supported", key)

    grid, softmax = Grid(()), True
    if not classifier:
        grid = _build_grid(graph, count, read_anchors(Path(anchors)) if anchors else None)
        first.get_text("map")  # only a tree uses it, but it is allowed without one
        softmax = first.kind == "region" and bool(
            first.get_integer("softmax", 0, 0) or first.get_text("tree")
        )
    for head, _ in graph.heads:
        head.reject_unread_options()
    letterbox = classifier or sections[0].get_integer("letter_box", 0, 0)
    resize: Any = "letterbox" if letterbox else "stretch"
    spec = ModelSpec(
        tree, grid, graph.input_size, resize, boxed=boxed, independent_classes=not softmax
    )
    return (ClassificationModel if classifier else DetectionModel)(graph.network, spec)


@dataclass(frozen=True)
class _Output:
    """A section's output: its symbolic tensor, and its (width, height) at the cfg's input size.

    Attributes:
        logits: The section, if it is the convolution before a head. The head layer takes the place
            of that convolution, so `tensor` is then the convolution's input.
        pooled: Whether `[avgpool]` came before.
    """

    tensor: Any
    size: tuple[int, int]
    logits: Section | None = None
    pooled: bool = False

    @property
    def channels(self) -> int:
        return int(self.tensor.shape[-1])


class _Graph:
    """Builds a cfg's layers in order. The method `_add_KIND` builds a section of that kind.

    Attributes:
        network: From images to the input of the convolution before each head.
        heads: Each head's section, and that input.
    """

    def __init__(self, sections: list[Section]) -> None:
        net, *self._sections = sections
        if (channels := net.get_integer("channels", 3)) not in (1, 3):
            raise net.make_error("is not supported: images are RGB or grey", "channels")
        raise_recursion_limit(2 * len(sections))  # a section becomes at most two layers in sequence
        self.input_size = net.get_integer("width"), net.get_integer("height")
        self.heads: list[tuple[Section, _Output]] = []
        self._outputs: list[_Output] = []
        self._convolutions, self._weights = 0, 0
        self._backbone_end = _find_backbone_end(self._sections)
        images = keras.Input((None, None, 3))
        maps = _Output(_scale_input(images, channels), self.input_size)
        for section in self._sections:
            if section.kind == "cost":
                self._outputs.append(maps)
                continue
            build: Callable[[Section, _Output], _Output] | None = getattr(
                self, f"_add_{section.kind}", None
            )
            if section.kind in HEADS:
                build = self._register_head
            elif build is None:
                raise section.make_error("is not supported")
            elif maps.logits and section.kind not in ("route", "avgpool"):
                raise section.make_error("cannot follow a head; route to an earlier layer first")
            maps = build(section, maps)
            self._outputs.append(maps)
            if section.kind not in HEADS:
                section.reject_unread_options()
        if not self.heads:
            raise self._sections[-1].make_error(
                "ends the file. End it with [region], [yolo] or [softmax]"
            )
        self.network = keras.Model(images, [maps.tensor for _, maps in self.heads], name="darknet")
        built = sum(isinstance(layer, ConvBlock) for layer in self.network.layers)
        if built + len(self.heads) != self._convolutions:
            raise net.make_error("has convolutions that lead to no head. Remove them")

    def _is_head_input(self) -> bool:
        kinds = [section.kind for section in self._sections[len(self._outputs) + 1 :][:2]]
        return kinds == ["avgpool", "softmax"] or (bool(kinds) and kinds[0] in HEADS)

    def _add_convolutional(self, section: Section, maps: _Output) -> _Output:
        filters, size, stride, groups = (
            section.get_integer(k, 1) for k in ("filters", "size", "stride", "groups")
        )
        padding = section.get_integer("padding", 0, minimum=0)
        padding = size // 2 if section.get_integer("pad", 0, minimum=0) else padding
        norm = bool(section.get_integer("batch_normalize", 0, minimum=0))
        activation = _get_activation(section, "logistic")
        number, self._convolutions = self._convolutions, self._convolutions + 1
        self._weights += filters * size**2 * maps.channels // groups
        if self._weights > MAX_WEIGHTS:
            raise section.make_error(f"takes the network past the limit of {MAX_WEIGHTS:,} weights")
        if self._is_head_input():
            # With new_coords Darknet applies the logistic here. The decoder always takes logits.
            new_coords = _has_new_coords(self._sections[len(self._outputs) + 1])
            needed = 1, 1, 1, 0, False, "sigmoid" if new_coords else "linear"
            if (size, stride, groups, padding, norm, activation) != needed:
                raise section.make_error(
                    f"feeds a head {'with' if new_coords else 'without'} new_coords=1, so it must "
                    f"be {'logistic' if new_coords else 'linear'} and 1 x 1, without batch norm"
                )
            return replace(maps, logits=section)
        if maps.channels % groups or filters % groups or maps.pooled:
            raise section.make_error(f"does not fit its {maps.channels} input channels", "groups")
        prefix = BACKBONE_PREFIX if len(self._outputs) < self._backbone_end else "conv_"
        block = ConvBlock(
            filters, size, stride, groups, padding, norm, activation, name=f"{prefix}{number}"
        )
        return _build_resized_output(section, block(maps.tensor), maps, 2 * padding - size, stride)

    def _add_maxpool(self, section: Section, maps: _Output) -> _Output:
        stride = section.get_integer("stride", 1)
        size = section.get_integer("size", stride)
        padding = section.get_integer("padding", size - 1, minimum=0)
        if padding == size - 1 and (stride == 1 or size == stride == 2):
            pooled = layers.MaxPooling2D(size, stride, "same")(maps.tensor)
        else:
            pooled = layers.MaxPooling2D(size, stride)(PoolPadding(padding)(maps.tensor))
        return _build_resized_output(section, pooled, maps, padding - size, stride)

    def _get_earlier_outputs(self, section: Section, key: str) -> list[_Output]:
        count = len(self._outputs)
        indices = [int(n) + count if n < 0 else int(n) for n in section.get_numbers(key)]
        if not all(0 <= i < count and not self._outputs[i].logits for i in indices):
            raise section.make_error("must name earlier layers, and no heads", key)
        return [self._outputs[index] for index in indices]

    def _add_route(self, section: Section, maps: _Output) -> _Output:
        inputs = self._get_earlier_outputs(section, "layers")
        groups, group = (
            section.get_integer("groups", 1),
            section.get_integer("group_id", 0, minimum=0),
        )
        if len({source.size for source in inputs}) > 1:
            raise section.make_error(
                "joins feature maps of different sizes. Make width and height multiples of 32"
            )
        if group >= groups or any(source.channels % groups for source in inputs):
            raise section.make_error("does not divide the channels", "groups")
        parts = [ChannelGroup(groups, group)(m.tensor) if groups > 1 else m.tensor for m in inputs]
        return _Output(layers.Concatenate()(parts) if len(parts) > 1 else parts[0], inputs[0].size)

    def _add_shortcut(self, section: Section, maps: _Output) -> _Output:
        others = self._get_earlier_outputs(section, "from")
        if any((other.size, other.channels) != (maps.size, maps.channels) for other in others):
            raise section.make_error(
                "adds feature maps of different shapes, which is not supported", "from"
            )
        total = layers.Add()([maps.tensor, *(other.tensor for other in others)])
        activation = _get_activation(section, "linear")
        if activation == "leaky":
            total = layers.LeakyReLU(LEAKY_SLOPE)(total)
        elif activation != "linear":
            total = layers.Activation(activation)(total)
        return replace(maps, tensor=total)

    def _add_upsample(self, section: Section, maps: _Output) -> _Output:
        stride = section.get_integer("stride", 2)
        size = maps.size[0] * stride, maps.size[1] * stride
        return _Output(layers.UpSampling2D(stride)(maps.tensor), size)

    def _add_reorg(self, section: Section, maps: _Output) -> _Output:
        if (
            section.get_integer("stride", 1) != 2
            or maps.channels % 4
            or any(s % 2 for s in maps.size)
        ):
            raise section.make_error(
                "needs stride=2, even sides and channels that 4 divides", "stride"
            )
        return _build_resized_output(section, Reorg()(maps.tensor), maps, -2, 2)

    def _add_dropout(self, section: Section, maps: _Output) -> _Output:
        rate = section.get_numbers("probability", ".5")[0]
        if not 0 <= rate < 1:
            raise section.make_error("must be from 0 to below 1", "probability")
        return replace(maps, tensor=layers.Dropout(rate)(maps.tensor))

    def _add_avgpool(self, section: Section, maps: _Output) -> _Output:
        return replace(maps, pooled=True)  # the classifier pools its features itself

    def _register_head(self, section: Section, maps: _Output) -> _Output:
        if not maps.logits or maps.pooled != (section.kind == "softmax"):
            pooling = " and [avgpool]" if section.kind == "softmax" else ""
            raise section.make_error(f"must follow a linear 1 x 1 convolution{pooling}")
        self.heads.append((section, maps))
        return maps


def raise_recursion_limit(layer_count: int) -> None:
    """Raise the recursion limit, as Keras recurses once for each layer to build a network."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), CALLER_FRAMES + layer_count))


def _build_grid(graph: _Graph, classes: int, custom_anchors: list[float] | None) -> Grid:
    scales = []
    for head, maps in graph.heads:
        scales.append(scale := read_scale(head, maps.size, graph.input_size, custom_anchors))
        count = len(scale.anchors)
        assert maps.logits
        if maps.logits.get_integer("filters", 1) != (needed := count * (BOX_OUTPUTS + classes)):
            problem = f"must be {needed}, for {count} anchors and {classes} classes"
            raise maps.logits.make_error(problem, "filters")
    return Grid(tuple(scales), coding="squared" if _has_new_coords(graph.heads[0][0]) else "log")


def _get_head_option(head: Section, key: str) -> object:
    return _has_new_coords(head) if key == "new_coords" else head.get_text(key)


def _has_new_coords(head: Section) -> bool:
    return head.kind == "yolo" and bool(head.get_integer("new_coords", 0, minimum=0))


def _scale_input(images: Any, channels: int) -> Any:
    """Scale to RGB or grey from 0 to 1, with layers that have no weights to train."""
    if channels == 3:
        return layers.Rescaling(1 / 255)(images)
    weighted = layers.Rescaling([weight / 255 for weight in LUMA])(images)
    return layers.Add()([ChannelGroup(3, colour)(weighted) for colour in range(3)])


def _get_activation(section: Section, default: str) -> str:
    name = section.get_text("activation", default).lower()
    name = {"logistic": "sigmoid", "swish": "silu"}.get(name, name)
    if name not in ACTIVATIONS:
        raise section.make_error("is not supported", "activation")
    return name


def _build_resized_output(
    section: Section, tensor: Any, maps: _Output, margin: int, stride: int
) -> _Output:
    width, height = ((side + margin) // stride + 1 for side in maps.size)
    if min(width, height) < 1:
        raise section.make_error("is larger than its input. Raise width and height")
    return _Output(tensor, (width, height))


def _find_backbone_end(sections: list[Section]) -> int:
    """The index at which the backbone ends, as in Darknet's published backbone files.

    That is the last shortcut, or else two convolutions before the deepest feature map branches.
    """
    kinds = [section.kind for section in sections]
    branch = min((kinds.index(kind) for kind in HEADS if kind in kinds), default=len(kinds))
    if "shortcut" in kinds[:branch]:
        return max(index for index, kind in enumerate(kinds[:branch]) if kind == "shortcut")
    if "softmax" in kinds:
        return branch
    strided = [
        i
        for i, s in enumerate(sections[:branch])
        if s.kind != "reorg" and s.options.get("stride", (0, "1"))[1] != "1"
    ]
    deepest = max(strided, default=0)
    return max(
        deepest, next((i for i in range(deepest, branch) if kinds[i] == "route"), branch) - 2
    )
