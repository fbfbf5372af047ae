"""Translating a model's layers to ONNX, with batch norm folded.

Keras's own exporter fixes the input size, takes seconds, and needs a further package on each
backend. It is used only for backbones that have layers which `_TRANSLATIONS` lacks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import onnx
from keras import layers

from yolo9000.export import onnx_transformer
from yolo9000.export.onnx_attention import TOKEN_TRANSLATIONS, add_gelu
from yolo9000.export.onnx_builder import FixedGraph, Graph
from yolo9000.model.backbones.dinov2 import TunedBlocks, VisionTransformer
from yolo9000.model.backend import as_array
from yolo9000.model.head import BOX_OUTPUTS
from yolo9000.model.layers import LEAKY_SLOPE, ChannelGroup, ConvBlock, PoolPadding, Reorg
from yolo9000.model.models import ClassificationModel, DetectionModel, QueryModel, SpecModel

_PLAIN_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "elu": "Elu",
    "mish": "Mish",
    "hard_silu": "HardSwish",
}


class UnsupportedLayerError(Exception):
    """The network has a layer, or a layer's option, that only Keras can export."""


def to_onnx(model: SpecModel, graph: Graph) -> onnx.ModelProto:
    """Add a whole model to an empty graph. The graph's outputs are the model's, in their order.

    Inside the graph, feature maps are (B, C, H, W).
    """
    maps = _translate_functional(graph, model.network, graph.add_input())
    if isinstance(model, DetectionModel):
        _translate_detection_heads(graph, model, maps)
        _add_feature_map_outputs(graph, model.network, maps, len(model.heads))
        if model.edge_network:
            votes = _translate_functional(graph, model.edge_network, maps[0])
            _add_feature_map_outputs(graph, model.edge_network, votes, 0, "edges")
    elif isinstance(model, QueryModel):
        _add_token_outputs(graph, model.network, model.spec.output_names, maps)
    elif not isinstance(model, ClassificationModel):
        _add_feature_map_outputs(graph, model.network, maps, 0)
    else:
        pooled = graph.add("Flatten", graph.add("GlobalAveragePool", *maps))
        logits = graph.add("Gemm", pooled, *model.head.get_weights())
        graph.add_output("logits", logits, ["batch", len(model.spec.tree)])
    return graph.model


def translate_crop_network(network: keras.Model, input_name: str, outputs: Sequence[str]) -> Any:
    """A graph from (n, 3, side, side) floats between 0 and 1, to merge into its model's."""
    graph = FixedGraph(network.inputs[0].shape[1:3], True, input_name)
    tokens = _translate_functional(graph, network, graph.add_input())
    _add_token_outputs(graph, network, outputs, tokens)
    return graph.model.graph


def _add_token_outputs(
    graph: Graph, network: keras.Model, names: Sequence[str], tokens: list[str]
) -> None:
    for name, source, output in zip(names, tokens, network.outputs, strict=True):
        graph.add_output(name, source, ["batch", *output.shape[1:]])


def _add_feature_map_outputs(
    graph: Graph, network: keras.Model, maps: list[str], first: int, prefix: str = "features"
) -> None:
    """Make outputs of the feature maps from index `first` on, as (B, H, W, C)."""
    for number in range(first, len(maps)):
        channels = network.outputs[number].shape[-1]
        shape = ["batch", f"{prefix}_rows_{number}", f"{prefix}_columns_{number}", channels]
        moved = graph.add("Transpose", maps[number], perm=[0, 2, 3, 1])
        graph.add_output(f"{prefix}_{number}", moved, shape)


def _translate_detection_heads(graph: Graph, model: DetectionModel, maps: list[str]) -> None:
    def flatten_cells(source: str, width: int) -> str:
        return graph.add(
            "Reshape", graph.add("Transpose", source, perm=[0, 2, 3, 1]), [0, -1, width]
        )

    raws: list[str] = []
    for head, source in zip(model.heads, maps, strict=False):
        kernel, bias = as_array(head.box_kernel.value), as_array(head.box_bias.value)
        name = f"head_{len(raws)}"
        raws.append(
            flatten_cells(
                graph.add("Conv", source, kernel.T[..., None, None], bias, name=name), BOX_OUTPUTS
            )
        )
    graph.add_output("raw", graph.add("Concat", *raws, axis=1), ["batch", "anchors", BOX_OUTPUTS])
    for number, (head, source) in enumerate(zip(model.heads, maps, strict=False)):
        width = head.box_kernel.shape[0]
        graph.add_output(
            f"features_{number}", flatten_cells(source, width), ["batch", f"cells_{number}", width]
        )


