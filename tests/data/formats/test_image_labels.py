"""Image-level labels from class directories, lists, tables and annotation tools."""

import json
from pathlib import Path

import pytest

from support.common import load_labelled_boxes, write_file
from support.datasets import (
    BOX,
    YOLO_ROW,
    list_defects,
    list_image_labels,
    write_images,
    write_json,
)
from yolo9000 import Dataset, InputError
from yolo9000.cli import main
from yolo9000.earlier_results import mark_directory
from yolo9000.errors import InputWarning


def load_labels(source="set"):
    return list_image_labels(Dataset.load_image_labels(source))


def write_directories(directories):
    write_images(" ".join(f"{path}/{n}" for n, path in enumerate(directories.split())))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("pics/cat pics/dog", "train:cat train:dog"),
        ("a/pets/train/cat a/pets/valid/dog", "train:cat val:dog"),
        ("train/images/cat test/images/cat", "train:cat test:cat"),
        ("train/pets/cat train/pets/dog val/pets/cat", "train:cat train:dog val:cat"),
        ("seg_train/seg_train/cat seg_test/seg_test/cat seg_pred/seg_pred", "train:cat test:cat"),
        ("train/cat/images train/dog/images test/images", "train:cat train:dog"),
        ("cat/train cat/test dog/train", "train:cat test:cat train:dog"),
        ("cat dog val/cat", "train:cat train:dog val:cat"),
        ("train/cat train/dog docs", "train:cat train:dog"),
        ("images/cat images/dog docs", "train:cat train:dog"),
        ("images/cat images/dog masks/cat", "train:cat train:dog"),
        ("site1/cat site2/dog", "train:cat train:dog"),
        ("north/cat north/dog south/cat", "train:cat train:dog train:cat"),
        ("A01/cat A01/dog B02/cat", "train:cat train:dog train:cat"),
        ("2024/siteA/cat 2024/siteB/dog 2025/siteA/cat", "train:cat train:dog train:cat"),
        ("train/cam_a/cat train/cam_b/dog test/cam_c/cat", "train:cat train:dog test:cat"),
        ("cat/site1 cat/site2 dog/site1", "train:cat train:cat train:dog"),
        ("cat/day cat/night dog/day", "train:cat train:cat train:dog"),
        ("mammal/cat bird/owl", "train:mammal train:bird"),
        ("zebra/batch1 zebra/batch2", "train:zebra train:zebra"),
        ("camera cams phone", "train:camera train:cams train:phone"),
        ("photos drawings", "train:photos train:drawings"),
        ("cat dog runs runs/classify/train", "train:cat train:dog"),
    ],
)
def test_class_directory_level_is_inferred(directories, expected):
    write_directories(directories)
    assert load_labels() == {str(n): label for n, label in enumerate(expected.split())}


def test_two_possible_levels_are_an_error_until_the_classes_are_listed(capsys):
    write_directories("forest/cat forest/dog river/cat")
    with pytest.raises(InputError, match=r"forest, river, or cat, dog inside them.*classes\.txt"):
        load_labels()
    assert main(["check", "set", "--json", "found.json"]) == 2
    assert "cat, dog inside them" in capsys.readouterr().err
    write_file("set/classes.txt", "cat\ndog")
    assert load_labels() == {"0": "train:cat", "1": "train:dog", "2": "train:cat"}
    assert list_defects(Dataset.load_image_labels("set")) == {
        "GROUP_DIRECTORY": ["forest", "river"]
    }
    write_file("set/classes.txt", "forest\nriver")
    assert load_labels() == {"0": "train:forest", "1": "train:forest", "2": "train:river"}


@pytest.mark.parametrize(
    "directories",
    [
        "train test",
        "fish_train fish_test",
        "train dev extra",
        "JPEGImages SegmentationClass",
        "images",
        "images/train images/val",
        "a/train/images a/valid/images",
        "images masks",
    ],
)
def test_splits_and_generic_directories_are_never_classes(directories):
    write_directories(directories)
    with pytest.raises(InputError, match="no image-level labels"):
        load_labels()


def test_yolo_datasets_are_not_classes():
    for name in ("first", "second"):
        write_images(f"{name}/{name}")
        write_file(f"set/{name}/{name}.txt", YOLO_ROW)
        write_file(f"set/{name}/data.yaml", "names: [cat]")
    with pytest.raises(InputError, match="layout yolo: give boxes to --data"):
        load_labels()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("map.json", '{"0.png": "cat"}'),
        ("boxes.csv", 'image,label,bbox\n0.png,cat,"1,2,3,4"'),
        ("a.parquet", ""),
    ],
)
def test_unread_label_file_is_named(name, content):
    write_directories("batch1 batch2")
    write_file(f"set/{name}", content)
    with pytest.raises(InputError, match=f"Not read: {name}"):
        load_labels()
    write_images("cat/2")
    assert list_defects(Dataset.load_image_labels("set")) == {"UNRECOGNISED_FILE": [name]}


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        ("./cat/a.png 0|./dog/b.png 1|./cat/c.png 0", "cat\ndog"),
        ("cat/a.png\t1|dog/b.png\t2|cat/c.png\t1", None),
        ("cat/a|dog/b|cat/c", None),
        ("/home/me/cat/a.png cat|/home/me/dog/b.png dog|/home/me/cat/c.png cat", None),
    ],
)
def test_class_directories_use_split_lists(lines, names):
    write_images("cat/a dog/b cat/c dog/unlisted")
    *train, val = lines.split("|")
    write_file("set/train_list.txt", "\n".join(train))
    write_file("set/val_list.txt", val)
    if names:
        write_file("set/labels.txt", names)
    assert load_labels() == {"a": "train:cat", "b": "train:dog", "c": "val:cat"}
    assert list_defects(Dataset.load_image_labels("set")) == {"NO_SPLIT": ["unlisted.png"]}


