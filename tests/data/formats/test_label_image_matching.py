"""In every layout, labels are paired with the correct image or none, in the correct split."""

import json
from pathlib import Path, PurePosixPath

import pytest

from support.common import write_file, write_image
from support.datasets import LISTS, SIDECARS, write_image_list, write_sidecar
from yolo9000 import Dataset, InputError, score_detections


def write_images(stems):
    for stem in stems.split():
        write_image(f"set/{stem}.png", (40, 40))


def map_classes_to_images(dataset):
    """The image that each class is on, without its suffix."""
    return {
        int(dataset.classes[label]): sample.path.resolve()
        .relative_to(Path("set").resolve())
        .as_posix()[:-4]
        for samples in dataset.splits.values()
        for sample in samples
        for label in (*sample.labels, *sample.image_labels)
    }


@pytest.mark.parametrize("layout", SIDECARS)
@pytest.mark.parametrize(
    ("present", "labels", "expected"),
    [
        (
            "images/cam1/1 images/cam1/2 images/cam2/1",
            "labels/cam2/1 labels/cam2/2",
            ["images/cam2/1"],
        ),
        ("images/north/1 images/north/2", "labels/north/1 labels/south/2", ["images/north/1"]),
        ("images/north/1 images/east/2", "labels/north/1 labels/south/2", ["images/north/1"]),
        ("north/images/1 north/images/2", "north/labels/1 south/labels/2", ["north/images/1"]),
        ("north/1 north/2", "north/1 south/2", ["north/1"]),
        ("1 old/2", "1 2", ["1"]),
        ("1 2", "1 old/2", ["1"]),
        ("images/train/1 images/train/2", "labels/train/1 labels/val/2", ["images/train/1"]),
        (
            "JPEGImages/1 SegmentationClass/1 SegmentationClass/2",
            "Annotations/1 Annotations/2",
            ["JPEGImages/1"],
        ),
        ("images/a/b/1 images/b/a/2", "labels/a/b/1 labels/a/b/2", ["images/a/b/1"]),
        ("train2014/2 train2017/1", "labels/train2017/1 labels/train2017/2", ["train2017/1"]),
        # No directory contradicts the match:
        (
            "images/cam1/1 images/cam2/2 logo",
            "labels/1 labels/2",
            ["images/cam1/1", "images/cam2/2"],
        ),
        ("images/1 images/2", "labels/train/1 labels/val/2", ["images/1", "images/2"]),
        ("shots/1 shots/2", "drawn/1 drawn/2", ["shots/1", "shots/2"]),
        ("shots/a/1 shots/b/1", "drawn/a/1 drawn/b/1", ["shots/a/1", "shots/b/1"]),
        (
            "images/cam1/1 images/cam2/2",
            "labels/train/1 labels/val/2",
            ["images/cam1/1", "images/cam2/2"],
        ),
        (
            "train_images/1 valid_images/1",
            "train_labels/1 val_labels/1",
            ["train_images/1", "valid_images/1"],
        ),
    ],
)
def test_label_file_matches_its_image_or_none(layout, present, labels, expected):
    write_images(present)
    for number, stem in enumerate(labels.split()):
        write_sidecar(layout, stem, number)
    dataset = Dataset.load("set")
    assert map_classes_to_images(dataset) == dict(enumerate(expected))
    assert ("label files without an image" in str(dataset.notes)) == (len(expected) < 2)


@pytest.mark.parametrize("layout", [*LISTS, "image-level labels"])
@pytest.mark.parametrize(
    ("present", "names", "expected"),
    [
        ("day1/1", "day1/1 day2/1", ["day1/1"]),
        ("day/1 day/2", "day/1 night/2", ["day/1"]),
        ("day/1 day/2 night/3", "day/1 night/2", ["day/1"]),
        ("images/day/1 images/day/2", "day/1 night/2", ["images/day/1"]),
        ("day/1 day/2", "C:\\me\\day\\1 C:\\me\\night\\2", ["day/1"]),
        ("a/x/1 a/x/2", "a/x/1 b/x/2", ["a/x/1"]),
        ("1", "1 day2/1", ["1"]),
        ("images/1 masks/1 masks/2", "1 2", ["images/1"]),
        # No directory contradicts the match:
        ("1 more/2", "1 2", ["1", "more/2"]),
        ("images/1 images/2", "day/1 night/2", ["images/1", "images/2"]),
        ("shots/1 shots/2", "/home/me/old/1 /home/me/old/2", ["shots/1", "shots/2"]),
        ("day/1 night/1", "/home/me/night/1 /home/me/day/1", ["night/1", "day/1"]),
    ],
)
def test_listed_name_matches_its_image_or_none(layout, present, names, expected):
    write_images(present)
    classes = {f"{name}.png": number for number, name in enumerate(names.split())}
    if layout == "image-level labels":
        rows = "".join(f"{name},{number}\n" for name, number in classes.items())
        dataset = Dataset.load_image_labels(write_file("set/labels.csv", f"image,label\n{rows}"))
    else:
        write_image_list(layout, "boxes", classes)
        dataset = Dataset.load("set")
    assert map_classes_to_images(dataset) == dict(enumerate(expected))
    assert ("images that are missing" in str(dataset.notes)) == (len(expected) < 2)


