"""Exporting a model to other formats. Each export is checked against Keras before it is written."""

import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import yaml

from yolo9000.arrays import subsample_evenly
from yolo9000.data.dataset import Dataset
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError, TrainingError, format_list, warn_input
from yolo9000.export import saved_model
from yolo9000.export.quantization import quantise
from yolo9000.export.yolo_output import NetworkTensors, OutputLayout, build_standard_output
from yolo9000.files import PathLike, make_directory, write_atomically, write_directory_atomically
from yolo9000.inference.engines import (
    CROP_INPUT,
    LITERT_METADATA,
    METADATA_KEY,
    NETWORK_SIGNATURE,
    SAVED_MODEL_METADATA,
    STANDARD_OUTPUT,
    Engine,
    Metadata,
    choose_cpu_engine,
    to_nchw_float,
)
from yolo9000.inference.engines.file_engines import (
    LiteRtEngine,
    PortableEngine,
    SavedModelEngine,
    open_engine,
    run_full_graph,
)
from yolo9000.inference.engines.keras_engine import KerasEngine
from yolo9000.inference.engines.openvino_engine import get_openvino_core
from yolo9000.inference.export_verifier import ExportVerifier
from yolo9000.inference.onnx_graphs import (
    add_decoding,
    bind_decoder,
    build_network_graph,
    serialize_with_crop_network,
)
from yolo9000.model import backend
from yolo9000.model.darknet import save_darknet
from yolo9000.model.models import SpecModel
from yolo9000.optional import import_optional
from yolo9000.output_paths import OutputFileType, check_destinations

SUFFIXES = (".onnx", ".xml", ".tflite", ".savedmodel", ".keras", ".weights")
CALIBRATION_IMAGES = 200
MAX_BATCH = 256  # an export is verified with a whole batch
MAX_STANDARD_LABELS = 20_000  # the tree of base fits, with many added classes
# What Ultralytics expects of a directory's name, and the file in it with the standard metadata.
OPENVINO_DIRECTORY, SAVED_MODEL_DIRECTORY = "_openvino_model", "_saved_model"
METADATA_FILE = "metadata.yaml"


@dataclass(frozen=True)
class ExportReport:
    """The outcome of an export.

    Attributes:
        difference: The largest difference from Keras's outputs, relative to the largest output.
        float_score, int8_score: The validation mAP or top-1 accuracy, before and after quantising.
        shapes: The shapes of `images` and `output0`, if the graph has the standard form. A dynamic
            batch size is None.
    """

    path: Path
    difference: float | None = None
    float_score: float | None = None
    int8_score: float | None = None
    shapes: tuple[tuple[int | None, ...], ...] = field(default=(), kw_only=True)


def export(
    model: SpecModel,
    path: Path,
    int8: "PathLike | Dataset | None",
    sparse: bool,
    evaluate_with: Callable[[Engine, "Dataset"], Any],
    all_labels: bool,
    batch: int | Literal["dynamic"],
    classes: Sequence[str] | None,
) -> ExportReport:
    """See `Detector.export`. For int8, `evaluate_with` validates the model on another engine."""
    if path.name.endswith(OPENVINO_DIRECTORY):
        path /= "model.xml"
    is_saved_model = path.name.endswith(SAVED_MODEL_DIRECTORY) or not path.suffix
    suffix = ".savedmodel" if is_saved_model else path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot write {path}. End its name in one of {format_list(SUFFIXES)}.")
    beside = {".xml": ".bin", ".keras": ".keras"}.get(suffix, path.suffix)
    files = {path, path.with_suffix(beside), _get_metadata_path(path)}
    check_destinations((file, OutputFileType("export")) for file in files)
    if int8 is not None and suffix not in (".onnx", ".xml"):
        raise InputError(f"int8 is for .onnx and .xml files, not {path.name}. Choose one of those.")
    if sparse and suffix not in (".onnx", ".xml", ".savedmodel"):
        raise InputError(f"sparse is for .onnx, .xml and .savedmodel. Leave it out for {path}.")
    if suffix == ".tflite" and batch == "dynamic":
        raise InputError("batch is dynamic, but a .tflite has fixed shapes. Give a number.")
    if suffix in (".tflite", ".savedmodel") and backend.BACKEND != "tensorflow":
        raise InputError(f"TensorFlow writes {path}. Export it with KERAS_BACKEND=tensorflow.")
    classes = [classes] if isinstance(classes, str) else classes
    has_decoding = not sparse and suffix not in (".keras", ".weights")
    _check_layout_options(has_decoding, all_labels, batch, classes)
    batch_size = None if batch == "dynamic" else int(batch)
    layout: OutputLayout | None = None
    is_small = len(model.spec.tree) <= MAX_STANDARD_LABELS
    if has_decoding and (is_small or classes or suffix == ".tflite"):
        layout = OutputLayout.from_spec(model.spec, all_labels, classes, batch_size)
    make_directory(path.parent)
    if suffix == ".weights":
        save_darknet(model, path)
        return ExportReport(path)
    if suffix == ".keras":
        with write_atomically(path.with_suffix(suffix)) as temporary_path:
            model.save(temporary_path)
        return ExportReport(path)
    with _override_spec(model, model.spec.fix_input_size() if layout else model.spec):
        if layout and suffix == ".tflite":
            report = _export_litert(model, path, layout)
        elif suffix == ".savedmodel":
            report = _export_saved_model(model, path, layout)
        else:
            report = _export_graph(model, path, layout, int8, evaluate_with)
    if layout is None:
        return report
    if not classes and len(layout.nodes) < len(model.spec.tree):
        warn_input(
            f"output0 has {len(layout.nodes):,} of the {len(model.spec.tree):,} labels, so that it "
            "has more boxes than rows. yolo9000 reads them all. For other readers, choose labels "
            "with --classes, or keep all with --all-labels."
        )
    width, height = model.spec.input_size
    image_shape = (height, width, 3) if suffix == ".savedmodel" else (3, height, width)
    return replace(report, shapes=((batch_size, *image_shape), layout.shape))


