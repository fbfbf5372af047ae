"""Darknet files that are wrong or partial, their options, and training from them."""

import sys
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest

import yolo9000
from support.common import write_file
from support.darknet import SMALL_CFG, write_darknet_files
from yolo9000 import InputError
from yolo9000.cli import main
from yolo9000.model import ConvBlock
from yolo9000.model.backbones import Backbone
from yolo9000.model.darknet import graph
from yolo9000.training import callbacks

IMAGE = np.random.default_rng(0).integers(0, 256, (100, 200, 3), np.uint8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[dropout]", "[lstm]", r"line 28: \[lstm\] is not supported"),
        ("groups=2", "groups=2\ndilation=2", "line 18: dilation=2 .* may change the result"),
        ("=mish", "=gelu", "line 20: activation=gelu"),
        ("num=3", "num=3\nnew_coords=1", "with new_coords=1, so it must be logistic"),
        ("=linear", "=logistic", "without new_coords=1, so it must be linear"),
        ("num=3", "num=3\nscale_x_y=0", "scale_x_y=0 in .yolo. must be above 0"),
        ("channels=3", "channels=4", "images are RGB or grey"),
        ("classes=2", "classes=3", "filters=14 .* must be 16"),
        ("from=-3", "from=-30", "must name earlier layers"),
        ("width=96", "width=100", "multiples of 32"),
        ("filters=8", "filters=many", "needs a number"),
    ],
)
def test_cfg_errors_name_file_and_line(old, new, message):
    write_file("oracle.cfg", write_darknet_files(SMALL_CFG).replace(old, new))
    with pytest.raises(InputError, match=message):
        yolo9000.load("oracle.weights")


def test_cfg_longer_than_recursion_limit_runs_and_saves(monkeypatch, request):
    write_darknet_files(SMALL_CFG)
    expected = yolo9000.load("oracle.weights", engine="keras").detect(IMAGE, limit=9)
    limit = 150  # Python's 1,000 would need as many sections, which take Keras half a minute
    monkeypatch.setattr(graph, "CALLER_FRAMES", limit)
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    write_darknet_files(SMALL_CFG.replace("[maxpool]", "[dropout]\n" * limit + "[maxpool]"))
    for path in ("oracle.weights", "deep.keras"):
        sys.setrecursionlimit(limit)
        detector = yolo9000.load(path, engine="keras")
        np.testing.assert_array_equal(detector.detect(IMAGE, limit=9).xyxy, expected.xyxy)
        if path == "oracle.weights":
            detector.export("deep.keras")


@pytest.mark.parametrize(("change", "count"), [(-8, "2,684"), (4, "2,687")])
def test_wrong_weights_length_reports_both_counts(change, count):
    write_darknet_files(SMALL_CFG)
    content = Path("oracle.weights").read_bytes()
    write_file("oracle.weights", (content + bytes(8))[: len(content) + change])
    with pytest.raises(InputError, match=f"holds {count} floats, but oracle.cfg needs 2,686"):
        yolo9000.load("oracle.weights")


@pytest.mark.parametrize(
    ("version", "option", "resize"),
    [
        ((0, 1, 0), "", "stretch"),
        ((0, 2, 0), "", "letterbox"),
        ((0, 2, 5), "", "stretch"),
        ((0, 2, 5), "letter_box=1\n", "letterbox"),
    ],
)
def test_header_sets_the_resize_rule_and_survives_keras(version, option, resize):
    write_darknet_files(SMALL_CFG.replace("channels", f"{option}channels"), version=version)
    assert (
        main(["export", "oracle.weights", "m.keras"])
        == main(["export", "m.keras", "m.weights"])
        == 0
    )
    assert yolo9000.load("m.weights").spec.resize == resize
    assert Path("m.weights").read_bytes() == Path("oracle.weights").read_bytes()


def test_load_options_set_names_anchors_size_and_limits():
    write_darknet_files(SMALL_CFG)
    write_file("oracle.names", "café\r\nmotorbike\r\n")
    detector = yolo9000.load(
        "oracle.weights", size="image", anchors=write_file("a.txt", "1,2, 3,4, 5,6")
    )
    assert detector.spec.grid.scales[0].anchors == ((3, 4), (5, 6))
    assert detector.tree.index("motorcycle") == 1
    assert detector.preprocess(IMAGE).pixels.shape == (96, 192, 3)
    every, _ = detector.detect_each([IMAGE, IMAGE[:60]], score=0.01)
    assert set(every.labels) == {"café", "motorbike"}
    np.testing.assert_array_equal(
        detector.detect(IMAGE, score=0.01, limit=3).scores, every.scores[:3]
    )
    with pytest.raises(InputError, match="80 names for 2 classes"):
        yolo9000.load("oracle.weights", names="coco")


def test_blank_name_keeps_its_index():
    write_darknet_files(SMALL_CFG)
    detector = yolo9000.load("oracle.weights", names=write_file("n", "\nowl\n\n"), engine="keras")
    assert detector.tree.names == ("0", "owl")
    with pytest.raises(InputError, match=r"3 names for 2 classes\. Blank lines count"):
        yolo9000.load("oracle.weights", names=write_file("n", "cat\n\nowl"))


def test_map_names_the_nodes_of_a_tree():
    write_darknet_files(
        SMALL_CFG.replace("[yolo]\nmask=1,2", "[region]\ntree=data/t.tree").replace(
            "num=3", "num=2"
        )
    )
    write_file("t.tree", "n00000001 -1\nn00000002 0\n")
    detector = yolo9000.load(
        "oracle.weights", class_map=write_file("m.map", "1"), names=write_file("n", "dog")
    )
    assert detector.tree.path("dog") == ["n00000001", "dog"]


