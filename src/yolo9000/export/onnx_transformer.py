"""Translating DINOv2's layers to ONNX. Tokens are (B, tokens, C), and maps are (B, C, H, W)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from yolo9000.export.onnx_attention import add_attention, add_gelu, flatten_cells, repeat_for_batch
from yolo9000.export.onnx_builder import Graph
from yolo9000.model.backbones import dinov2
from yolo9000.model.backbones.dinov2 import TransformerLayer, TunedBlocks, VisionTransformer
from yolo9000.model.backend import as_array


class _Blocks:
    """Adds a layer's blocks to a graph, with their norms and layer scales folded into kernels."""

    def __init__(self, graph: Graph, layer: TransformerLayer) -> None:
        self._graph, self.add = graph, graph.add
        self.add_attention = partial(add_attention, graph, dinov2.HEAD_WIDTH)
        self.parts = {name: as_array(weight.value) for name, weight in layer.parts.items()}
        self._width = len(self.parts["last_gamma"])

    def add_slice(self, tokens: str, start: int, end: int | None, axis: int) -> str:
        return self.add("Slice", tokens, [start], [end or 2**31], [axis])

    def add_layer_norm(self, tokens: str, gamma: np.ndarray, beta: np.ndarray) -> str:
        return self.add("LayerNormalization", tokens, gamma, beta, epsilon=dinov2.EPSILON)

    def add_dense(self, tokens: str, name: str, factors: Any = 1) -> str:
        kernel, bias, gamma = (self.parts[f"{name}_{part}"] for part in ("kernel", "bias", "gamma"))
        if (beta := self.parts.get(f"{name}_beta")) is None:
            factors = gamma
        else:
            tokens = self.add_layer_norm(tokens, np.ones(self._width), np.zeros(self._width))
            kernel, bias = kernel * gamma[:, None], bias + beta @ kernel
        return self.add("Add", self.add("MatMul", tokens, kernel * factors), bias * factors)

    def add_block(self, tokens: str, number: int, attend: Callable[[str, str, str], str]) -> str:
        add, width = self.add, self._width
        query_scale = np.repeat([dinov2.HEAD_WIDTH**-0.5, 1, 1], width)
        qkv = self.add_dense(tokens, f"qkv_{number}", query_scale)
        attended = attend(*(self.add_slice(qkv, n * width, (n + 1) * width, 2) for n in range(3)))
        tokens = add("Add", tokens, self.add_dense(attended, f"mix_{number}"))
        hidden = add_gelu(self._graph, self.add_dense(tokens, f"expand_{number}"))
        return add("Add", tokens, self.add_dense(hidden, f"reduce_{number}"))

    def as_maps(self, tokens: str, channels: int, sides: Any) -> str:
        shape = self.add("Concat", [-1], sides, [channels], axis=0)
        return self.add("Transpose", self.add("Reshape", tokens, shape), perm=[0, 3, 1, 2])


def translate_tuned_blocks(graph: Graph, layer: TunedBlocks, source: str) -> str:
    blocks = _Blocks(graph, layer)
    tokens = flatten_cells(graph, source)
    for number in range(layer.blocks):
        tokens = blocks.add_block(tokens, number, blocks.add_attention)
    sides = graph.add("Shape", source, start=2)
    return blocks.as_maps(blocks.add_dense(tokens, "last"), layer.channels, sides)


def translate_vision_transformer(graph: Graph, layer: VisionTransformer, source: str) -> list[str]:
    blocks, add, count, width = _Blocks(graph, layer), graph.add, layer.regions**2, layer.width
    parts, span = blocks.parts, blocks.add_slice
    patches = add(
        "Conv", source, parts["patch_kernel"].transpose(3, 2, 0, 1), strides=[layer.patch] * 2
    )
    sides = add("Shape", patches, start=2)

    def add_resampling_weights(axis: int) -> str:
        """(cells, 37) bicubic weights. OpenVINO takes seconds to resize a whole table."""
        identity = np.eye(dinov2.POSITIONS)[None, None]
        cells = add("Shape", patches, start=axis, end=axis + 1)
        sizes = add("Concat", [1, 1], cells, [dinov2.POSITIONS], axis=0)
        return add("Resize", identity, "", "", sizes, mode="cubic", cubic_coeff_a=dinov2.CUBIC)

    down, across = (
        add_resampling_weights(2),
        add("Transpose", add_resampling_weights(3), perm=[0, 1, 3, 2]),
    )

    def resize_table(table: np.ndarray) -> str:
        return add("MatMul", add("MatMul", down, table.transpose(2, 0, 1)[None]), across)

    def apply_attention(queries: str, keys: str, values: str) -> str:
        regional = blocks.add_attention(span(queries, 0, count, 1), keys, values, biases)
        plain = blocks.add_attention(
            *(span(tensor, count, None, 1) for tensor in (queries, keys, values))
        )
        return add("Concat", regional, plain, axis=1)

    def patch_maps(tokens: str, channels: int) -> str:
        return blocks.as_maps(span(tokens, count + 1, None, 1), channels, sides)

    placed = flatten_cells(graph, add("Add", patches, resize_table(parts["positions"])))
    class_tokens = np.tile(parts["class_token"].ravel(), (count + 1, 1))
    tokens = add("Concat", repeat_for_batch(graph, class_tokens, placed), placed, axis=1)
    windows = add("Reshape", resize_table(layer.windows()), [1, 1, count, -1])
    biases = add("Concat", layer.class_token_biases()[None, None], windows, axis=3)
    tapped, branched = [], []
    for number in range(layer.taps[-1]):
        tokens = blocks.add_block(tokens, number, apply_attention)
        if number + 1 in layer.taps:
            tapped.append(blocks.add_layer_norm(tokens, parts["last_gamma"], parts["last_beta"]))
        if number + 1 == layer.branch:
            branched.append(patch_maps(tokens, width))
    return [
        patch_maps(add("Concat", *tapped, axis=2), width * len(tapped)),
        blocks.as_maps(span(tapped[-1], 0, count, 1), width, [layer.regions] * 2),
        *branched,
    ]
