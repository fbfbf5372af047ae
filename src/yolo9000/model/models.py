"""The detector and the classifier as Keras models, and how to load and copy them.

Each is a network, which gives feature maps, with heads on top and a `ModelSpec`. All three are
stored in one `.keras` file.
"""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from msgspec import structs

from yolo9000.boxes import Array
from yolo9000.data.head_configs import (
    EdgeVoting,
    Format2ImageNet,
    GridProposals,
    get_pooled_map_names,
)
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError
from yolo9000.model import backend
from yolo9000.model.backend import as_array
from yolo9000.model.head import (
    BOX_MEAN_GAIN,
    BoxMeanHead,
    DetectionHead,
    Predictions,
    build_edge_network,
)
from yolo9000.model.layers import ConvBlock
from yolo9000.model.loss import METRICS, TERMS, DetectionLoss, TreeLoss

# The names of the two layers of a network whose neck can be trained on cached feature maps.
BACKBONE_MODEL, NECK_MODEL = "backbone_model", "neck"


class SpecModel(keras.Model):
    """The base of both models: a network from (B, H, W, 3) RGB, 0 to 255, to feature maps.

    If the network is just a neck, the model takes a backbone's feature maps instead of images.

    Attributes:
        crop_network: The second network of a `CropClassification` head, if the spec has one.
        pretrained_layers: The names of the layers that were loaded, if a file held only some.
    """

    pretrained_layers: frozenset[str] | None = None

    def __init__(
        self,
        network: keras.Model,
        spec: ModelSpec,
        crop_network: keras.Model | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.network = network
        self.spec = spec
        self.crop_network = crop_network

    def compute_feature_maps(self, images: Array, training: bool) -> list[Array]:
        training = training and self.network.trainable
        inputs = ops.cast(images, "float32") if self.takes_images else list(images)
        return list(keras.tree.flatten(self.network(inputs, training=training)))

    def call(self, images: Array, training: bool = False) -> Any:
        return [ops.cast(x, "float32") for x in self.compute_feature_maps(images, training)]

    @property
    def takes_images(self) -> bool:
        return bool(self.network.name != NECK_MODEL)

    @property
    def has_neck(self) -> bool:
        return any(layer.name == NECK_MODEL for layer in self.network.layers)

    def extract_backbone(self) -> "SpecModel":
        """The backbone as a model of its own, which shares its weights with this one."""
        return SpecModel(self.network.get_layer(BACKBONE_MODEL), self.spec)

    def clone_neck_and_heads(self) -> Self:
        """A copy of the neck and the heads, which takes the backbone's feature maps."""
        part = type(self)(clone_architecture(self.network.get_layer(NECK_MODEL)), self.spec)
        part.set_weights([weight.numpy() for weight in self.weights[-len(part.weights) :]])
        return part

    def set_last_weights(self, arrays: Sequence[Array]) -> None:
        """Set all the weights, or just those of the neck and the heads, which come last."""
        for weight, array in zip(self.weights[-len(arrays) :], arrays, strict=True):
            weight.assign(array)
        refresh_normalisation_state(self)

    def compile(self, optimizer: Any, **kwargs: Any) -> None:
        # XLA would compile again for every input size and number of boxes.
        super().compile(optimizer, **{"jit_compile": False, **kwargs})
        self.optimizer.build(self.trainable_variables)
        backend.set_kernel_memory_format(self.optimizer.variables)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "network": keras.saving.serialize_keras_object(self.network),
            "spec": self.spec.to_config(),
            "crop_network": keras.saving.serialize_keras_object(self.crop_network),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        network = keras.saving.deserialize_keras_object(config["network"])
        spec = ModelSpec.from_config(config["spec"], len(network.outputs))
        crop_network = keras.saving.deserialize_keras_object(config.get("crop_network"))
        return cls(network, spec, crop_network=crop_network, name=config["name"])


@keras.saving.register_keras_serializable("yolo9000")
class DetectionModel(SpecModel):
    """A detector. Maps (B, H, W, 3) RGB from 0 to 255 to raw outputs (B, N, 5) and features.

    The raw outputs are the box and the objectness of each of N anchors. Class logits are computed
    later from the features, which are a list with one entry for each output of the network. If
    the spec has `EdgeVoting`, the `edge_network`'s votes on the first feature map come last.

    Args:
        network: Maps images to one feature map for each scale of the spec's grid. Each further
            feature map gets a `BoxMeanHead`, and becomes one of the spec's `pooled_maps`.
        spec: The labels, the anchors and the input size.
    """

    def __init__(
        self,
        network: keras.Model,
        spec: ModelSpec,
        crop_network: keras.Model | None = None,
        **kwargs: Any,
    ) -> None:
        imagenet, edges = spec.find_roi_head(Format2ImageNet), spec.find_roi_head(EdgeVoting)
        pooled_count = len(network.outputs) - len(spec.grid.scales) - bool(imagenet)
        assert isinstance(spec.proposals, GridProposals)
        proposals = structs.replace(spec.proposals, pooled_maps=get_pooled_map_names(pooled_count))
        super().__init__(network, replace(spec, proposals=proposals), crop_network, **kwargs)
        self.heads = [DetectionHead(len(s.anchors), len(spec.head_tree)) for s in spec.grid.scales]
        self.mean_heads = [BoxMeanHead(len(spec.head_tree)) for _ in range(pooled_count)]
        self.imagenet = None
        if imagenet:
            self.imagenet = keras.layers.Dense(len(imagenet.nodes), trainable=False)
        self.edge_network = edges and build_edge_network(network.outputs[0].shape, edges.channels)
        self.term_means = _TermMeans()
        self.build()

    def build(self, input_shape: Any = None) -> None:
        heads: list[keras.Layer] = [*self.heads, *self.mean_heads]
        heads += [self.imagenet] if self.imagenet else []
        for head, output in zip(heads, self.network.outputs, strict=True):
            if not head.built:
                head.build(output.shape)

    def call(self, images: Array, training: bool = False) -> tuple[Array, list[Array]]:
        maps = self.compute_feature_maps(images, training)
        outputs = [head(feature_map) for head, feature_map in zip(self.heads, maps, strict=False)]
        raw, features = zip(*outputs, strict=True)
        extra_maps = [ops.cast(feature_map, "float32") for feature_map in maps[len(outputs) :]]
        if self.edge_network:
            extra_maps.append(ops.cast(self.edge_network(maps[0]), "float32"))
        return ops.concatenate(raw, axis=1), [*features, *extra_maps]

    def class_weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each feature map, a (classes, anchors, C) kernel and a (classes, anchors) bias."""
        pairs = [(as_array(h.class_kernel.value), as_array(h.class_bias.value)) for h in self.heads]
        for head in self.mean_heads:
            kernel = as_array(head.class_kernel.value)[:, None] * np.float32(BOX_MEAN_GAIN)
            pairs.append((kernel, np.zeros((len(kernel), 1), np.float32)))
        if self.imagenet:
            kernel, bias = (as_array(weight.value) for weight in self.imagenet.weights)
            pairs.append((kernel.T[:, None], bias[:, None]))
        return pairs

    def compile(self, optimizer: Any, loss: DetectionLoss | None = None, **kwargs: Any) -> None:
        """Prepare for `fit` on batches of images and their targets from a `TargetEncoder`."""
        super().compile(optimizer, **kwargs)
        self.detection_loss = loss or DetectionLoss()

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Array:
        raw, features = y_pred
        predictions = Predictions(
            raw,
            features,
            self.heads,
            self.spec.grid,
            self.mean_heads,
            self.spec.find_roi_head(EdgeVoting),
        )
        # Keras leaves a torch DataLoader's batches as they are: arrays, or tensors on the CPU.
        targets = keras.tree.map_structure(ops.convert_to_tensor, y)
        terms = self.detection_loss(predictions, targets)
        self.term_means.update_state(terms)
        return sum([*(terms[name] for name in TERMS), *self.losses])


@keras.saving.register_keras_serializable("yolo9000")
class QueryModel(SpecModel):
    """A detector whose network gives boxes and class logits itself, as DETR does."""

    def __init__(self, *arguments: Any, **kwargs: Any) -> None:
        super().__init__(*arguments, **kwargs)
        self.built = True


@keras.saving.register_keras_serializable("yolo9000")
class ClassificationModel(SpecModel):
    """A classifier. Maps (B, H, W, 3) RGB from 0 to 255 to (B, len(tree)) logits.

    Darknet pools after its last convolution, which is linear. Pooling first gives the same logits
    with less work.
    """

    def __init__(self, network: keras.Model, spec: ModelSpec, **kwargs: Any) -> None:
        super().__init__(network, replace(spec, task="classification"), **kwargs)
        self.head = keras.layers.Dense(len(spec.tree), kernel_initializer="zeros", dtype="float32")
        self.build()

    def build(self, input_shape: Any = None) -> None:
        if not self.head.built:
            self.head.build((None, self.network.outputs[0].shape[-1]))

    def call(self, images: Array, training: bool = False) -> Array:
        (maps,) = self.compute_feature_maps(images, training)
        return self.head(ops.mean(ops.cast(maps, "float32"), axis=(1, 2)))

    def compile(self, optimizer: Any, loss: Any = None, **kwargs: Any) -> None:
        """Prepare for `fit` on batches of images and the node indices of their labels."""
        super().compile(optimizer, loss=loss or TreeLoss(self.spec.tree), **kwargs)


class _TermMeans(keras.metrics.Metric):
    """The running means of all logged terms, in one variable because a metric each is slower."""

    NAMES = (*TERMS, *METRICS)

    def __init__(self) -> None:
        super().__init__(name="terms", dtype="float32")
        self.totals = self.add_variable((len(self.NAMES) + 1,), "zeros", name="totals")

    def update_state(self, terms: dict[str, Array]) -> None:
        values = ops.stack([ops.ones(()), *(terms[name] for name in self.NAMES)])
        self.totals.assign_add(ops.stop_gradient(values))

    def save_own_variables(self, store: Any) -> None:
        """Save nothing, so that model files do not depend on which terms are logged."""

    def load_own_variables(self, store: Any) -> None:
        """Nothing was saved."""

    def result(self) -> dict[str, Array]:
        means = self.totals[1:] / ops.maximum(self.totals[0], 1.0)
        return dict(zip(self.NAMES, ops.unstack(means), strict=True))


def load_keras(path: Path) -> SpecModel:
    """Load a detector or a classifier from a `.keras` file."""
    hint = "Give a model.keras that `yolo9000 train` wrote."
    try:
        model = keras.saving.load_model(path.absolute(), compile=False)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        reason = str(error).strip().rpartition("\n")[2][-200:]
        raise InputError(f"Cannot load {path}: {reason}. {hint}") from None
    if not isinstance(model, SpecModel):
        raise InputError(f"{path} is another kind of Keras model. {hint}")
    return model


def fold_batch_norm(model: SpecModel, bfloat16: bool) -> SpecModel:
    """A faster copy that cannot be trained, as batch norm is folded into its convolutions."""
    pairs = []

    def clone(layer: Any) -> Any:
        if not isinstance(layer, keras.Layer):  # bare arithmetic on tensors, which has no state
            return layer
        config = layer.get_config() | ({"norm": False} if isinstance(layer, ConvBlock) else {})
        pairs.append((layer, copy := type(layer).from_config(config)))
        return copy

    def clone_network(network: keras.Model) -> keras.Model:
        copy = keras.models.clone_model(network, clone_function=clone, recursive=True)
        if bfloat16:
            use_bfloat16(copy)
        return copy

    crop_network = model.crop_network and clone_network(model.crop_network)
    folded = type(model)(clone_network(model.network), model.spec, crop_network=crop_network)
    layer_pairs = zip(model.layers, folded.layers, strict=True)
    pairs += [pair for pair in layer_pairs if not isinstance(pair[0], keras.Model)]  # the heads
    if isinstance(model, DetectionModel) and model.edge_network:
        copy_weights(model.edge_network, folded.edge_network)
    for layer, copy in pairs:
        copy.set_weights(layer.folded() if isinstance(layer, ConvBlock) else layer.get_weights())
    refresh_normalisation_state(folded)
    return folded


def use_bfloat16(network: keras.Model) -> None:
    """Make a network compute in bfloat16. Its weights stay float32."""
    for layer in iterate_layers(network):
        layer.dtype_policy = "mixed_bfloat16"
        if isinstance(layer, keras.layers.Identity):
            layer.autocast = False  # a neck passes large feature maps on to float32 heads
    refresh_normalisation_state(
        network
    )  # a resumed run does this too, and must round the statistics alike


def clone_with_weights(network: keras.Model) -> keras.Model:
    """An independent copy of a network, with its weights."""
    copy_weights(network, copy := clone_architecture(network))
    return copy


def clone_architecture(network: keras.Model) -> keras.Model:
    """A network of the same architecture, with newly initialised weights."""
    return keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(network))


def copy_weights(source: keras.Layer, target: keras.Layer) -> None:
    target.set_weights(source.get_weights())
    refresh_normalisation_state(target)


def refresh_normalisation_state(model: keras.Layer) -> None:
    """Call this after assigning weights, as `Normalization` caches its mean and variance."""
    for layer in iterate_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def iterate_layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    """A layer and, if it is a model, all the layers nested in it."""
    yield layer
    for inner in getattr(layer, "layers", ()):
        yield from iterate_layers(inner)
