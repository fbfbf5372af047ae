"""Assembling a model's ONNX graph: its networks, its metadata and the decoding of `output0`."""

import tempfile
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError
from yolo9000.export.yolo_output import Decode, NetworkTensors, OutputLayout, build_standard_output
from yolo9000.inference.decoding import Decoder
from yolo9000.inference.engines import (
    CROP_INPUT,
    CROP_OUTPUTS,
    METADATA_KEY,
    STANDARD_OUTPUT,
    ClassWeights,
    Metadata,
)
from yolo9000.inference.engines.keras_engine import KerasEngine
from yolo9000.model import backend
from yolo9000.model.models import SpecModel
from yolo9000.optional import import_optional


def build_onnx_graph(model: SpecModel, spec: ModelSpec, any_layer: bool) -> Any:
    """`build_network_graph`, with any crop network beside it under its own input and outputs."""
    graph = build_network_graph(model, spec, any_layer)
    if graph and model.crop_network:
        graph.graph.MergeFrom(_build_crop_graph(model))
    return graph


def _build_crop_graph(model: SpecModel) -> Any:
    from yolo9000.export.onnx_layers import translate_crop_network

    return translate_crop_network(model.crop_network, CROP_INPUT, CROP_OUTPUTS)


def serialize_with_crop_network(graph: Any, model: SpecModel) -> bytes:
    if model.crop_network:
        graph = deepcopy(graph)
        graph.graph.MergeFrom(_build_crop_graph(model))
    return bytes(graph.SerializeToString())


def build_network_graph(
    model: SpecModel, spec: ModelSpec, any_layer: bool, layout: OutputLayout | None = None
) -> Any:
    """The network as an ONNX graph, with its metadata.

    Args:
        any_layer: Use Keras's exporter if the model has layers that `onnx_layers` cannot translate.
            Without this, such a model gives None.
        layout: If given, the graph has the standard form's input, at the spec's size.
    """
    onnx = import_optional("onnx")
    from yolo9000.export.onnx_builder import OPSET, FixedGraph, Graph
    from yolo9000.export.onnx_layers import UnsupportedLayerError, to_onnx

    size, standard = spec.input_size, layout is not None
    is_batched, fixed_size = bool(layout and layout.batch_size != 1), standard
    try:
        graph = to_onnx(model, FixedGraph(size, is_batched) if standard else Graph())
    except UnsupportedLayerError as error:
        if not any_layer:
            return None
        if is_batched:
            raise InputError(
                f"The layer {error} goes through Keras's ONNX exporter, which takes one image at "
                "a time. Leave out batch, or export a SavedModel."
            ) from None
        if backend.BACKEND == "tensorflow":
            import_optional("tf2onnx", "tensorflow")
        with tempfile.TemporaryDirectory() as directory:
            temporary_path, dtype = (
                Path(directory, "model.onnx"),
                "float32" if standard else "uint8",
            )
            backend.export_onnx(model, temporary_path, size, dtype, OPSET)
            graph, fixed_size = onnx.load(temporary_path), True
        graph = FixedGraph(size).wrap_graph(graph) if standard else graph
    outputs = tuple(output.name for output in graph.graph.output) if standard else ()
    metadata = Metadata(spec, KerasEngine(model).get_class_weights(), fixed_size, outputs)
    onnx.helper.set_model_props(graph, {METADATA_KEY: metadata.to_text()})
    return graph


def bind_decoder(spec: ModelSpec, weights: ClassWeights) -> Decode:
    return lambda pixels, outputs, options: Decoder(spec).decode(
        [pixels], [outputs], weights, options
    )[0][0]


def add_decoding(
    graph: Any,
    model: SpecModel,
    metadata: Metadata,
    shapes: list[tuple[int, ...]],
    layout: OutputLayout,
) -> None:
    """Append the decoding to a network's graph, so that `output0` is its only output."""
    from yolo9000.export.onnx_builder import INPUT, Graph

    builder, spec, outputs = Graph(graph), metadata.spec, metadata.network_outputs

    def add_crop_network(crops: str) -> Sequence[str]:
        builder.add("Identity", crops, name=CROP_INPUT)
        crop_graph = _build_crop_graph(model)
        crop_graph.ClearField("input")
        graph.graph.MergeFrom(crop_graph)
        return CROP_OUTPUTS

    network = NetworkTensors(builder.add, INPUT, outputs, shapes, add_crop_network)
    last = build_standard_output(spec, bind_decoder(spec, metadata.class_weights), network, layout)
    del graph.graph.output[:]
    if layout.batch_size:
        graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = layout.batch_size
    builder.add_output(STANDARD_OUTPUT, last, [layout.batch_size or "batch", *layout.image_shape])
    entries = {key: str(value) for key, value in layout.build_metadata(spec).items()}
    entries[METADATA_KEY] = metadata.to_text(builder.find_initializer_name)
    import_optional("onnx").helper.set_model_props(graph, entries)
