"""`audit` and `select`, with a tiny model like `base` whose features are colours."""

import html
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import yolo9000
from support.common import load_labelled_boxes, write_file
from support.detectors import read_csv_rows
from support.ready_made import OBJECTS, QUADRANT_BOXES, build_colour_base, draw_objects
from yolo9000 import Classifier, Dataset, Detector, InputError, WordTree
from yolo9000.cli import main
from yolo9000.data.grid import Grid
from yolo9000.data.spec import ModelSpec
from yolo9000.review import features

NAME = "=<b>&gull"


@pytest.fixture(scope="module")
def base():
    return Detector.of(build_colour_base())


@pytest.fixture(autouse=True)
def _replace_base(base, monkeypatch):
    monkeypatch.setattr("yolo9000.inference.loading.load", lambda *_, **__: base)


def write_photos(directory, *objects):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(objects):
        path = Path(directory, f"{name}-{index}.png")
        Image.fromarray(draw_objects(name, seed=index)).save(path)


def list_likely(result):
    return [(s.issue, s.label, s.suggested) for s in result.suspects if s.score > 0.5]


def test_audit_writes_a_wrong_class_and_an_outlier_as_text(capsys):
    write_photos("set/tern", *["tern"] * 8, "gull", "car")
    write_photos(f"set/{NAME}", *["gull"] * 8)
    write_photos("set/rare", "wren")
    write_file("set/tern/broken.png", "no image")
    assert main(["audit", "set", "--csv", "set/found.csv"]) == 0
    heading, *rows = read_csv_rows("set/found.csv")
    assert heading[:5] == ["image", "issue", "label", "suggested", "score"]
    assert {Path(row[0]).name: row[1:4] for row in rows if float(row[4]) > 0.5} == {
        "gull-8.png": ["wrong class", "tern", f"'{NAME}"],
        "car-9.png": ["outlier", "tern", ""],
    }
    page = Path("runs/audit/audit.html").read_text()
    assert page.count('src="data:image/jpeg') == page.count("src=") == len(rows)
    assert f"Label: tern\nSuggested: {html.escape(NAME)}" in page and NAME not in page
    printed = capsys.readouterr().out
    assert "broken.png" in printed and "fewer than 3 examples are not checked: rare" in printed

    assert main(["audit", "set", "--csv", "set/found.csv"]) == 0  # it is not read as labels
    assert read_csv_rows("set/found.csv")[1:] == rows
    write_file("set/found.csv", Path("set/found.csv").read_text() + "my notes")
    assert main(["audit", "set", "--csv", "set/found.csv"]) == 2


def test_a_coarser_label_is_no_error():
    names = ["terrier"] * 8 + ["badger"] * 8 + ["poodle"] * 8 + ["terrier", "badger"]
    images = [draw_objects(name, seed=seed) for seed, name in enumerate(names)]
    labels = ["terrier"] * 8 + ["badger"] * 8 + ["dog"] * 10
    dataset = Dataset.from_images(images, labels=labels)
    flat = yolo9000.audit(dataset)
    errors = [("wrong class", "dog", "badger"), ("wrong class", "dog", "terrier")]
    assert sorted(list_likely(flat)) == errors
    assert "dog includes terrier, add --tree base" in flat.notes[0]
    tree = WordTree(["dog", "terrier"], [-1, 0])
    assert list_likely(yolo9000.audit(dataset, tree=tree)) == errors[:1]


def test_near_duplicates_are_found_only_across_splits():
    colours = [colour for colour, _, _ in OBJECTS.values()]
    colours = [*colours[:8], colours[0], colours[3], colours[9]]
    images = [np.full((64, 64 + n, 3), colour, np.uint8) for n, colour in enumerate(colours)]
    dataset = Dataset.from_images(images, labels=["a"] * 11, splits=["train"] * 9 + ["test"] * 2)
    result = yolo9000.audit(dataset)
    (suspect,) = (s for s in result.suspects if s.issue == "near duplicate")
    assert (suspect.sample.size, suspect.duplicate.size) == ((73, 64), (67, 64))
    assert (suspect.split, suspect.suggested) == ("test", str(suspect.duplicate.path))
    result.write_page("page.html")
    assert f"Same as: {suspect.suggested}" in Path("page.html").read_text()


@pytest.fixture
def boxed():
    """Terriers and cars have boxes, and people have none. The first three images have errors."""
    images = [draw_objects("terrier", "car", "person", seed=seed) for seed in range(40)]
    boxes, labels = [QUADRANT_BOXES[:2]] * 40, [["terrier", "car"]] * 40
    boxes[0], labels[0] = QUADRANT_BOXES[:1], ["terrier"]
    boxes[1] = [[4, 14, 28, 38], QUADRANT_BOXES[1]]
    labels[2] = ["car", "car"]
    return Dataset.from_images(images, boxes, labels)


