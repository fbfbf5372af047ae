"""The pretrained backbones match their publishers' libraries, on every engine."""

import keras
import numpy as np
import pytest

from oracles.hub_models import compute_reference_features
from yolo9000 import Detector, WordTree
from yolo9000.data.grid import Grid
from yolo9000.data.images import read_image, resize_image
from yolo9000.data.spec import ModelSpec
from yolo9000.inference.engines.file_engines import open_engine
from yolo9000.inference.engines.throughput_engine import ThroughputEngine
from yolo9000.inference.onnx_graphs import build_onnx_graph
from yolo9000.model import DetectionModel, VisionTransformer
from yolo9000.model.backbones import Backbone, crop_network, detr, dinov2, timm
from yolo9000.model.backend import as_array
from yolo9000.wordtree.hierarchy import sigmoid

pytestmark = [pytest.mark.keras, pytest.mark.usefixtures("hub")]
COCO_CATEGORY_IDS = np.r_[1:12, 13:26, 27:29, 31:45, 46:66, 67, 70, 72:83, 84:91]


@pytest.fixture(scope="module")
def photo(real_data):
    return read_image(real_data / "darknet" / "dog.jpg")


@pytest.fixture(scope="module")
def references(photo, tmp_path_factory):
    return compute_reference_features(photo, tmp_path_factory.mktemp("references"))


def run_model(model, pixels):
    return [
        as_array(tensor) for tensor in keras.tree.flatten(model(pixels[None].astype("float32")))
    ]


def assert_close(actual, expected):
    assert abs(actual - expected).max() < 1e-4 * max(1, abs(expected).max())


def build_transformer(**options):
    images, layer = keras.Input((None, None, 3)), VisionTransformer(**options)
    model = keras.Model(images, layer(timm.normalise_images(images)))
    dinov2.load_pretrained_weights(layer)
    return model


@pytest.mark.parametrize("name", ["mobilenetv4", "timm/resnet18.a1_in1k"])
def test_convolutional_features_match_timm(references, name):
    maps = run_model(Backbone.load(name).make(), references["pixels"])
    for stride, actual in zip((8, 16, 32), maps, strict=True):
        assert_close(actual, references[f"{name.replace('/', '_')}_{stride}"])


def test_detr_matches_transformers(references):
    model = detr.build_detr(np.arange(80)[::-1])
    boxes, logits = run_model(model, references["pixels"])
    box_errors = abs(sigmoid(boxes) - references["detr_boxes"])
    logit_errors = abs(logits - references["detr_logits"][..., [*COCO_CATEGORY_IDS[::-1], 91]])
    # A few queries lie between two objects, and amplify float32's rounding.
    assert np.median(box_errors) < 1e-6 and box_errors.max() < 1e-3
    assert np.median(logit_errors) < 1e-4 and logit_errors.max() < 0.02


def test_crop_network_matches_timm_and_its_dinov2_token_matches_transformers(references):
    rows, priors = np.array([21840, 0, 5000]), np.array([0.0, 1, 2])
    model = crop_network.append_dinov2_token(
        crop_network.build_crop_network(224, rows, 1.5, priors)
    )
    features, logits = run_model(model, references["pixels"][:, :224])
    assert_close(features[:, 0, :768], references["convnext_features"])
    assert_close(logits[:, 0], references["convnext_logits"][:, rows] * 1.5 + priors)
    # Its patches of 16 pixels approximate a resize to patches of 14.
    np.testing.assert_allclose(features[:, 0, 768:], references["dinov2_token"], atol=0.01)


def test_dinov2_matches_transformers(references):
    """A region whose window is flat attends as the class token does."""
    model = build_transformer(patch=14, spread=1e3, branch=dinov2.SHARED_BLOCKS)
    patches, regions, shared = run_model(model, references["pixels"])
    assert_close(shared.reshape(1, -1, 384), references["raw_10"][:, 1:])
    expected = np.concatenate([references["block_8"], references["block_12"]], axis=-1)
    assert_close(patches.reshape(1, -1, 768), expected[:, 1:])
    assert_close(regions, references["block_12"][0, 0])


def test_tuned_blocks_leave_dinov2_features_unchanged(photo):
    pixels = resize_image(photo, (192, 128))
    patches, regions = run_model(build_transformer(), pixels)
    _, maps, preset_regions = run_model(Backbone.load("dinov2").make(), pixels)
    assert_close(maps[..., :768], patches)
    assert_close(preset_regions, regions)


def test_untuned_blocks_match_transformers(references):
    shared = references["raw_10"][:, None]  # one row of tokens, with the class token
    blocks = dinov2.TunedBlocks(channels=384)
    blocks.build(shared.shape)
    dinov2.load_untuned(blocks, np.eye(384))
    assert_close(as_array(blocks(shared))[:, 0], references["block_12"])


def test_patches_of_16_pixels_equal_a_resize_to_14(photo):
    large = resize_image(photo, (192, 128)).astype(np.float32)
    wide, trained = (
        run_model(build_transformer(), large),
        run_model(build_transformer(patch=14), resize_image(large, (168, 112))),
    )
    np.testing.assert_allclose(wide[0], trained[0], atol=5e-3)


def test_region_token_describes_its_image_region(photo, real_data):
    parts = [
        resize_image(p, (160, 160)) for p in (photo, read_image(real_data / "darknet/eagle.jpg"))
    ]
    model = build_transformer()
    alone = np.array([run_model(model, part)[1][0, 2, 2] for part in parts])
    left_and_right = run_model(model, np.hstack(parts))[1][0, 2, [0, 4]]
    similarity = np.corrcoef(left_and_right, alone)[:2, 2:]
    assert similarity.diagonal().min() > 0.5 > np.fliplr(similarity).diagonal().max()


def test_dinov2_matches_keras_on_engines_and_in_int8(photo):
    spec = ModelSpec(WordTree.flat(["a", "b"]), Grid.anchor_free((8, 16)), (160, 96), "stretch")
    model = DetectionModel(Backbone.load("dinov2").build_network((8, 16)), spec)
    assert Detector.of(model).export("m.onnx").difference < 1e-4
    content = build_onnx_graph(model.extract_backbone(), spec, any_layer=False).SerializeToString()
    pixels = spec.preprocess(photo).pixels[None]
    exact = open_engine("onnxruntime", content, None)(pixels)
    quantised = ThroughputEngine(content, [pixels[:, ::-1].copy(), pixels[:, :, ::-1].copy()], 1)(
        pixels
    )
    for plain, actual, int8 in zip(
        run_model(model.extract_backbone(), pixels[0]), exact, quantised, strict=True
    ):
        assert_close(actual, plain)
        assert np.corrcoef(actual.ravel(), int8.ravel())[0, 1] > 0.97
