"""Reading datasets: VOC, YOLO, COCO, class directories and arrays, with their defects."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from support.common import load_labelled_boxes, write_file, write_image
from yolo9000 import Dataset, InputError, WordTree
from yolo9000.data.formats import collector
from yolo9000.data.formats.dataset_io import find_first_difference
from yolo9000.data.images import read_image

ROW = "1 0.3 0.5 0.2 0.4\n"
BOX = [20, 15, 40, 35]  # ROW in an image of 100 x 50


def format_voc_object(name, *corners, extra=""):
    tags = "".join(
        f"<{t}>{v}</{t}>" for t, v in zip(["xmin", "ymin", "xmax", "ymax"], corners, strict=False)
    )
    return f"<object><name>{name}</name>{extra}<bndbox>{tags}</bndbox></object>"


def write_voc_image(stem, *objects):
    write_image(f"set/JPEGImages/{stem}.JPG", format="JPEG")
    write_file(f"set/Annotations/{stem}.xml", f"<annotation>{''.join(objects)}</annotation>")


def write_yolo_image(stem, text=ROW, directory="set/{}"):
    write_image(Path(directory.format("images"), f"{stem}.png"))
    write_file(Path(directory.format("labels"), f"{stem}.txt"), text)


def test_voc_boxes_are_repaired_and_counted():
    part = "<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    write_voc_image(
        "a",
        format_voc_object("cat", 21, 16, "40,5", 35, extra=part),
        format_voc_object(" cat ", 60, 30, 51, 11),
        format_voc_object("dog", 91, 0, 130, 20),
        format_voc_object("dog", 91, 0, 130, 20),
        format_voc_object("dog", 7, 7, 7, 7),
        format_voc_object("dog", 200, 7, 300, 20),
        format_voc_object("dog", "nan", 7, 30, 20),
    )
    assert load_labelled_boxes("set") == [
        ("cat", [20, 15, 40.5, 35]),
        ("cat", [50, 10, 60, 30]),
        ("dog", [90, 0, 100, 20]),
    ]
    dataset = Dataset.load("set")
    assert dataset.split("train")[0].difficult.tolist() == [True, False, False]
    assert [note.partition(" (")[0] for note in dataset.notes] == [
        "boxes with swapped corners corrected: 1",
        "boxes left out as empty or outside the image: 2",
        "boxes of one pixel left out: 1",
        "boxes clipped to the image's edge: 2",
        "duplicate boxes left out: 1",
    ]


def test_voc_split_lists_assign_splits():
    for stem in ("a.1", "b", "c", "d"):
        write_voc_image(stem, format_voc_object(stem, 1, 1, 9, 9))
    write_file("set/ImageSets/Main/trainval.txt", "a.1\nb\n")
    write_file("set/ImageSets/Main/Val.txt", "\ufeffb.jpg \r\n\r\n")
    write_file("set/ImageSets/Main/test.txt", "c\nlost\n")
    write_file("set/ImageSets/Segmentation/val.txt", "a.1\n")
    assert [load_labelled_boxes("set", s)[0][0] for s in ("train", "val", "test")] == [
        "a.1",
        "b",
        "c",
    ]
    notes = " ".join(Dataset.load("set").notes)
    assert "d.JPG" in notes
    assert "lost" in notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<object>", r"a\.xml as XML"),
        (format_voc_object("cat", 1, 2), "object 1 needs a <bndbox>"),
        (format_voc_object("", 1, 2, 3, 4), "object 1 has no <name>"),
    ],
)
def test_invalid_voc_file_errors_name_the_file(content, message):
    write_voc_image("a", content)
    with pytest.raises(InputError, match=message):
        Dataset.load("set")


@pytest.mark.parametrize(
    "text",
    [
        ROW,
        "\ufeff\r\n1\t0.3\t0.5\t0.2\t0.4 \r\n\r\n",
        "1,0.3,0.5,0.2,0.4",
        "1, 0.3, 0.5, 0.2, 0.4",
        "1;0,3;0,5;0,2;0,4",
        "1.0 0,3 0,5 2e-1 .4",
    ],
)
def test_yolo_reader_accepts_format_variants(text):
    write_yolo_image("a", text)
    assert load_labelled_boxes("set") == [("1", BOX)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("obj.names", "yes\nno\n\n"),
        ("labels/classes.txt", "yes\r\nno"),
        ("data.yaml", "names: [yes, no]"),
        ("data.yml", "nc: 2\nNames:\n  1: no\n  0: yes\ntrain: images\ntest:\n"),
        ("data.yaml", "train: images\ntest: ../test/images\nnames: [yes, no]"),
        ("data.yaml", "path: ../elsewhere\ntrain: ../images\nnames: [yes, no]"),
        ("data.yaml", "train: project\\images\nval: images\nnames: [yes, no]"),
    ],
)
def test_yolo_class_names_are_read(name, content):
    write_yolo_image("a")
    write_file(f"set/{name}", content)
    assert load_labelled_boxes("set") == [("no", BOX)]
    assert list(Dataset.load("set").splits) == ["train"]


@pytest.mark.parametrize("layout", ["set/{{}}/{}", "set/{}/{{}}", "set/{}"])
def test_yolo_splits_by_directory_allow_repeated_file_names(layout):
    write_yolo_image("a", ROW, layout.format("train"))
    write_yolo_image("a", "0" + ROW[1:], layout.format("Valid"))
    assert (load_labelled_boxes("set"), load_labelled_boxes("set", "val")) == (
        [("1", BOX)],
        [("0", BOX)],
    )


def test_data_yaml_may_point_out_of_its_directory():
    write_yolo_image("a")
    assert load_labelled_boxes(
        write_file("cfg/d.yaml", "path: ../set\ntrain: images\nnames: [x, y]")
    ) == [("y", BOX)]


def test_empty_label_file_is_background_and_a_missing_one_is_counted():
    write_yolo_image("a", "")
    write_image("set/images/b.png")
    dataset = Dataset.load("set")
    assert [sample.path.name for sample in dataset.split("train")] == ["a.png"]
    assert dataset.notes == ("images without a label file left out: 1 (b.png)",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 30 25 20 20", "must be fractions"),
        ("2 .5 .5 .1 .1", "class 2 is not one of the 2"),
        ("0 .1 .1 .2", "expected the five numbers"),
        ("cat .5 .5 .1 .1", "expected the five numbers"),
    ],
)
def test_invalid_yolo_row_errors_name_the_line(text, message):
    write_yolo_image("a", ROW + text)
    write_file("set/classes.txt", "a\nb")
    with pytest.raises(InputError, match=rf"a\.txt, line 2: .*{message}"):
        Dataset.load("set")


def test_unreadable_datasets_raise_input_error():
    with pytest.raises(InputError, match="does not exist"):
        Dataset.load("set")
    write_image("set/images/a.png")
    with pytest.raises(InputError, match="1 images and no box labels"):
        Dataset.load("set")


def test_two_layouts_in_one_directory_must_agree():
    write_voc_image("a", format_voc_object("cat", 21, 16, 40, 35))
    write_file("set/labels/a.txt", ROW)
    write_file("set/classes.txt", "dog\ncat")
    assert load_labelled_boxes("set") == [("cat", BOX)]
    write_file("set/classes.txt", "cat\ndog")
    with pytest.raises(InputError, match=r"both VOC and YOLO .* cat boxes of .*a.JPG.*--layout"):
        Dataset.load("set")
    assert load_labelled_boxes(Dataset.load("set", layout="yolo")) == [("dog", BOX)]


def test_coco_reads_splits_crowds_and_gaps_in_ids():
    for split, category in (("train", 7), ("val", 2)):
        write_image(f"set/{split}2017/a.png")
        content = {
            "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "lost.png"}],
            "categories": [{"id": 7, "name": "dog"}, {"id": 2, "name": "cat"}],
            "annotations": [
                {
                    "image_id": 1,
                    "category_id": category,
                    "bbox": [20, 15, 20, 20],
                    "iscrowd": split == "val",
                }
            ],
        }
        write_file(f"set/annotations/instances_{split}2017.json", json.dumps(content))
    write_file("set/notes.json", "{}")
    assert (load_labelled_boxes("set"), load_labelled_boxes("set", "val")) == (
        [("dog", BOX)],
        [("cat", BOX)],
    )
    (sample,) = Dataset.load("set/annotations/instances_val2017.json").split("val")
    assert (sample.path.parent.name, sample.difficult.tolist()) == ("val2017", [True])


def test_class_directories_give_image_level_labels():
    for name in ("train/Red_fox/x/1.png", "train/owl/1.png", "val/red fox/1.png", "loose.png"):
        write_image(f"set/{name}")
    write_file("set/train/owl/._1.png", "resource fork")
    dataset = Dataset.load_image_labels("set")
    tree = WordTree.flat(["owl", "red fox"])
    assert [s.image_labels for s in dataset.in_tree("train", tree)] == [(1,), (0,)]
    assert [s.image_labels for s in dataset.in_tree("val", tree)] == [(1,)]
    assert "loose.png" in dataset.notes[0]
    with pytest.raises(InputError, match="Unknown labels in the train images of set: Red_fox"):
        dataset.in_tree("train", WordTree.flat(["owl"]))


def test_validation_split_is_seeded_and_leaves_every_class_in_training():
    for number in range(40):
        write_yolo_image(f"{number}", ROW + (f"{number + 2}{ROW[1:]}" if number % 2 else ""))
    dataset = Dataset.load("set")
    train, val = dataset.add_validation_split().splits.values()
    assert len(train) + len(val) == 40
    assert 1 <= len(val) <= 6
    assert len(train.find_used_labels()) == 21
    Path("set").rename("moved")
    assert [s.path.name for s in Dataset.load("moved").split("val")] == [s.path.name for s in val]


def test_bccd_has_known_counts(real_data):
    dataset = Dataset.load(real_data / "bccd")
    assert {k: len(v) for k, v in dataset.splits.items()} == {"train": 205, "val": 87, "test": 72}
    counts = Counter(label for s in dataset.splits for label, _ in load_labelled_boxes(dataset, s))
    assert counts == {"RBC": 4153, "WBC": 372, "Platelets": 361}


@pytest.mark.parametrize(
    "layout",
    [
        "yolo_format",
        "yolo_format/obj.data",
        "coco_format_v1",
        "coco_format_v2/instances_v2.json",
        "openimages_format",
        "openimages_format/all_bounding_boxes.csv",
    ],
)
def test_voc100_is_equal_in_every_layout(real_data, layout):
    voc, other = (Dataset.load(real_data / "voc100/gts" / x) for x in ("pascalvoc_format", layout))
    assert (len(other.split("train")), len(other.split("train").boxes)) == (100, 273)
    assert find_first_difference((voc.classes, voc.splits), (other.classes, other.splits)) is None


def test_darknet_data_file_tolerates_missing_images():
    for stem in "ab":
        write_yolo_image(stem, directory="set/obj")
    write_file("set/obj.names", "x\ny")
    write_file(
        "set/obj.data", "classes = 2\ntrain = data/t.txt\nvalid=data/v.txt\nnames = data/obj.names"
    )
    write_file("set/t.txt", "data/obj/a.png\ndata/obj/gone.png")
    write_file("set/v.txt", "C:\\darknet\\data\\obj\\b.png")
    assert load_labelled_boxes("set") == load_labelled_boxes("set/obj.data", "val") == [("y", BOX)]
    assert Dataset.load("set").notes == ("listed images that are missing: 1 (gone.png)",)


def test_roboflow_coco_export_is_read():
    for split in ("train", "valid"):
        write_image(f"set/{split}/a.jpg")
        write_file(
            f"set/{split}/_annotations.coco.json",
            """{"categories": [{"id": 0, "name": "pets", "supercategory": "none"},
                {"id": 1, "name": "NaN", "supercategory": "pets"}],
              "images": [{"id": 0, "file_name": "a.jpg", "width": 0}],
              "annotations": [{"image_id": 0, "category_id": 1, "bbox": ["20", 15, 20, 20.0]},
                {"image_id": 0, "category_id": 1, "bbox": [NaN, 1, 2, 3]}]}""",
        )
    assert Dataset.load("set").classes == ("NaN",)
    assert load_labelled_boxes("set") == load_labelled_boxes("set", "val") == [("NaN", BOX)]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_drawn_on_the_stored_pixels_rotate_with_the_image(orientation):
    image, exif = Image.new("RGB", (100, 50)), Image.Exif()
    image.paste("white", (20, 5, 40, 25))
    exif[ExifTags.Base.Orientation] = orientation
    write_file("set/a.txt", "0 .3 .3 .2 .4")
    image.save("set/a.png", exif=exif)
    rows, columns = np.nonzero(read_image("set/a.png")[..., 0])
    white = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert load_labelled_boxes(Dataset.load("set", box_frame="stored")) == [("0", white)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>', "entities"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "x">]><a/>'.encode("utf-16"), "entities"),
        ("data.yaml", "names: !!python/object/apply:os.mkdir [[ran]]", "classes as a list"),
        ("data.yaml", "names: " + "[" * 5000, "as YAML"),
        ("data.yaml", "names: [a]\n#" + " " * 2**20, "limit for such a file is 1 MB"),
        ("c.json", '{"categories": [], "x": ' + "[" * 10**5, "Cannot read"),
    ],
    ids=range(6),
)
def test_oversized_and_unsafe_content_is_rejected(name, content, message):
    write_image("set/a.png")
    write_file(f"set/{name}", content)
    with pytest.raises(InputError, match=message):
        Dataset.load("set")
    assert not Path("ran").exists()


def test_large_dataset_gives_the_same_samples_without_opening_its_images(monkeypatch):
    write_yolo_image("a", ROW + "0 .95 .5 .2 .4")
    opened = load_labelled_boxes("set")
    monkeypatch.setattr(collector, "MAX_OPENED_IMAGES", 0)
    assert not Dataset.load("set").split("train").images.measured.any()
    assert load_labelled_boxes("set") == opened == [("1", BOX), ("0", [85, 15, 100, 35])]


def test_dataset_is_built_from_arrays_and_paths():
    images = [np.zeros((50, 100, 3), np.uint8), write_image("b.png"), Image.new("L", (9, 9))]
    dataset = Dataset.from_images(
        images, [[BOX], [[90, 0, 130, 9]], []], [[1], ["cat"], []], classes=["cat", "dog"]
    )
    assert load_labelled_boxes(dataset) == [("dog", BOX), ("cat", [90, 0, 100, 9])]
    assert dataset.split("train")[2].image.shape == (9, 9, 3)
    assert Dataset.from_images(images, labels=list("aba")).split("train")[1].image_labels == (1,)
    with pytest.raises(InputError, match="fractions"):
        Dataset.from_images(images[:1], [[[0.1, 0.1, 0.5, 0.5]]], [["cat"]])


def test_table_of_images_and_splits_has_no_labels():
    write_image("set/a.jpg")
    with pytest.raises(InputError, match="needs a header"):
        Dataset.load_image_labels(write_file("set/labels.csv", "image,split\na.jpg,train"))


def test_label_file_that_is_not_recognised_is_named():
    write_image("set/a.jpg")
    write_file("set/train.json", "")
    with pytest.raises(InputError, match=r"train\.json: empty, damaged"):
        Dataset.load("set")


@pytest.mark.parametrize("names", ["/M/01,Dog", "Dog,/m/01"])
def test_open_images_names_match_in_any_case_or_order(names):
    write_image("set/a.jpg")
    write_file("set/boxes.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/01,.1,.5,.1,.5")
    write_file("set/class-descriptions.csv", names)
    assert Dataset.load("set").classes == ("Dog",)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.txt", "cat\n\ndog\nfox\n\n"),
        ("obj.names", "\r\ncat\r\ndog\r\nfox"),
        ("data.yaml", "names: [cat, '', dog, fox]"),
    ],
)
def test_blank_name_keeps_its_index(name, content):
    write_yolo_image("a", "2" + ROW[1:])
    write_file(f"set/{name}", content)
    assert load_labelled_boxes("set") == [("dog", BOX)]
    assert Dataset.load("set").classes == ("cat", "dog", "fox")


def test_box_of_a_blank_name_is_an_error():
    write_yolo_image("a")
    write_file("set/classes.txt", "cat\n\ndog")
    with pytest.raises(InputError, match=r"a\.txt, line 1: class 1 .* is blank"):
        Dataset.load("set")


def test_spellings_are_one_class_unless_they_are_listed_as_distinct():
    write_voc_image(
        "a", format_voc_object("Rook", 1, 1, 9, 9), format_voc_object("rook", 21, 16, 40, 35)
    )
    dataset = Dataset.load("set")
    assert dataset.classes == ("Rook",)
    assert dataset.notes == ("labels read as another spelling of a class: 1 (rook = Rook)",)
    write_file("set/classes.txt", "rook\nRook")
    assert load_labelled_boxes("set") == [("Rook", [0, 0, 9, 9]), ("rook", BOX)]
    write_voc_image("b", format_voc_object("ROOK", 1, 1, 9, 9))
    with pytest.raises(InputError, match="'ROOK' in set could be Rook or rook"):
        Dataset.load("set")


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("bus car train", {"train": "bus car train"}),
        ("valid invalid", {"train": "invalid valid"}),
        ("bus car train/steam train/diesel", {"train": "bus car train train"}),
        ("valid/may invalid/may", {"train": "invalid valid"}),
        ("train/bus train/train val/train", {"train": "bus train", "val": "train"}),
        ("train/bus train/car test", {"train": "bus car"}),
    ],
)
def test_class_directory_may_be_named_like_a_split(directories, expected):
    for directory in directories.split():
        write_image(f"set/{directory}/1.png")
    dataset = Dataset.load_image_labels("set")
    assert expected == {
        split: " ".join(dataset.classes[sample.image_labels[0]] for sample in samples)
        for split, samples in dataset.splits.items()
    }


def test_thousands_separator_in_xml_is_no_decimal_comma():
    write_voc_image("a", format_voc_object("cat", 900, 16, "1,200", 35))
    with pytest.raises(InputError, match=r"a\.xml: object 1 has '1,200', which is ambiguous"):
        Dataset.load("set")


def test_name_with_two_numbers_is_reported():
    write_yolo_image("a")
    write_file("set/classes.txt", "crane\ncrane")
    (note,) = Dataset.load("set").notes
    assert note == "class names listed twice, read as one class: 1 (crane)"


def test_data_yaml_without_names_does_not_leave_the_classes_as_numbers():
    write_yolo_image("a")
    write_file("set/data.yaml", "")
    with pytest.raises(InputError, match=r"data\.yaml needs its classes"):
        Dataset.load("set")


def test_labels_of_other_images_are_not_a_second_layout():
    write_yolo_image("a")
    write_file(
        "set/old/gone.xml", f"<annotation>{format_voc_object('cat', 1, 1, 9, 9)}</annotation>"
    )
    assert load_labelled_boxes("set") == [("1", BOX)]


def test_file_name_matching_normalises_spelling():
    write_image("set/caf\u00e9 b.png")
    write_file(
        "set/boxes.csv", "image,label,xmin,ymin,xmax,ymax\nCAFE\u0301\xa0b.PNG,cat,20,15,40,35"
    )
    assert load_labelled_boxes("set") == [("cat", BOX)]