def _check_layout_options(
    has_decoding: bool, all_labels: bool, batch: object, classes: Sequence[str] | None
) -> None:
    if batch != "dynamic" and not (isinstance(batch, Integral) and 1 <= int(batch) <= MAX_BATCH):
        raise InputError(f"batch is {batch!r}. Give a number from 1 to {MAX_BATCH}, or dynamic.")
    if classes is not None and not len(classes):
        raise InputError("classes is empty. Give at least one class.")
    if classes and all_labels:
        raise InputError("classes and all_labels exclude each other. Give one of them.")
    if not has_decoding and (classes or batch != 1):
        raise InputError(
            "batch and classes shape output0, which sparse graphs, .keras and .weights files lack. "
            "Leave them out."
        )


@contextmanager
def _override_spec(model: SpecModel, spec: ModelSpec) -> Iterator[None]:
    original, model.spec = model.spec, spec
    try:
        yield
    finally:
        model.spec = original


def _get_metadata_path(path: Path) -> Path | None:
    """The `METADATA_FILE` of an OpenVINO model, if its directory is named for Ultralytics."""
    has_directory = path.absolute().parent.name.endswith(OPENVINO_DIRECTORY)
    return (
        path.with_name(METADATA_FILE) if has_directory and path.suffix.lower() == ".xml" else None
    )


def _write_metadata_file(path: Path, spec: ModelSpec, layout: OutputLayout) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(yaml.safe_dump(layout.build_metadata(spec)), encoding="utf-8")


def _export_graph(
    model: SpecModel,
    path: Path,
    layout: OutputLayout | None,
    int8: "PathLike | Dataset | None",
    evaluate_with: Callable[[Engine, "Dataset"], Any],
) -> ExportReport:
    as_onnx = path.suffix.lower() == ".onnx"
    name = choose_cpu_engine(None) if as_onnx else "openvino"
    if name is None:
        raise InputError("An export is checked by running it. Install openvino or onnxruntime.")
    reference = ExportVerifier(model)
    graph = build_network_graph(model, model.spec, any_layer=True, layout=layout)
    engine = open_engine(name, serialize_with_crop_network(graph, model), "float32")
    difference = reference.check_network(engine)
    quantised = None
    scores: tuple[float, ...] = ()
    if int8 is not None:
        quantised, scores = _quantise_graph(graph, model, engine, int8, evaluate_with)
    if layout:
        for variant in filter(None, (graph, quantised)):  # the decoding stays in float32
            add_decoding(variant, model, engine.metadata, reference.shapes, layout)
        run = partial(run_full_graph, name, graph.SerializeToString())
        difference = max(difference, reference.check_standard_output(run, layout))
        content = (quantised or graph).SerializeToString()
    else:
        content = serialize_with_crop_network(quantised or graph, model)
    if as_onnx:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    else:
        with (
            write_atomically(path) as layers,
            write_atomically(path.with_suffix(".bin")) as weights,
        ):
            converted = get_openvino_core().read_model(content)
            import_optional("openvino").serialize(converted, layers.with_suffix(".xml"), weights)
    if layout and (metadata_path := _get_metadata_path(path)):
        _write_metadata_file(metadata_path, model.spec, layout)
    return ExportReport(path, difference, *scores)


