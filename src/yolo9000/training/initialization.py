"""The network that a run trains, its initial weights, and the classes they were trained on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from yolo9000.data.grid import Grid
from yolo9000.errors import InputError, format_list
from yolo9000.inference.loading import is_keras_file, load_model
from yolo9000.presets import ANY_BACKBONE, PRESET_BACKBONES, PRESETS, Preset
from yolo9000.training.datasets import TrainingData
from yolo9000.training.settings import NetworkSettings

LARGEST_CHOSEN_SIDE = 608


@dataclass(frozen=True)
class ModelInitializer:
    """A network before training.

    Attributes:
        preset: The defaults that suit it.
        build_network: Makes it, given the strides of its feature maps; none for a classifier.
        load_into: Copies trained weights into a model. Returns lines that say what it copied.
        grid: The strides and anchors, if they are kept from a loaded detector.
        has_neck: Whether it is a backbone under a neck, which can train on cached features.
        reason: Why the run chose it, if the user named no model.
    """

    name: str
    preset: Preset
    build_network: Callable[[tuple[int, ...]], Any]
    load_into: Callable[[Any], list[str]] | None = None
    grid: Grid | None = None
    has_neck: bool = False
    reason: str | None = None


def load_source_model(settings: NetworkSettings) -> Any:
    """The model that `weights` names. None for Darknet weights that come without a cfg."""
    if settings.weights is None:
        return None
    from yolo9000.model.darknet import find_cfg_file

    path = Path(settings.weights).expanduser()
    from_darknet = path.is_file() and not is_keras_file(path)
    if from_darknet and not (settings.cfg or find_cfg_file(path)):
        return None
    return load_model(path, cfg=settings.cfg, names=settings.names, backbone=from_darknet)


def choose_initializer(
    settings: NetworkSettings, detector: bool, source: Any = None
) -> ModelInitializer:
    """The initializer for `settings`. Pass `load_source_model`'s result if there is one."""
    if settings.backbone is not None:
        from yolo9000.model.backbones import Backbone

        return _create_backbone_initializer(Backbone.load(settings.backbone))
    if settings.weights is not None:
        path = Path(settings.weights).expanduser()
        return _from_weights(path, source or load_source_model(settings), settings, detector)
    if settings.cfg is None:
        name = settings.preset or "nano"
        return (
            _create_pretrained_initializer(name)
            if PRESETS[name].pretrained
            else _create_preset_initializer(name, settings.width)
        )
    from yolo9000.model.darknet import build_darknet

    return _create_loaded_model_initializer(
        build_darknet(settings.cfg), settings.cfg.stem, detector, None, keep_grid=False
    )


def _from_weights(
    path: Path, source: Any, settings: NetworkSettings, detector: bool
) -> ModelInitializer:
    from yolo9000.model import weight_loading
    from yolo9000.model.networks import infer_preset

    if source and source.spec.is_ready_made:  # it is fine-tuned from the preset's weights
        if settings.width or (settings.model and settings.preset != "dinov2"):
            raise InputError(f"{path} is fine-tuned as dinov2. Leave out --model and --width.")
        return _create_pretrained_initializer("dinov2")
    if not (source and source.has_neck) and settings.preset in PRESET_BACKBONES:
        raise InputError(
            f"{path} is not a {settings.preset} model. Leave out --model or --weights."
        )
    if source is None:
        initializer = _create_preset_initializer(settings.preset or "yolov2", settings.width)
        return replace(initializer, load_into=partial(weight_loading.load_darknet_weights, path))
    load_into = partial(weight_loading.transfer_weights, source)
    if source.has_neck:
        return _create_reused_backbone_initializer(source, path, settings, load_into)
    was_detector = source.spec.is_detector
    source_preset, width = infer_preset(source.network, was_detector)
    preset = settings.preset or source_preset
    unchanged = was_detector == detector and preset == source_preset and not settings.width
    if unchanged or preset is None:
        keep_grid = not settings.anchors and source.pretrained_layers is None
        return _create_loaded_model_initializer(
            source, path.resolve().stem, detector, load_into, keep_grid
        )
    return replace(_create_preset_initializer(preset, settings.width or width), load_into=load_into)


def _create_preset_initializer(name: str, width: float | None) -> ModelInitializer:
    def build(strides: tuple[int, ...]) -> Any:
        from yolo9000.model import build_network

        return build_network(name, width or PRESETS[name].width, strides)

    return ModelInitializer(name, PRESETS[name], build)


def _create_pretrained_initializer(name: str) -> ModelInitializer:
    """A preset's backbone from the hub, under the neck that ships with it."""

    def build(strides: tuple[int, ...]) -> Any:
        from yolo9000.model.backbones import Backbone

        return Backbone.load(PRESET_BACKBONES[name]).build_network(strides)

    def load_into(model: Any) -> list[str]:
        from yolo9000.model.weight_loading import load_bundled_weights

        return load_bundled_weights(name, model)

    return ModelInitializer(name, PRESETS[name], build, load_into, has_neck=True)


def _create_backbone_initializer(backbone: Any) -> ModelInitializer:
    from yolo9000.model.backbones import RANDOM_WEIGHTS_SUFFIX

    initializer = _create_neck_initializer(backbone.name, backbone)
    if backbone.name.lower().endswith(RANDOM_WEIGHTS_SUFFIX):
        return replace(initializer, preset=replace(initializer.preset, pretrained=None))
    lines = [f"Loaded the backbone {backbone.name}; the layers above it are new."]
    return replace(initializer, load_into=lambda _: lines)


