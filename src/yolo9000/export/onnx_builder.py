"""Building an ONNX graph node by node, for any input size or for a fixed one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET, IR_VERSION = 18, 8
INPUT = "images"
_MAX_SHAPE_VALUES = 16  # a larger constant cannot be a shape, so shape inference skips it


class Graph:
    """An ONNX graph under construction, for any batch and image size. Tensors are given by name.

    Args:
        model: An existing graph to add nodes to.
    """

    def __init__(self, model: onnx.ModelProto | None = None) -> None:
        self.model = model or helper.make_model(
            helper.make_graph([], "yolo9000", [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="yolo9000",
        )
        self._prefix = "decode_" if model else ""

    def add(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add an operator, and return its output's name. For TopK, that output is the indices.

        Inputs that are not names become constants.
        """
        graph = self.model.graph
        if kind == "Conv":  # optional in ONNX, but OpenCV 4.10 needs it
            attributes["kernel_shape"] = inputs[1].shape[2:]
        names = [
            source if isinstance(source, str) else self._add_constant(source) for source in inputs
        ]
        name = name or f"{self._prefix}{kind.lower()}_{len(graph.node)}"
        outputs = [f"{name}_values", name] if kind == "TopK" else [name]
        graph.node.append(helper.make_node(kind, names, outputs, name, **attributes))
        return name

    def add_transpose(self, source: str, order: list[int]) -> str:
        """Add a Transpose, unless it would undo the one that made `source`."""
        inverse = np.argsort(order).tolist()
        for node in self.model.graph.node[-1:]:
            is_source = node.op_type == "Transpose" and node.output[0] == source
            if is_source and list(node.attribute[0].ints) == inverse:
                return str(node.input[0])
        return self.add("Transpose", source, perm=order)

    def _add_constant(self, value: Any) -> str:
        constants = self.model.graph.initializer
        constants.append(_make_tensor(value, f"{self._prefix}constant_{len(constants)}"))
        return str(constants[-1].name)

    def find_initializer_name(self, constant: np.ndarray) -> str | None:
        """The name of a constant in the graph that has exactly these values, if there is one."""
        alike = (
            initializer
            for initializer in self.model.graph.initializer
            if (*initializer.dims,) == constant.shape
        )
        return next(
            (
                initializer.name
                for initializer in alike
                if initializer.raw_data == constant.tobytes()
            ),
            None,
        )

    def add_input(self) -> str:
        """Declare the (B, H, W, 3) uint8 input. Returns it as (B, 3, H, W) from 0 to 255."""
        shape = ["batch", "height", "width", 3]
        self.model.graph.input.append(_make_value_info(INPUT, shape, TensorProto.UINT8))
        floats = self.add("Cast", INPUT, to=TensorProto.FLOAT)
        return self.add("Transpose", floats, perm=[0, 3, 1, 2])

    def add_output(self, name: str, source: str, shape: Any) -> None:
        self.add("Identity", source, name=name)
        self.model.graph.output.append(_make_value_info(name, shape))


