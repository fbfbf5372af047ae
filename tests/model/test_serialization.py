"""Every class that is registered with Keras survives its config and a `.keras` file."""

import json
import pkgutil
from importlib import import_module

import keras
import numpy as np
import pytest
from keras import ops

import yolo9000.model
from support.ready_made import build_random_base
from yolo9000 import WordTree
from yolo9000.model import (
    Attention,
    BoxMeanHead,
    ClassificationModel,
    ConvBlock,
    DetectionHead,
    DetectionModel,
    FlattenCells,
    Grid,
    LearnedTokens,
    ModelSpec,
    QueryModel,
    Reorg,
    Scale,
    SinePositions,
    TreeLoss,
    TreeSoftmax,
    TunedBlocks,
    VisionTransformer,
)
from yolo9000.model.layers import ChannelGroup, PoolPadding

pytestmark = pytest.mark.keras
RNG = np.random.default_rng(0)
TREE = WordTree(["animal", "dog", "terrier", "cat", "thing"], [-1, 0, 1, 0, -1])
GRID = Grid((Scale(2, ((3, 4), (6, 5)), 1.5),), 2.0, "squared")
MAPS, IMAGES, LOGITS = (
    RNG.normal(size=shape).astype(np.float32) for shape in ((2, 4, 6, 4), (2, 8, 12, 3), (2, 5))
)
TOKENS = MAPS.reshape(2, -1, 4)
BOXES, INDICES = np.float32([[0.1, 0.2, 0.6, 0.9], [0, 0, 1, 0.5]]), np.int32([1, 0])


def build_stub_network(outputs):
    images = keras.Input((None, None, 3))
    return keras.Model(images, [ConvBlock(4, 3, 2)(images) for _ in range(outputs)])


# What builds each class, with no option at its default, and the arguments to call it with.
CASES = {
    Attention: (lambda: Attention(2), [[TOKENS[:, :3], TOKENS, TOKENS * 2]]),
    BoxMeanHead: (lambda: BoxMeanHead(3), [MAPS, INDICES, BOXES, np.int32([2, 0])]),
    ChannelGroup: (lambda: ChannelGroup(2, 1), [MAPS]),
    ClassificationModel: (
        lambda: ClassificationModel(
            build_stub_network(1), ModelSpec(TREE, Grid(()), (12, 8), "stretch")
        ),
        [IMAGES],
    ),
    ConvBlock: (lambda: ConvBlock(6, 1, 2, 2, 1, False, "tanh", 0.1), [MAPS]),
    DetectionHead: (lambda: DetectionHead(2, 3), [MAPS]),
    DetectionModel: (
        lambda: DetectionModel(
            build_stub_network(2), ModelSpec(TREE, GRID, (12, 8), nms=0.3, boxed=(1,))
        ),
        [IMAGES],
    ),
    FlattenCells: (FlattenCells, [MAPS]),
    LearnedTokens: (lambda: LearnedTokens(3), [TOKENS]),
    PoolPadding: (lambda: PoolPadding(3), [MAPS]),
    QueryModel: (build_random_base, [IMAGES]),
    Reorg: (Reorg, [MAPS]),
    SinePositions: (SinePositions, [MAPS]),
    TreeLoss: (lambda: TreeLoss(TREE, 0.2, reduction="sum"), [INDICES, LOGITS]),
    TreeSoftmax: (lambda: TreeSoftmax(TREE, conditional=True), [LOGITS]),
    TunedBlocks: (lambda: TunedBlocks(1, 3), [np.tile(MAPS[..., :4], 16)]),
    VisionTransformer: (lambda: VisionTransformer(4, 64, (1, 2), 2, 0.3, 1), [IMAGES]),
}


def compute_outputs(function, *arguments):
    results = function(*keras.tree.map_structure(ops.convert_to_tensor, arguments))
    return [ops.convert_to_numpy(tensor) for tensor in keras.tree.flatten(results)]


def save_and_load(original, arguments):
    """Save `original` to a `.keras` file, and return the reloaded callable."""
    if isinstance(original, keras.Model):
        original.save("model.keras")
        return keras.saving.load_model("model.keras")
    inputs = keras.tree.map_structure(
        lambda argument: keras.Input(batch_shape=argument.shape, dtype=argument.dtype.name),
        arguments,
    )
    if isinstance(original, keras.Layer):
        model = save_and_load(keras.Model(keras.tree.flatten(inputs), original(*inputs)), arguments)
        return lambda *tensors: model(keras.tree.flatten(tensors))
    model = keras.Model(inputs[-1], keras.layers.Identity()(inputs[-1]))
    model.compile("sgd", original)
    return save_and_load(model, arguments).loss


def test_every_registered_class_has_a_case():
    for module in pkgutil.walk_packages(yolo9000.model.__path__, "yolo9000.model."):
        import_module(module.name)
    registered = keras.saving.get_custom_objects().values()
    assert {
        registered_class
        for registered_class in registered
        if registered_class.__module__.startswith("yolo9000.")
    } == set(CASES)


@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.__name__)
def test_layer_survives_config_and_file_round_trip(kind):
    make, arguments = CASES[kind]
    original, rng = make(), np.random.default_rng(1)
    compute_outputs(original, *arguments)  # builds it
    for weight in getattr(original, "weights", ()):
        weight.assign(rng.uniform(0.01, 0.3, weight.shape))
    expected = compute_outputs(original, *arguments)

    config = json.loads(json.dumps(keras.saving.serialize_keras_object(original)))
    rebuilt = keras.saving.deserialize_keras_object(config)
    assert type(rebuilt) is kind
    if isinstance(original, keras.Layer):
        rebuilt.set_weights(original.get_weights())
    for copy in (rebuilt, save_and_load(original, arguments)):
        for actual, expected_output in zip(
            compute_outputs(copy, *arguments), expected, strict=True
        ):
            np.testing.assert_array_equal(actual, expected_output)
        if hasattr(original, "spec"):
            assert copy.spec.to_config() == original.spec.to_config()
            np.testing.assert_equal(copy.get_weights(), original.get_weights())
