"""Loading and saving Darknet models.

A `.weights` file has a header, and then the floats of each convolution in the order of its cfg.
`cfg.py` parses that cfg, and `graph.py` builds its model.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from yolo9000.data.images import is_image
from yolo9000.errors import InputError
from yolo9000.file_types import describe_file, make_model_type_error
from yolo9000.files import PathLike, read_text, write_atomically
from yolo9000.model.darknet.graph import build_darknet
from yolo9000.model.head import BOX_OUTPUTS, DetectionHead
from yolo9000.model.layers import ConvBlock
from yolo9000.model.models import DetectionModel, SpecModel

FLOAT = np.dtype("<f4")
# A header's version shows which Darknet trained the weights, and so how they must be run.
LETTERBOXING_VERSION = (0, 2, 0)  # the original Darknet since mid-2017; the others stretch images
ALEXEYAB_VERSION = (0, 2, 5)  # this fork's batch norm has the epsilon of `ConvBlock`
ORIGINAL_EPSILON = 1e-6  # that of earlier versions, and of OpenCV


def load_darknet(
    path: Path,
    cfg: PathLike | None = None,
    names: PathLike | None = None,
    anchors: PathLike | None = None,
    class_map: PathLike | None = None,
    backbone: bool = False,
) -> SpecModel:
    """Load a `.weights` file. `yolo9000.load` describes the arguments.

    With `backbone`, the file may hold only the first layers, which `pretrained_layers` then names.
    """
    file = WeightsFile.open(path)
    cfg = cfg or find_cfg_file(path)
    if cfg is None:
        raise InputError(
            f"{path} needs its cfg file. Put {path.stem}.cfg beside it, or give --cfg."
        )
    model = build_darknet(Path(cfg), path, names, anchors, class_map)
    convolutions = _list_convolutions(model)
    held = file.count_stored_layers(convolutions)
    if held is None or (held < len(convolutions) and not backbone):
        needed = sum(layer.count_params() for layer in convolutions)
        hint = "Give the cfg it was trained with, or get the file again."
        if held:
            hint = (
                f"It has just the first {held} convolutions; start from it with `train --weights`."
            )
        raise InputError(f"{path} holds {file.floats:,} floats, but {cfg} needs {needed:,}. {hint}")
    file.read_into(convolutions[:held])
    if held < len(convolutions):
        model.pretrained_layers = frozenset(layer.name for layer in convolutions[:held])
        return model
    letterbox = model.spec.resize == "letterbox" or file.version == LETTERBOXING_VERSION
    model.spec = replace(
        model.spec,
        resize="letterbox" if letterbox else "stretch",
        darknet={"header": file.header.hex(), "cfg": read_text(Path(cfg))},
    )
    return model


def save_darknet(model: SpecModel, path: Path) -> None:
    """Write a model that came from Darknet as `.weights`, and its cfg unless that file exists."""
    if not model.spec.darknet:
        raise InputError(f"Only a model loaded from Darknet's files can be written as {path.name}.")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(bytes.fromhex(model.spec.darknet["header"]))
        for layer in _list_convolutions(model):
            for array in _to_file_arrays(layer):
                np.ascontiguousarray(array, FLOAT).tofile(file)
    if not path.with_suffix(".cfg").exists():
        path.with_suffix(".cfg").write_text(model.spec.darknet["cfg"], encoding="utf-8")


def find_cfg_file(weights: Path) -> Path | None:
    """The cfg of `yolov3.weights`, `yolov3_final.weights`, `yolov3_900.weights` or `x.conv.23`."""
    stems = weights.stem, re.sub(r"(_(final|last|best|\d+))?(\.conv\.\d+|\.\w+)$", "", weights.name)
    return next(filter(Path.is_file, (weights.with_name(f"{stem}.cfg") for stem in stems)), None)


@dataclass(frozen=True)
class WeightsFile:
    """A `.weights` file's header, and the number of floats that follow it."""

    path: Path
    header: bytes
    floats: float  # a fraction if the file ends in the middle of a number

    @classmethod
    def open(cls, path: Path) -> "WeightsFile":
        # Darknet's weights may have any suffix, so every other type of file arrives here too.
        if description := "an image" if is_image(path) else describe_file(path):
            raise make_model_type_error(path, description)
        with path.open("rb") as file:
            start = file.read(20)
        major, minor, _ = struct.unpack("<3I", start[:12].ljust(12, b"\xff"))
        # Since version 0.2 the count of images seen has 64 bits.
        header = start[: 20 if 10 * major + minor >= 2 and max(major, minor) < 1000 else 16]
        floats, remainder = divmod(path.stat().st_size - len(header), FLOAT.itemsize)
        if len(start) < 20 or max(major, minor) > 2000:
            raise make_model_type_error(path, "of an unknown type, or incomplete")
        return cls(path, header, floats + remainder / FLOAT.itemsize if remainder else floats)

    @property
    def version(self) -> tuple[int, ...]:
        return struct.unpack("<3I", self.header[:12])

    def read_into(self, convolutions: list[Any]) -> None:
        with self.path.open("rb") as file:
            file.seek(len(self.header))
            for layer in convolutions:
                _read_layer(file, layer)
                if isinstance(layer, ConvBlock) and self.version < ALEXEYAB_VERSION:
                    layer.epsilon = ORIGINAL_EPSILON

    def count_stored_layers(self, convolutions: list[Any]) -> int | None:
        """How many of these convolutions the file holds, if it ends exactly after one."""
        totals = list(accumulate(layer.count_params() for layer in convolutions))
        return totals.index(self.floats) + 1 if self.floats in totals else None