@pytest.mark.parametrize("layout", LISTS)
@pytest.mark.parametrize(
    ("present", "files", "second", "expected"),
    [
        ("train/1 train/2 val/3", "train val", "2", ["train/1"]),
        ("train/1", "train val", "1", ["train/1"]),
        ("day/1 day/2", "day/boxes night/boxes", "2", ["day/1"]),
        ("train/1 train/2", "train/boxes valid/boxes", "2", ["train/1"]),
        ("train/1 val/1", "train val", "1", ["train/1", "val/1"]),
        ("train/1 train/2", "train val", "2", ["train/1", "train/2"]),
    ],
)
def test_label_files_match_images_in_same_directory(layout, present, files, second, expected):
    write_images(present)
    for number, (stem, name) in enumerate(zip(files.split(), ("1", second), strict=True)):
        write_image_list(layout, stem, {f"{name}.png": number})
    assert map_classes_to_images(Dataset.load("set")) == dict(enumerate(expected))


def test_darknet_list_does_not_take_an_image_of_the_same_name_in_another_directory():
    write_images("obj/cam1/1 obj/cam1/2")
    write_sidecar("yolo", "obj/cam1/1", 0)
    write_sidecar("yolo", "obj/cam1/2", 1)
    write_file("set/train.txt", "# cameras\ndata/obj/cam1/1.png\ndata/obj/cam2/2.png")
    assert map_classes_to_images(Dataset.load("set")) == {0: "obj/cam1/1"}


def test_voc_lists_distinguish_images_of_the_same_name():
    write_images("a/1 b/1")
    write_sidecar("voc", "a/1", 0)
    write_sidecar("voc", "b/1", 1)
    write_file("set/train.txt", "a/1")
    write_file("set/val.txt", "b/1.png")
    assert [s.path.parent.name for (s,) in Dataset.load("set").splits.values()] == ["a", "b"]


@pytest.mark.parametrize("layout", ["voc", "labelme"])
def test_name_inside_label_file_selects_between_suffixes(layout):
    write_images("a")
    write_image("set/a.jpg")
    write_sidecar(layout, "a", 0)
    dataset = Dataset.load("set")
    assert [sample.path.name for sample in dataset.split("train")] == ["a.png"]
    assert dataset.notes == ("images without a label file left out: 1 (a.jpg)",)


@pytest.mark.parametrize(
    ("present", "names"), [("day/1 night/1", ["1.png"]), ("1", ["day/1.png", "night/1.png"])]
)
def test_ambiguous_image_name_is_an_error(present, names):
    write_images(present)
    write_image_list("csv", "boxes", dict.fromkeys(names, 0))
    with pytest.raises(
        InputError, match=r"boxes\.csv: .* could be .*(day.* or .*night|night.* or .*day)"
    ):
        Dataset.load("set")


@pytest.mark.parametrize("start", ["set", "/elsewhere/copy"])
def test_saved_detections_of_another_splits_image_of_the_same_name_are_not_evaluated(start):
    write_images("train/1 val/1")
    write_sidecar("yolo", "train/1", 0)
    write_sidecar("yolo", "val/1", 0)
    detections = [
        {"image": f"{start}/train/1.png", "label": "0", "box": [0, 0, 5, 5], "score": 0.9},
        {"image": f"{start}/val/1.png", "label": "0", "box": [16, 16, 24, 24], "score": 0.5},
    ]
    assert score_detections(write_file("found.json", json.dumps(detections)), "set").map50 == 1


