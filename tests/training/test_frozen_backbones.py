"""Training on cached features, unfreezing afterwards, and adding classes without forgetting."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

import yolo9000
from support import models
from support.plans import build_batches, build_plan
from support.runs import fit_until_signal
from yolo9000 import Dataset, Detector, InputError, WordTree
from yolo9000.data.augment import View
from yolo9000.data.head_configs import GridProposals
from yolo9000.data.targets import TargetEncoder
from yolo9000.model.backend import as_array
from yolo9000.model.discriminant import Discriminant
from yolo9000.model.head import Predictions
from yolo9000.presets import ANY_BACKBONE
from yolo9000.report.tables import create_console
from yolo9000.training import callbacks, time_budget
from yolo9000.training.feature_cache import PREFETCH_VIEWS, CachedBatches
from yolo9000.training.run import train

FORMAT_2 = Path(__file__).parents[1] / "format2"


@pytest.fixture(scope="module", autouse=True)
def _quick_runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("yolo9000.training.summary.build_report_figures", lambda *_: [])
        patch.setattr("yolo9000.report.html._render_metrics", lambda _: [])
        patch.setattr(callbacks, "VALIDATIONS", 2)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return yolo9000.fit(
        **models.make_frozen_fit_options(epochs=50, out=tmp_path_factory.mktemp("frozen"))
    )


def make_recoloured_dataset(name, colour, count=8):
    """The red squares in another colour, with image-level labels."""
    red = [
        sample.image[..., :1] // 255 for sample in models.make_squares_dataset().split("train")[::2]
    ]
    return Dataset.from_images(
        [image * np.uint8(colour) for image in red[:count]], labels=[name] * count
    )


@pytest.mark.keras
def test_frozen_training_updates_neck_and_keeps_backbone(run):
    assert run.model.evaluate(models.make_squares_dataset()).map50 == pytest.approx(
        run.metrics["map50"], abs=0.01
    )
    assert run.metrics["map50"] > 0.9
    stored = run.model.model.extract_backbone().get_weights()
    for actual, expected in zip(stored, models.build_stub_backbone().get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.keras
def test_loss_and_decoder_compute_the_same_class_probabilities(run):
    model, image = run.model.model, models.make_squares_dataset().split("val")[0].image
    detector = Detector.of(model)
    without_voting = GridProposals(model.spec.pooled_maps)  # voting moves and sorts the boxes
    detector.spec = replace(model.spec, proposals=without_voting)
    (candidates,) = detector.predict_candidates([model.spec.preprocess(image)], 0)
    view = View(image, np.array([[0.0, 0, 9, 9]]), np.array([0]), np.array([False]))
    targets = TargetEncoder(model.spec.tree, model.spec.grid)([view])
    targets = keras.tree.map_structure(keras.ops.convert_to_tensor, targets)
    predictions = Predictions(*model(image[None]), model.heads, model.spec.grid, model.mean_heads)
    rows = keras.ops.arange(len(candidates), dtype="int32")
    logits = as_array(predictions.gather_class_logits(rows * 0, rows, targets))
    assert len(candidates) == 64 + 16
    assert model.mean_heads[0].class_kernel.numpy().any()
    np.testing.assert_allclose(model.spec.tree.softmax(logits), candidates.probabilities, atol=1e-4)


def test_each_view_is_computed_once_and_the_cache_is_bounded():
    source, seen = build_batches(**models.make_frozen_fit_options()), []

    def extract(pixels):
        seen.append(pixels.tobytes())
        return [pixels.astype(np.float32)]

    batches = CachedBatches(source, extract, 0.5, 64 * 64 * 3 * (10 + PREFETCH_VIEWS), 0.1)
    for step in range(60):
        (maps,), targets = batches[step].data
        for image, box in zip(targets.positives.images[:-1], targets.positives.boxes, strict=False):
            x, y = ((box[:2] + box[2:]) / 2).astype(int)
            assert maps[image, y, x].max() > 150  # mirrored features keep their boxes
    assert batches.get_cache_range(59) == range(112, 122)
    assert (
        len(list(batches.iterate_cached_features(59))),
        list(batches.iterate_cached_features(40)),
    ) == (10, [])
    batches.close()
    assert 122 <= len(seen) == len(set(seen)) <= 122 + PREFETCH_VIEWS


@pytest.mark.keras
@pytest.mark.usefixtures("small_neck")
def test_run_that_unfreezes_resumes_exactly_in_either_stage(monkeypatch):
    monkeypatch.setitem(vars(ANY_BACKBONE.pretrained), "tuning_images", 1)
    monkeypatch.setattr(time_budget, "MIN_TUNING_EPOCHS", 1)
    last = []

    class RecordingCallback(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            last.append(self.model.get_weights())

        on_train_begin = on_train_end

    options = models.make_frozen_fit_options(layers="all")
    yolo9000.fit(**options, out="whole", callbacks=[RecordingCallback()])
    neck, whole = last
    assert len(whole) == len(neck) + 4
    assert not np.array_equal(whole[0], models.build_stub_backbone().get_weights()[0])
    fit_until_signal(3, **options, out="parts")  # the backbone is unfrozen after step 5 of 24
    fit_until_signal(11, **options, out="parts", resume=True)
    yolo9000.fit(**options, out="parts", resume=True, callbacks=[RecordingCallback()])
    for actual, expected in zip(whole, last[-1], strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.keras
def test_classifier_trains_on_cached_features():
    colours = [
        make_recoloured_dataset("red", (255, 0, 0)),
        make_recoloured_dataset("blue", (0, 0, 255)),
    ]
    options = models.make_frozen_fit_options(data=None, classify=colours, epochs=20)
    classifier = yolo9000.fit(**options).model
    assert [classifier.evaluate(colour, "train").top1 for colour in colours] == [1, 1]


@pytest.mark.keras
def test_class_order_does_not_matter_and_old_classes_are_kept(run):
    cyan, magenta = (
        make_recoloured_dataset("cyan", (0, 255, 255)),
        make_recoloured_dataset("magenta", (255, 0, 255)),
    )
    first = yolo9000.fit(classify=cyan, weights=run.folder, quiet=True)
    second = yolo9000.fit(classify=magenta, weights=first.folder, quiet=True).model
    together = yolo9000.fit(classify=[cyan, magenta], weights=run.folder, quiet=True).model
    assert second.tree.labels == ("red", "green", "cyan", "magenta")
    assert second.evaluate(models.make_squares_dataset()).map50 >= run.metrics["map50"] - 0.01
    for name, dataset in (("cyan", cyan), ("magenta", magenta)):
        images = [sample.image for sample in dataset.split("train")]
        sequential, joint = (
            list(detector.detect_each(images, limit=1)) for detector in (second, together)
        )
        for one, other in zip(sequential, joint, strict=True):
            assert one.labels == other.labels
            assert one.scores == pytest.approx(other.scores, abs=1e-3)
        assert sum(detections.labels == [name] for detections in sequential) > len(images) / 2
    second.export("added.onnx")
    exported = yolo9000.load("added.onnx", precision="float32").detect_each(images, limit=1)
    assert [detections.labels for detections in exported] == [
        detections.labels for detections in sequential
    ]


def test_one_image_is_enough_to_add_a_class(run):
    cyan = make_recoloured_dataset("cyan", (0, 255, 255), count=1)
    added = yolo9000.fit(classify=cyan, weights=run.folder, quiet=True).model
    assert added.detect(cyan.split("train")[0].image, limit=1).labels == ["cyan"]


def test_one_image_of_each_class_is_too_few_to_train_on():
    def make_colour_datasets(count):
        return [
            make_recoloured_dataset("red", (255, 0, 0), count),
            make_recoloured_dataset("blue", (0, 0, 255), count),
        ]

    earlier = yolo9000.fit(
        **models.make_frozen_fit_options(data=None, classify=make_colour_datasets(4), epochs=1)
    ).folder
    with pytest.raises(InputError, match=r"too small for a validation split.* two images of each"):
        yolo9000.fit(classify=make_colour_datasets(1), weights=earlier, out="refused")
    assert not Path("refused").exists()


def test_recipe_can_leave_out_the_discriminant(run):
    plan = build_plan(**models.make_frozen_fit_options(epochs=4))
    plan = replace(plan, recipe=replace(plan.recipe, discriminant=False))
    plain = train(plan, Path(), create_console(True)).model
    assert (len(plain.model.mean_heads), len(run.model.model.mean_heads)) == (1, 2)
    assert sorted(plain.spec.means.classes.nodes) == [0, 1]


def test_discriminant_that_validates_worse_is_rejected(run, monkeypatch, capsys):
    attach, attached = Discriminant.attach_to_model, []

    def attach_inverted(discriminant, model):
        attached.append(model)
        kernel, bias = -1000 * discriminant.kernel, -1000 * discriminant.bias
        return attach(replace(discriminant, kernel=kernel, bias=bias), model)

    monkeypatch.setattr(Discriminant, "attach_to_model", attach_inverted)
    rejected = yolo9000.fit(**models.make_frozen_fit_options(epochs=50, quiet=False))
    assert attached
    assert "discriminant" not in capsys.readouterr().out
    saved = yolo9000.load(rejected.folder, engine="keras", precision="float32")
    assert (len(saved.model.mean_heads), len(run.model.model.mean_heads)) == (1, 2)
    assert sorted(saved.spec.means.classes.nodes) == [0, 1]
    assert len(rejected.metrics["history"]) == len(run.metrics["history"]) - 1
    map50 = saved.evaluate(models.make_squares_dataset()).map50
    assert map50 == pytest.approx(rejected.metrics["map50"], abs=0.01)
    assert map50 > 0.9


def test_fine_tuning_rejects_classes_without_data():
    earlier = yolo9000.fit(**models.make_fit_options(epochs=1)).folder
    options = {
        "data": models.make_squares_dataset().select(["red"]),
        "weights": earlier,
        "epochs": 1,
        "quiet": True,
    }
    with pytest.raises(InputError, match="would make it forget green, as this run has no images"):
        yolo9000.fit(**options, tree=WordTree.flat(["red", "green"]), out="refused")
    assert not Path("refused").exists()
    assert yolo9000.fit(**options).model.tree.labels == ("red",)


@pytest.mark.keras
@pytest.mark.parametrize(("name", "engine"), [("model.keras", "keras"), ("model.onnx", None)])
def test_format_2_model_matches_stored_detections(name, engine):
    """It has a frozen backbone and an added class."""
    detector = yolo9000.load(FORMAT_2 / name, engine=engine, precision="float32")
    detections = detector.detect(FORMAT_2 / "image.png", score=0.1, limit=3)
    expected = json.loads((FORMAT_2 / "found.json").read_text())
    assert detections.labels == [record["label"] for record in expected]
    np.testing.assert_allclose(detections.xyxy, [record["box"] for record in expected], atol=0.02)
    np.testing.assert_allclose(
        detections.scores, [record["score"] for record in expected], atol=1e-3
    )


@pytest.mark.keras
@pytest.mark.parametrize(
    "stored", [FORMAT_2.with_name("format1") / "backbone-run", FORMAT_2 / "run"]
)
def test_stored_run_on_a_backbone_resumes(stored, capsys):
    shutil.copytree(stored, "old")
    run = yolo9000.fit(**models.make_frozen_fit_options(quiet=False), out="old", resume=True)
    assert "Resuming after step 10" in capsys.readouterr().out
    assert run.metrics["steps"] == 24