def test_missing_misplaced_and_relabelled_boxes(boxed):
    result = yolo9000.audit(boxed)
    result.write_csv("found.csv")
    rows = {row[0][:6]: row[1:4] + row[5:9] for row in read_csv_rows("found.csv")[1:4]}
    assert rows == {
        "000000": ["missing box", "", "car", "36.0", "4.0", "60.0", "28.0"],
        "000001": ["misplaced box", "terrier", "4 4 28 28", "4.0", "14.0", "28.0", "38.0"],
        "000002": ["wrong class", "car", "terrier", "4.0", "4.0", "28.0", "28.0"],
    }
    assert len(list_likely(result)) <= 3  # no person is a missing box
    result.write_page("page.html")
    assert Path("page.html").read_text().count("<figure>") == len(result.suspects)


@pytest.mark.parametrize("reason", ["covers", "difficult"])
def test_an_object_that_needs_no_box_is_not_missing(boxed, reason):
    first, *others = boxed.split("train")
    if reason == "covers":
        first = replace(first, covers=frozenset([boxed.classes.index("terrier")]))
    else:
        region = np.array([QUADRANT_BOXES[0], [32, 0, 64, 64]])
        first = replace(
            first, boxes=region, labels=np.array([0, 0]), difficult=np.array([0, 1], bool)
        )
    result = yolo9000.audit(replace(boxed, splits={"train": [first, *others]}))
    assert first.path not in [suspect.image for suspect in result.suspects]


def test_the_other_proposal_network_is_used_if_it_finds_more(base, monkeypatch):
    """The model cannot see "jack". The other network is the same, but gets white objects."""
    other = Detector.of(base.model)

    def whiten_objects(pixels):
        return base.preprocess(
            np.where(pixels > 0, 255, 0).astype(np.uint8).max(2, keepdims=True).repeat(3, 2)
        )

    other.preprocess = whiten_objects
    monkeypatch.setattr(features, "load_dinov2_detector", lambda _: other)
    monkeypatch.setattr(features, "_remove_crop_head", lambda detector: detector)
    images = [draw_objects("jack", seed=seed) for seed in range(4)]
    dataset = Dataset.from_images(images, [QUADRANT_BOXES[:1]] * 4, [["jack"]] * 4)
    extractor = features.load_feature_extractor()
    assert extractor.choose_proposal_network(list(dataset.split("train"))) == 1


def test_audit_rejects_unlabelled_images(capsys):
    write_photos("images", "tern", "gull")
    assert main(["audit", "images"]) == 2
    assert "no box labels" in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.fixture
def _pool():
    write_photos("pool", *["terrier"] * 6, *["wren"] * 3, "car", *[None] * 9)


def list_objects(images):
    return [Path(image.image).stem.partition("-")[0] for image in images]


@pytest.mark.usefixtures("_pool")
def test_select_takes_one_of_each_kind_with_its_predicted_box():
    assert main(["select", "base", "pool", "--count=3", "--out=out", "--csv=list.csv"]) == 0
    rows = [row[1:3] for row in read_csv_rows("list.csv")[1:]]
    assert rows == [["1", "terrier"], ["2", "wren"], ["3", "car"]]
    box = pytest.approx(QUADRANT_BOXES[0].tolist(), abs=0.01)
    assert sorted(load_labelled_boxes("out")) == [("car", box), ("terrier", box), ("wren", box)]
    assert main(["select", "base", "pool", "--count=3", "--out=out"]) == 2


@pytest.mark.usefixtures("_pool")
def test_a_second_round_avoids_what_the_first_labelled(base):
    assert main(["select", "base", "pool", "--count=2", "--out=first", "--to=directories"]) == 0
    assert Dataset.load_image_labels("first").classes == ("terrier", "wren")
    assert list_objects(yolo9000.select(base, "pool", 1, labelled="first")) == ["car"]
    with pytest.raises(InputError, match="labelled already"):
        yolo9000.select(base, "first", 1, labelled="first")


def test_the_uncertain_strategy_prefers_an_undecided_class(base):
    write_photos("pool", *["terrier"] * 6, "tern")
    assert list_objects(yolo9000.select(base, "pool", 1)) == ["terrier"]
    assert list_objects(yolo9000.select(base, "pool", 1, strategy="uncertain")) == ["tern"]


def test_a_classifier_is_asked_for_its_doubts():
    class Engine:
        batch_pixels = 0

        def __call__(self, images):
            return [images[:, 16, 16, :2] / np.float32(25)]

    spec = ModelSpec(WordTree.flat(["red", "green"]), Grid(()), (64, 64), task="classification")
    write_photos("pool", *["terrier"] * 6, "skua")
    (image,) = yolo9000.select(Classifier(spec, Engine, None), "pool", 1)
    assert (list_objects([image]), image.uncertainty) == (["skua"], pytest.approx(0.5, abs=0.06))


def test_select_skips_unreadable_images_and_notes_a_large_count(capsys):
    write_photos("pool", "terrier", "wren")
    write_file("pool/broken.png", "no image")
    assert main(["select", "base", "pool", "pool", "--count=5", "--out=out"]) == 0
    assert len(Dataset.load("out").split("train")) == 2
    notes = capsys.readouterr().err
    assert "broken.png" in notes and "only 2 unlabelled images" in notes
    assert main(["select", "base", "pool", "--count=0", "--out=other"]) == 2
