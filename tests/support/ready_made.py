"""Tiny models with the structure of `base`: one with random weights, one that reads colours."""

import json
from dataclasses import replace

import cv2
import msgspec
import numpy as np
from msgspec import structs

from yolo9000 import WordTree
from yolo9000.data import head_configs as configs
from yolo9000.data.class_means import ClassMeans
from yolo9000.data.grid import Grid
from yolo9000.data.spec import ModelSpec
from yolo9000.inference.decoding import Decoder
from yolo9000.presets import PROTOTYPE_RULE_FILE
from yolo9000.roi_heads.base import BatchContext
from yolo9000.roi_heads.prototypes import compute_box_vectors

_PARENTS = {
    **dict.fromkeys(["animal", "vehicle", "person", "food"]),
    **dict.fromkeys(["mammal", "bird"], "animal"),
    **dict.fromkeys(["dog", "badger"], "mammal"),
    **dict.fromkeys(["terrier", "poodle"], "dog"),
    **dict.fromkeys(["American robin", "wren"], "bird"),
    "car": "vehicle",
    "jack": "food",
}
TREE = WordTree(list(_PARENTS), [[None, *_PARENTS].index(name) - 1 for name in _PARENTS.values()])
COARSE_CLASSES = ["person", "bird", "dog", "car"]
# The class of each of the crop network's logits. None is no object, and poodle has two rows.
ROW_CLASSES = [None, "person", "badger", "terrier", "poodle", "poodle", "American robin", "wren"]
ROW_CLASSES += ["car", "jack"]
RULE = configs.CropRule(0.8, 0.03, (3.0,), 1.0, 0.0, 1e-3, 1.0, 8.0)
CROP_SIDE, IMAGE_SIDE = 16, 64

# For each kind of object: its colour, the detector's class for it, and the crop network's.
OBJECTS = {
    "terrier": ((255, 0, 0), "dog", "terrier"),
    "poodle": ((255, 128, 0), "dog", "poodle"),
    "badger": ((255, 0, 128), "dog", "badger"),
    "robin": ((0, 255, 0), "bird", "American robin"),
    "wren": ((128, 255, 0), "bird", "wren"),
    "tern": ((0, 255, 128), "bird", None),
    "gull": ((0, 255, 255), "bird", None),
    "skua": ((255, 255, 0), "bird", None),
    "car": ((0, 0, 255), "car", "car"),
    "person": ((255, 255, 255), "person", "person"),
    "jack": ((128, 0, 255), None, "jack"),
}
QUADRANT_BOXES = np.array([[x, y, x + 24, y + 24] for y in (4, 36) for x in (4, 36)])
_BLOTCHES = np.random.default_rng(0).integers(0, 256, (5, 5, 5, 3), np.uint8)
BLOTCHED_IMAGES = np.stack([cv2.resize(image, (IMAGE_SIDE, IMAGE_SIDE)) for image in _BLOTCHES])


def build_base_spec(query_count, feature_widths, **crop_options):
    crop_head = configs.CropClassification(
        side=CROP_SIDE,
        feature_widths=feature_widths,
        row_nodes=tuple(TREE.index(name) if name else -1 for name in ROW_CLASSES),
        open_nodes=(TREE.index("animal"),),
        trusted_nodes=(TREE.index("person"), TREE.index("car")),
        rule=RULE,
        **crop_options,
    )
    head_nodes = tuple(map(TREE.index, COARSE_CLASSES))
    return ModelSpec(
        TREE,
        Grid(()),
        (IMAGE_SIDE, IMAGE_SIDE),
        "area",
        boxed=head_nodes,
        large_object=(24, 24),
        head_nodes=head_nodes,
        means=ClassMeans.create_empty((), sum(feature_widths)),
        proposals=configs.QueryProposals(count=query_count),
        roi_heads=(crop_head,),
        tree_threshold=0.6,
    )


