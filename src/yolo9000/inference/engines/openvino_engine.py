"""Running a graph on OpenVINO, with a cache of compiled graphs."""

import io
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from yolo9000.errors import InputError
from yolo9000.inference.engines import (
    CROP_INPUT,
    CROP_OUTPUTS,
    METADATA_KEY,
    FileEngine,
    Metadata,
    graph_cache,
)
from yolo9000.optional import import_optional

FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}
MAX_COMPILED_SIZES = 4  # the number of input sizes whose compiled graphs stay in memory

Shape = tuple[int, ...]
_Networks = tuple[Any, Any]
"""A graph's network and its crop network or None, each from uint8 images to its outputs."""


@cache
def get_openvino_core() -> Any:
    """The shared core. Freeing one leaves a dangling signal stack, on which Ctrl-C crashes."""
    return import_optional("openvino").Core()


def compile_graph(graph: Any, options: dict[str, str]) -> Any:
    try:
        return get_openvino_core().compile_model(graph, "CPU", options)
    except RuntimeError:
        _pad_four_channel_convolutions(graph)  # only if it must, as that costs a fifth of the speed
        # Signed int8 activations with a zero point have no kernels beside bfloat16 or float16.
        return get_openvino_core().compile_model(graph, "CPU", options | FLOAT32)


def _pad_four_channel_convolutions(graph: Any) -> None:
    """Give each 1 x 1 convolution of four channels four more, of zeros.

    On AVX2, OpenVINO fuses it with a following depthwise convolution if their maps outgrow the
    cache, and then has no kernel for four channels. With an 8 MB cache, that affects yolo-fastest
    at 416 px.
    """
    ops = import_optional("openvino").opset13
    for node in graph.get_ops():
        kernel = get_constant_kernel(node) if node.get_type_name() == "Convolution" else None
        if kernel is not None and kernel.shape[1:] == (4, 1, 1):
            for node_input in node.inputs():
                padded = ops.pad(node_input.get_source_output(), [0] * 4, [0, 4, 0, 0], "constant")
                node_input.replace_source_output(padded.output(0))


def infer(request: Any, images: np.ndarray) -> list[np.ndarray]:
    return list(request.infer(images, share_inputs=True).to_tuple())


def get_constant_kernel(node: Any) -> np.ndarray | None:
    """A convolution's or a matrix product's kernel, unless other nodes compute it, as in int8."""
    source = node.input_value(1).get_node()
    return source.data if source.get_type_name() == "Constant" else None


class OpenVinoEngine(FileEngine):
    """Compiles the graph for each input size. It uses bfloat16 by default if the processor can.

    Args:
        key: The graph's key in the cache, if it is there. Then the compiled graph is cached too.
        size: The (width, height) at which to cache it; by default the model's.
    """

    name = "openvino"

    def __init__(
        self,
        source: Path | bytes,
        precision: str | None,
        key: str | None = None,
        size: tuple[int, int] | None = None,
    ) -> None:
        options = FLOAT32 if precision == "float32" else {}
        entry = _CacheEntry(key, size, options) if key else None
        read: Callable[[], _Networks]
        if key and entry and entry.restore():
            self.metadata = Metadata.from_text(entry.text)
            read = cache(partial(_read_cached_graph, key))
        else:
            self.metadata, text, networks = _read_graph(source)
            read = lambda: networks  # noqa: E731
            if entry:
                entry.text = text
        width, height = size or self.metadata.spec.input_size
        # With "area", most images have another shape, and one graph for all is as fast.
        self._has_free_size = self.metadata.spec.resize == "area"
        entries = {(1, -1, -1, 3) if self._has_free_size else (1, height, width, 3): entry}
        self._get_request = lru_cache(MAX_COMPILED_SIZES)(
            lambda shape: _create_request(lambda: read()[0], options, shape, entries.get(shape))
        )
        crop_entry = _CacheEntry(key, CROP_INPUT, options) if key else None

        @cache
        def get_crop_request(shape: Shape) -> Any:
            if crop_entry:
                crop_entry.restore()
            return _create_request(lambda: read()[1], options, shape, crop_entry)

        self._get_crop_request, self._lock = get_crop_request, threading.Lock()

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        shape = (len(images), -1, -1, 3) if self._has_free_size else images.shape
        with self._lock:  # a request serves one caller at a time
            return infer(self._get_request(shape), images)

    def run_crop_network(self, crops: np.ndarray) -> list[np.ndarray]:
        with self._lock:
            return infer(self._get_crop_request((-1, *crops.shape[1:])), crops)


