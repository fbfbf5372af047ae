"""Loading a model file, and choosing the engine that runs it."""

import re
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

from yolo9000.data.images import Resize
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError, format_list
from yolo9000.file_types import describe_content, make_model_type_error
from yolo9000.files import PathLike
from yolo9000.forking import ProcessLocal, has_inherited_threads
from yolo9000.inference.classifier import Classifier
from yolo9000.inference.detector import Detector
from yolo9000.inference.engines import Engine, choose_cpu_engine, graph_cache, is_gpu_available
from yolo9000.inference.engines.file_engines import PortableEngine, open_engine
from yolo9000.inference.engines.process_engine import ProcessEngine
from yolo9000.inference.model_file import ModelFile, is_base_file, is_exported, resolve_model_path
from yolo9000.presets import validate_input_size

if TYPE_CHECKING:
    from yolo9000.model.models import SpecModel

_DEVICE_PATTERN = re.compile(r"(cpu|cuda|gpu|mps)(:[0-9]+)?")


def load(
    path: PathLike,
    *,
    size: int | tuple[int, int] | Literal["image"] | None = None,
    resize: Resize | None = None,
    engine: str | None = None,
    precision: Literal["float32"] | None = None,
    device: Any = None,
    **darknet: Any,
) -> Any:
    """Load a model as a `Detector` or a `Classifier`.

    Args:
        path: "base", a `.keras` file, a run's directory, an exported model, or Darknet's weights.
        size: Another input size, or "image" for each image's own, rounded to the stride.
        resize: "letterbox", "stretch" or "area", in place of the model's own rule.
        engine: "openvino", "onnxruntime" or "keras"; by default the fastest here.
        precision: "float32" prevents bfloat16, which is the default on hardware that has it.
        device: "cpu", "cuda", "cuda:N" or "mps", a GPU's index, or a `torch.device`. By default
            it is the backend's GPU, if there is one.
        darknet: Options for Darknet's files. `cfg` is needed if that file is not named like the
            weights. `names` is a file, "coco" or "voc". `anchors` is a file. `class_map` is a
            `.map` file, whose nodes take those names. `backbone=True` accepts weights of only the
            first layers.
    """
    for name, value, choices in (
        ("resize", resize, get_args(Resize)),
        ("precision", precision, ["float32"]),
    ):
        if value not in (None, *choices):
            raise InputError(f"{name} is {value!r}. Give one of {format_list(choices)}.")
    fixed = None if size is None or size == "image" else validate_input_size(size)
    file, device_name = ModelFile(Path(path).expanduser()), _parse_device(device)
    if device_name not in (None, "cpu"):
        if is_exported(file.path) or engine not in (None, "keras"):
            raise InputError(
                f"device is {device!r}, but exports and CPU engines run only on the CPU. "
                "Give a .keras file or Darknet's weights, and leave out engine."
            )
        engine = "keras"
    source = _ModelSource(file, fixed or size, engine, precision, device_name, darknet)
    spec, fixed_engine = source.describe()
    if fixed_engine and size is not None and fixed != spec.input_size:
        hint = "Export it again with that --size, or with --sparse"
        hint = hint if is_exported(file.path) else "Use --engine keras"
        raise InputError(f"{file.path} runs at one size on {fixed_engine}. {hint}.")
    spec = replace(spec, input_size=fixed or spec.input_size, resize=resize or spec.resize)
    if fixed_engine and spec.resize == "area":
        raise InputError(
            f"{file.path} runs at one size on {fixed_engine}. Choose another resize rule."
        )
    return get_predictor_class(spec)(spec, source.get_engine, source.get_model, size == "image")


def _parse_device(device: Any) -> str | None:
    if device is None:
        return None
    name = f"gpu:{device}" if str(device).isdigit() else str(device).lower()
    if not _DEVICE_PATTERN.fullmatch(name):
        raise InputError(f"device is {device!r}. Give cpu, cuda, cuda:N or mps.")
    return "cpu" if name.startswith("cpu") else name