def draw_objects(*names, seed=0):
    """A black image with up to four `OBJECTS`, one in each of the `QUADRANT_BOXES`."""
    pixels, rng = np.zeros((IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8), np.random.default_rng(seed)
    for name, (x0, y0, x1, y1) in zip(names, QUADRANT_BOXES, strict=False):
        if name:
            pixels[y0:y1, x0:x1] = np.clip(OBJECTS[name][0] + rng.integers(-6, 7, 3), 0, 255)
    return pixels


def _apply_dense(tokens, kernel, bias=0.0, activation=None):
    import keras

    from yolo9000.model.backbones.transformer_parts import apply_with_weights

    layer = keras.layers.Dense(kernel.shape[1], activation, kernel_initializer="zeros")
    return apply_with_weights(layer, tokens, kernel, np.zeros(kernel.shape[1]) + bias)


def _match_colours(images, stride):
    """(B, cells, objects): near 1 where a cell's centre has an object's colour, and else 0."""
    from yolo9000.model import ConvBlock, FlattenCells
    from yolo9000.model.backbones.transformer_parts import apply_with_weights

    window = np.zeros((stride, stride, 1, 1))
    window[stride // 2, stride // 2] = 1
    layer = ConvBlock(3, stride, stride, padding=0, norm=False, activation="linear")
    colours = FlattenCells()(apply_with_weights(layer, images, window * np.eye(3), np.zeros(3)))
    signs = np.hstack([np.eye(3), -np.eye(3)])
    offsets = np.array([colour for colour, _, _ in OBJECTS.values()]) @ signs
    gaps = _apply_dense(colours, np.tile(signs, len(OBJECTS)), -offsets.ravel(), "relu")
    return _apply_dense(gaps, -np.eye(len(OBJECTS)).repeat(6, axis=0) / 100, 1, "relu")


def build_colour_base(**crop_options):
    """A model that finds and classifies what `draw_objects` draws, as `OBJECTS` lists."""
    import keras

    from yolo9000.model import QueryModel
    from yolo9000.model.backbones.transformer_parts import apply_learned_tokens

    def encode_classes(column, classes):
        return np.array([[row[column] == name for name in classes] for row in OBJECTS.values()])

    images, crops = keras.Input((None, None, 3)), keras.Input((CROP_SIDE, CROP_SIDE, 3))
    matches = _match_colours(keras.layers.Resizing(IMAGE_SIDE, IMAGE_SIDE)(images), IMAGE_SIDE // 2)
    starts, ends = np.split(QUADRANT_BOXES / IMAGE_SIDE, 2, axis=1)
    fractions = np.hstack([(starts + ends) / 2, ends - starts])
    boxes = apply_learned_tokens(
        _apply_dense(matches, np.zeros((len(OBJECTS), 4))), np.log(fractions / (1 - fractions))
    )
    kernel = np.c_[encode_classes(1, COARSE_CLASSES) * 9.0, np.full(len(OBJECTS), -6)]
    logits = _apply_dense(matches, kernel, [0, 0, 0, 0, 11])  # the last is for no object
    network = keras.Model(images, [boxes, logits])

    matches = _match_colours(crops, CROP_SIDE)
    features = _apply_dense(matches, np.eye(len(OBJECTS), 32), 0.03)
    logits = _apply_dense(matches, encode_classes(2, ROW_CLASSES) * 20.0)
    spec = build_base_spec(len(QUADRANT_BOXES), (32,), **crop_options)
    return QueryModel(network, spec, keras.Model(crops, [features, logits]), name="base")


def build_random_base(proposals="queries", has_added_classes=False):
    """With every kind of layer that `base` has. `proposals` may also be "grid"."""
    import keras
    from keras import layers

    from yolo9000 import model as parts

    def attend(tokens, memory):
        update = parts.Attention(2)([layers.Dense(8, "gelu")(x) for x in (tokens, memory, memory)])
        return layers.LayerNormalization(epsilon=1e-5)(layers.Add()([tokens, update]))

    def embed_patches(pixels, stride):
        layer = parts.ConvBlock(8, stride, stride, padding=0, norm=False, activation="tanh")
        return layer(layers.Rescaling(1 / 255, -0.5)(pixels))

    crops, images = keras.Input((CROP_SIDE, CROP_SIDE, 3)), keras.Input((None, None, 3))
    maps = embed_patches(crops, 4)
    update = layers.Dense(8, "gelu")(layers.LayerNormalization(epsilon=1e-5)(maps))
    patches = parts.FlattenCells()(layers.Add()([maps, update]))
    tokens = layers.Concatenate(axis=1)([parts.LearnedTokens(1)(patches), patches])
    tokens = attend(tokens, tokens)
    class_token = layers.Cropping1D((0, 16))(tokens)
    pooled = parts.FlattenCells()(layers.GlobalAveragePooling2D(keepdims=True)(maps))
    features = layers.Concatenate()([class_token, pooled])
    crop_network = keras.Model(crops, [features, layers.Dense(len(ROW_CLASSES))(class_token)])
    spec, maps = build_base_spec(12, (8, 8)), embed_patches(images, 8)
    if proposals == "queries":
        positions = parts.FlattenCells()(parts.SinePositions()(maps))
        memory = layers.Add()([parts.FlattenCells()(maps), positions])
        queries = attend(parts.LearnedTokens(12)(memory), memory)
        network = keras.Model(images, [layers.Dense(count)(queries) for count in (4, 5)])
        model = parts.QueryModel(network, spec, crop_network, name="base")
    else:
        (crop_head,) = spec.roi_heads
        spec = replace(
            spec,
            grid=Grid.anchor_free((8,)),
            resize="stretch",
            means=ClassMeans.create_empty(((0, 8),)),
            proposals=configs.GridProposals(voting=configs.BoxVoting(), max_count=40),
            roi_heads=(
                configs.OutlineFitting("map_0", (0, 8)),
                configs.DuplicateSuppression(),
                structs.replace(crop_head, rule=structs.replace(RULE, subject_gain=0)),
            ),
        )
        network = keras.Model(images, [maps, embed_patches(images, 8)])
        model = parts.DetectionModel(network, spec, crop_network, name="base")
    rng = np.random.default_rng(8)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(0, 0.4, weight.shape) + ("gamma" in weight.name))
    if has_added_classes:
        model.spec = _add_classes(model.spec, _compute_subject_vectors(model), rng)
    return model


def _compute_subject_vectors(model):
    """For each of `BLOTCHED_IMAGES`, the vector of its first box."""
    from yolo9000.inference.engines.keras_engine import KerasEngine

    engine = KerasEngine(model)
    outputs = zip(*engine(BLOTCHED_IMAGES), strict=True)
    options = BatchContext(0, engine.run_crop_network)
    decoded = Decoder(model.spec).decode(
        BLOTCHED_IMAGES, outputs, engine.get_class_weights(), options
    )
    return np.array([compute_box_vectors(model.spec, *x)[0] for x in zip(*decoded, strict=True)])


def _add_classes(spec, centres, rng):
    """Examples near five centres: of two new classes, two known ones, and a background."""
    tree = WordTree([*TREE.names, "tern", "widget"], [*TREE.parents, TREE.index("bird"), -1])
    nodes = np.repeat([*map(tree.index, ("widget", "tern", "dog", "wren")), -1], 3)
    vectors = centres.repeat(3, axis=0) + rng.normal(0, 0.05, (len(nodes), centres.shape[1]))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    seen_as = np.repeat([-1, *map(tree.index, ("bird", "mammal", "bird")), -1], 3)
    means = spec.means.add_examples(nodes, vectors, np.full(len(nodes), 0.3), seen_as, added=True)
    head = msgspec.convert(
        json.loads(PROTOTYPE_RULE_FILE.read_text())["crops"], configs.PrototypeMatching
    )
    # The step is low and wide, so that the classes take a fraction of many boxes.
    discriminant = structs.replace(head.discriminant, known_threshold=0.0, known_softness=0.3)
    heads = (*spec.roi_heads, structs.replace(head, discriminant=discriminant))
    return replace(spec, tree=tree, means=means, roi_heads=heads)