def _read_graph(source: Path | bytes) -> tuple[Metadata, str, _Networks]:
    """The metadata, the same as text, and the graph's networks."""
    graph = get_openvino_core().read_model(source)
    text = graph.get_rt_info(["framework", METADATA_KEY]).astype(str)
    tensors = cache(partial(_index_tensors, graph))
    metadata = Metadata.from_text(text, lambda name: tensors()[name].get_node().data)
    network, crop_network = graph, None
    if names := metadata.network_outputs:
        network = _take_uint8(_extract_subgraph(graph.input(0), [tensors()[n] for n in names]))
    elif metadata.has_crop_network:
        network = _extract_subgraph(graph.input(0), graph.outputs[: -len(CROP_OUTPUTS)])
    if metadata.has_crop_network:
        outputs = [tensors()[name] for name in CROP_OUTPUTS]
        crop_network = _take_uint8(_extract_subgraph(tensors()[CROP_INPUT], outputs))
    return metadata, text, (network, crop_network)


def _read_cached_graph(key: str) -> _Networks:
    if (path := graph_cache.find(key)) is None:
        raise InputError("The model's graph was removed from the cache. Load the model again.")
    return _read_graph(path)[2]


def _index_tensors(graph: Any) -> dict[str, Any]:
    outputs = (output for node in graph.get_ops() for output in node.outputs())
    return {name: output for output in outputs for name in output.get_names()}


def _extract_subgraph(source: Any, outputs: list[Any]) -> Any:
    """The part of a graph from one tensor to these. That tensor's consumers are detached."""
    openvino = import_optional("openvino")
    parameter = openvino.opset13.parameter(source.get_partial_shape(), source.get_element_type())
    for consumer in source.get_target_inputs():
        consumer.replace_source_output(parameter.output(0))
    sources = [o.get_node().input_value(0) if _is_result(o) else o for o in outputs]
    return openvino.Model(sources, [parameter])


def _take_uint8(graph: Any) -> Any:
    """Make a graph of (B, 3, H, W) floats take (B, H, W, 3) uint8, as a sparse graph does."""
    openvino = import_optional("openvino")
    steps = openvino.preprocess.PrePostProcessor(graph)
    steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    steps.input().model().set_layout(layout := openvino.Layout("NCHW"))
    steps.input().preprocess().convert_element_type(openvino.Type.f32).convert_layout(layout)
    steps.input().preprocess().scale(255.0)
    return steps.build()


def _is_result(output: Any) -> bool:
    return bool(output.get_node().get_type_name() == "Result")


class _CacheEntry:
    """A compiled graph in the cache, which opens in a third of the time that compiling takes.

    The file holds the compiled graph, `text`, and the graph's length.

    Attributes:
        text: The graph's metadata.
    """

    def __init__(self, key: str, variant: object, options: dict[str, str]) -> None:
        core, self._options = get_openvino_core(), options
        self.compiled: Any = None
        self.text = ""
        kinds = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        processor = [core.get_property("CPU", kind) for kind in kinds], cv2.getCPUFeaturesLine()
        version = import_optional("openvino").get_version()
        self._key = graph_cache.derive_cache_key(key, variant, options, version, processor)

    def restore(self) -> bool:
        if (content := graph_cache.read(self._key)) is None:
            return False
        end = int.from_bytes(content[-8:])
        tensor = import_optional("openvino").Tensor(content[:end], shared_memory=True)
        with suppress(RuntimeError):  # it may still reject what another machine compiled
            self.compiled = get_openvino_core().import_model(tensor, "CPU", self._options)
            self.text = content[end:-8].tobytes().decode()
            self._content = content  # the compiled graph reads its weights from this memory
        return self.compiled is not None

    def store(self, compiled: Any) -> None:
        with suppress(RuntimeError):  # a failure only slows later starts
            content = compiled.export_model()
            end = content.seek(0, io.SEEK_END)
            content.write(self.text.encode() + end.to_bytes(8))
            graph_cache.store(self._key, content.getbuffer(), graph_cache.COMPILED)


def _create_request(
    read: Callable[[], Any], options: dict[str, str], shape: Shape, entry: _CacheEntry | None
) -> Any:
    """An inference request for one input shape. The entry, if any, must outlive it."""
    if entry and entry.compiled is not None:
        return entry.compiled.create_infer_request()
    graph = read().clone()
    graph.reshape(list(shape))
    compiled = compile_graph(graph, options)
    if entry:
        entry.store(compiled)
    return compiled.create_infer_request()
