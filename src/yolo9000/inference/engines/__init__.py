"""Engines run a network: OpenVINO, ONNX Runtime, LiteRT, TensorFlow, or the Keras backend.

This module has what they share: their interface, the choice among them, and an export's metadata.
"""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from yolo9000.arrays import decode_array, encode_array
from yolo9000.data.head_configs import CropClassification
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError, format_list

ENGINES = ("openvino", "onnxruntime", "keras")
"""The engines that a user can choose, the fastest on a CPU first."""

# Where an exported file stores its metadata, and the names that its graph uses.
METADATA_KEY = "yolo9000"
SAVED_MODEL_METADATA = Path("assets.extra", "yolo9000.json")
LITERT_METADATA = "metadata.json"  # in a zip archive after the graph, as is usual for LiteRT
STANDARD_OUTPUT, NETWORK_SIGNATURE = "output0", "sparse"
CROP_INPUT, CROP_OUTPUTS = "crops", ("crop_features", "crop_logits")

ClassWeights = list[tuple[np.ndarray, np.ndarray]]
"""For each feature output, the (classes, anchors, C) kernel and (classes, anchors) bias."""


class Engine(Protocol):
    """Runs a network.

    Attributes:
        batch_pixels: A batch is as many images as it takes to exceed this number of input pixels.
    """

    name: str
    batch_pixels: int

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        """From (B, H, W, 3) uint8 to the raw outputs and features, or to a classifier's logits."""

    def run_crop_network(self, crops: np.ndarray) -> list[np.ndarray]:
        """From (n, side, side, 3) uint8 to `CROP_OUTPUTS`, if the model has a crop network."""

    def filter_by_objectness(self, min_objectness: float) -> "Engine":
        """An engine that may give `SparseRows`, with only the anchors above this objectness."""

    def get_class_weights(self) -> ClassWeights: ...


def choose_cpu_engine(requested: str | None) -> str | None:
    """The engine for an ONNX graph: the one asked for, or else the fastest that is installed."""
    if requested not in (None, *ENGINES):
        raise InputError(f"engine is {requested!r}. Give one of {format_list(ENGINES)}.")
    installed = [name for name in ENGINES[:-1] if find_spec(name)]
    if requested not in (None, "keras", *installed):
        raise InputError(f"{requested} is not installed. Install it with: pip install {requested}")
    return None if requested == "keras" else requested or next(iter(installed), None)


def is_gpu_available() -> bool:
    """Whether Keras sees a GPU. To start fast, it imports Keras only if there is a GPU driver."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any(map(shutil.which, ("nvidia-smi", "rocm-smi"))):
        return False
    from yolo9000.model.backend import has_gpu

    return has_gpu()


@dataclass(frozen=True)
class Metadata:
    """What a graph carries so that it can be decoded without the Keras model.

    Attributes:
        fixed_size: Whether the graph takes only the spec's size.
        network_outputs: In a standard ONNX graph, the tensors that its decoding starts from.
    """

    spec: ModelSpec
    class_weights: ClassWeights
    fixed_size: bool = False
    network_outputs: tuple[str, ...] = ()

    @property
    def has_crop_network(self) -> bool:
        return self.spec.find_roi_head(CropClassification) is not None

    def to_text(self, name_of: Callable[[np.ndarray], str | None] = lambda _: None) -> str:
        """As JSON. A kernel is stored by name if `name_of` finds its anchors' matrices."""

        def encode_kernel(kernel: np.ndarray) -> dict[str, Any]:
            names = [name_of(matrix) for matrix in kernel.transpose(1, 2, 0)]
            return {"constants": names} if all(names) else encode_array(kernel)

        weights = [
            [encode_kernel(kernel), encode_array(bias)] for kernel, bias in self.class_weights
        ]
        return json.dumps(vars(self) | {"spec": self.spec.to_config(), "class_weights": weights})

    @classmethod
    def from_text(cls, text: str, constant: Any = None) -> "Metadata":
        """`constant` gives the values of one of the graph's constants from its name."""

        def decode_entry(entry: dict[str, Any]) -> np.ndarray:
            if "constants" in entry:
                return np.stack([constant(name).T for name in entry["constants"]], axis=1)
            if "constant" not in entry:  # format 2 had one matrix for all anchors
                return decode_array(entry)
            return np.array(constant(entry["constant"]).reshape(entry["shape"][::-1]).T, order="C")

        content = json.loads(text)
        weights = [
            (decode_entry(kernel), decode_entry(bias)) for kernel, bias in content["class_weights"]
        ]
        outputs = tuple(content.get("network_outputs", ()))
        return cls(
            ModelSpec.from_config(content["spec"], len(weights)),
            weights,
            content["fixed_size"],
            outputs,
        )


def to_nchw_float(images: np.ndarray) -> np.ndarray:
    """(B, H, W, 3) uint8 as (B, 3, H, W) float32 from 0 to 1."""
    return np.divide(images.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")


class FileEngine:
    """The base of the engines that run an exported or cached graph, without Keras."""

    batch_pixels = 0  # on a CPU, one image at a time is quickest
    metadata: Metadata

    def filter_by_objectness(self, min_objectness: float) -> Any:
        return self

    def get_class_weights(self) -> ClassWeights:
        return self.metadata.class_weights