def sort_in_file_order(network: Any, heads: list[Any]) -> list[Any]:
    """The convolutions in the cfg's order. A block's name has its number; heads fill the gaps."""
    blocks = [layer for layer in network.layers if isinstance(layer, ConvBlock)]
    numbered, rest = {int(block.name.rpartition("_")[2]): block for block in blocks}, iter(heads)
    return [numbered[n] if n in numbered else next(rest) for n in range(len(blocks) + len(heads))]


def _list_convolutions(model: SpecModel) -> list[Any]:
    heads = model.heads if isinstance(model, DetectionModel) else [model.head]
    return sort_in_file_order(model.network, list(heads))


def _list_filter_vectors(block: ConvBlock) -> list[Any]:
    """A block's per-filter weights in the file's order, which starts with the bias."""
    norm = [block.gamma, block.moving_mean, block.moving_variance] if block.norm else []
    return [block.beta, *norm]


def _read_layer(file: BinaryIO, layer: Any) -> None:
    def read_floats(*shape: int) -> np.ndarray:
        return np.fromfile(file, FLOAT, int(np.prod(shape))).reshape(shape)

    if isinstance(layer, ConvBlock):
        for vector in _list_filter_vectors(layer):
            vector.assign(read_floats(layer.filters))
        rows, columns, inputs, filters = layer.kernel.shape
        layer.kernel.assign(read_floats(filters, inputs, rows, columns).transpose(2, 3, 1, 0))
    elif isinstance(layer, DetectionHead):
        outputs, channels = (layer.anchors, BOX_OUTPUTS + layer.classes), layer.box_kernel.shape[0]
        bias, kernel = read_floats(*outputs), read_floats(*outputs, channels)
        layer.box_bias.assign(bias[:, :BOX_OUTPUTS].ravel())
        layer.box_kernel.assign(kernel[:, :BOX_OUTPUTS].reshape(-1, channels).T)
        layer.class_bias.assign(bias[:, BOX_OUTPUTS:].T)
        layer.class_kernel.assign(kernel[:, BOX_OUTPUTS:].transpose(1, 0, 2))
    else:
        layer.bias.assign(read_floats(layer.units))
        layer.kernel.assign(read_floats(layer.units, layer.kernel.shape[0]).T)


def _to_file_arrays(layer: Any) -> Iterator[np.ndarray]:
    """A layer's weights in the file's order and layout: the inverse of `_read_layer`."""
    if isinstance(layer, ConvBlock):
        yield from (vector.numpy() for vector in _list_filter_vectors(layer))
        yield layer.kernel.numpy().transpose(3, 2, 0, 1)
    elif isinstance(layer, DetectionHead):
        boxes = (layer.anchors, BOX_OUTPUTS)
        yield np.hstack([layer.box_bias.numpy().reshape(boxes), layer.class_bias.numpy().T])
        box_kernel = layer.box_kernel.numpy().T.reshape(*boxes, -1)
        yield np.hstack([box_kernel, layer.class_kernel.numpy().transpose(1, 0, 2)])
    else:
        yield layer.bias.numpy()
        yield layer.kernel.numpy().T