@pytest.fixture
def tune(demo, monkeypatch):
    monkeypatch.setattr(callbacks, "VALIDATIONS", 1)
    # Drawing the report would take longer than these runs.
    monkeypatch.setattr("yolo9000.training.summary.build_report_figures", lambda *_: [])
    monkeypatch.setattr("yolo9000.report.html._render_metrics", lambda _: [])
    return lambda **options: (
        yolo9000.fit(**{"data": demo, "epochs": 1, "size": 64} | options).model.model
    )


@pytest.mark.keras
@pytest.mark.parametrize(("layers", "changed"), [("last", []), ("head", ["conv_3", "conv_4"])])
def test_frozen_layers_keep_their_weights_and_statistics(tune, layers, changed):
    write_darknet_files(SMALL_CFG)
    before, after = (
        yolo9000.load("oracle.weights").model,
        tune(weights="oracle.weights", layers=layers),
    )

    def has_changed(block):
        pairs = zip(
            block.get_weights(), before.network.get_layer(block.name).get_weights(), strict=True
        )
        return not all(np.array_equal(*pair) for pair in pairs)

    assert [
        x.name for x in after.network.layers if isinstance(x, ConvBlock) and has_changed(x)
    ] == changed
    assert (after.heads[0].box_kernel.numpy() != before.heads[0].box_kernel.numpy()).any()


def test_rows_of_classes_with_the_same_name_are_kept(tune, capsys):
    write_darknet_files(SMALL_CFG)
    before = yolo9000.load("oracle.weights").model
    after = tune(
        weights="oracle.weights", names=write_file("n", "Angular\nblob"), learning_rate=1e-9
    )
    rows = after.heads[0].class_kernel.numpy()[after.spec.tree.index("angular")]
    np.testing.assert_allclose(rows, before.heads[0].class_kernel.numpy()[0], atol=1e-6)
    assert "Classes kept: angular. New: disc, ring, round, target." in capsys.readouterr().out


def test_backbone_file_starts_training_but_does_not_detect(tune, capsys):
    write_darknet_files(SMALL_CFG, convolutions=3)
    path = Path("oracle.weights").rename("oracle.conv.6")
    with pytest.raises(InputError, match="just the first 3 convolutions"):
        yolo9000.load(path)
    tune(weights=path)
    assert "Loaded 3 layers; new: conv_3, conv_4." in capsys.readouterr().out


def test_classifier_trains_and_initialises_a_detector(tune, demo, capsys):
    run = yolo9000.fit(
        classify=demo / "pictures", tree=demo / "shapes.tree", epochs=30, size=64, batch=32
    )
    assert run.metrics["top1"] > 0.55  # of three kinds
    assert run.model.evaluate(demo / "pictures", "val").top1 == run.metrics["top1"]
    assert (
        main(["classify", str(run.folder), str(demo / "pictures/ring/ring-000.png"), "--top=2"])
        == 0
    )
    assert "shape > round > " in capsys.readouterr().out
    pattern, broken = demo / "pictures/ring/ring-00[01].png", write_file("broken.png", "no image")
    assert main(["classify", *map(str, (run.folder, broken, pattern)), "--top=1"]) == 2
    printed = capsys.readouterr()
    assert (printed.out.count("shape > "), "broken.png" in printed.err) == (2, True)
    detector = tune(weights=run.folder, layers="head")
    for name in ("backbone_0", "backbone_17"):
        actual, expected = (
            m.network.get_layer(name).kernel.numpy() for m in (detector, run.model.model)
        )
        np.testing.assert_array_equal(actual, expected)


def test_any_keras_model_can_be_the_backbone(tune):
    convolutions = [keras.layers.Conv2D(8, 3, 2, "same") for _ in range(4)]
    custom = keras.Sequential(
        [keras.Input((None, None, 3)), *convolutions, keras.layers.GlobalAveragePooling2D()]
    )
    trained = tune(backbone=custom, layers="head").network.get_layer("backbone_model")
    np.testing.assert_array_equal(trained.get_weights()[0], custom.get_weights()[0])


def test_backbone_may_share_its_layers_with_other_models():
    layer = keras.layers.Conv2D(2, 8, 8)
    _, middle, _ = (keras.Model(x, layer(x)) for x in map(keras.Input, [(None, None, 3)] * 3))
    backbone, pixels = Backbone.load(middle), IMAGE[None].astype("float32")
    assert backbone.strides == (8,)
    outputs = (keras.tree.flatten(model(pixels))[0] for model in (backbone.make(), middle))
    np.testing.assert_array_equal(*map(keras.ops.convert_to_numpy, outputs))


@pytest.mark.parametrize(("name", "module"), [("MobileNet", "mobilenet"), ("VGG16", "vgg16")])
def test_applications_get_their_own_preprocessing(name, module):
    backbone = Backbone.load(f"{name}:random")
    assert backbone.strides == (8, 16, 32)
    scaling = backbone.build_network((8,)).get_layer("backbone_model").layers[1]
    pixels = IMAGE[None, :4, :4].astype("float32")
    expected = getattr(keras.applications, module).preprocess_input(pixels.copy())
    np.testing.assert_allclose(keras.ops.convert_to_numpy(scaling(pixels)), expected, atol=1e-3)
