"""The layouts that are only read, less usual forms of the others, and unsupported ones."""

import json

import pytest

from support.common import load_labelled_boxes, write_file
from support.datasets import BOX, list_defects, list_splits, write_images, write_json
from yolo9000 import Dataset, InputError

KITTI_ROW = "{} 0.00 0 -1.5 20.00 15.00 40.00 35.00 1.5 1.6 3.9 1.0 1.7 12.0 0.2"
CVAT_BOX = '<box label="cat" frame="{}" outside="0" xtl="20" ytl="15" xbr="40" ybr="35"/>'


def list_difficult():
    return Dataset.load("set").split("train")[0].difficult.tolist()


def test_kitti_is_read():
    write_images("training/image_2/000001 training/image_2/000002 testing/image_2/000001")
    write_file(
        "set/training/label_2/000001.txt", "\n".join(map(KITTI_ROW.format, ["Car", "DontCare"]))
    )
    write_file("set/training/label_2/000002.txt", KITTI_ROW.format("Van") + " 0.9")
    write_file("set/training/calib/000001.txt", "P0:" + " 7.2e+02" * 12)
    for split, stem in {"train": "000001", "val": "000002", "test": "000001\n000002"}.items():
        write_file(f"set/ImageSets/{split}.txt", stem)
    dataset = Dataset.load("set")
    assert list_splits(dataset) == {"train": "000001", "val": "000002"}
    assert (load_labelled_boxes(dataset), list_difficult()) == (
        [("Car", BOX), ("?", BOX)],
        [False, True],
    )
    assert load_labelled_boxes(dataset, "val") == [("Van", BOX)]
    assert dataset.save("out", "yolo") == ["crowds left out: 1"]
    assert load_labelled_boxes("out") == [("Car", BOX)]


def test_dota_with_a_header_and_a_data_yaml_is_read():
    write_images("train/images/a valid/images/b")
    rows = "30 15 40 25 30 35 20 25 small-vehicle 0\n20.0 15 40 15 40 35 20 35 ship 1"
    write_file("set/train/labelTxt/a.txt", f"imagesource:GoogleEarth\ngsd:0.14\n{rows}")
    write_file("set/valid/labelTxt/b.txt", "")
    write_file("set/data.yaml", "train: train/images\nnames: [ship, small-vehicle]")
    assert load_labelled_boxes("set") == [("small-vehicle", BOX), ("ship", BOX)]
    assert list_difficult() == [False, True]
    assert list_splits(Dataset.load("set")) == {"train": "a", "val": "b"}


def test_visdrone_is_read():
    for stem, split in {"a": "train", "b": "val", "c": "test-dev"}.items():
        write_images(f"VisDrone2019-DET-{split}/images/{stem}")
        rows = "20,15,20,20,1,4,0,0,\n20,15,20,20,0,0,0,0\n20,15,20,20,0,11,0,1"
        write_file(f"set/VisDrone2019-DET-{split}/annotations/{stem}.txt", rows)
    assert load_labelled_boxes("set") == [("car", BOX), ("?", BOX), ("others", BOX)]
    assert list_difficult() == [False, True, True]
    assert list_splits(Dataset.load("set")) == {"train": "a", "val": "b", "test": "c"}


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (KITTI_ROW.format("Car"), "KITTI"),
        ("1 1 9 1 9 9 1 9 ship 0", "DOTA"),
        ("1,1,9,9,1,4,0,0", "VisDrone"),
    ],
)
def test_bad_row_is_reported_in_the_terms_of_its_layout(row, name):
    write_images("a")
    write_file("set/a.txt", f"{row}\n{row[:7]}")
    with pytest.raises(InputError, match=rf"a\.txt, line 2: expected a {name} row"):
        Dataset.load("set")


VIA_SHAPES = [
    {"name": "rect", "x": 20, "y": 15, "width": 20, "height": 20},
    {"name": "polygon", "all_points_x": [20, 40, 30], "all_points_y": [15, 15, 35]},
    {"name": "circle", "cx": 30, "cy": 25, "r": 10},
    {"name": "ellipse", "cx": 30, "cy": 25, "rx": 10, "ry": 5, "theta": 1.570796},
    {"name": "point", "cx": 1, "cy": 1},
]