def _translate_functional(graph: Graph, network: keras.Model, *sources: str) -> list[str]:
    """Translate a functional model, whose config gives the connections. Returns its outputs."""
    config, layers_by_name = network.get_config(), {layer.name: layer for layer in network.layers}
    made = {end[0]: [s] for end, s in zip(_as_list(config["input_layers"]), sources, strict=True)}

    def get_tensor_name(history: Any) -> str:
        return made[history[0]][history[2]]

    for entry in config["layers"]:
        if entry["class_name"] == "InputLayer":
            continue
        layer = layers_by_name.get(entry["name"])
        if layer is None or len(entry["inbound_nodes"]) != 1:
            raise UnsupportedLayerError(entry["name"])
        arguments = entry["inbound_nodes"][0]["args"][0]
        tensors = arguments if isinstance(arguments, list | tuple) else [arguments]
        inputs = [get_tensor_name(tensor["config"]["keras_history"]) for tensor in tensors]
        if isinstance(layer, keras.Function):
            made[layer.name] = _translate_functional(graph, layer, *inputs)
        elif isinstance(layer, VisionTransformer):
            made[layer.name] = onnx_transformer.translate_vision_transformer(graph, layer, *inputs)
        elif translate := _TRANSLATIONS.get(type(layer)):
            made[layer.name] = [translate(graph, layer, *inputs)]
        else:
            raise UnsupportedLayerError(layer.name)
    return list(map(get_tensor_name, _as_list(config["output_layers"])))


def _as_list(listed: list[Any]) -> list[Any]:
    """A config's inputs or outputs. Keras does not put a single one in a list."""
    return [listed] if isinstance(listed[0], str) else listed


def _require_options(layer: Any, **options: Any) -> None:
    """Reject a layer unless it has these options, the only ones that are translated."""
    if any(getattr(layer, name) != value for name, value in options.items()):
        raise UnsupportedLayerError(layer.name)


def _translate_activation(graph: Graph, source: str, name: str) -> str:
    if name == "linear":
        return source
    if name == "leaky":
        return graph.add("LeakyRelu", source, alpha=LEAKY_SLOPE)
    if name == "relu6":
        return graph.add("Clip", source, 0.0, 6.0)
    if name == "hard_sigmoid":
        return graph.add("HardSigmoid", source, alpha=1 / 6)
    if name == "gelu":
        return add_gelu(graph, source)
    if name == "silu":
        return graph.add("Mul", source, graph.add("Sigmoid", source))
    if name not in _PLAIN_ACTIVATIONS:
        raise UnsupportedLayerError(name)
    return graph.add(_PLAIN_ACTIVATIONS[name], source)


def _translate_conv_block(graph: Graph, block: ConvBlock, source: str) -> str:
    kernel, bias = block.folded()
    shape: Any = {"strides": [block.stride] * 2, "pads": [block.padding] * 4, "group": block.groups}
    maps = graph.add("Conv", source, kernel.transpose(3, 2, 0, 1), bias, **shape)
    return _translate_activation(graph, maps, block.activation)


def _translate_rescaling(graph: Graph, layer: Any, source: str) -> str:
    scale, offset = (np.reshape(x, (-1, 1, 1)).astype(float) for x in (layer.scale, layer.offset))
    scaled = graph.add("Mul", source, scale)
    return graph.add("Add", scaled, offset) if offset.any() else scaled


def _translate_max_pooling(graph: Graph, layer: Any, source: str) -> str:
    padding = "SAME_UPPER" if layer.padding == "same" else "VALID"
    shape = {"kernel_shape": layer.pool_size, "strides": layer.strides, "auto_pad": padding}
    return graph.add("MaxPool", source, **shape)


def _add_padding(graph: Graph, source: str, sides: Any, value: float) -> str:
    rows, columns = sides
    return graph.add("Pad", source, [0, 0, rows[0], columns[0], 0, 0, rows[1], columns[1]], value)


def _pool_padding(graph: Graph, layer: PoolPadding, source: str) -> str:
    sides = layer.total // 2, layer.total - layer.total // 2
    return _add_padding(graph, source, (sides, sides), -1e4)  # -inf would spoil int8's ranges


def _translate_global_mean(graph: Graph, layer: Any, source: str) -> str:
    _require_options(layer, keepdims=True)
    return graph.add("GlobalAveragePool", source)


def _translate_upsampling(graph: Graph, layer: Any, source: str) -> str:
    _require_options(layer, interpolation="nearest")
    rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.add("Resize", source, "", [1.0, 1.0, *layer.size], mode="nearest", **rule)


