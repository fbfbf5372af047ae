"""The `dinov2` backbone: DINOv2-Small's patch tokens, beside MobileNet's finer feature maps.

DINOv2's weights stay as they were published. A copy of its last two blocks, which was trained on
COCO and ships in this package, adds features that separate one object from the next.
"""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from yolo9000.boxes import Array
from yolo9000.downloads import DINOV2, MOBILENET
from yolo9000.model import backend
from yolo9000.model.backbones.timm import TimmLayers, apply_mobilenet, normalise_images
from yolo9000.model.layers import Shape
from yolo9000.presets import SHIPPED_WEIGHTS

TRAINED_PATCH = 14
POSITIONS = 37  # the side of the pretrained table of position embeddings
HEAD_WIDTH = 64
SHARED_BLOCKS = 10  # of 12; `TunedBlocks` take the tokens from there
EPSILON = 1e-6
CUBIC = -0.75  # PyTorch's bicubic coefficient, with which DINOv2 resizes that table


def build_dinov2_small() -> keras.Model:
    """RGB from 0 to 255 to feature maps at strides 8 and 16, and the regional class tokens."""
    images, blocks = keras.Input((None, None, 3)), TunedBlocks()
    shared, fine, patches, regions = extract_pretrained_features(images)
    patches = layers.Concatenate()([patches, blocks(shared)])
    with np.load(SHIPPED_WEIGHTS / "dinov2.npz") as file:
        blocks.load_parts(file)
    return keras.Model(images, [fine, patches, regions])


def extract_pretrained_features(images: Any) -> list[Any]:
    """The input of `TunedBlocks`, and the backbone's three outputs without those blocks' part."""
    normal, transformer = normalise_images(images), VisionTransformer(branch=SHARED_BLOCKS)
    tokens, regions, shared = transformer(normal)
    load_pretrained_weights(transformer)
    fine, middle, _ = apply_mobilenet(TimmLayers(MOBILENET), normal)
    return [shared, fine, layers.Concatenate()([tokens, middle]), regions]


