"""What annotation tools write, as they write it. Images are 100 x 50."""

import json

import pytest

from support.common import load_labelled_boxes, write_file, write_image
from yolo9000 import Dataset, InputError

BOX, UPRIGHT = [20, 15, 40, 35], [45, 5, 55, 45]  # the second is 40 x 10, rotated by 90 degrees
MASK = {"counts": [1, 2], "size": [50, 100]}


@pytest.fixture(autouse=True)
def _image(_isolated_directory):
    write_image("set/images/a.png")


def list_notes():
    return [note.partition(" (")[0] for note in Dataset.load("set").notes]


def list_difficult_flags():
    return Dataset.load("set").split("train")[0].difficult.tolist()


@pytest.mark.parametrize(
    ("rows", "config"),
    [
        (["0 .2 .3 .4 .3 .3 .7", "0 .3 .5 .2 .4"], ""),  # a polygon among boxes
        (["0 .3 .3 .4 .5 .3 .7 .2 .5"], ""),  # an oriented box
        (["0 .3 .3 .4 .5 .3 .7 .2 .5 12"], ""),  # the same with a track id
        (["0 .2 .3 .4 .3 .3 .7 .87"], ""),  # a predicted polygon
        (["0 .3 .5 .2 .4 7"], ""),
        (["0 .3 .5 .2 .4 .87"], ""),
        (["0 .3 .5 .2 .4 .87 7", "0 .3 .5 .2 .4 .87 1"], ""),
        (["0 .3 .5 .2 .4 .9 .9 .1 .1"], "kpt_shape: [2, 2]"),
        (["0 .3 .5 .2 .4 .9 .9 1 0 0 0 3"], "kpt_shape: [2, 3]"),
        (["0 .3 .5 .2 .4 .9 .9 2 0 0 0"], ""),
    ],
)
def test_yolo_rows_give_their_box(rows, config):
    write_file("set/labels/a.txt", "\n".join(rows))
    write_file("set/data.yaml", f"names: [cat]\n{config}")
    boxes = Dataset.load("set", repair=False).split("train")[0].boxes
    assert boxes.round(6).tolist() == [BOX] * len(rows)


@pytest.mark.parametrize(
    ("row", "box"),
    [("0 .2 .3 .4 .3 .3 1", [20, 15, 40, 50]), ("0 .2 .3 .4 .3 .4 .5 0 .5 .1 1", [0, 15, 40, 50])],
)
def test_polygon_at_the_edge_is_neither_a_track_nor_a_pose(row, box):
    write_file("set/labels/a.txt", row)
    assert load_labelled_boxes("set") == [("0", box)]


def test_label_studio_yolo_export_is_read():
    write_file("set/labels/a.txt", "1 .3 .5 .2 .4")
    write_file("set/classes.txt", "cat\ndog\n")
    write_file("set/notes.json", json.dumps({"categories": [{"id": 0, "name": "cat"}], "info": {}}))
    assert (load_labelled_boxes("set"), list_notes()) == ([("dog", BOX)], [])


@pytest.mark.parametrize(
    "root", ["/home/someone/project/data", "C:\\Users\\me\\data", "../sets/data"]
)
def test_path_from_another_machine_is_resolved(root):
    write_image("own/data/train/images/a.png")
    write_file("own/data/train/labels/a.txt", "0 .3 .5 .2 .4")
    write_file("own/data.yaml", f"path: {root}\ntrain: train/images\nnames: [cat]")
    assert load_labelled_boxes("own") == [("cat", BOX)]


def test_roboflow_names_splits_that_it_lacks_but_a_wrong_path_is_an_error():
    write_image("own/train/images/a.png")
    write_file("own/train/labels/a.txt", "0 .3 .5 .2 .4")
    write_file("own/data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [cat]")
    assert load_labelled_boxes("own") == [("cat", BOX)]
    assert Dataset.load("own").notes == ("splits that are named but missing: 1 (val in data.yaml)",)
    write_image("own/val/images/b.png")
    write_file("own/val/labels/b.txt", "")
    with pytest.raises(InputError, match=r"names \.\./valid/images, which was not found at"):
        Dataset.load("own")


def test_ultralytics_image_without_label_file_is_a_background():
    for name in ("images/train/a", "images/train/more/b", "images/test/unlabelled", "plot"):
        write_image(f"own/{name}.png")
    write_file("own/labels/train/a.txt", "0 .3 .5 .2 .4")
    write_file("own/data.yaml", "train: images/train\ntest: images/test\nnames: [cat]")
    dataset = Dataset.load("own")
    (train,) = dataset.splits.values()
    assert [(s.path.stem, len(s.boxes)) for s in train] == [("a", 1), ("b", 0)]
    assert dataset.notes == (
        "images without a label file used as backgrounds: 1 (b.png)",
        "images without a label file left out: 1 (unlabelled.png)",
    )


