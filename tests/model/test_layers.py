"""The layers against stock Keras, Darknet and NumPy."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from support.losses import compute_gradients
from yolo9000 import WordTree
from yolo9000.model import (
    ConvBlock,
    Reorg,
    TreeLoss,
    TreeSoftmax,
    backend,
    build_network,
    darknet19,
)

pytestmark = pytest.mark.keras
TREE = WordTree(["animal", "dog", "terrier", "cat", "thing"], [-1, 0, 1, 0, -1])


def to_array(tensor):
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def build_block_and_stock(size, stride, images):
    rng = np.random.default_rng(0)
    block = ConvBlock(8, size, stride)
    block.build(images.shape)
    stock = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            layers.ZeroPadding2D(size // 2),
            layers.Conv2D(8, size, stride, use_bias=False),
            layers.BatchNormalization(momentum=0.9, epsilon=1e-5),
            layers.LeakyReLU(0.1),
        ]
    )
    weights = [rng.normal(size=block.kernel.shape), *rng.uniform(0.5, 1.5, (4, 8))]
    block.set_weights(weights)
    stock.set_weights(weights)
    return block, stock


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 1)])
@pytest.mark.parametrize("training", [False, True])
@backend.disable_tf32()
def test_fused_block_matches_stock_layers(size, stride, training):
    images = np.random.default_rng(1).normal(size=(4, 20, 28, 5)).astype(np.float32)
    block, stock = build_block_and_stock(size, stride, images)
    actual, expected = (to_array(layer(images, training=training)) for layer in (block, stock))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    for block_weight, stock_weight in zip(block.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(
            block_weight, stock_weight, rtol=3e-3
        )  # fused variances are unbiased

    block, stock = build_block_and_stock(size, stride, images)
    actual, expected = (
        compute_gradients(
            lambda x, layer=layer: ops.sum(ops.sin(layer(x, training=training))), images
        )
        for layer in (block, stock)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(("size", "stride"), [(5, 1), (5, 2), (7, 1)])
def test_wide_depthwise_kernel_has_the_gradients_of_the_stock_convolution(size, stride):
    rng = np.random.default_rng(2)
    shapes = (2, 9, 12, 16), (size, size, 1, 16)
    images, kernel = (ops.array(rng.normal(size=shape), "float32") for shape in shapes)

    def convolve_fused(images, kernel):
        return backend.convolve(images, kernel, stride, size // 2, 16)

    def convolve_stock(images, kernel):
        padded = layers.ZeroPadding2D(size // 2)(images)
        return ops.depthwise_conv(padded, ops.swapaxes(kernel, 2, 3), stride)

    def compute_both_gradients(convolve):
        return (
            compute_gradients(lambda x: ops.sum(ops.sin(convolve(x, kernel))), to_array(images)),
            compute_gradients(lambda k: ops.sum(ops.sin(convolve(images, k))), to_array(kernel)),
        )

    for actual, expected in zip(
        compute_both_gradients(convolve_fused), compute_both_gradients(convolve_stock), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_frozen_block_keeps_its_statistics():
    block = ConvBlock(8, trainable=False)
    block(np.ones((2, 4, 4, 3), np.float32), training=True)
    assert not block.moving_mean.numpy().any()


def test_bfloat16_is_close_to_float32():
    images = np.random.default_rng(1).normal(size=(4, 8, 8, 5)).astype(np.float32)
    block, _ = build_block_and_stock(3, 1, images)
    half = ConvBlock(8, dtype="mixed_bfloat16")
    half.build(images.shape)
    half.set_weights(block.get_weights())
    actual = half(images, training=True)
    assert keras.backend.standardize_dtype(actual.dtype) == "bfloat16"
    np.testing.assert_allclose(to_array(actual), to_array(block(images, training=True)), atol=0.06)


def test_reorg_has_darknet_order():
    def apply_reorg(channels_first):
        maps = channels_first.transpose(1, 2, 0)[None].astype(np.float32)
        return to_array(Reorg()(maps))[0].transpose(2, 0, 1)

    small = apply_reorg(np.arange(16).reshape(4, 2, 2))
    assert small.ravel().tolist() == [0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15]
    large = apply_reorg(np.arange(64 * 26 * 26).reshape(64, 26, 26))
    assert large[[0, 1, 64, 128], [1, 0, 0, 0], 0].tolist() == [26, 650, 1, 52]


def test_darknet19_has_the_published_number_of_weights():
    assert darknet19().count_params() == 19_831_776


def test_nano_gives_a_feature_map_at_each_stride():
    maps = build_network("nano", 0.125, (8, 32))(np.zeros((1, 64, 160, 3), np.float32))
    assert [tuple(feature_map.shape[1:3]) for feature_map in maps] == [(8, 20), (2, 5)]


@pytest.mark.parametrize(
    "tree", [TREE, TREE.replace_fields(implicit_other=False), WordTree.load("coco")]
)
def test_tree_softmax_equals_numpy(tree):
    logits = np.random.default_rng(0).normal(0, 3, (2, 3, len(tree))).astype(np.float32)
    for conditional, expected in ((False, tree.probabilities), (True, tree.softmax)):
        actual = ops.convert_to_numpy(TreeSoftmax(tree, conditional)(logits))
        np.testing.assert_allclose(actual, expected(logits), atol=1e-6)


def test_tree_loss_stops_at_the_labels_depth():
    logits = np.log([[3, 4, 9, 1, 1]] * 4).astype(np.float32)
    losses = ops.convert_to_numpy(TreeLoss(TREE, reduction=None)(np.arange(4), logits))
    np.testing.assert_allclose(np.exp(-losses), [0.75, 0.6 * 0.1, 0.6 * 0.9, 0.15], rtol=1e-5)


def test_custom_model_trains_and_reloads():
    inputs, labels = np.eye(3, dtype="float32"), np.array([2, 3, 4])
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(len(TREE))])
    model.compile(keras.optimizers.Adam(0.3), TreeLoss(TREE))
    model.fit(inputs, labels, epochs=20, verbose=0)
    model.add(TreeSoftmax(TREE))
    model.save("own.keras")
    probabilities = keras.saving.load_model("own.keras").predict(inputs, verbose=0)
    assert TREE.descend(probabilities).tolist() == labels.tolist()
