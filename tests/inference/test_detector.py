"""`detect` and `evaluate` on a trained model, and postprocessing with known answers."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from threadpoolctl import ThreadpoolController

import yolo9000
from support.common import skip_or_fail, write_file
from yolo9000 import Detector, WordTree, parallel
from yolo9000.boxes import iou
from yolo9000.cli import main
from yolo9000.data.grid import Grid
from yolo9000.data.head_configs import BoxVoting
from yolo9000.data.images import read_image
from yolo9000.data.spec import ModelSpec
from yolo9000.inference.decoding import Candidates
from yolo9000.inference.proposals import apply_box_voting
from yolo9000.inference.selection import PostProcessor
from yolo9000.roi_heads.base import BatchContext


@pytest.fixture
def sample(demo):
    return max(yolo9000.Dataset.load(demo).split("test"), key=lambda s: len(s.boxes))


@pytest.mark.keras
def test_boxes_are_in_pixels_of_the_original(demo_run, sample):
    wide = np.full((384, 450, 3), 220, np.uint8)
    wide[:, 66:] = read_image(sample.path).repeat(3, axis=0).repeat(3, axis=1)
    detections = demo_run.model.detect(wide)
    overlaps = iou((sample.boxes * 3 + [66, 0, 66, 0])[:, None], detections.xyxy)
    assert overlaps.max(axis=1).min() > 0.5
    assert overlaps[:, 0].max() > 0.5
    assert len(detections) == len(sample.boxes)


def test_all_source_types_give_the_same_detections(demo_run, sample):
    pixels = read_image(sample.path)
    from_file = demo_run.model.detect(str(sample.path))
    for source in (pixels, Image.fromarray(pixels), pixels / 255):
        np.testing.assert_allclose(demo_run.model.detect(source).xyxy, from_file.xyxy, atol=1e-3)


@pytest.mark.keras
def test_batches_agree_with_single_images(demo_run, demo):
    model, batch_sizes = demo_run.model.model, []

    class Recording(type(Detector.of(model).engine)):
        def __call__(self, images):
            batch_sizes.append(len(images))
            return super().__call__(images)

    detector = Detector(model.spec, lambda: Recording(model), None, native_size=True)
    paths = sorted((demo / "images/test").iterdir())[:4]
    images = [*paths[:3], read_image(paths[3])[:64]]
    together = list(detector.detect_each(images, score=0.1))
    assert batch_sizes == [3, 1]  # another input size starts a new batch
    assert min(map(len, together[:3])) > 0
    for image, detections in zip(images, together, strict=True):
        alone = detector.detect(image, score=0.1)
        assert detections.labels == alone.labels
        np.testing.assert_allclose(detections.xyxy, alone.xyxy, atol=1e-3)
        np.testing.assert_allclose(detections.scores, alone.scores, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 2, 4, 5]),
        ({"max_iou": 0.65}, [0, 2, 3, 4, 5]),
        ({"max_iou": 0.85}, [0, 1, 2, 3, 4, 5]),
        ({"classes": ["cat", "dog"]}, [0, 1, 2, 4, 5]),
    ],
)
def test_nms_across_classes_drops_only_near_duplicates(options, kept):
    """Three pairs: a cat and a dog at IoU 0.8, two cats at 0.6, and a cat and a dog at 0.6."""
    lefts, widths = np.repeat([0, 20, 40], 2), np.array([10, 8, 10, 6, 10, 6])
    boxes = np.float32([lefts, [0] * 6, lefts + widths, [10] * 6]).T
    candidates = Candidates(boxes, np.linspace(0.9, 0.4, 6), np.eye(2)[[0, 1, 0, 0, 0, 1]])
    spec = ModelSpec(WordTree.flat(["cat", "dog"]), Grid(()), (64, 64))
    assert PostProcessor(spec, **options)(candidates).rows.tolist() == kept


def test_box_voting_averages_overlapping_boxes_by_their_objectness(monkeypatch):
    boxes = np.array([[0.0, 0, 8, 10], [0, 0, 10, 8], [20, 0, 30, 10], [0, 0, 9, 9]])
    objectness, raw = np.array([0.9, 0.5, 0.7, 0.05]), np.zeros((4, 5))
    raw[:, 4] = np.log(objectness / (1 - objectness))
    monkeypatch.setattr(
        Grid, "decode", lambda _, rows, priors: boxes[: len(rows)] / 2
    )  # in decoding units
    spec = ModelSpec(WordTree.flat(["a"]), Grid.anchor_free((16,)), (32, 32))
    detector, weights = Detector(spec, None, None), [(np.zeros((1, 1, 1)), np.zeros((1, 1)))]
    inputs = [detector.preprocess(np.zeros((32, 32, 3), np.uint8))], [[raw, np.zeros((4, 1))]]

    def decode_boxes(min_score):
        return detector.decoder.decode_candidates(*inputs, weights, BatchContext(min_score))[
            0
        ].boxes

    first_weight, other = np.sqrt(1 - 0.5) * 0.8**2, np.sqrt(64 / 96 - 0.5) * 0.4**2
    mean = (first_weight * boxes[0] + other * boxes[1]) / (first_weight + other)
    # The second box votes though it is below the threshold. The last is too weak to vote or move.
    np.testing.assert_allclose(decode_boxes(0.6), [mean, boxes[2]], atol=1e-9)
    np.testing.assert_allclose(decode_boxes(0.01)[[0, 3]], [mean, boxes[3]], atol=1e-9)


def test_box_voting_leaves_a_box_that_overlaps_no_voter_in_place():
    boxes = np.float32([[5, 0, 5, 10], [20, 0, 30, 10]])  # the first has no width
    np.testing.assert_allclose(
        apply_box_voting(boxes, np.float32([0.9, 0.8]), BoxVoting()), boxes, rtol=1e-6
    )


def test_labels_follow_the_tree_threshold_and_chosen_classes(demo_run, sample):
    detect = demo_run.model.detect
    leaves, tops = detect(sample.path, leaf=True, nms=0.4), detect(sample.path, depth=1, nms=0.4)
    assert set(leaves.labels) <= {"disc", "ring", "target", "angular"}
    assert tops.labels == ["shape"] * len(leaves)
    rounds = detect(sample.path, classes=["ROUND"], nms=0.4)
    expected = [
        score * path[1][1]
        for score, path in zip(leaves.scores, leaves.paths, strict=True)
        if path[1][0] == "round"
    ]
    assert set(rounds.labels) == {"round"}
    assert rounds.scores[0] == pytest.approx(max(expected), abs=0.02)
    np.testing.assert_allclose(rounds.scores, sorted(expected, reverse=True), atol=0.05)
    assert detect(sample.path, score=1).xyxy.shape == (0, 4)


def test_detect_writes_json_and_never_overwrites_an_image(demo_run, sample, capsys):
    original = Path(shutil.copy(sample.path, "é [b].png"))
    Image.open(original).save("é [b].jpg")
    before = Path("é [b].jpg").read_bytes()
    assert main(["detect", str(demo_run.folder), ".", "--out", ".", "--json", "o/found.json"]) == 0
    records = json.loads(Path("o/found.json").read_text())
    assert set(records[0]) == {"image", "label", "score", "box", "path"}
    assert records[0]["path"][0] == {"label": "shape", "probability": 1.0}
    assert Path("é [b].jpg").read_bytes() == before
    assert {"é [b]-2.jpg", "é [b]-3.jpg"} < {path.name for path in Path().iterdir()}
    assert "Total in 2 images" in capsys.readouterr().out


def test_evaluate_writes_json(demo_run, capsys):
    assert main(["evaluate", str(demo_run.folder), "--data", "demo", "--json", "s.json"]) == 0
    metrics = json.loads(Path("s.json").read_text())
    assert metrics["map50"] == pytest.approx(np.mean(list(metrics["per_class"].values())))
    assert metrics["map50_95"] == pytest.approx(np.mean([*metrics["per_class_50_95"].values()]))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    printed = {row[0]: row[2:4] for row in rows if row}
    assert printed["all"] == [f"{metrics[key]:.3f}" for key in ("map50", "map50_95")]
    for name, details in metrics["details"].items():
        assert printed[name] == [f"{details[key]:.3f}" for key in ("ap50", "ap50_95")]


def test_load_rejects_truncated_and_newer_files():
    whole = Path(__file__).parents[1] / "format2" / "model.keras"
    with pytest.raises(yolo9000.InputError, match="not a whole"):
        yolo9000.load(write_file("cut.keras", whole.read_bytes()[:5000]))
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile("newer.keras", "w") as new:
        for name in old.namelist():
            new.writestr(
                name, old.read(name).replace(b'"format_version": 2', b'"format_version": 9')
            )
    with pytest.raises(yolo9000.InputError, match="format 9; upgrade"):
        yolo9000.load("newer.keras")


def test_blas_thread_limit_is_restored():
    parallel._get_blas_controller.cache_clear()
    blas = ThreadpoolController().select(internal_api="openblas")
    if not blas.info():
        skip_or_fail("NumPy does not use OpenBLAS")
    with blas.limit(limits=2):
        with parallel.limit_blas_threads():
            assert {library["num_threads"] for library in blas.info()} == {1}
        # A library that was built without threads stays at 1.
        assert max(library["num_threads"] for library in blas.info()) == 2