class TransformerLayer(keras.layers.Layer):
    """The base of layers that consist of DINOv2's blocks. Their weights are `parts`, by name."""

    def _add_parts(self, shapes: dict[str, tuple[int, ...]], blocks: int, width: int) -> None:
        dense = {"qkv": (1, 3), "mix": (1, 1), "expand": (1, 4), "reduce": (4, 1)}
        for block in range(blocks):
            for name, (inputs, outputs) in dense.items():
                shapes[f"{name}_{block}_kernel"] = inputs * width, outputs * width
                shapes[f"{name}_{block}_bias"] = (outputs * width,)
                # A norm comes before the first of each pair, and a layer scale after the second.
                for part in ("gamma", "beta") if outputs > 1 else ("gamma",):
                    shapes[f"{name}_{block}_{part}"] = (width,)
        self.parts = {name: self.add_weight(s, "zeros", name=name) for name, s in shapes.items()}

    def load_parts(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, weight in self.parts.items():
            weight.assign(np.ascontiguousarray(arrays[name], np.float32))

    def _apply_layer_norm(self, tokens: Array, name: str) -> Array:
        gamma, beta = self.parts[f"{name}_gamma"], self.parts[f"{name}_beta"]
        return ops.layer_normalization(tokens, gamma, beta, epsilon=EPSILON)

    def _apply_dense(self, tokens: Array, name: str) -> Array:
        return ops.matmul(tokens, self.parts[f"{name}_kernel"]) + self.parts[f"{name}_bias"]

    def _apply_block(self, tokens: Array, block: int, attend: Callable[..., Array]) -> Array:
        """`attend` takes queries, keys and values, each (B, heads, tokens, `HEAD_WIDTH`)."""
        qkv, mix, expand, reduce = (f"{n}_{block}" for n in ("qkv", "mix", "expand", "reduce"))
        batch, width = ops.shape(tokens)[0], tokens.shape[-1]
        heads = self._apply_dense(self._apply_layer_norm(tokens, qkv), qkv)
        heads = ops.reshape(heads, (batch, -1, 3, width // HEAD_WIDTH, HEAD_WIDTH))
        attended = attend(*ops.unstack(ops.transpose(heads, (2, 0, 3, 1, 4))))
        attended = ops.reshape(ops.transpose(attended, (0, 2, 1, 3)), (batch, -1, width))
        tokens = tokens + self._apply_dense(attended, mix) * self.parts[f"{mix}_gamma"]
        hidden = ops.gelu(self._apply_dense(self._apply_layer_norm(tokens, expand), expand), False)
        return tokens + self._apply_dense(hidden, reduce) * self.parts[f"{reduce}_gamma"]


@keras.saving.register_keras_serializable("yolo9000")
class TunedBlocks(TransformerLayer):
    """Further transformer blocks and a projection, from (B, H, W, C) to (B, H, W, channels)."""

    def __init__(self, blocks: int = 2, channels: int = 128, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blocks, self.channels = blocks, channels

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        assert width
        shapes: dict[str, tuple[int, ...]] = {
            "last_gamma": (width,),
            "last_beta": (width,),
            "last_kernel": (width, self.channels),
            "last_bias": (self.channels,),
        }
        self._add_parts(shapes, self.blocks, width)

    def call(self, maps: Array) -> Array:
        batch, rows, columns, _ = ops.shape(maps)
        tokens = ops.reshape(maps, (batch, -1, maps.shape[-1]))
        for block in range(self.blocks):
            tokens = self._apply_block(tokens, block, backend.compute_attention)
        tokens = self._apply_dense(self._apply_layer_norm(tokens, "last"), "last")
        return ops.reshape(tokens, (batch, rows, columns, self.channels))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.channels)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "blocks": self.blocks, "channels": self.channels}


@keras.saving.register_keras_serializable("yolo9000")
class VisionTransformer(TransformerLayer):
    """DINOv2. Maps (B, H, W, 3) normalised images to patch tokens and to regional class tokens.

    The patch tokens are (B, H / patch, W / patch, width * len(taps)). The class token classifies
    fine-grained classes far better than they do, but it describes the whole image. So this layer
    adds copies of it that each attend to one region, which gives (B, regions, regions, width).
    No other token attends to those copies, so the pretrained outputs are unchanged.

    Args:
        taps: The blocks, counted from 1, whose tokens are returned. The last sets the depth.
        spread: The standard deviation of a region's Gaussian window, over the image's side.
        branch: If given, a third output has the patch tokens after this block, with no norm.
    """

    def __init__(
        self,
        patch: int = 16,
        width: int = 384,
        taps: tuple[int, ...] = (8, 12),
        regions: int = 5,
        spread: float = 0.15,
        branch: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.patch, self.width, self.taps = patch, width, tuple(taps)
        self.regions, self.spread, self.branch = regions, spread, branch

    def build(self, input_shape: Shape) -> None:
        width = self.width
        shapes: dict[str, tuple[int, ...]] = {
            "patch_kernel": (self.patch, self.patch, 3, width),
            "positions": (POSITIONS, POSITIONS, width),
            "class_token": (1, 1, width),
            "last_gamma": (width,),
            "last_beta": (width,),
        }
        self._add_parts(shapes, self.taps[-1], width)

    def windows(self) -> np.ndarray:
        """(37, 37, regions ** 2) attention biases for the patches. Their exponentials average 1."""
        centres, positions = ((np.arange(n) + 0.5) / n for n in (self.regions, POSITIONS))
        logs = -0.5 * np.square((positions[:, None] - centres) / self.spread)
        logs -= np.log(np.exp(logs).mean(axis=0))
        both = logs[:, None, :, None] + logs[None, :, None, :]
        return both.reshape(POSITIONS, POSITIONS, -1).astype(np.float32)

    def class_token_biases(self) -> np.ndarray:
        """(regions ** 2, regions ** 2 + 1) biases that hide all other class tokens from each."""
        count = self.regions**2
        return (np.eye(count, count + 1, dtype=np.float32) - 1) * 1e4

    def call(self, images: Array) -> list[Array]:
        parts, count = self.parts, self.regions**2
        patches = ops.conv(images, parts["patch_kernel"], self.patch)
        batch, rows, columns, _ = ops.shape(patches)
        patches = ops.reshape(patches, (batch, -1, self.width))
        patches += _interpolate_position_embeddings(parts["positions"], rows, columns)
        windows = _interpolate_position_embeddings(
            ops.cast(self.windows(), patches.dtype), rows, columns
        )
        token_biases = ops.cast(self.class_token_biases(), patches.dtype)
        # The tokens are in this order: regional class tokens, the class token, patches.
        biases = ops.concatenate([token_biases, ops.transpose(windows)], axis=1)
        classes = ops.tile(parts["class_token"], (batch, count + 1, 1))

        def apply_attention(queries: Array, keys: Array, values: Array) -> Array:
            regional = backend.compute_attention(queries[:, :, :count], keys, values, biases)
            plain = backend.compute_attention(
                *(tensor[:, :, count:] for tensor in (queries, keys, values))
            )
            return ops.concatenate([regional, plain], axis=2)

        def as_maps(tokens: Array) -> Array:
            return ops.reshape(tokens[:, count + 1 :], (batch, rows, columns, tokens.shape[-1]))

        tokens, tapped, branched = ops.concatenate([classes, patches], axis=1), [], []
        for block in range(self.taps[-1]):
            tokens = self._apply_block(tokens, block, apply_attention)
            if block + 1 in self.taps:
                tapped.append(self._apply_layer_norm(tokens, "last"))
            if block + 1 == self.branch:
                branched.append(as_maps(tokens))
        return [
            as_maps(ops.concatenate(tapped, axis=-1)),
            ops.reshape(tapped[-1][:, :count], (batch, self.regions, self.regions, self.width)),
            *branched,
        ]

    def compute_output_shape(self, input_shape: Shape) -> list[Shape]:
        batch, *sides, _ = input_shape
        cells = batch, *(side and side // self.patch for side in sides)
        return [
            (*cells, self.width * len(self.taps)),
            (batch, self.regions, self.regions, self.width),
            *([(*cells, self.width)] if self.branch else []),
        ]

    def get_config(self) -> dict[str, Any]:
        names = ("patch", "width", "taps", "regions", "spread", "branch")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _interpolate_position_embeddings(table: Array, rows: Array, columns: Array) -> Array:
    """Resize (37, 37, C) to (rows * columns, C), as PyTorch's bicubic does on either backend."""

    def compute_weights(count: Array) -> Array:
        positions = (ops.cast(ops.arange(count), "float32") + 0.5) * POSITIONS
        taps = np.arange(-2, POSITIONS + 2)
        gaps = ops.abs(
            positions[:, None] / ops.cast(count, "float32") - 0.5 - ops.cast(taps, "float32")
        )
        near = ((CUBIC + 2) * gaps - (CUBIC + 3)) * gaps**2 + 1
        far = CUBIC * (((gaps - 5) * gaps + 8) * gaps - 4)
        cubic = ops.where(gaps <= 1, near, ops.where(gaps < 2, far, 0.0))
        clamped = np.eye(POSITIONS, dtype=np.float32)[taps.clip(0, POSITIONS - 1)]
        return ops.cast(ops.matmul(cubic, clamped), table.dtype)

    resized_columns = ops.einsum("xj,ijc->ixc", compute_weights(columns), table)
    return ops.reshape(
        ops.einsum("yi,ixc->yxc", compute_weights(rows), resized_columns), (-1, table.shape[-1])
    )


def load_pretrained_weights(layer: VisionTransformer) -> None:
    layer.load_parts(load_pretrained_parts(layer.patch, layer.taps[-1]))


def load_pretrained_parts(patch: int, block_count: int) -> dict[str, np.ndarray]:
    """DINOv2-Small's weights from the model hub, as a `VisionTransformer`'s `parts`.

    If the patch size is not DINOv2's 14, a bilinear resize to 14 px is folded into the patch
    kernel. With patches of 16 px, it has the same strides and input sizes as the other backbones.
    """
    trained = DINOV2.load_weights()
    pixel_positions = (np.arange(TRAINED_PATCH) + 0.5) * patch / TRAINED_PATCH - 0.5
    resize = np.maximum(0, 1 - abs(pixel_positions[:, None] - np.arange(patch)))
    kernel = trained["embeddings.patch_embeddings.projection.weight"]
    first, positions = np.split(trained["embeddings.position_embeddings"][0], [1])
    positions = positions + trained["embeddings.patch_embeddings.projection.bias"]
    values = {
        "patch_kernel": (resize.T @ kernel @ resize).transpose(2, 3, 1, 0),
        "positions": positions.reshape(POSITIONS, POSITIONS, -1),
        "class_token": trained["embeddings.cls_token"] + first,
        "last_gamma": trained["layernorm.weight"],
        "last_beta": trained["layernorm.bias"],
    }
    return values | _extract_pretrained_blocks(trained, range(block_count))


def load_untuned(layer: TunedBlocks, projection: np.ndarray) -> None:
    """Load DINOv2's own last blocks into a built layer, with this (width, channels) kernel."""
    trained = DINOV2.load_weights()
    values = {
        "last_gamma": trained["layernorm.weight"],
        "last_beta": trained["layernorm.bias"],
        "last_kernel": projection,
        "last_bias": np.zeros(layer.channels),
    }
    blocks = range(SHARED_BLOCKS, SHARED_BLOCKS + layer.blocks)
    layer.load_parts(values | _extract_pretrained_blocks(trained, blocks))


def _extract_pretrained_blocks(
    trained: Mapping[str, np.ndarray], blocks: range
) -> dict[str, np.ndarray]:
    """The `parts` of these blocks from the hub's weights. They are numbered again from 0."""
    attention = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    sources = {
        "qkv": (attention, {"gamma": "norm1.weight", "beta": "norm1.bias"}),
        "mix": (["attention.output.dense"], {"gamma": "layer_scale1.lambda1"}),
        "expand": (["mlp.fc1"], {"gamma": "norm2.weight", "beta": "norm2.bias"}),
        "reduce": (["mlp.fc2"], {"gamma": "layer_scale2.lambda1"}),
    }
    values = {}
    for number, block in enumerate(blocks):
        prefix = f"encoder.layer.{block}"
        for name, (dense, vectors) in sources.items():
            for keras_name, hub_name in (("kernel", "weight"), ("bias", "bias")):
                joined = np.concatenate(
                    [trained[f"{prefix}.{layer_name}.{hub_name}"] for layer_name in dense]
                )
                values[f"{name}_{number}_{keras_name}"] = joined.T
            for keras_name, hub_name in vectors.items():
                values[f"{name}_{number}_{keras_name}"] = trained[f"{prefix}.{hub_name}"]
    return values
