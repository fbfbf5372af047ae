"""Running the network through Keras."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from typing import Any, cast

import keras
import numpy as np
from keras import ops

from yolo9000.arrays import SparseRows
from yolo9000.boxes import Array
from yolo9000.errors import InputError
from yolo9000.forking import has_inherited_threads
from yolo9000.inference.engines import ClassWeights
from yolo9000.model import cuda
from yolo9000.model.backend import (
    BACKEND,
    create_inference_function,
    disable_tf32,
    get_device,
    has_gpu,
    prepare_forked_process,
)
from yolo9000.model.models import DetectionModel, SpecModel

OBJECTNESS_MARGIN = 0.999  # the device's sigmoid may round differently from the host's


class KerasEngine:
    """Runs the Keras model itself, so any change of its weights takes effect at once.

    Args:
        is_frozen: Promises that the model never changes, so that a GPU can replay it as a graph.
        device: Where the model's weights are, unless that is the backend's default.
    """

    name = "keras"

    def __init__(
        self, model: SpecModel, is_frozen: bool = False, device: str | None = None
    ) -> None:
        self._model, self._has_gpu = model, has_gpu()
        self._device_scope = (
            partial(keras.device, _get_scope_name(device)) if device else nullcontext
        )
        self._forward = _create_forward_function(model, is_frozen)
        if model.crop_network:
            crop_model = SpecModel(model.crop_network, model.spec)
            self._forward_crops = _create_forward_function(crop_model, is_frozen)
        self._min_objectness: float | None = None
        self.batch_pixels = 2**22 if self._has_gpu else 2**19

    def __call__(self, images: np.ndarray | list[np.ndarray]) -> list[Any]:
        with self._device_scope(), disable_tf32():
            outputs = keras.tree.flatten(self._forward(images))
            if self._min_objectness is None:
                return cuda.download_tensors(outputs)
            return self._download_candidates(outputs, self._min_objectness * OBJECTNESS_MARGIN)

    def run_crop_network(self, crops: np.ndarray) -> list[np.ndarray]:
        count = len(crops)
        if self._has_gpu:  # so that few graphs are captured, each for a power of two
            crops = crops[np.arange(1 << (count - 1).bit_length()) % count]
        with self._device_scope(), disable_tf32():
            return cuda.download_tensors([x[:count] for x in self._forward_crops(crops)])

    def filter_by_objectness(self, min_objectness: float) -> "KerasEngine":
        engine = copy(self)
        engine._min_objectness = (
            min_objectness if self._has_gpu and isinstance(self._model, DetectionModel) else None
        )
        return engine

    def _download_candidates(self, outputs: list[Array], min_objectness: float) -> list[Any]:
        """Select anchors and their cells on the device, and copy only those rows to the host."""
        raw, *features = outputs
        masks, start = [ops.sigmoid(raw[..., 4]) > min_objectness], 0
        for scale, cells in zip(self._model.spec.grid.scales, features, strict=False):
            end = start + cells.shape[1] * len(scale.anchors)
            masks.append(ops.any(ops.reshape(masks[0][:, start:end], (*cells.shape[:2], -1)), -1))
            start = end
        indices = [ops.nonzero(ops.reshape(mask, (-1,)))[0] for mask in masks]
        rows = [
            ops.take(ops.reshape(output, (-1, output.shape[-1])), selected, axis=0)
            for output, selected in zip(outputs, indices, strict=False)
        ]
        count = len(masks)
        arrays = cuda.download_tensors([*indices, *rows, *outputs[count:]])
        sparse = [
            _split_by_image(arrays[index], arrays[count + index], *mask.shape)
            for index, mask in enumerate(masks)
        ]
        return [*sparse, *arrays[2 * count :]]

    def get_class_weights(self) -> ClassWeights:
        return self._model.class_weights() if isinstance(self._model, DetectionModel) else []


class KerasSource:
    """A Keras model in memory, and its engine in each process that runs it.

    Args:
        model: The model or its pickle, which is opened on first use: that runs the backend too.
    """

    def __init__(self, model: SpecModel | bytes) -> None:
        self._model, self._process_id = model, os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        is_pickled = isinstance(self._model, bytes)
        return KerasSource, (self._model if is_pickled else pickle.dumps(self.get_model()),)

    def get_model(self) -> SpecModel:
        is_pickled = isinstance(self._model, bytes)
        if os.getpid() != self._process_id or (is_pickled and has_inherited_threads()):
            prepare_forked_process()
        if isinstance(self._model, bytes):
            self._model = pickle.loads(self._model)
        return cast(SpecModel, self._model)

    def create_engine(self) -> KerasEngine:
        return KerasEngine(self.get_model())


@contextmanager
def use_device(device: str) -> Iterator[None]:
    """Create tensors on a device that `load` accepts, after checking that the backend has it."""
    scope_name, used = _get_scope_name(device), "cpu"
    # torch raises one of these, and TensorFlow falls back to the CPU.
    with suppress(AssertionError, RuntimeError, ValueError), keras.device(scope_name):
        used = get_device()
    if used == "cpu" != device:
        raise InputError(f"device is {device!r}, which {BACKEND} cannot use on this machine.")
    with keras.device(scope_name):
        yield


def _get_scope_name(device: str) -> str:
    """Both backends take "gpu:N", which is torch's "cuda:N". On "cpu:0", torch copies tensors."""
    kind, _, index = device.partition(":")
    return kind if kind == "cpu" else f"{kind.replace('cuda', 'gpu')}:{index or 0}"


def _create_forward_function(model: SpecModel, is_frozen: bool) -> Callable[[Any], Any]:
    forward = create_inference_function(model)
    if not (is_frozen and cuda.is_cuda()):
        return forward
    captured = cuda.CapturedFunction(lambda images: keras.tree.flatten(forward(images)))
    device = get_device()
    return lambda images: captured(cuda.copy_to_device(cuda.to_pinned_tensors(images), device))


def _split_by_image(
    indices: np.ndarray, values: np.ndarray, image_count: int, row_count: int
) -> list[SparseRows]:
    """`indices` number the rows of all images consecutively."""
    ends = np.searchsorted(indices, np.arange(1, image_count) * row_count)
    parts = zip(np.split(indices % row_count, ends), np.split(values, ends), strict=True)
    return [SparseRows(*part, row_count) for part in parts]
