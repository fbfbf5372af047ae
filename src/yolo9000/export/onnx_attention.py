"""Translating the layers that work on (B, tokens, C) tokens to ONNX."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import layers

from yolo9000.export.onnx_builder import Graph
from yolo9000.model.attention import Attention, FlattenCells, LearnedTokens, SinePositions


def add_attention(
    graph: Graph, head_width: int, queries: str, keys: str, values: str, *biases: str
) -> str:
    """The queries must be scaled already."""
    add = graph.add
    queries, keys, values = (
        add("Transpose", add("Reshape", tokens, [0, 0, -1, head_width]), perm=order)
        for tokens, order in ((queries, [0, 2, 1, 3]), (keys, [0, 2, 3, 1]), (values, [0, 2, 1, 3]))
    )
    logits = add("MatMul", queries, keys)
    weights = add("Softmax", add("Add", logits, *biases) if biases else logits, axis=3)
    mixed = add("Transpose", add("MatMul", weights, values), perm=[0, 2, 1, 3])
    return add("Reshape", mixed, [0, 0, -1])


def add_gelu(graph: Graph, source: str) -> str:
    gate = graph.add("Add", graph.add("Erf", graph.add("Div", source, 2**0.5)), 1.0)
    return graph.add("Mul", graph.add("Mul", source, gate), 0.5)


def flatten_cells(graph: Graph, maps: str) -> str:
    return graph.add("Transpose", graph.add("Reshape", maps, [0, 0, -1]), perm=[0, 2, 1])


def _translate_attention(graph: Graph, layer: Attention, queries: str, *others: str) -> str:
    head_width = layer.output.shape[-1] // layer.head_count
    return add_attention(graph, head_width, graph.add("Mul", queries, head_width**-0.5), *others)


def repeat_for_batch(graph: Graph, table: np.ndarray, tokens: str) -> str:
    """(B, count, C) from a (count, C) table, without computing the batch size of `tokens`."""
    zeros = graph.add("Mul", graph.add("Slice", tokens, [0], [1], [1]), 0.0)
    return graph.add("Add", zeros, table[None])


def _translate_sine_positions(graph: Graph, layer: SinePositions, maps: str) -> Any:
    add, waves = graph.add, layer.compute_waves(layer.output.shape[-1])[:, None, :, None, None]
    angles = waves[2]
    for axis, shape in enumerate(([1, 1, -1, 1], [1, 1, 1, -1])):
        count = add("Cast", add("Shape", maps, start=axis + 2, end=axis + 3), to=1)
        indices = add("Range", 0.0, add("Reshape", count, np.empty(0, int)), 1.0)
        fractions = add("Reshape", add("Div", add("Add", indices, 1.0), count), shape)
        angles = add("Add", add("Mul", fractions, waves[axis]), angles)
    return add("Sin", angles)


def _translate_cropping(graph: Graph, layer: Any, tokens: str) -> str:
    start, end = layer.cropping
    return graph.add("Slice", tokens, [start], [-end or 2**31], [1])


TOKEN_TRANSLATIONS: dict[type, Callable[..., str]] = {
    Attention: _translate_attention,
    FlattenCells: lambda graph, layer, maps: flatten_cells(graph, maps),
    LearnedTokens: lambda graph, layer, x: repeat_for_batch(graph, layer.get_weights()[0], x),
    SinePositions: _translate_sine_positions,
    layers.Cropping1D: _translate_cropping,
}
