"""What a program or a spreadsheet gets from detections: masks, counts, drawings and crops."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from support.detectors import (
    BLOOD,
    draw_squares,
    make_stub_detector,
    read_csv_rows,
    run_detect_command,
)
from yolo9000 import Dataset, InputError, WordTree
from yolo9000.cli import outputs
from yolo9000.inference import detections
from yolo9000.inference.detections import Counts
from yolo9000.report.drawing import get_class_colour

SMEAR = draw_squares([(10, 10), (50, 10)]) | draw_squares([(60, 50)], colour=1)


def make_blood_cell_detector():
    """Red squares are monocytes with a probability of 0.6. Green ones are any kind of WBC."""
    return make_stub_detector(BLOOD, [(1, 1), (np.log(3) / 20, 0), (0, 0), (0, 0), (0, 0)])


def test_labels_select_rows_and_are_still_a_list():
    detections = make_blood_cell_detector().detect(SMEAR)
    np.testing.assert_allclose(
        detections[detections.labels == "WBC"].xyxy, [[60, 50, 80, 70]], atol=0.01
    )
    assert detections[detections.labels != "WBC"].labels == ["monocyte"] * 2
    assert detections[detections.labels == "RBC"].xyxy.shape == (0, 4)
    assert [len(detections.under(label)) for label in ("wbc", "monocyte", "RBC")] == [3, 2, 0]
    assert str(detections.labels) == "['monocyte', 'monocyte', 'WBC']"
    assert json.loads(json.dumps(detections.labels)) == detections.labels
    assert detections[2].probabilities == [pytest.approx({0: 1, 1: 1 / 3, 2: 1 / 3, 3: 1 / 3})]
    with pytest.raises(InputError, match="mask"):
        detections[detections.labels == ["WBC"]]


def test_counts_roll_up_and_add():
    counts = make_blood_cell_detector().detect(SMEAR).counts()
    assert (counts, counts.undecided) == ({"WBC": 3, "monocyte": 2}, {"WBC": 1})
    twice = pickle.loads(pickle.dumps(counts + counts))
    assert (twice.total(), twice.exact) == (6, {"WBC": 2, "monocyte": 4})
    assert (str(twice), str(counts)) == (
        "6 WBC (4 monocyte, 2 undecided)",
        "3 WBC (2 monocyte, 1 undecided)",
    )
    assert (
        make_blood_cell_detector().detect(SMEAR, classes=["WBC", "monocyte"], score=0.4).counts()
        == counts
    )
    assert str(Counts.from_lineages({tuple("abcde"): 1, ("z",): 2})) == "2 z, 1 a (1 d (1 e))"


def test_detect_command_aggregates_counts_and_lists_detections(monkeypatch, capsys):
    for name in "ab":
        Image.fromarray(SMEAR).save(f"{name}.png")
    assert (
        run_detect_command(
            monkeypatch,
            make_blood_cell_detector(),
            "a.png",
            "b.png",
            "--csv=c.csv",
            "--table=t.csv",
        )
        == 0
    )
    assert "Total in 2 images: 6 WBC (4 monocyte, 2 undecided)" in capsys.readouterr().out
    assert read_csv_rows("c.csv")[:2] == [
        ["image", "frame", *BLOOD.labels, "WBC (undecided)", "total"],
        ["a.png", "", "3", "2", "0", "0", "0", "1", "3"],
    ]
    heading, first, *others = read_csv_rows("t.csv")
    assert len(others) == 5
    assert dict(zip(heading, first, strict=True)) == {
        "image": "a.png", "frame": "", "seconds": "", "track": "", "label": "monocyte",
        "score": "0.95257", "label_score": "0.57154",
        "x0": "10.0", "y0": "10.0", "x1": "30.0", "y1": "30.0", "path": "WBC > monocyte",
    }  # fmt: skip
    monkeypatch.setattr(outputs, "MAX_COUNT_COLUMNS", 1)
    for _ in range(2):  # each replaces the earlier results
        assert (
            run_detect_command(
                monkeypatch, make_blood_cell_detector(), "a.png", "--csv=c.csv", "--table=t.csv"
            )
            == 0
        )
    assert read_csv_rows("c.csv")[1:] == [
        ["a.png", "", "WBC", "3", "1"],
        ["a.png", "", "monocyte", "2", "0"],
    ]
    assert (
        run_detect_command(monkeypatch, make_blood_cell_detector(), "a.png", "--table=c.csv") == 2
    )


@pytest.mark.parametrize("options", [{}, {"classes": ["monocyte"]}])
def test_drawn_label_has_its_own_confidence(monkeypatch, options):
    texts = []
    monkeypatch.setattr(
        ImageDraw.ImageDraw, "text", lambda _, at, text, *a, **k: texts.append(text)
    )
    make_blood_cell_detector().detect(draw_squares([(10, 10)]), **options).plot()
    assert texts == ["monocyte 0.57"]  # an objectness of 0.95, times 0.6


def test_plot_and_crops_use_a_snapshot_of_the_image():
    image = draw_squares([(10, 10)])
    with Image.fromarray(image) as closed:
        results = [
            make_stub_detector().detect(image),
            next(make_stub_detector().stream([image])).detections,
        ]
        results.append(make_stub_detector().detect(closed))
    image[:] = 0
    for result in results:
        np.testing.assert_array_equal(result.crops(), np.full((1, 20, 20, 3), (255, 0, 0)))
        assert result.plot().getpixel((80, 80)) == (255, 0, 0)  # enlarged four times
        assert result.plot().getpixel((41, 80)) == get_class_colour(0)
    assert result.crops(margin=1)[0].shape == (50, 50, 3)
    assert not result.crops(image)[0].any()
    shown = Image.open(io.BytesIO(result._repr_jpeg_()))
    assert np.abs(np.asarray(shown, int) - np.asarray(result.plot())).mean() < 1


def test_image_cache_holds_only_the_latest_pixels(monkeypatch):
    monkeypatch.setattr(detections, "IMAGE_CACHE_BYTES", 3 * SMEAR.nbytes)
    Image.fromarray(SMEAR).save("a.png")
    from_file, first = make_stub_detector().detect("a.png"), make_stub_detector().detect(SMEAR)
    for _ in range(5):  # results that are dropped free their memory
        make_stub_detector().detect(SMEAR)
    assert len(first.crops()) == 3
    kept = [first, *make_stub_detector().detect_each([SMEAR] * 4)]
    assert [detections._repr_jpeg_() is not None for detections in kept] == [
        False,
        False,
        True,
        True,
        True,
    ]
    with pytest.raises(InputError, match=r"found\.plot\(image\)"):
        first.plot()
    assert first.plot(SMEAR) == from_file.plot()


@pytest.mark.parametrize("names", [("../up/x", ".."), ("CON", "a: b?"), ("K", "k")])
def test_crops_stay_in_their_directory_and_read_back_as_their_labels(monkeypatch, names):
    Image.fromarray(SMEAR).save("a.png")
    detector = make_stub_detector(WordTree.flat(names))
    assert run_detect_command(monkeypatch, detector, "a.png", "--crops=crops") == 0
    crops = sorted(Path().rglob("*.jpg"), key=lambda path: path.name)
    assert [(path.parts[0], len(path.parts)) for path in crops] == [("crops", 3)] * 3
    assert [detector.tree.index(path.parent.name) for path in crops] == [0, 0, 1]
    np.testing.assert_allclose(Image.open(crops[2]), np.full((20, 20, 3), (0, 255, 0)), atol=2)
    assert len(Dataset.load_image_labels("crops").split("train")) == 3
    assert (
        run_detect_command(monkeypatch, detector, "a.png", "--crops=crops") == 2
    )  # they may have been sorted
