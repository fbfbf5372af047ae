"""Running a frozen network on many images at once, quantised in memory with OpenVINO alone."""

import platform
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from yolo9000.inference.engines.openvino_engine import (
    compile_graph,
    get_constant_kernel,
    get_openvino_core,
    infer,
)
from yolo9000.optional import import_optional

IS_X86 = platform.machine() in ("x86_64", "AMD64")  # the int8 rewrite is enabled only there
MAX_WEIGHT = 63  # with the full 127, sums of products saturate on processors without VNNI


class ThroughputEngine:
    """Runs a graph from (1, H, W, 3) uint8 to feature maps, for several threads at once.

    A transformer's dense layers run in int8. That makes DINOv2 1.5 times as fast as in float32 on
    AVX2, and 1.4 times as fast as in bfloat16. Its features keep a cosine similarity of 0.99.

    Args:
        content: The ONNX graph.
        examples: Inputs of that shape, on which the ranges of the activations are measured.
        threads: The number of threads that will call it.
    """

    def __init__(self, content: bytes, examples: Sequence[np.ndarray], threads: int) -> None:
        graph = get_openvino_core().read_model(content)
        graph.reshape(list(examples[0].shape))
        if IS_X86:
            _quantise_dense_layers(graph, examples)
        options = {"NUM_STREAMS": str(threads), "ENABLE_CPU_PINNING": "NO"}
        self._compiled = compile_graph(graph, options)
        self._per_thread = threading.local()

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        if not hasattr(self._per_thread, "request"):
            self._per_thread.request = self._compiled.create_infer_request()
        return infer(self._per_thread.request, images)


def _quantise_dense_layers(graph: Any, examples: Sequence[np.ndarray]) -> None:
    """Convert a transformer's dense layers to int8, in place. Convolutions stay as they are."""
    if not (layers := _find_dense_layers(graph)):
        return
    openvino, probe = import_optional("openvino"), graph.clone()
    reductions = openvino.opset13.reduce_min, openvino.opset13.reduce_max
    inputs = [node.input_value(0) for node, _ in _find_dense_layers(probe)]
    ranges = [reduction(tensor, [0, 1]) for tensor in inputs for reduction in reductions]
    measure = compile_graph(openvino.Model(ranges, probe.get_parameters()), {})
    measured = list(zip(*(measure(example).to_tuple() for example in examples), strict=True))
    for (node, kernel), lows, highs in zip(layers, measured[::2], measured[1::2], strict=True):
        replacement = _build_int8_matmul(
            node.input_value(0), kernel.T, np.min(lows, 0), np.max(highs, 0)
        )
        node.output(0).replace(replacement.output(0))


def _find_dense_layers(graph: Any) -> list[tuple[Any, np.ndarray]]:
    """The products of (B, tokens, C) with a constant kernel, and those kernels."""
    return [
        (node, kernel)
        for node in graph.get_ordered_ops()
        if node.get_type_name() == "MatMul"
        and (kernel := get_constant_kernel(node)) is not None
        and len(node.input_value(0).shape) == 3
    ]


def _build_int8_matmul(tokens: Any, kernel: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
    """The product of (B, tokens, C), with these (C,) ranges, and a (K, C) kernel.

    It is a 1 x 1 convolution, since on AVX2 OpenVINO's int8 MatMul is no quicker than float32.
    """
    ops = import_optional("openvino").opset13
    # SmoothQuant: a few channels are far larger than the rest, so the kernel takes half of that.
    balance = np.sqrt((np.maximum(high, -low) + 1e-5) / (abs(kernel).max(axis=0) + 1e-5))
    kernel, least = kernel * balance, (low / balance).min(initial=0)
    step = ((high / balance).max() - least) / 255
    least = np.floor(least / step) * step  # so that 0 is exact
    ends = [np.float32(least), np.float32(least + 255 * step)] * 2
    steps = abs(kernel).max(axis=1, keepdims=True) / MAX_WEIGHT + 1e-12
    whole = ops.constant(np.ascontiguousarray(np.rint(kernel / steps)[..., None, None], np.int8))
    weights = ops.multiply(ops.convert(whole, np.float32), steps[..., None, None])
    maps = ops.transpose(ops.unsqueeze(ops.multiply(tokens, 1 / balance), 1), [0, 3, 1, 2])
    maps = ops.convolution(
        ops.fake_quantize(maps, *ends, 256), weights, [1, 1], [0, 0], [0, 0], [1, 1]
    )
    return ops.squeeze(ops.transpose(maps, [0, 2, 3, 1]), 1)
