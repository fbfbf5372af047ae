"""Transfer learning: starting a model from trained weights, and freezing its layers.

The weights come from another model, from Darknet's published files, or from the necks and heads
that ship in this package, which were trained on COCO.
"""

from pathlib import Path
from typing import Any

import keras
import numpy as np

from yolo9000.data.grid import Grid
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError, format_list
from yolo9000.model.darknet import WeightsFile, sort_in_file_order
from yolo9000.model.layers import ConvBlock
from yolo9000.model.models import (
    NECK_MODEL,
    ClassificationModel,
    DetectionModel,
    SpecModel,
    copy_weights,
    iterate_layers,
)
from yolo9000.model.networks import BACKBONE_PREFIX
from yolo9000.presets import MIN_INPUT_SIDE, PRESETS, SHIPPED_WEIGHTS
from yolo9000.wordtree import WordTree


def transfer_weights(source: SpecModel, target: SpecModel) -> list[str]:
    """Copy the layers that have the same name and shapes, and the parts of the heads that fit."""
    held = source.pretrained_layers
    old = {x.name: x for x in source.network.layers if held is None or x.name in held}
    loaded, new = [], []
    for layer in target.network.layers:
        if (
            layer.weights
            and layer.name in old
            and _get_weight_shapes(old[layer.name]) == _get_weight_shapes(layer)
        ):
            copy_weights(old[layer.name], layer)
            loaded.append(layer.name)
        elif layer.weights:
            new.append(layer.name)
    if not loaded:
        raise InputError("No layer of --weights fits this network. Leave out --model and --width.")
    lines = [f"Loaded {len(loaded)} layers" + (f"; new: {format_list(new, 6)}." if new else ".")]
    if new or held or type(source) is not type(target) or source.spec.grid != target.spec.grid:
        return [*lines, "The last layer is new."]
    return [*lines, transfer_heads(source, target)]


def transfer_heads(source: SpecModel, target: SpecModel) -> str:
    """Copy the box outputs, and the classes that both models have."""
    tree = target.spec.head_tree
    rows, old_rows = match_labels(tree, source.spec.head_tree)
    if isinstance(target, DetectionModel):
        for head, old_head in zip(target.heads, source.heads, strict=True):
            head.box_kernel.assign(old_head.box_kernel)
            head.box_bias.assign(old_head.box_bias)
            _copy_rows(head.class_kernel, old_head.class_kernel, rows, old_rows, axis=0)
            _copy_rows(head.class_bias, old_head.class_bias, rows, old_rows, axis=0)
        # Any further heads of the source are its discriminant's, which is fitted again.
        for head, old_head in zip(target.mean_heads, source.mean_heads, strict=False):
            _copy_rows(head.class_kernel, old_head.class_kernel, rows, old_rows, axis=0)
        if target.edge_network and source.edge_network:
            copy_weights(source.edge_network, target.edge_network)
    elif isinstance(target, ClassificationModel):
        for weight, old_weight in zip(target.head.weights, source.head.weights, strict=True):
            _copy_rows(weight, old_weight, rows, old_rows, axis=-1)
    kept = [tree.labels[row] for row in rows]
    added = sorted(set(tree.labels) - set(kept))
    return f"Classes kept: {format_list(kept) or 'none'}. New: {format_list(added) or 'none'}."


def match_labels(tree: WordTree, old: WordTree) -> tuple[list[int], list[int]]:
    """The nodes that both trees have, by id, name or alias, as indices into each."""
    row_map = {}
    for row, (node, by_label) in enumerate(zip(tree.nodes, old.find_all(tree.labels), strict=True)):
        ways = old.find(node.id) if node.id else None, by_label, *map(old.find, node.aliases)
        if matches := [match for match in ways if match is not None]:
            row_map[row] = matches[0]
    return list(row_map), list(row_map.values())


def load_darknet_weights(path: Path, target: SpecModel) -> list[str]:
    """Load published Darknet-19, YOLOv2 or YOLO9000 weights into a preset, without their cfg.

    Like the other functions that load weights, it returns lines that tell the user what it loaded.
    """
    file, blocks = WeightsFile.open(path), sort_in_file_order(target.network, [])
    backbone = [block for block in blocks if block.name.startswith(BACKBONE_PREFIX)]
    for taken in (blocks, backbone):
        needed = sum(block.count_params() for block in taken)
        # What is left over must be a last convolution: a kernel and a bias for each output.
        if file.floats >= needed and (file.floats - needed) % (taken[-1].filters + 1) == 0:
            file.read_into(taken)
            return [
                f"Loaded {len(taken)} layers; the other {len(blocks) - len(taken) + 1} are new."
            ]
    raise InputError(
        f"{path} holds {file.floats:,} floats, which do not fit the {needed:,} of this Darknet-19 "
        "and a last layer. Give its cfg file as --model."
    )


def load_bundled_weights(preset: str, target: SpecModel) -> list[str]:
    """Load a preset's shipped neck, and the parts of its heads that fit."""
    if tuple(scale.stride for scale in target.spec.grid.scales) != PRESETS[preset].strides:
        return ["Loaded the backbone; the layers above it are new."]
    source = load_neck(preset, target.network)
    fits = target.spec.grid == source.spec.grid
    heads = transfer_heads(source, target) if fits else "The last layer is new."
    return [f"Loaded the backbone, and a neck that was trained on COCO. {heads}"]


def freeze_layers(model: SpecModel, trained: str) -> None:
    """Freeze the layers that are not `trained`: "all", the neck and "head", or the "last"."""
    for layer in model.network.layers:
        if trained == "last" or (trained == "head" and layer.name.startswith(BACKBONE_PREFIX)):
            layer.trainable = False
    if trained == "last":
        model.network.trainable = False


def freeze_batch_norm(model: SpecModel) -> None:
    """Freeze the backbone's batch norm statistics, which a neck trained on its features needs."""
    for layer in iterate_layers(model.extract_backbone().network):
        if isinstance(layer, ConvBlock):
            layer.fixed_statistics = True
        elif isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False


def load_neck(preset: str, network: keras.Model) -> DetectionModel:
    """Load a preset's shipped neck into its network. Returns that neck with its COCO heads.

    scripts/pretrain_heads.py writes the file.
    """
    with np.load(SHIPPED_WEIGHTS / f"{preset}.npz") as file:
        tree = WordTree.flat(file["classes"].tolist())
        grid = Grid.anchor_free(PRESETS[preset].strides)
        top = DetectionModel(
            network.get_layer(NECK_MODEL), ModelSpec(tree, grid, (MIN_INPUT_SIDE,) * 2)
        )
        top.set_weights([file[str(n)].astype(np.float32) for n in range(len(top.weights))])
    return top


def _get_weight_shapes(layer: Any) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in layer.weights]


def _copy_rows(weight: Any, old: Any, rows: list[int], old_rows: list[int], axis: int) -> None:
    values, known = weight.numpy(), np.moveaxis(old.numpy(), axis, 0)
    by_class = np.moveaxis(values, axis, 0)
    if rows:
        # New classes start at the mean of the old ones. Zeros could outscore all of those.
        by_class[:] = known.mean(axis=0)
        by_class[rows] = known[old_rows]
    weight.assign(values)