@pytest.mark.parametrize("layout", ["csv", "coco"])
@pytest.mark.parametrize(
    ("files", "splits"),
    [
        ("test_tubes", "train"),
        ("blood-test", "train"),
        ("crash_test/boxes", "train"),
        ("valid_parts invalid_parts", "train train"),
        ("flasks test_tubes", "train train"),
        ("train test_tubes", "train train"),
        ("lab/train lab/val lab/blood_test", "train val train"),
        ("fish_train fish_test test_tubes", "train test train"),
        ("train_day/a test_day/b", "train test"),
        ("test_tubes_train test_tubes_val test_tubes_test", "train val test"),
        ("train_cars_val train_cars_train", "val train"),
        ("fish_train fish_test", "train test"),
        ("instances_test2017", "test"),
        ("test_labels", "test"),
        ("lvis_v1_val", "val"),
    ],
)
def test_split_is_inferred_from_file_name(layout, files, splits):
    for number, stem in enumerate(files.split()):
        write_images(str(PurePosixPath(stem).with_name(str(number))))
        write_image_list(layout, stem, {f"{number}.png": number})
    split_by_stem = {
        s.path.stem: name for name, samples in Dataset.load("set").splits.items() for s in samples
    }
    assert [split_by_stem[key] for key in sorted(split_by_stem)] == splits.split()


def test_ignored_split_word_is_reported():
    for number, stem in enumerate(["test_night", "train"]):
        write_images(str(number))
        write_image_list("csv", stem, {f"{number}.png": number})
        notes = Dataset.load("set").notes
        assert [note.endswith("split: 1 (test_night.csv)") for note in notes] == [True] * number


def test_open_images_verified_labels_go_to_their_split():
    write_images("a b")
    for stem, image in (("oidv6-train", "a"), ("validation", "b")):
        rows = f"ImageID,LabelName,XMin,XMax,YMin,YMax\n{image},cat,.1,.5,.1,.5\n"
        write_file(f"set/{stem}-annotations-bbox.csv", rows)
    checks = "ImageID,Source,LabelName,Confidence\nb,verification,cat,1\n"
    write_file("set/validation-annotations-human-imagelabels.csv", checks)
    dataset = Dataset.load("set")
    assert [dataset.split(name)[0].covers for name in ("train", "val")] == [None, {0}]


@pytest.mark.parametrize("layout", LISTS)
def test_full_table_is_merged_with_split_tables(layout):
    write_images("a b c")
    write_image_list(layout, "all", {"a.png": 0, "b.png": 1, "c.png": 2})
    write_image_list(layout, "test_labels", {"b.png": 1})

    def list_stems():
        return {k: [s.path.stem for s in v] for k, v in Dataset.load("set").splits.items()}

    assert list_stems() == {"train": ["a", "c"], "test": ["b"]}
    write_image_list(layout, "train_labels", {"a.png": 0})
    assert list_stems() == {"train": ["a"], "test": ["b"]}
    assert Dataset.load("set").notes == ("images in no split left out: 1 (c.png)",)
    write_image_list(layout, "train_labels", {"a.png": 1})
    with pytest.raises(InputError, match=r"train_labels.* and .*all.* give .*a.png different"):
        Dataset.load("set")


@pytest.mark.parametrize("layout", LISTS)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_split_in_another_encoding_is_never_skipped(layout, encoding):
    write_images("a \xe9")
    write_file("set/README.txt", "Notes")
    write_image_list(layout, "train", {"a.png": 0})
    write_image_list(layout, "val", {"\xe9.png": 0})
    (path,) = Path("set").glob("val.*")
    write_file(path, path.read_text(encoding="utf-8").replace("\\u00e9", "\xe9").encode(encoding))
    if (layout, encoding) == ("cvat", "utf-16"):  # XML's own standard allows it
        assert len(Dataset.load("set").split("val")) == 1
        return
    with pytest.raises(InputError, match=r"val\.\w+ is not UTF-8 text\. Save it as UTF-8"):
        Dataset.load("set")


def test_unrecognised_split_file_is_reported():
    write_images("a")
    write_image_list("coco", "train", {"a.png": 0})
    write_file("set/val.json", "")
    assert Dataset.load("set").notes == ("files not recognised as labels left out: 1 (val.json)",)