class _ModelSource:
    """Opens a model's file in each process that runs it. The arguments are those of `load`."""

    def __init__(
        self,
        file: ModelFile,
        size: Any,
        engine: str | None,
        precision: str | None,
        device: str | None,
        darknet: dict[str, Any],
    ) -> None:
        self._file, self._size, self._requested_engine = file, size, engine
        self._precision, self._device, self._darknet = precision, device, darknet
        self._model: SpecModel | None = None
        self._graph_engine = ProcessLocal[PortableEngine | None]()
        self._engine = ProcessLocal[Engine]()

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._size, self._requested_engine, self._precision, self._device
        return _restore_source, (self._file, *options, self._darknet)

    def get_model(self) -> "SpecModel":
        if self._model is None:
            with _use_device(self._device):
                self._model = load_model(self._file.path, **self._darknet)
        return self._model

    def get_engine(self) -> Engine:
        return self._engine.get_or_create(self._create_engine)

    def describe(self) -> tuple[ModelSpec, str | None]:
        """The stored spec, and the engine's name if that takes only the spec's input size."""
        if has_inherited_threads():
            return cast(ProcessEngine, self.get_engine()).apply(_ModelSource.describe)
        if (opened := self._graph_engine.get_or_create(self._open_graph)) is None:
            return self.get_model().spec, None
        return opened.metadata.spec, opened.name if opened.metadata.fixed_size else None

    def _open_graph(self) -> PortableEngine | None:
        """None if Keras is to run the model."""
        path, requested, precision = self._file.path, self._requested_engine, self._precision
        if is_exported(path):
            _reject_darknet_options(path, self._darknet)
            return _open_exported(path, requested, precision)
        if requested is None and self._device is None and is_gpu_available():
            return None
        return _open_converted(
            path, self._darknet, self.get_model, requested, precision, self._size, self._device
        )

    def _create_engine(self) -> Engine:
        if has_inherited_threads():
            return ProcessEngine(self)
        if opened := self._graph_engine.get_or_create(self._open_graph):
            return opened
        with _use_device(self._device):
            return _create_keras_engine(self.get_model(), self._precision, self._device)


_latest_restored: dict[str, _ModelSource] = {}


def _restore_source(file: ModelFile, *options: Any) -> _ModelSource:
    """A process pool unpickles the same model for each task, which then share one engine."""
    key = repr((file.get_key(), options))
    source = _latest_restored.get(key) or _ModelSource(file, *options)
    _latest_restored.clear()
    _latest_restored[key] = source
    return source


def _use_device(device: str | None) -> AbstractContextManager[Any]:
    if device is None:
        return nullcontext()
    from yolo9000.inference.engines.keras_engine import use_device

    return use_device(device)


def get_predictor_class(spec: ModelSpec) -> type[Detector] | type[Classifier]:
    return Detector if spec.is_detector else Classifier


def is_keras_file(path: Path) -> bool:
    return path.suffix.lower() == ".keras"


def _reject_darknet_options(path: Path, darknet: dict[str, Any]) -> None:
    if given := [name for name, value in darknet.items() if value]:
        raise InputError(
            f"{path} holds its own labels and anchors. Leave out {format_list(given)}."
        )


def _open_exported(path: Path, requested: str | None, precision: str | None) -> PortableEngine:
    if path.is_dir() or path.suffix.lower() == ".tflite":
        only = "TensorFlow" if path.is_dir() else "LiteRT"
        if requested:
            raise InputError(f"{path} runs on {only} alone. Leave out the engine {requested}.")
        return open_engine(only.lower(), path, precision)
    name = choose_cpu_engine(requested)
    if name is None or (path.suffix.lower() == ".xml" and name != "openvino"):
        able = "openvino" if path.suffix.lower() == ".xml" else "openvino or onnxruntime"
        raise InputError(f"{path} runs on {able}. Install that, and choose no other engine.")
    return open_engine(name, path, precision)


