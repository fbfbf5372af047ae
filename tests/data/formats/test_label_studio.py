"""Label Studio's exports of regions. Images are 100 x 50."""

import base64
import csv
import io
import json
from pathlib import Path

import pytest
from PIL import Image

from support.common import load_labelled_boxes, write_file, write_image
from support.datasets import (
    BOX,
    YOLO_ROW,
    list_defects,
    write_image_list,
    write_images,
    write_json,
    write_sidecar,
)
from yolo9000 import Dataset, InputError

SIZE = {"original_width": 100, "original_height": 50}
FIRST = SIZE | {"x": 20, "y": 30, "width": 20, "height": 40, "rotation": 0}
SECOND, SECOND_BOX = FIRST | {"x": 50}, [50, 15, 70, 35]
# What Label Studio's `mask2rle` gives for two strokes that span BOX.
BRUSH = bytes.fromhex("00004e20391bff17bf00c27ffc05ec0309fff1c4700c27ffc617c000")


def write_task(*results):
    """Each result is its region's id, its control's name and its value."""
    write_images("a")
    rows = [{"id": key, "from_name": name, "value": value} for key, name, value in results]
    write_json(
        "set/project.json", [{"data": {"image": "a.png"}, "annotations": [{"result": rows}]}]
    )


def write_minimal(suffix, *controls):
    """A JSON-MIN or CSV export, with a row for each dictionary of controls."""
    write_images("a b")
    rows = [
        {"image": "a.png", "id": 1} | row | {"annotator": 1, "annotation_id": number}
        for number, row in enumerate(controls, start=1)
    ]
    if suffix == "json":
        write_json("set/project.json", rows)
        return
    with Path("set/project.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted({key for row in rows for key in row}))
        writer.writeheader()
        for row in rows:
            writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})


def test_per_region_choices_and_taxonomy_are_classes():
    write_task(
        (1, "box", FIRST),
        (1, "pet", FIRST | {"choices": ["cat"]}),
        (2, "box", SECOND),
        (2, "wild", {"taxonomy": [["canid", "fox"]]}),
        (3, "box", FIRST | {"x": 0}),
    )
    assert load_labelled_boxes("set") == [("cat", BOX), ("fox", SECOND_BOX), ("?", [0, 15, 20, 35])]
    assert list_defects(Dataset.load("set")) == {"NO_CLASS": ["a.png"]}


def test_multiple_per_region_choices_are_read():
    results = [(1, "box", FIRST), (1, "pose", {"choices": ["lying"]})]
    write_task(*results, (1, "species", {"choices": ["cat"]}))
    assert load_labelled_boxes("set") == [("cat", BOX)]
    assert list_defects(Dataset.load("set")) == {"UNUSED_FIELD": ["pose"]}
    write_task(*results, (1, "pet", {"choices": ["cat"]}))
    with pytest.raises(InputError, match="the fields pet, pose could each be the class"):
        Dataset.load("set")