@pytest.mark.parametrize("export", ["version 1", "version 2", "project", "csv"])
def test_via_is_read(export):
    write_images("a b")
    regions = [
        {
            "shape_attributes": shape,
            "region_attributes": {"Type": shape["name"], "quality": {"good": True}},
        }
        for shape in VIA_SHAPES
    ]
    drawn = dict(enumerate(regions)) if export == "version 1" else regions
    images = {
        "a.png9": {"filename": "a.png", "regions": drawn, "file_attributes": {}},
        "b.png9": {"filename": "b.png", "regions": [], "file_attributes": {}},
    }
    if export == "csv":
        cells = [[json.dumps(value).replace('"', '""') for value in r.values()] for r in regions]
        rows = "".join(f'a.png,"{{}}","{shape}","{names}"\n' for shape, names in cells)
        header = "#filename,file_attributes,region_shape_attributes,region_attributes\n"
        write_file("set/via.csv", f"{header}{rows}b.png,{{}},{{}},{{}}")
    else:
        project = {"_via_settings": {}, "_via_img_metadata": images}
        write_json("set/via.json", project if export == "project" else images)
    dataset = Dataset.load("set")
    expected = [("rect", BOX), ("polygon", BOX), ("circle", BOX), ("ellipse", [25, 15, 35, 35])]
    assert (load_labelled_boxes(dataset), list_splits(dataset)) == (expected, {"train": "a b"})
    assert list_defects(dataset) == {"NOT_AN_AREA": ["a.png"], "UNUSED_FIELD": ["quality"]}


@pytest.mark.parametrize(
    "columns",
    [
        {"objects": {"bbox": [[20, 15, 20, 20]], "categories": [1]}},
        {"objects": {"id": [7], "area": [400], "bbox": [[20, 15, 20, 20]], "category": ["dog"]}},
        {"objects": [{"bbox": [20, 15, 20, 20], "category_id": 1.0}]},
        {"bboxes": [[20, 15, 20, 20]], "labels": [1]},
    ],
)
def test_hugging_face_is_read(columns):
    write_images("train/a validation/b")
    write_json("set/train/metadata.jsonl", {"file_name": "a.png"} | columns)
    empty = {"file_name": "b.png", "objects": {"bbox": [], "categories": []}}
    write_json("set/validation/metadata.jsonl", empty)
    names = "{class_label: {names: {'0': cat, '1': dog}}}"
    write_file("set/README.md", f"---\ndataset_info:\n  features:\n  - dtype: {names}\n---\n# Pets")
    dataset = Dataset.load("set")
    assert (load_labelled_boxes(dataset), dataset.classes) == ([("dog", BOX)], ("cat", "dog"))
    assert (list_splits(dataset), dataset.notes) == ({"train": "a", "val": "b"}, ())


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"objects": {"bbox": [[1, 1, 9, 9]], "category": []}}, "line 1: there are 1 boxes and 0"),
        ({"objects": {"bbox": [[0.1, 0.1, 0.5, 0.5]], "category": [0]}}, "is in fractions"),
        ({"text": "A caption"}, "has neither boxes nor labels"),
    ],
)
def test_hugging_face_errors_name_the_cause(columns, message):
    write_images("a")
    write_json("set/metadata.jsonl", {"file_name": "a.png"} | columns)
    with pytest.raises(InputError, match=rf"metadata\.jsonl.*{message}"):
        Dataset.load("set")


@pytest.mark.parametrize(
    "outline",
    [
        "<polygon><x1>21</x1><y1>16</y1><x2>40</x2><y2>16</y2><x3>30</x3><y3>35</y3></polygon>",
        "<polygon><pt><x>21</x><y>35</y></pt><pt><x>40</x><y>16</y></pt></polygon>",
        "<bndbox><x0>21</x0><y0>16</y0><x1>40</x1><y1>35</y1></bndbox>",
        "<robndbox><cx>30</cx><cy>25</cy><w>20</w><h>20</h><angle>1.5707963</angle></robndbox>",
    ],
)
def test_voc_polygons_give_bounding_boxes(outline):
    write_images("a")
    write_file("set/a.xml", f"<annotation><object><name>cat</name>{outline}</object></annotation>")
    assert load_labelled_boxes("set") == [("cat", BOX)]