def create_format_1_initializer(source: Any) -> ModelInitializer:
    """The network that a checkpoint of format 1 holds if its run named a backbone."""
    import keras

    from yolo9000.model.backbones import Backbone
    from yolo9000.model.networks import build_top_down_neck

    backbone = Backbone.load(source)

    def build(strides: tuple[int, ...]) -> Any:
        images, model = keras.Input((None, None, 3)), backbone.build_feature_extractor()
        stages = dict(zip(backbone.strides, keras.tree.flatten(model(images)), strict=True))
        return keras.Model(
            images, build_top_down_neck(stages, 0.25, strides or backbone.strides[-1:])
        )

    preset = replace(PRESETS["nano"], strides=backbone.strides, classifier_side=224, detecting=None)
    return replace(
        _create_backbone_initializer(backbone), preset=preset, build_network=build, has_neck=False
    )


def _create_reused_backbone_initializer(
    source: Any, path: Path, settings: NetworkSettings, load_into: Any
) -> ModelInitializer:
    from yolo9000.model.backbones import Backbone

    backbone = Backbone.from_model(source.network.name, source.extract_backbone().network)
    if settings.width or (
        settings.model and PRESET_BACKBONES.get(settings.preset) != backbone.name
    ):
        raise InputError(f"{path} is built on {backbone.name}. Leave out --model and --width.")
    return replace(_create_neck_initializer(path.resolve().stem, backbone), load_into=load_into)


def _create_neck_initializer(name: str, backbone: Any) -> ModelInitializer:
    presets = {
        backbone_name: PRESETS[str(preset)] for preset, backbone_name in PRESET_BACKBONES.items()
    }
    preset = presets.get(backbone.name) or replace(ANY_BACKBONE, strides=backbone.strides[:2])
    return ModelInitializer(name, preset, backbone.build_network, has_neck=True)


def _create_loaded_model_initializer(
    source: Any, name: str, detector: bool, load_into: Any, keep_grid: bool
) -> ModelInitializer:
    import keras

    from yolo9000.model.models import clone_architecture

    scales, side = source.spec.grid.scales, max(source.spec.input_size)
    source_strides = [scale.stride for scale in scales] or [32]
    strides = tuple(sorted(set(source_strides)))
    if not detector and scales:
        raise InputError(
            f"{name} is a detector. Add --data, or start a classifier from a classifier."
        )

    def build(requested: tuple[int, ...]) -> Any:
        copy = clone_architecture(source.network)
        if not requested or list(requested) == source_strides:
            return copy
        return keras.Model(
            copy.inputs[0], [copy.outputs[source_strides.index(s)] for s in requested]
        )

    anchors = sum(len(scale.anchors) for scale in scales) or None
    preset = Preset(1.0, strides, anchors, (side, max(side, LARGEST_CHOSEN_SIDE)), side)
    return ModelInitializer(
        name, preset, build, load_into, source.spec.grid if keep_grid and scales else None
    )


def check_class_coverage(model: Any, path: object, data: TrainingData) -> None:
    """Reject fine-tuning if the run keeps classes of it that have no training data."""
    if model.spec.is_detector != bool(data.boxed):
        return  # a classifier gives a detector its backbone, not its classes
    if kept := find_classes_without_data(model, data)[0]:
        raise InputError(
            f"Fine-tuning {path} would make it forget {format_list(kept)}, as this run has no "
            "images "
            "of them. Add their data with --data or --classify. To drop them, train with a --tree "
            "that lacks them and their ancestors. Only a model on a frozen backbone, such as base, "
            "can gain classes without the earlier images."
        )


def find_classes_without_data(model: Any, data: TrainingData) -> tuple[list[str], list[str]]:
    """The model's trained classes that the data lacks: those that the run would keep, and all.

    A run with image-level labels counts as keeping the descendants of any class that it keeps.
    """
    from yolo9000.model.weight_loading import match_labels

    old, labelled = model.spec.tree, data.image_labelled
    new_node = {
        old_node: new_node for new_node, old_node in zip(*match_labels(data.tree, old), strict=True)
    }
    with_data = data.tree.add_ancestors([*data.boxed_labels, *labelled.find_used_labels()])
    lacking = sorted(n for n in _find_trained_classes(model) if new_node.get(n) not in with_data)
    kept = [
        node
        for node in lacking
        if node in new_node
        or (labelled and not new_node.keys().isdisjoint(old.get_root_path(node)))
    ]
    return [old.labels[node] for node in kept], [old.labels[node] for node in lacking]


def _find_trained_classes(model: Any) -> set[int]:
    from yolo9000.inference.engines.keras_engine import KerasEngine

    spec = model.spec
    if spec.image_labels is not None or spec.head_nodes is not None:
        added = spec.means.classes.find_added_nodes() if spec.means else ()
        return {*(spec.boxed or ()), *(spec.image_labels or ()), *added}
    # Other models do not record them, but a class's weights stay 0 until its group is trained.
    kernels = [kernel for kernel, _ in KerasEngine(model).get_class_weights()]
    kernels = kernels or [model.head.kernel.numpy().T]
    changed = np.any([kernel.reshape(len(kernel), -1).any(axis=1) for kernel in kernels], axis=0)
    return set(np.flatnonzero(changed).tolist())