def write_coco(*annotations, **lists):
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [
            {"image_id": 1, "category_id": 1} | annotation for annotation in annotations
        ],
    }
    write_file("set/annotations/instances_default.json", json.dumps(content | lists))


def test_cvat_rotates_boxes_but_not_masks():
    rotated = {"bbox": [30, 20, 40, 10], "attributes": {"occluded": False, "rotation": 90.0}}
    write_coco(rotated | {"segmentation": []}, rotated | {"segmentation": MASK, "iscrowd": 1})
    assert load_labelled_boxes("set") == [("cat", UPRIGHT), ("cat", [30, 20, 70, 30])]
    write_coco({"bbox": [40, 15, 20, 20], "attributes": {"rotation": 45}})
    assert load_labelled_boxes("set") == [("cat", [35.858, 10.858, 64.142, 39.142])]


def test_cvat_voc_export_rotates_boxes():
    corners = "<xmin>31</xmin><ymin>21</ymin><xmax>70</xmax><ymax>30</ymax>"
    rotation = (
        "<attributes><attribute><name>rotation</name><value>270</value></attribute></attributes>"
    )
    text = f"<object><name>cat</name><bndbox>{corners}</bndbox>{rotation}</object>"
    write_file("set/a.xml", f"<annotation>{text}</annotation>")
    assert load_labelled_boxes("set") == [("cat", UPRIGHT)]


def test_masks_are_crowds_only_where_intended():
    plain = {"bbox": [0, 0, 9, 9], "iscrowd": 0}
    mask = {"bbox": [20, 15, 20, 20], "iscrowd": 1, "segmentation": MASK}
    cvat = {"attributes": {"occluded": False}}
    for annotations, expected in [
        ([plain | cvat, mask | cvat], [False, False]),
        ([mask], [False]),
        ([plain, mask], [False, True]),
        ([mask | cvat | {"segmentation": []}], [True]),
    ]:
        write_coco(*annotations)
        assert list_difficult_flags() == expected
    assert "all crowds or difficult" in str(Dataset.load("set").check().defects[0])


@pytest.mark.parametrize("empty", [{}, {"bbox": []}, {"bbox": None}, {"bbox": [0, 0, 0, 0]}])
def test_coco_annotations_without_a_box_are_handled(empty):
    write_coco(
        empty | {"segmentation": [[20, 15, 30, 15, 25, 20], [40, 35, 30, 35, 35, 30]]}, empty
    )
    assert load_labelled_boxes("set") == [("cat", BOX)]
    assert list_notes() == ["boxes left out as empty or outside the image: 1"]


@pytest.mark.parametrize("rest", [{"categories": []}, {"annotations": []}, {"annotations": None}])
def test_coco_file_without_annotations_is_read(rest):
    write_coco({"bbox": [20, 15, 20, 20]})
    write_image("set/images/b.png")
    write_file("set/test.json", json.dumps({"images": [{"id": 1, "file_name": "b.png"}]} | rest))
    assert [(s.path.name, len(s.boxes)) for s in Dataset.load("set").split("test")] == [
        ("b.png", 0)
    ]


def test_labelme_is_read():
    shapes = [
        ("rectangle", [[40, 35], [20, 15]], None),
        ("circle", [[50, 25], [53, 29]], None),
        ("polygon", [[0, 0], [5, 0], [5, 5]], 3),
        ("polygon", [[10, 10], [12, 10], [12, 14]], 3),  # more of the same object
        ("point", [[1, 1]], None),
    ]
    shapes = [{"label": k, "shape_type": k, "points": p, "group_id": g} for k, p, g in shapes]
    shapes.append({"label": "__ignore__", "points": [[60, 0], [90, 0], [90, 9]]})
    write_file("set/a.json", json.dumps({"shapes": shapes, "imagePath": "..\\x\\old.png"}))
    assert load_labelled_boxes("set") == [
        ("rectangle", BOX),
        ("circle", [45, 20, 55, 30]),
        ("polygon", [0, 0, 12, 14]),
        ("?", [60, 0, 90, 9]),
    ]
    assert list_difficult_flags() == [False, False, False, True]
    assert list_notes() == ["points, lines and other shapes without a box left out: 1"]