@pytest.mark.parametrize(
    "box",
    [
        {"x": 20, "y": 15, "width": 20, "height": 20, "w": 20, "h": 20, "cx": 30, "cy": 25},
        {"left": 20, "top": 15, "w": 20, "h": 20},
        {"xmin": 20, "ymin": 15, "xmax": 40, "ymax": 35},
    ],
)
def test_coco_bbox_may_be_an_object(box):
    write_images("a")
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box}],
    }
    assert load_labelled_boxes(write_json("set/coco.json", content)) == [("cat", BOX)]


def test_nested_objects_are_not_read_as_a_background():
    write_images("a")
    write_file("set/a.xml", "<annotation><objects><object/></objects></annotation>")
    with pytest.raises(InputError, match=r"a\.xml is not supported: .* FAIR1M"):
        Dataset.load("set")


def test_cvat_subset_names_give_splits():
    subsets = {"a": "Train", "b": "Validation 2", "c": "Test set", "d": "holdout", "e": "night"}
    write_images(" ".join(subsets))
    images = "".join(
        f'<image name="{n}.png" subset="{subsets[n]}">{CVAT_BOX}</image>' for n in subsets
    )
    write_file("set/annotations.xml", f"<annotations>{images}</annotations>")
    dataset = Dataset.load("set")
    assert list_splits(dataset) == {"train": "a e", "val": "b", "test": "c d"}
    assert list_defects(dataset) == {"UNKNOWN_SUBSET": ["night"]}


def test_cvat_video_tasks_have_their_empty_frames_and_their_subsets():
    for name, subset in {"first": "Train", "second": "Test"}.items():
        write_images(" ".join(f"{name}/images/frame_{frame:06}" for frame in range(8)))
        frames = "<start_frame>1</start_frame><stop_frame>5</stop_frame>"
        meta = f"<task><subset>{subset}</subset>{frames}<frame_filter>step=2</frame_filter></task>"
        track = f'<track label="cat">{CVAT_BOX.format(3)}</track>' * (subset == "Train")
        write_file(
            f"set/{name}/annotations.xml", f"<annotations><meta>{meta}</meta>{track}</annotations>"
        )
    dataset = Dataset.load("set")
    frames = "frame_000001 frame_000003 frame_000005"
    assert list_splits(dataset) == {"train": frames, "test": frames}
    assert dataset.split("train").count_boxes().tolist() == [0, 1, 0]
    assert {sample.path.parts[1] for sample in dataset.split("test")} == {"second"}


def test_cvat_video_project_is_read():
    write_images("images/Train/frame_000000 images/Train/frame_000001 images/Test/frame_000000")
    meta = "<meta><project><subsets>Train\nTest</subsets></project></meta>"
    track = f'<track label="cat" subset="Test">{CVAT_BOX.format(0)}</track>'
    write_file("set/annotations.xml", f"<annotations>{meta}{track}</annotations>")
    counts = {name: s.count_boxes().tolist() for name, s in Dataset.load("set").splits.items()}
    assert counts == {"train": [0, 0], "test": [1]}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("ann/a.png.json", '{"objects": [{"classTitle": "cat"}]}', "it is Supervisely's JSON"),
        ("export.ndjson", '{"data_row": {}}', "it is Labelbox's JSON"),
        ("default.json", '{"categories": {}, "items": [{"annotations": []}]}', "it is Datumaro's"),
        ("train.tfrecord", "", "it is TensorFlow's TFRecord"),
        ("gt/gt.txt", "1,1,20,15,20,20,1,1,0.9\n", "it is the tracks of a video, as in MOT"),
        ("labels/a.txt", "A cat on a mat", "in an unknown layout, and starts with 'A cat on"),
        ("labels.json", '{"a.png": [1, 2]}', r"labels\.json is in an unknown layout"),
    ],
)
def test_unsupported_layout_is_named(name, content, expected):
    write_images("images/a")
    path = write_file(f"set/{name}", content)
    for source in ("set", path):
        with pytest.raises(InputError, match=expected) as error:
            Dataset.load(source)
        assert not {"damaged", "remove", "replace"} & set(str(error.value).lower().split())