class FixedGraph(Graph):
    """A graph for images of a fixed (width, height), in which no shape is computed.

    OpenCV and most accelerators cannot run a graph that computes shapes. The input is (B, 3, H, W)
    floats from 0 to 1.

    Args:
        has_free_batch: Whether B can be any number. Otherwise it is 1.
        input_name: Another name makes it a part to merge into a graph. That name then starts all
            of its own.
    """

    def __init__(
        self, size: tuple[int, int], has_free_batch: bool = False, input_name: str = INPUT
    ) -> None:
        super().__init__()
        self._input_name, shape = input_name, [3, size[1], size[0]]
        self._types = {input_name: _make_value_info(input_name, [1, *shape]).type}
        self._prefix = "" if input_name == INPUT else f"{input_name}_"
        self._batch_size = f"{self._prefix}batch" if has_free_batch else 1
        self.model.graph.input.append(_make_value_info(input_name, [self._batch_size, *shape]))

    def add_input(self) -> str:
        """The input, scaled to the range from 0 to 255."""
        return self.add("Mul", self._input_name, [[[[255.0]]]])

    def add(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> Any:
        """An operator whose result is constant is evaluated now, and returned as an array."""
        if kind == "Shape" and isinstance(inputs[0], str):
            return np.array(
                self._get_shape(inputs[0])[attributes.get("start") : attributes.get("end")]
            )
        if not any(isinstance(source, str) and source for source in inputs):
            return _fold_constant(kind, inputs, attributes)
        if kind == "Reshape":  # OpenCV does not always read a 0 as "keep this dimension"
            sides = self._get_shape(inputs[0])
            target_shape = [side or sides[axis] for axis, side in enumerate(inputs[1])]
            first, *others = np.broadcast_to(0, sides).reshape(target_shape).shape
            inputs = inputs[0], [first if self._batch_size == 1 else -1, *others]
        elif kind == "Resize" and len(inputs) == 4 and self._batch_size != 1:
            inputs, attributes["axes"] = (*inputs[:3], inputs[3][2:]), [2, 3]
        graph, earlier = self.model.graph, len(self.model.graph.initializer)
        name = super().add(kind, *inputs, name=name, **attributes)
        node, constants = graph.node[-1], graph.initializer[earlier:]
        types = {
            input_name: self._types[input_name]
            for input_name in node.input
            if input_name in self._types
        }
        types |= {c.name: helper.make_tensor_type_proto(c.data_type, c.dims) for c in constants}
        small = {c.name: c for c in constants if np.prod(c.dims) <= _MAX_SHAPE_VALUES}
        schema = onnx.defs.get_schema(kind, OPSET)
        self._types |= onnx.shape_inference.infer_node_outputs(
            schema, node, types, small, None, list(self.model.opset_import)
        )
        return name

    def _get_shape(self, name: str) -> list[int]:
        return [side.dim_value for side in self._types[name].tensor_type.shape.dim]

    def add_output(self, name: str, source: str, shape: Any) -> None:
        super().add_output(name, source, [self._batch_size, *self._get_shape(source)[1:]])

    def wrap_graph(self, exported: onnx.ModelProto) -> onnx.ModelProto:
        """Put this input in front of a graph that takes (B, H, W, 3) floats from 0 to 255."""
        inner = exported.graph
        pixels = self.add("Transpose", self.add_input(), name="pixels", perm=[0, 2, 3, 1])
        for node in inner.node:
            node.input[:] = [
                pixels if input_name == inner.input[0].name else input_name
                for input_name in node.input
            ]
        for node in reversed(self.model.graph.node):
            inner.node.insert(0, node)
        inner.initializer.extend(self.model.graph.initializer)
        inner.input[0].CopyFrom(self.model.graph.input[0])
        return exported


def extract_subgraph(
    model: onnx.ModelProto, source: onnx.ValueInfoProto, outputs: Sequence[str]
) -> onnx.ModelProto:
    """The part of a model from one tensor to these, with its metadata.

    Unlike `onnx.utils.Extractor`, it needs no shapes, whose inference copies all the weights.
    """
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if source.name not in node.output and not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(node.input)
    part = Graph().model
    part.graph.node.extend(reversed(nodes))
    part.graph.initializer.extend(x for x in model.graph.initializer if x.name in needed)
    part.graph.input.append(source)
    part.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    part.metadata_props.extend(model.metadata_props)
    del part.opset_import[:]
    part.opset_import.extend(model.opset_import)
    return part


def _make_value_info(name: str, shape: Any, kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, shape)


def _to_onnx_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)


def _make_tensor(value: Any, name: str) -> TensorProto:
    return numpy_helper.from_array(_to_onnx_array(value), name)


def _fold_constant(kind: str, inputs: Any, attributes: dict[str, Any]) -> np.ndarray:
    from onnx.reference import ReferenceEvaluator

    names = ["" if isinstance(source, str) else f"input_{n}" for n, source in enumerate(inputs)]
    node = helper.make_node(kind, names, ["result"], **attributes)
    given = {
        name: _to_onnx_array(source) for name, source in zip(names, inputs, strict=True) if name
    }
    graph = helper.make_graph([node], kind, [], [_make_value_info("result", None)])
    return np.asarray(ReferenceEvaluator(graph, opsets={"": OPSET}).run(None, given)[0])