def _translate_resizing(graph: Graph, layer: Any, source: str) -> str:
    _require_options(layer, interpolation="bilinear", antialias=False)
    _require_options(layer, crop_to_aspect_ratio=False, pad_to_aspect_ratio=False)
    sizes = graph.add(
        "Concat", graph.add("Shape", source, end=2), [layer.height, layer.width], axis=0
    )
    rule = {"coordinate_transformation_mode": "half_pixel"}  # the default, but not OpenCV's
    return graph.add("Resize", source, "", "", sizes, mode="linear", **rule)


def _translate_channel_group(graph: Graph, layer: ChannelGroup, source: str) -> str:
    width = layer.output.shape[-1]
    return graph.add("Slice", source, [layer.index * width], [(layer.index + 1) * width], [1])


def _translate_reorg(graph: Graph, layer: Reorg, source: str) -> str:
    """Reorg is SpaceToDepth on the same buffer, reshaped to C / 4 channels of twice the size."""
    shape = graph.add("Shape", source)
    wide = graph.add("Div", graph.add("Mul", shape, [1, 1, 2, 2]), [1, 4, 1, 1])
    deep = graph.add("Div", graph.add("Mul", shape, [1, 4, 1, 1]), [1, 1, 2, 2])
    stacked = graph.add("SpaceToDepth", graph.add("Reshape", source, wide), blocksize=2)
    return graph.add("Reshape", stacked, deep)


def _translate_concatenation(graph: Graph, layer: Any, *sources: str) -> str:
    if (rank := len(layer.output.shape)) != 4:
        return graph.add("Concat", *sources, axis=layer.axis % rank)
    _require_options(layer, axis=-1)
    return graph.add("Concat", *sources, axis=1)


def _translate_merge(kind: str, graph: Graph, layer: Any, first: str, *others: str) -> str:
    for other in others:
        first = graph.add(kind, first, other)
    return first


def _translate_relu(graph: Graph, layer: Any, source: str) -> str:
    _require_options(layer, max_value=None, negative_slope=0, threshold=0)
    return graph.add("Relu", source)


def _translate_on_last_axis(
    translate: Callable[[Graph, Any, str], str], graph: Graph, layer: Any, source: str
) -> str:
    """Feature maps have their channels first in the graph, so they are transposed around it."""
    if len(layer.output.shape) != 4:
        return translate(graph, layer, source)
    outputs = translate(graph, layer, graph.add_transpose(source, [0, 2, 3, 1]))
    return graph.add_transpose(outputs, [0, 3, 1, 2])


def _translate_dense(graph: Graph, layer: Any, source: str) -> str:
    _require_options(layer, use_bias=True)
    kernel, bias = layer.get_weights()
    outputs = graph.add("Add", graph.add("MatMul", source, kernel), bias)
    return _translate_activation(graph, outputs, layer.activation.__name__)


def _translate_layer_norm(graph: Graph, layer: Any, source: str) -> str:
    _require_options(layer, axis=[len(layer.output.shape) - 1], center=True, scale=True)
    return graph.add("LayerNormalization", source, *layer.get_weights(), epsilon=layer.epsilon)


_TRANSLATIONS: dict[type, Callable[..., str]] = {
    **TOKEN_TRANSLATIONS,
    layers.Dense: partial(_translate_on_last_axis, _translate_dense),
    layers.LayerNormalization: partial(_translate_on_last_axis, _translate_layer_norm),
    ConvBlock: _translate_conv_block,
    ChannelGroup: _translate_channel_group,
    PoolPadding: _pool_padding,
    Reorg: _translate_reorg,
    TunedBlocks: onnx_transformer.translate_tuned_blocks,
    layers.Activation: lambda graph, layer, x: _translate_activation(
        graph, x, layer.activation.__name__
    ),
    layers.Add: partial(_translate_merge, "Add"),
    layers.Concatenate: _translate_concatenation,
    layers.Dropout: lambda graph, layer, x: x,
    layers.GlobalAveragePooling2D: _translate_global_mean,
    layers.Identity: lambda graph, layer, x: x,
    layers.LeakyReLU: lambda graph, layer, x: graph.add("LeakyRelu", x, alpha=layer.negative_slope),
    layers.MaxPooling2D: _translate_max_pooling,
    layers.Multiply: partial(_translate_merge, "Mul"),
    layers.ReLU: _translate_relu,
    layers.Rescaling: _translate_rescaling,
    layers.Resizing: _translate_resizing,
    layers.UpSampling2D: _translate_upsampling,
    layers.ZeroPadding2D: lambda graph, layer, x: _add_padding(graph, x, layer.padding, 0.0),
}