def _quantise_graph(
    graph: Any,
    model: SpecModel,
    engine: PortableEngine,
    data: "PathLike | Dataset",
    evaluate_with: Callable[[Engine, Dataset], Any],
) -> tuple[Any, tuple[float, float]]:
    """The graph in int8, and its validation metric on `engine`'s library before and after."""
    for name in ("nncf", "onnxruntime"):
        import_optional(name, "int8")
    spec = engine.metadata.spec
    dataset = (Dataset.load if spec.is_detector else Dataset.load_image_labels)(data)
    samples = subsample_evenly(
        dataset.splits.get("train") or dataset.split("val"), CALIBRATION_IMAGES
    )
    inputs = [spec.preprocess(sample.image).pixels[None] for sample in samples]
    inputs = list(map(to_nchw_float, inputs)) if engine.metadata.network_outputs else inputs

    def evaluate_engine(tested: Engine) -> float:
        evaluation = evaluate_with(tested, dataset)
        return float(evaluation.map50 if spec.is_detector else evaluation.top1)

    def evaluate_graph(tested: Any) -> float:
        content = serialize_with_crop_network(tested, model)
        return evaluate_engine(open_engine(engine.name, content, None))

    float_metric = evaluate_engine(engine)
    quantised, int8_metric = quantise(graph, inputs, float_metric, evaluate_graph)
    return quantised, (float_metric, int8_metric)


def _make_decoder(
    model: SpecModel, layout: OutputLayout, box_unit: tuple[int, int] = (1, 1)
) -> Callable[[NetworkTensors], Any]:
    """A function from the network's tensors to `output0`, in Keras's operations."""
    decode = bind_decoder(model.spec, KerasEngine(model).get_class_weights())
    return lambda network: build_standard_output(model.spec, decode, network, layout, box_unit)


def _create_crop_endpoint(model: SpecModel, has_free_batch: bool) -> dict[str, Any]:
    if not model.crop_network:
        return {}
    crop_model = SpecModel(model.crop_network, model.spec)
    size = model.crop_network.inputs[0].shape[1:3]
    batch_size = None if has_free_batch else 1
    return {CROP_INPUT: saved_model.create_network_endpoint(crop_model, size, batch_size)}


def _export_saved_model(model: SpecModel, path: Path, layout: OutputLayout | None) -> ExportReport:
    """It takes (B, H, W, 3) and returns a tensor, not a dict, as Ultralytics expects."""
    reference = ExportVerifier(model)
    functions = {"serve": saved_model.create_network_endpoint(model, None, None)}
    functions |= _create_crop_endpoint(model, has_free_batch=True)
    if layout:
        decode = _make_decoder(model, layout)
        functions["serving_default"] = saved_model.create_standard_endpoint(
            model, decode, reference.shapes, layout.batch_size, channels_last=True
        )
    with write_directory_atomically(path) as temporary_path:
        backend.export_saved_model(model, temporary_path, functions)
        metadata = temporary_path / SAVED_MODEL_METADATA
        make_directory(metadata.parent)
        metadata.write_text(Metadata(model.spec, KerasEngine(model).get_class_weights()).to_text())
        difference = reference.check_network(engine := SavedModelEngine(temporary_path, None))
        if layout:
            _write_metadata_file(temporary_path / METADATA_FILE, model.spec, layout)
            difference = max(
                difference, reference.check_standard_output(engine.run_full_graph, layout)
            )
    return ExportReport(path, difference)


def _export_litert(model: SpecModel, path: Path, layout: OutputLayout) -> ExportReport:
    """Its boxes run from 0 to 1, as programs that read YOLO's `.tflite` files expect."""
    spec, reference = model.spec, ExportVerifier(model)
    decode = _make_decoder(model, layout, spec.input_size)
    functions = {
        "serving_default": saved_model.create_standard_endpoint(
            model,
            lambda network: {STANDARD_OUTPUT: decode(network)},
            reference.shapes,
            layout.batch_size,
        ),
        NETWORK_SIGNATURE: saved_model.create_network_endpoint(model, spec.input_size, 1),
        **_create_crop_endpoint(model, has_free_batch=False),
    }
    with tempfile.TemporaryDirectory() as directory:
        backend.export_saved_model(model, Path(directory), functions)
        try:
            content = backend.as_litert(Path(directory), functions)
        except Exception as error:  # the converter's own kind is not public
            raise TrainingError(
                "Nothing was written: LiteRT lacks an operator of this network. Export .onnx."
            ) from error
    text = Metadata(spec, KerasEngine(model).get_class_weights(), fixed_size=True).to_text()
    entries = json.dumps(layout.build_metadata(spec) | {METADATA_KEY: text})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
        with zipfile.ZipFile(temporary_path, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(LITERT_METADATA, entries)
        difference = reference.check_network(engine := LiteRtEngine(temporary_path, None))
        difference = max(
            difference,
            reference.check_standard_output(engine.run_full_graph, layout, spec.input_size),
        )
        del engine  # it holds the file open, which on Windows forbids renaming it
    return ExportReport(path, difference)