@pytest.mark.parametrize(
    "tables",
    [
        {"splits": "image,split,by\ncat/a.png,train,A\ndog/b.png,train,B\ncat/c.png,test,A"},
        {"train": "image\ncat/a.png\ndog/b.png", "test": "c.png"},
    ],
)
def test_class_directories_use_split_tables(tables):
    write_images("cat/a dog/b cat/c")
    for name, content in tables.items():
        write_file(f"set/{name}.csv", content)
    assert load_labels() == {"a": "train:cat", "b": "train:dog", "c": "test:cat"}
    assert Dataset.load_image_labels("set").notes == ()


def test_lists_give_the_classes_of_images_in_one_directory():
    write_images("jpg/a jpg/b jpg/c")
    path = write_file("set/train.txt", "jpg/a.png 0\njpg/b.png 1")
    write_file("set/test.txt", "jpg/c.png 1")
    assert load_labels() == {"a": "train:0", "b": "train:1", "c": "test:1"}
    write_file("set/label_list.txt", "0 cat\n1 dog")
    assert load_labels() == {"a": "train:cat", "b": "train:dog", "c": "test:dog"}
    assert load_labels(path) == {"a": "train:cat", "b": "train:dog"}


def test_roboflow_multi_label_export_is_read():
    write_images("train/a train/b train/c valid/d")
    header = "filename, Unlabeled, label, top\n"
    write_file("set/train/_classes.csv", f"{header}a.png, 0, 1, 0\nb.png, 0, 1, 1\nc.png, 1, 0, 0")
    path = write_file("set/valid/_classes.csv", f"{header}d.png, 0, 0, 1")
    assert load_labels() == {"a": "train:label", "b": "train:label,top", "d": "val:top"}
    assert load_labels(path) == {"d": "train:top"}
    with pytest.raises(InputError, match=r"_classes\.csv has image-level labels.*--classify"):
        Dataset.load("set")
    write_file(path, header + "d.png, 0, 0, 1\n" * 21 + "d.png, 0, 2, 1")
    with pytest.raises(InputError, match=r"_classes\.csv, line 23 has '2' in column 3"):
        load_labels()


def test_roboflow_table_ignores_a_column_of_remarks():
    write_images("a b")
    write_file("set/_classes.csv", "filename,cat,dog,remark\na.png,1,0,checked\nb.png,0,1,")
    assert load_labels() == {"a": "train:cat", "b": "train:dog"}


def test_earlier_results_are_not_input():
    write_images("cat/a dog/b crops/cat/c runs/first/samples")
    write_file("set/runs/first/metrics.json", "{}")
    mark_directory(Path("set/crops"))
    with pytest.warns(InputWarning, match="Ignored earlier results"):
        assert load_labels() == {"a": "train:cat", "b": "train:dog"}
    assert load_labels("set/crops") == {"c": "train:cat"}


def test_drawings_next_to_a_directory_of_labels_are_not_its_images():
    write_images("images/a JPEGImages/a")
    mark_directory(Path("set/images"))
    write_file("set/labels/a.txt", YOLO_ROW)
    assert Dataset.load("set/labels").split("train")[0].path.parent.name == "JPEGImages"


def test_tables_are_merged_with_class_directories():
    write_images("train/cat/a train/dog/b test/c")
    write_file("set/sample_submission.csv", "image,label\nc.png,cat")
    write_file("set/test.csv", "image,label\nc.png,dog")
    assert load_labels() == {"a": "train:cat", "b": "train:dog", "c": "test:dog"}
    write_file("set/train.csv", "image,label\na.png,cat\nb.png,cat")
    assert load_labels() == {"a": "train:cat", "b": "train:cat", "c": "test:dog"}
    assert list_defects(Dataset.load_image_labels("set"))["OVERRIDDEN_DIRECTORY"] == ["b.png"]


def test_table_of_a_few_images_does_not_replace_class_directories():
    write_images("cat/a cat/b dog/c")
    write_file("set/notes.csv", "image,type\na.png,blurred")
    assert load_labels() == {"a": "train:cat", "b": "train:cat", "c": "train:dog"}
    assert list_defects(Dataset.load_image_labels("set")) == {"UNREAD_FILE": ["notes.csv"]}


def make_studio_task(stem, value):
    results = [{"from_name": "choice", "value": value}]
    return {
        "data": {"image": f"/data/upload/1/0a1b2c3d-{stem}.png"},
        "annotations": [{"result": results}],
    }


