"""Quantising an ONNX graph's weights and activations to int8, with NNCF."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from yolo9000.optional import import_optional

MAX_METRIC_DROP = 0.005  # of validation mAP or top-1 accuracy
# For each attempt, the first layer to quantise and the fraction of the layers up to which to go.
# The first and the last layers lose the most accuracy.
LAYER_RANGES = ((0, 1.0), (1, 1.0), (1, 0.7), (1, 0.4))


def quantise(
    graph: Any, inputs: Sequence[np.ndarray], float_metric: float, evaluate: Callable[[Any], float]
) -> tuple[Any, float]:
    """The quantised graph, and its validation metric.

    Each attempt leaves more layers in float32, until the metric drops by at most `MAX_METRIC_DROP`.

    Args:
        inputs: Values of the graph's input, on which the ranges of the activations are measured.
        evaluate: Gives the metric of a graph.
    """
    nncf, input_name = import_optional("nncf", "int8"), graph.graph.input[0].name
    layers, always_float = _find_quantisable_layers(graph.graph)
    body = [name for name in layers if not name.startswith("head_")]
    is_transformer = any(node.op_type == "LayerNormalization" for node in graph.graph.node)
    ranges = nncf.quantization.range_estimator.RangeEstimatorParametersSet
    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE,  # sums saturate on processors without VNNI
        activations_range_estimator_params=ranges.MINMAX,  # the mean range would clip rare objects
    )
    attempts = []
    for start, fraction in LAYER_RANGES:
        in_float = set(layers) - set(body[start : math.ceil(fraction * len(body))])
        with _suppress_logs(logging.getLogger("nncf")):
            quantised = nncf.quantize(
                graph,
                nncf.Dataset(inputs, lambda array: {input_name: array}),
                preset=nncf.QuantizationPreset.MIXED,
                # This applies SmoothQuant.
                model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
                subset_size=len(inputs),
                ignored_scope=nncf.IgnoredScope(names=sorted(in_float | always_float)),
                advanced_parameters=advanced,
            )
        _make_activations_unsigned(quantised.graph)
        attempts.append((quantised, metric := evaluate(quantised)))
        if metric >= float_metric - MAX_METRIC_DROP:
            break
    return max(attempts, key=lambda attempt: attempt[1])


def _make_activations_unsigned(graph: Any) -> None:
    """Shift the int8 activations that have a zero point to uint8, which holds the same values.

    Otherwise OpenVINO cannot compile the graph in bfloat16, its default with AMX, or in float16.
    """
    onnx = import_optional("onnx")
    constants = {initializer.name: initializer for initializer in graph.initializer}
    for name in {node.input[2] for node in graph.node if node.op_type == "QuantizeLinear"}:
        zero_point = onnx.numpy_helper.to_array(constants[name])
        if zero_point.dtype == np.int8 and zero_point.any():
            shifted = np.asarray(zero_point.astype(int) + 128, np.uint8)
            constants[name].CopyFrom(onnx.numpy_helper.from_array(shifted, name))
    del graph.value_info[:]  # it declares the earlier types


@contextmanager
def _suppress_logs(logger: logging.Logger) -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _find_quantisable_layers(graph: Any) -> tuple[list[str], set[str]]:
    """The convolutions and dense layers in order, and the other nodes that must stay in float32."""
    constants, nodes = {initializer.name for initializer in graph.initializer}, list(graph.node)
    layers = [n.name for n in nodes if n.op_type in ("Conv", "MatMul") and n.input[1] in constants]
    # After a quantised pooling, OpenVINO may run the next convolution in float32.
    always_float = {node.name for node in nodes if node.op_type == "MaxPool"}
    # OpenVINO cannot compile quantised attention, and the residual sums are too uneven for int8.
    if norms := [n for n, node in enumerate(nodes) if node.op_type == "LayerNormalization"]:
        always_float |= {node.name for node in nodes[norms[0] : norms[-1] + 1]} - set(layers)
    return layers, always_float
