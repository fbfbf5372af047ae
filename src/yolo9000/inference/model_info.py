"""What a model's file, and the run around it, say about the model."""

import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolo9000.data.spec import ModelSpec
from yolo9000.downloads import CONVNEXT, DETR, DINOV2, MOBILENET, RESNET18
from yolo9000.files import read_text
from yolo9000.inference.loading import is_keras_file, load
from yolo9000.inference.model_file import is_exported, resolve_model_path

_IMAGENET = "Apache-2.0; ImageNet's images are for research"
_MOBILENET = {MOBILENET.name: _IMAGENET}
_HEADS = {"Pretrained neck and heads": "MIT; trained on COCO, whose annotations are CC BY 4.0"}
_DINOV2 = {DINOV2.name: "Apache-2.0"}
_CROP_CLASSIFIER = {CONVNEXT.name: _IMAGENET, "The class tree": "WordNet 3.0"}
_NETWORK_LICENCES = {
    "detr": {DETR.name: "Apache-2.0"},
    "crop_network": _CROP_CLASSIFIER,
    "extended_crop_network": _CROP_CLASSIFIER | _DINOV2,
    "dinov2": _DINOV2 | _MOBILENET | _HEADS,
    "mobilenetv4": _MOBILENET | _HEADS,
    RESNET18.name.replace("/", "_"): {RESNET18.name: _IMAGENET},
}
"""For the name of a Keras network, the licence of each pretrained part that it may contain."""


@dataclass(frozen=True)
class ModelInfo:
    """A model's description.

    Attributes:
        networks: The names of its Keras networks. An export does not store them.
        record, metrics: The run.json and metrics.json of the run that it is in; otherwise empty.
    """

    path: Path
    spec: ModelSpec
    networks: list[str]
    record: dict[str, Any]
    metrics: dict[str, Any]

    @property
    def licences(self) -> dict[str, str]:
        """The licence of each known pretrained part."""
        parts = (_NETWORK_LICENCES.get(name, {}) for name in self.networks)
        return {name: licence for part in parts for name, licence in part.items()}


def read_model_info(path: Path, **darknet: Any) -> ModelInfo:
    """A `.keras` file of the current format is read without importing Keras."""
    path = resolve_model_path(path)
    if not (description := None if darknet else _read_keras_config(path)):
        predictor = load(path, engine=None if is_exported(path) else "keras", **darknet)
        model = predictor.model if is_keras_file(path) else None
        networks = [model.network, model.crop_network] if model else []
        description = predictor.spec, [network.name for network in networks if network]
    record, metrics = (
        _read_json_object(path.with_name(name)) if path.name == "model.keras" else {}
        for name in ("run.json", "metrics.json")
    )
    return ModelInfo(path, *description, record, metrics)


def _read_keras_config(path: Path) -> tuple[ModelSpec, list[str]] | None:
    """None for any other file, which `load` then opens or rejects."""
    with (
        suppress(KeyError, TypeError, ValueError, OSError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as archive,
    ):
        config = json.loads(archive.read("config.json"))["config"]
        if config["spec"]["format_version"] >= 3:
            networks = filter(None, (config["network"], config["crop_network"]))
            return ModelSpec.from_config(config["spec"]), [n["config"]["name"] for n in networks]
    return None


def _read_json_object(path: Path) -> dict[str, Any]:
    with suppress(ValueError, TypeError, OSError):
        return dict(json.loads(read_text(path)))
    return {}
