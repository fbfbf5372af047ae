"""Graphs of an export's decoding alone, and running a graph in float16 on any processor."""

from itertools import pairwise
from pathlib import Path

import cv2
import msgspec
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from yolo9000 import WordTree
from yolo9000.boxes import clip_boxes, from_centres
from yolo9000.data.class_means import ClassMeans
from yolo9000.data.format2_spec import _PROTOTYPES
from yolo9000.data.grid import Grid
from yolo9000.data.head_configs import Format2Prototypes
from yolo9000.data.images import Letterboxed
from yolo9000.data.spec import ModelSpec
from yolo9000.export import yolo_output
from yolo9000.inference.decoding import Decoder
from yolo9000.inference.onnx_graphs import bind_decoder
from yolo9000.optional import import_optional
from yolo9000.roi_heads.base import BatchContext

SMALLEST_NORMAL = np.finfo(np.float16).smallest_normal
FORMAT2_PROTOTYPES = msgspec.convert(_PROTOTYPES, Format2Prototypes)


def build_format2_base_spec(size):
    """A spec with all decoding steps of release 0.3.0's `base`, for a network with few channels."""
    tree = WordTree.load(Path(__file__).parents[1] / "format2" / "base.tree")
    coco = tuple(node for node in tree.get_child_indices(-1) if not tree.ids[node])[:30]
    coco = tuple(sorted({*coco, tree.index("person"), tree.index("dog")}))
    imagenet = tuple(map(tree.index, sorted(filter(None, tree.ids))))
    means = ClassMeans.create_empty(((1, 5),))  # boxes are fitted to these channels
    grid = Grid.anchor_free((16,))
    config = ModelSpec(tree, grid, size, head_nodes=coco, means=means).to_config()
    return ModelSpec.from_config(config | {"format_version": 2, "imagenet": imagenet}, 3)


def draw_outputs(shapes, rng):
    """Random outputs of a network: the raw boxes, and then the features."""
    outputs = [rng.standard_normal((1, *shape), np.float32) for shape in shapes]
    outputs[0] *= np.float32([1, 1, 0.3, 0.3, 1.5])
    return outputs


def save_decoding_graph(spec, outputs, rng):
    """Write m.onnx, which decodes these outputs. Returns its input and the library's candidates."""
    from yolo9000.export.onnx_builder import Graph

    shapes = [output.shape for output in outputs]
    weights, anchors = [], len(spec.grid.scales[0].anchors)
    for number, shape in enumerate(shapes[1:], 2):
        last = spec.head_outputs and number == len(shapes)
        count, spread = (1000, 10) if last else (len(spec.head_tree), 2)
        kernel = rng.standard_normal((count, anchors, shape[-1]), np.float32) * spread
        weights.append((kernel, rng.standard_normal((count, anchors), np.float32)))
    ends = np.cumsum([0, *(output.size for output in outputs)])
    graph = Graph()
    graph.model.graph.input.append(helper.make_tensor_value_info("images", 1, [1, int(ends[-1])]))
    parts = [graph.add("Slice", "images", [a], [b], [1]) for a, b in pairwise(ends)]
    layout = yolo_output.OutputLayout.from_spec(spec)
    network = yolo_output.NetworkTensors(graph.add, None, parts, shapes, None)
    last = yolo_output.build_standard_output(spec, bind_decoder(spec, weights), network, layout)
    graph.add_output("output0", last, layout.shape)
    onnx.save(graph.model, "m.onnx")
    blank = Letterboxed(np.zeros((*spec.input_size[::-1], 3), np.uint8), spec.input_size, "stretch")
    arrays = [batched[0] for batched in outputs]
    images = np.concatenate([output.ravel() for output in outputs])[None]
    return images, Decoder(spec).decode_candidates([blank], [arrays], weights, BatchContext(0.7))[0]


def run_opencv(path, images):
    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(images)
    return network.forward()


def run_onnxruntime(path, images):
    return (
        import_optional("onnxruntime")
        .InferenceSession(path)
        .run(["output0"], {"images": images})[0]
    )


def assert_contains_candidates(output, candidates, spec, tolerance=2e-4):
    """Each candidate is a column of the output, whose highest score is its label's."""
    rows, tree = output[0].T, spec.tree
    boxes = clip_boxes(from_centres(rows[:, :2], rows[:, 2:4]), spec.input_size)
    labels = tree.descend(candidates.probabilities, spec.tree_threshold)
    scores = (
        candidates.objectness
        * candidates.probabilities[np.arange(len(candidates)), tree.roots[labels]]
    )
    gaps = abs(candidates.boxes[:, None] - boxes).max(axis=2) / 100
    gaps += abs(scores[:, None] - rows[:, 4:].max(axis=1))
    assert len(candidates) > 3 and gaps.min(axis=1).max() < tolerance
    assert rows[gaps.argmin(axis=1), 4:].argmax(axis=1).tolist() == labels.tolist()
    return labels


def run_in_float16(path, images, flush_subnormals=False):
    """`output0`, with every constant and every operator's result rounded to float16.

    That is how GPUs and Arm processors run it. Some of them also flush subnormal numbers to zero.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph, nodes = model.graph, []
    floats = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    for constant in graph.initializer:
        if constant.data_type == TensorProto.FLOAT:
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(constant).astype(np.float16).astype(np.float32)
            values = np.where(flush_subnormals & (abs(values) < SMALLEST_NORMAL), 0, values)
            constant.CopyFrom(numpy_helper.from_array(values, constant.name))
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in floats:
            node.output[0] = f"{name}_exact"
            nodes += _make_rounding_nodes(name, flush_subnormals)
    rounded = helper.make_graph(nodes, "float16", graph.input, graph.output, graph.initializer)
    model.graph.CopyFrom(rounded)
    runtime = import_optional("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.InferenceSession(model.SerializeToString(), options)
    return session.run(["output0"], {"images": images})[0]


def _make_rounding_nodes(name, flush_subnormals):
    def make_node(kind, sources, suffix, **attributes):
        inputs = [f"{name}_{source}" for source in sources.split()]
        return helper.make_node(kind, inputs, [name + suffix], **attributes)

    limit = float(SMALLEST_NORMAL) if flush_subnormals else 0.0
    return [
        make_node("Cast", "exact", "_half", to=TensorProto.FLOAT16),
        make_node("Cast", "half", "_rounded", to=TensorProto.FLOAT),
        make_node("Abs", "rounded", "_magnitude"),
        make_node("Constant", "", "_limit", value_float=limit),
        make_node("Constant", "", "_zero", value_float=0.0),
        make_node("Less", "magnitude limit", "_is_subnormal"),
        make_node("Where", "is_subnormal zero rounded", ""),
    ]