def test_vectors_and_masks_give_their_bounding_box():
    mask = Image.new("RGBA", (100, 50))
    mask.paste("black", BOX)
    mask.save(content := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
    vertices = [{"x": 20, "y": 30}, {"x": 40, "y": 30}, {"x": 30, "y": 70}]
    values = [
        {"vertices": vertices, "closed": True, "vectorlabels": ["cat"]},
        {"imageDataURL": url, "bitmasklabels": ["dog"]},
        {"format": "rle", "rle": list(BRUSH), "brushlabels": ["eel"]},
        {"vertices": vertices, "closed": False, "vectorlabels": ["line"]},
        {"imageDataURL": "data:", "bitmasklabels": ["damaged"]},
        {"rle": list(BRUSH[:12]), "brushlabels": ["truncated"]},
        {"magiclabels": ["unknown"]},
    ]
    write_task(*((n, "label", SIZE | value) for n, value in enumerate(values)))
    assert load_labelled_boxes("set") == [("cat", BOX), ("dog", BOX), ("eel", BOX)]
    (defect,) = Dataset.load("set").defects
    assert (defect.defect_type.name, defect.count) == ("NOT_AN_AREA", 4)


def test_task_with_a_list_of_images_is_read():
    write_images("a b")
    result = {"item_index": 1, "value": FIRST | {"rectanglelabels": ["cat"]}}
    task = {"data": {"pages": ["a.png", "b.png"]}, "annotations": [{"result": [result]}]}
    write_json("set/project.json", [task])
    samples = Dataset.load("set").split("train")
    assert [(s.path.stem, s.boxes.tolist()) for s in samples] == [("a", []), ("b", [BOX])]


@pytest.mark.parametrize("suffix", ["json", "csv"])
@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        ({"box": [FIRST], "label": [FIRST | {"labels": ["cat"]}]}, ["cat"]),
        ({"label": [FIRST | {"rectanglelabels": ["cat"]}], "q": [FIRST | {"rating": 3}]}, ["cat"]),
        ({"label": [FIRST | {"rectanglelabels": ["cat"]}], "weather": "rain"}, ["cat"]),
        ({"box": [FIRST], "pet": "cat"}, ["cat"]),
        ({"box": [FIRST, SECOND], "pet": ["cat", "dog"]}, ["cat", "dog"]),
        ({"box": [FIRST, SECOND], "weather": "rain"}, ["object", "object"]),
    ],
)
def test_minimal_exports_merge_the_controls_of_a_region(suffix, controls, expected):
    write_minimal(suffix, controls)
    assert load_labelled_boxes("set") == list(zip(expected, [BOX, SECOND_BOX], strict=False))


def test_choices_that_cannot_be_matched_to_regions_are_reported():
    regions = {"box": [FIRST, SECOND]}
    write_minimal(
        "json", regions | {"pet": ["cat", "dog"]}, regions | {"image": "b.png", "pet": "cat"}
    )
    assert [label for label, _ in load_labelled_boxes("set")] == ["cat", "dog", "?", "?"]
    assert list_defects(Dataset.load("set")) == {"NO_CLASS": ["b.png"]}


@pytest.mark.parametrize("suffix", ["json", "csv"])
@pytest.mark.parametrize("latest", range(3))
def test_minimal_exports_use_the_latest_annotation(suffix, latest):
    rows = [
        {
            "label": [FIRST | {"rectanglelabels": [str(number)]}],
            "updated_at": f"2024-01-01T00:00:00{'.5' * (number == latest)}Z",
        }
        for number in range(3)
    ]
    write_minimal(suffix, *rows)
    assert load_labelled_boxes("set") == [(str(latest), BOX)]


@pytest.mark.parametrize("layout", ["labelstudio", "coco", "yolo", "voc"])
@pytest.mark.parametrize(
    ("original", "uploaded"),
    [
        ("my photo (1)", "0a1b2c3d-my_photo_1"),
        ("\u00e9cran", "0a1b2c3d-%C3%A9cran"),
        ("0a1b2c3d-\u00e9cran", "0a1b2c3d-%C3%A9cran"),
        ("a", "12345678__a"),
    ],
)
def test_renamed_uploads_find_their_images(layout, original, uploaded):
    write_image(f"set/images/{original}.png")
    if layout in ("yolo", "voc"):
        write_sidecar(layout, f"labels/{uploaded}", 0)
    else:
        write_image_list(layout, "result", {f"/data/upload/3/{uploaded}.png": 0})
    dataset = Dataset.load("set")
    assert [(s.path.stem, len(s.boxes)) for s in dataset.split("train")] == [(original, 1)]
    assert dataset.notes == ()


def test_exact_name_is_preferred_to_one_that_looks_like_an_upload():
    write_images("cam")
    write_file("set/20240101-cam.txt", "1 .5 .5 .1 .1")
    write_file("set/cam.txt", YOLO_ROW)
    assert load_labelled_boxes("set") == [("0", BOX)]
    assert list_defects(Dataset.load("set")) == {"NO_IMAGE": ["20240101-cam.txt"]}


def test_two_uploads_of_one_name_are_ambiguous():
    write_images("a")
    names = {f"/data/upload/3/{prefix}a1b2c3d-a.png": prefix for prefix in range(2)}
    write_image_list("labelstudio", "project", names)
    with pytest.raises(InputError, match=r"a\.png could be 0a1b2c3d-a\.png or 1a1b2c3d-a\.png"):
        Dataset.load("set")