def _open_converted(
    path: Path,
    darknet: dict[str, Any],
    keras_model: Callable[[], "SpecModel"],
    requested: str | None,
    precision: str | None,
    size: Any,
    device: str | None,
) -> PortableEngine | None:
    """The model's ONNX graph on an engine, or None if Keras is to run it.

    The graph is made now, before the caller can reach the model and change its weights.
    """
    name = choose_cpu_engine(requested)
    if name is None or (requested is None and not find_spec("onnx")):
        return None
    key = _compute_cache_key(path, darknet)
    sized_key, fixed = graph_cache.derive_cache_key(key, size), None if size == "image" else size

    def open_graph(source: Path | bytes, cached_as: str | None) -> PortableEngine:
        compiled_as = None if size == "image" else cached_as  # or every size would fill the cache
        return open_engine(name, source, precision, key=compiled_as, size=fixed)

    for cache_key in (key, sized_key):
        if stored := graph_cache.find(cache_key):
            return open_graph(stored, cache_key)
    model = keras_model()
    from yolo9000.inference.onnx_graphs import build_onnx_graph

    def convert_and_open(any_layer: bool, cached_as: str | None) -> PortableEngine | None:
        spec = replace(model.spec, input_size=fixed) if any_layer and fixed else model.spec
        with _use_device(device):
            if (graph := build_onnx_graph(model, spec, any_layer)) is None:
                return None
        content = graph.SerializeToString()
        del graph
        if key != _compute_cache_key(
            path, darknet
        ):  # a training run has replaced the file meanwhile
            cached_as = None
        engine = open_graph(content, cached_as)
        if cached_as:
            graph_cache.store(cached_as, content)
        return engine

    # Two kinds of Darknet model are not cached: the key does not cover a tree file that the cfg
    # names, and weights of only a backbone leave the other layers random.
    cacheable = is_keras_file(path) or (model.spec.darknet and model.spec.tree.depths.max() == 1)
    engine = convert_and_open(False, key if cacheable else None)
    if engine or (requested is None and size == "image"):  # Keras's exporter fixes the input size
        return engine
    try:
        return convert_and_open(True, None if size == "image" else sized_key)
    except Exception as error:  # each backend's exporter raises its own exception types
        if requested is None:
            return None
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{path} cannot run on {name}: {reason}. Use --engine keras.") from error


def _compute_cache_key(path: Path, darknet: dict[str, Any]) -> str:
    """The cache key. The ready-made model's file name holds its key, so that file is not read."""
    if is_base_file(path):
        return graph_cache.derive_cache_key(path.name, darknet)
    return graph_cache.compute_cache_key(path, darknet)


def _create_keras_engine(model: "SpecModel", precision: str | None, device: str | None) -> Engine:
    from yolo9000.inference.engines.keras_engine import KerasEngine
    from yolo9000.model.backend import has_fast_bfloat16, has_gpu
    from yolo9000.model.models import fold_batch_norm

    if not has_gpu():
        return KerasEngine(model, device=device)
    return KerasEngine(
        fold_batch_norm(model, not precision and has_fast_bfloat16()), is_frozen=True, device=device
    )


def load_model(path: Path, **darknet: Any) -> "SpecModel":
    """The Keras model in a file."""
    path = resolve_model_path(path)
    if is_exported(path):
        raise InputError(f"{path} can only be run. Give the .keras file that it was exported from.")
    if not is_keras_file(path):
        from yolo9000.model.darknet import load_darknet

        return load_darknet(path, **darknet)
    _reject_darknet_options(path, darknet)
    if not zipfile.is_zipfile(path):
        if (description := describe_content(path)) is not None:
            raise make_model_type_error(path, description)
        raise InputError(f"{path} is not a whole .keras file. Give the model.keras of a run.")
    from yolo9000.model.darknet.graph import raise_recursion_limit
    from yolo9000.model.models import load_keras

    with suppress(KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        layer_count = archive.read("config.json").count(b'"inbound_nodes"')
        raise_recursion_limit(layer_count)
    return load_keras(path)