def test_cvat_for_images_is_read():
    write_image("set/images/Validation/a.png")
    shapes = """<box label="K" xtl="30" ytl="20" xbr="70" ybr="30" rotation="90.0"/>
        <polygon label="k" points="20.0,15.0;40.0,15.0;30.0,35.0"/>
        <ellipse label="K" cx="20" cy="25" rx="20" ry="5" rotation="90"/>
        <mask label="K" rle="0, 4" left="1" top="2" width="3" height="4"/>
        <polyline label="K" points="1,1;9,9"/><tag label="indoors"/>"""
    images = f'<image name="a.png">{shapes}</image><image name="a.png" subset="Validation"/>'
    path = write_file("set/annotations.xml", f"<annotations>{images}</annotations>")
    boxes = [("K", UPRIGHT), ("k", BOX), ("K", [15, 5, 25, 45]), ("K", [1, 2, 4, 6])]
    assert load_labelled_boxes("set") == load_labelled_boxes(path) == boxes
    assert [s.path.parent.name for s in Dataset.load("set").split("val")] == ["Validation"]
    assert list_notes() == ["points, lines and other shapes without a box left out: 1"]


def test_cvat_for_video_is_read():
    box = '<box frame="{}" outside="{}" xtl="20" ytl="15" xbr="40" ybr="35"/>'
    for frame in (3, 4):
        write_image(f"own/images/frame_00000{frame}.PNG")
    track = f'<track id="0" label="cat">{box.format(3, 0)}{box.format(4, 1)}</track>'
    write_file("own/annotations.xml", f"<annotations>{track}</annotations>")
    assert load_labelled_boxes("own") == [("cat", BOX)]
    assert [len(sample.boxes) for sample in Dataset.load("own").split("train")] == [1, 0]


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/3/0a1b2c3d-a.png",
        "/data/local-files/?d=images%2Fa.png",
        "s3://b/a.png?key=1.x",
    ],
)
def test_label_studio_is_read(address):
    size = {"original_width": 100, "original_height": 50}
    box = {"x": 20, "y": 30, "width": 20, "height": 40}
    values = [
        # 40 x 10 pixels, rotated about its top left corner at (55, 5)
        {"x": 55, "y": 10, "width": 40, "height": 20, "rotation": 90, "rectanglelabels": ["cat"]},
        {"points": [[20, 30], [40, 30], [30, 70]], "polygonlabels": ["dog"]},
        {"x": 30, "y": 50, "radiusX": 10, "radiusY": 20, "ellipselabels": ["eel"]},
        {"x": 1, "y": 1, "width": 0.5, "keypointlabels": ["nose"]},
        box | {"labels": ["fox"]},
    ]
    expected = [("cat", UPRIGHT), ("dog", BOX), ("eel", BOX), ("fox", BOX)]
    results = [size | {"id": str(n), "value": value} for n, value in enumerate(values)]
    results += [size | {"id": "4", "value": box}, {"value": {"choices": ["indoors"]}}]
    passes = [
        {"result": [], "updated_at": "2024-01-01"},
        {"result": results, "updated_at": "2024-02-01"},
        {"result": [], "updated_at": "2024-03-01", "was_cancelled": True},
    ]
    tasks = [{"data": {"img": address}, "annotations": passes}, {"data": {"img": "b.png"}}]
    write_file("set/project.json", json.dumps(tasks))
    assert load_labelled_boxes("set") == expected
    assert "skipped or unfinished tasks left out: 1" in list_notes()
    minimal = {"image": address, "label": [size | value for value in values]}
    write_file("set/project.json", json.dumps([minimal]))
    assert load_labelled_boxes("set") == expected


@pytest.mark.parametrize("keys", [("image", "annotations"), ("imagefilename", "annotation")])
def test_createml_with_a_file_for_each_image_is_read(keys):
    write_image("own/test1.png")
    objects = [{"label": "cat", "coordinates": {"x": 30, "y": 25, "width": 20, "height": 20}}]
    write_file("own/test1.json", json.dumps([dict(zip(keys, ("test1.png", objects), strict=True))]))
    assert load_labelled_boxes("own") == [("cat", BOX)]


def test_keras_yolo3_is_read():
    write_image("set/images/b c.png")
    write_file("set/model_data/voc_classes.txt", "cat\ndog\n")
    path = write_file(
        "set/2007_train.txt", "/home/me/a.png 20,15,40,35,1 45,5,55,45,0 \n\nb c.png\n"
    )
    assert (
        load_labelled_boxes("set") == load_labelled_boxes(path) == [("dog", BOX), ("cat", UPRIGHT)]
    )
    assert len(Dataset.load("set").split("train")) == 2
    write_file(path, "a.png 20,15,40,35,1\na.png 20,15,40")
    with pytest.raises(InputError, match=r"2007_train\.txt, line 2: expected an image"):
        Dataset.load("set")


@pytest.mark.parametrize("declaration", ['<?xml version="1.0" encoding="gb2312"?>', ""])
def test_xml_encoding_error_says_how_to_save_the_file(declaration):
    write_file("set/a.xml", f"{declaration}<annotation>\u7816\u5757</annotation>".encode("gbk"))
    with pytest.raises(InputError, match=r"a\.xml .* Save it as UTF-8"):
        Dataset.load("set")
