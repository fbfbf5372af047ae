"""The engines for ONNX Runtime, SavedModel and LiteRT, and `open_engine`, which opens any graph.

A standard export ends in `output0`, which has no tree paths and classifies far more boxes than
`detect` needs. So the engines run such a graph only up to the network's own outputs.
"""

import json
import threading
import warnings
import zipfile
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import cv2
import numpy as np

from yolo9000.errors import InputError
from yolo9000.files import read_text
from yolo9000.inference.engines import (
    CROP_INPUT,
    CROP_OUTPUTS,
    LITERT_METADATA,
    METADATA_KEY,
    NETWORK_SIGNATURE,
    SAVED_MODEL_METADATA,
    STANDARD_OUTPUT,
    FileEngine,
    Metadata,
    to_nchw_float,
)
from yolo9000.inference.engines.openvino_engine import (
    FLOAT32,
    OpenVinoEngine,
    compile_graph,
    get_openvino_core,
)
from yolo9000.optional import import_optional


class OnnxRuntimeEngine(FileEngine):
    name = "onnxruntime"

    def __init__(self, source: Path | bytes, precision: str | None) -> None:
        content = source.read_bytes() if isinstance(source, Path) else source
        constant, self._crop_session = None, None
        # Other graphs load without the onnx package.
        if any(name.encode() in content for name in (STANDARD_OUTPUT, CROP_OUTPUTS[0])):
            source, crop_graph, constant = _split_graph(content)
            self._crop_session = crop_graph and _create_session(crop_graph)
        del content
        self._session = _create_session(source)
        self._input = self._session.get_inputs()[0].name
        text = self._session.get_modelmeta().custom_metadata_map[METADATA_KEY]
        self.metadata = Metadata.from_text(text, constant)

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        images = to_nchw_float(images) if self.metadata.network_outputs else images
        return list(self._session.run(None, {self._input: images}))

    def run_crop_network(self, crops: np.ndarray) -> list[np.ndarray]:
        assert self._crop_session
        return list(self._crop_session.run(None, {CROP_INPUT: to_nchw_float(crops)}))


def _create_session(source: Path | bytes) -> Any:
    runtime = import_optional("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    # Spinning threads would take the cores from the decoding of images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(source, options, ["CPUExecutionProvider"])


def _split_graph(content: bytes) -> tuple[bytes, bytes | None, Callable[[str], np.ndarray]]:
    """An ONNX graph's network, its crop network if any, and a function that reads its constants."""
    onnx = import_optional("onnx", "onnx")
    from yolo9000.export.onnx_builder import extract_subgraph

    model = onnx.load_from_string(content)
    text = next(entry.value for entry in model.metadata_props if entry.key == METADATA_KEY)
    graph, crop_graph = model.graph, None
    names = json.loads(text).get("network_outputs") or [
        output.name for output in graph.output if output.name not in CROP_OUTPUTS
    ]
    if any(CROP_OUTPUTS[0] in node.output for node in graph.node):
        crops = onnx.helper.make_tensor_value_info(CROP_INPUT, onnx.TensorProto.FLOAT, None)
        crop_graph = extract_subgraph(model, crops, CROP_OUTPUTS).SerializeToString()
    constants = {initializer.name: initializer for initializer in graph.initializer}
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"  # for an export's --batch
    network = extract_subgraph(model, graph.input[0], names).SerializeToString()
    return network, crop_graph, lambda name: onnx.numpy_helper.to_array(constants[name])


def run_full_graph(name: str, content: bytes, images: np.ndarray) -> np.ndarray:
    """The `output0` of a standard ONNX graph on an engine, as any other program would get it."""
    if name == OnnxRuntimeEngine.name:
        return np.asarray(_create_session(content).run(None, {"images": images})[0])
    graph = get_openvino_core().read_model(content)
    return np.asarray(compile_graph(graph, FLOAT32)(images)[0])


def _import_tensorflow() -> Any:
    return import_optional("tensorflow", "tensorflow")


class SavedModelEngine(FileEngine):
    """Runs a SavedModel, which needs TensorFlow."""

    name = "tensorflow"

    def __init__(self, source: Path, precision: str | None) -> None:
        self.metadata = Metadata.from_text(read_text(source / SAVED_MODEL_METADATA))
        self._loaded = _import_tensorflow().saved_model.load(str(source))

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(output) for output in self._loaded.serve(images)]

    def run_crop_network(self, crops: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(output) for output in getattr(self._loaded, CROP_INPUT)(crops)]

    def run_full_graph(self, images: np.ndarray) -> np.ndarray:
        return np.asarray(self._loaded.serving_default(images.transpose(0, 2, 3, 1)))


class LiteRtEngine(FileEngine):
    """Runs on LiteRT's own interpreter if that is installed, or else on TensorFlow's."""

    name = "litert"

    def __init__(self, source: Path, precision: str | None) -> None:
        with zipfile.ZipFile(source) as archive:
            text = json.loads(archive.read(LITERT_METADATA))[METADATA_KEY]
        self.metadata, self._lock = Metadata.from_text(text), threading.Lock()
        has_litert = find_spec("ai_edge_litert")
        module = (
            import_module("ai_edge_litert.interpreter") if has_litert else _import_tensorflow().lite
        )
        with warnings.catch_warnings(action="ignore"):  # TensorFlow's warns that it is deprecated
            self._interpreter = module.Interpreter(str(source), num_threads=cv2.getNumThreads())
        self._get_runner = cache(self._interpreter.get_signature_runner)

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        return self._run_signature(NETWORK_SIGNATURE, images)

    def run_crop_network(self, crops: np.ndarray) -> list[np.ndarray]:
        per_crop = [self._run_signature(CROP_INPUT, crop[None]) for crop in crops]
        return list(map(np.concatenate, zip(*per_crop, strict=True)))

    def _run_signature(self, name: str, images: np.ndarray) -> list[np.ndarray]:
        with self._lock:
            outputs = self._get_runner(name)(images=images)
        return [outputs[f"output_{number}"] for number in range(len(outputs))]

    def run_full_graph(self, images: np.ndarray) -> np.ndarray:
        whole = self._interpreter.get_signature_runner("serving_default")
        return np.asarray(whole(images=images)[STANDARD_OUTPUT])


PortableEngine = OpenVinoEngine | OnnxRuntimeEngine | SavedModelEngine | LiteRtEngine
_CLASSES: dict[str, Any] = {engine.name: engine for engine in get_args(PortableEngine)}


def open_engine(
    name: str, source: Path | bytes, precision: str | None, **cached: Any
) -> PortableEngine:
    """Open a graph on the engine of this name. `cached` is passed only to `OpenVinoEngine`."""
    options = cached if name == OpenVinoEngine.name else {}
    try:
        engine: PortableEngine = _CLASSES[name](source, precision, **options)
    except Exception as error:  # each library raises its own exception types
        reason = str(error) if isinstance(error, InputError) else "it is damaged or unknown"
        where = source if isinstance(source, Path) else "the model"
        raise InputError(
            f"Cannot load {where}: {reason.rstrip('.')}. Give a file that `yolo9000 export` wrote."
        ) from error
    return engine