LABEL_FILES = {
    "studio.json": json.dumps(
        [
            make_studio_task("a", {"taxonomy": [["pet", "cat"]]}),
            make_studio_task("b", {"choices": ["cat", "dog"]}),
        ]
    ),
    "minimal.json": json.dumps(
        [
            {"image": "a.png", "site": "x", "id": 1, "pet": "cat", "annotation_id": 1},
            {
                "image": "b.png",
                "site": "x",
                "id": 2,
                "pet": {"choices": ["cat", "dog"]},
                "annotation_id": 2,
            },
        ]
    ),
    "studio.csv": "Annotation ID,annotator,choice,id,image,Updated_At\n"
    "3,1,cat,1,/data/upload/1/0a1b2c3d-a.png,2024-02-01T00:00:00Z\n"
    "1,1,fox,1,/data/upload/1/0a1b2c3d-a.png,2024-01-01T00:00:00Z\n"
    '2,1,"{""choices"": [""cat"", ""dog""]}",2,/data/upload/1/1a1b2c3d-b.png,\n',
    "metadata.jsonl": '{"file_name": "a.png", "label": "cat", "text": "A cat"}\n'
    '{"file_name": "b.png", "label": ["cat", "dog"], "text": "Two pets"}',
    "metadata.csv": "file_name,labels\na.png,cat\nb.png,\"['cat', 'dog']\"",
    "flags.csv": "image,cat,dog\na,1.0,0.0\nb,1.0,1.0",
    "cvat.xml": '<annotations><image name="a.png"><tag label="cat"/></image>'
    '<image name="b.png"><tag label="cat"/><tag label="dog"/></image></annotations>',
    "via.json": json.dumps(
        {
            "a": {"filename": "a.png", "regions": [], "file_attributes": {"pet": "cat"}},
            "b": {
                "filename": "b.png",
                "regions": [],
                "file_attributes": {"pet": {"cat": True, "dog": True}},
            },
        }
    ),
    "traps.json": json.dumps(
        {
            "images": [{"id": stem, "file_name": f"{stem}.png"} for stem in "ab"],
            "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
            "annotations": [
                {"image_id": s, "category_id": n} for s, n in [("a", 1), ("b", 1), ("b", 2)]
            ],
        }
    ),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_image_level_labels_of_each_tool_are_read(name):
    write_images("images/a images/b")
    path = write_file(f"set/{name}", LABEL_FILES[name])
    assert load_labels() == load_labels(path) == {"a": "train:cat", "b": "train:cat,dog"}
    assert Dataset.load_image_labels("set").notes == ()
    with pytest.raises(InputError, match="has image-level labels, and no boxes"):
        Dataset.load("set")


def test_labelme_flags_are_image_level_labels():
    write_images("a")
    flags = {"__ignore__": True, "cat": True, "dog": False}
    write_json("set/a.json", {"shapes": [], "flags": flags, "imagePath": "old.png"})
    assert load_labels() == {"a": "train:cat"}


def test_camera_trap_annotation_without_a_box_is_not_a_background():
    write_images("a b c d")
    annotations = [
        {"image_id": "a", "category_id": 1, "bbox": [20, 15, 20, 20]},
        {"image_id": "b", "category_id": 0},
        {"image_id": "c", "category_id": 1},
        {"image_id": "d", "category_id": 1, "bbox_relative": [0.2, 0.3, 0.2, 0.4]},
    ]
    content = {
        "images": [{"id": stem, "file_name": f"{stem}.png"} for stem in "abcd"],
        "categories": [{"id": 0, "name": "empty"}, {"id": 1, "name": "deer"}],
    }
    write_json("set/traps.json", content | {"annotations": annotations})
    dataset = Dataset.load("set")
    assert (dataset.classes, load_labelled_boxes(dataset)) == (("deer",), [("deer", BOX)] * 2)
    assert [sample.path.stem for sample in dataset.split("train")] == ["a", "b", "d"]
    assert list_defects(dataset) == {"IMAGE_LEVEL_ONLY": ["c.png"]}
    assert load_labels()["c"] == "train:deer"
    write_json("set/traps.json", content | {"annotations": [annotations[0] | {"category_id": 0}]})
    assert load_labelled_boxes("set") == [("empty", BOX)]  # as for a parking space


def test_cvat_tag_of_a_class_with_boxes_is_not_a_background():
    write_images("a b c")
    shapes = {
        "a": '<box label="cat" xtl="1" ytl="1" xbr="9" ybr="9"/>',
        "b": '<tag label="cat"/>',
        "c": '<tag label="night"/>',
    }
    images = "".join(f'<image name="{stem}.png">{shapes[stem]}</image>' for stem in shapes)
    write_file("set/annotations.xml", f"<annotations>{images}</annotations>")
    dataset = Dataset.load("set")
    assert [sample.path.stem for sample in dataset.split("train")] == ["a", "c"]
    assert list_defects(dataset) == {"IMAGE_LEVEL_ONLY": ["b.png"], "TAGGED_BACKGROUND": ["c.png"]}
