"""Which images are in which split, and the validation split that is made if there is none."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from support.common import load_labelled_boxes, write_file
from support.datasets import (
    BOX,
    LISTS,
    SIDECARS,
    YOLO_ROW,
    list_defects,
    list_splits,
    write_image_list,
    write_images,
    write_sidecar,
)
from support.traps import write_photo
from yolo9000 import Dataset, InputError
from yolo9000.data.formats import LAYOUTS
from yolo9000.data.sample import Sample


@pytest.mark.parametrize("layout", LISTS)
@pytest.mark.parametrize(("train", "test"), [("a test train", "b"), ("a b", "test")])
def test_image_named_like_a_split_does_not_change_the_splits(layout, train, test):
    write_images(f"{train} {test}")
    for split, stems in {"train": train, "test": test}.items():
        write_image_list(layout, split, {f"{stem}.png": n for n, stem in enumerate(stems.split())})
    dataset = Dataset.load("set")
    assert (list_splits(dataset), dataset.notes) == ({"train": train, "test": test}, ())


@pytest.mark.parametrize("layout", SIDECARS)
@pytest.mark.parametrize("names", ["train test", "meta/train_list meta/test_list"])
def test_split_lists_apply_to_every_sidecar_layout(layout, names):
    for stem in ("a", "train", "test", "unlisted"):
        write_images(f"images/{stem}")
        write_sidecar(layout, f"labels/{stem}", 0)
    train_list, test_list = names.split()
    write_file(f"set/{train_list}.txt", "images/a.png labels/a.xml\ntest\n")
    write_file(f"set/{test_list}.txt", "train")
    write_file("set/code/requirements/val.txt", "keras")
    dataset = Dataset.load("set")
    assert list_splits(dataset) == {"train": "a test", "test": "train"}
    assert list_defects(dataset) == {"NO_SPLIT": ["unlisted.png"]}
    Path(f"set/{train_list}.txt").unlink()
    assert list_splits(Dataset.load("set")) == {"train": "a test unlisted", "test": "train"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_images_named_like_label_files_survive_conversion(layout):
    stems = {"train": "data labels test train trainval", "test": "boxes val"}
    pairs = [(split, stem) for split in stems for stem in stems[split].split()]
    write_images(" ".join(stems.values()))
    images, splits = [f"set/{stem}.png" for _, stem in pairs], [split for split, _ in pairs]
    Dataset.from_images(images, [[BOX]] * 7, [["cat"]] * 7, splits=splits).save("out", layout)
    dataset = Dataset.load("out")
    assert (list_splits(dataset), dataset.notes) == (stems, ())


@pytest.mark.parametrize("layout", [*SIDECARS, "coco"])
@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("fish_train fish_test", {"train": "0", "test": "1"}),
        ("TrainSet ValSet hold-out", {"train": "0", "val": "1", "test": "2"}),
        ("train dev eval", {"train": "0", "val": "1", "test": "2"}),
        ("dev/cats dev/dogs", {"train": "0 1"}),
        ("test/train test/valid", {"train": "0", "val": "1"}),
        ("train test_tubes", {"train": "0 1"}),
    ],
)
def test_split_is_inferred_from_directory_name(layout, directories, expected):
    for number, directory in enumerate(directories.split()):
        write_images(f"{directory}/{number}")
        if layout == "coco":
            write_image_list(layout, f"{directory}/boxes", {f"{number}.png": 0})
        else:
            write_sidecar(layout, f"{directory}/{number}", 0)
    dataset = Dataset.load("set")
    assert list_splits(dataset) == expected
    assert ("DOUBTFUL_SPLIT" in list_defects(dataset)) == ("test_tubes" in directories)


@pytest.mark.parametrize("layout", LISTS)
def test_one_label_file_takes_the_splits_of_its_image_directories(layout):
    write_images("train/a test/b")
    write_image_list(layout, "boxes", {"train/a.png": 0, "test/b.png": 1})
    assert list_splits(Dataset.load("set")) == {"train": "a", "test": "b"}


def test_split_column_accepts_words():
    write_images("a b c")
    rows = "a.png,cat,1,1,9,9,Training data\nb.png,cat,1,1,9,9,dev\nc.png,cat,1,1,9,9,Test set"
    write_file("set/boxes.csv", f"image,label,xmin,ymin,xmax,ymax,split\n{rows}")
    assert list_splits(Dataset.load("set")) == {"train": "a", "val": "b", "test": "c"}


def make_dataset(labels, has_boxes):
    """A dataset whose image `n` has the classes `labels[n]`."""
    samples = [
        Sample(Path(f"{n}.png"), (100, 50), np.array([BOX] * len(classes)), np.array(classes))
        if has_boxes
        else Sample(Path(f"{n}.png"), (100, 50), image_labels=tuple(classes))
        for n, classes in enumerate(labels)
    ]
    return Dataset("set", tuple("abcdefghijklmnopqrst"), {"train": samples})


@pytest.mark.parametrize("has_boxes", [True, False])
def test_validation_split_has_the_same_fraction_of_each_class(has_boxes):
    labels = [[0]] * 200 + [[0, 1]] * 40 + [[2]] * 20 + [[0, 3]] * 2 + [[4]]
    dataset = make_dataset(labels, has_boxes)
    counts = dataset.split("val").count_classes(dataset.classes)
    assert [counts[name] for name in "abcde"] == [30 + 6 + 1, 6, 3, 1, 0]


@pytest.mark.parametrize("has_boxes", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_validation_split_has_every_class_that_occurs_twice(has_boxes, seed):
    rng = np.random.default_rng(seed)
    labels = [np.unique((rng.random(2) ** 4 * 20).astype(int)) for _ in range(150)]
    counts = np.bincount(np.concatenate(labels))
    train, val = make_dataset(labels, has_boxes).add_validation_split().splits.values()
    assert train.find_used_labels() == np.flatnonzero(counts).tolist()
    assert val.find_used_labels() == np.flatnonzero(counts > 1).tolist()
    assert 15 <= len(val) <= 35


def test_written_data_yaml_always_has_train_and_val():
    write_images("a b")
    dataset = Dataset.from_images(["set/a.png", "set/b.png"], [[BOX]] * 2, [["cat"]] * 2)
    (note,) = dataset.save("out", "yolo")
    assert "`val` in data.yaml is the training images" in note
    config = yaml.safe_load(Path("out/data.yaml").read_text())
    assert (config["train"], config["val"]) == ("images/train", "images/train")
    assert (list_splits(Dataset.load("out")), Dataset.load("out").notes) == ({"train": "a b"}, ())
    Dataset.from_images(["set/a.png"], [[BOX]], [["cat"]], splits=["val"]).save("other", "yolo")
    config = yaml.safe_load(Path("other/data.yaml").read_text())
    assert (config["train"], config["val"]) == (None, "images/val")
    assert list_splits(Dataset.load("other")) == {"val": "a"}


def test_written_cvat_project_lists_its_subsets():
    write_images("a b")
    images = ["set/a.png", "set/b.png"]
    dataset = Dataset.from_images(images, [[BOX]] * 2, [["cat"]] * 2, splits=["train", "test"])
    dataset.save("out", "cvat")
    root = ElementTree.parse("out/annotations.xml").getroot()
    assert root.findtext("meta/project/subsets").split("\n") == ["train", "test"]
    paths = [Path("out/images", image.get("subset"), image.get("name")) for image in root[2:]]
    assert paths == sorted(Path("out").rglob("*.png"), key=lambda path: path.name)


def write_export(directory, config, config_name="data.yaml"):
    for split in ("day1", "day2"):
        write_images(f"{directory}/images/{split}/{Path(directory).name}_{split}")
        write_file(f"set/{directory}/labels/{split}/{Path(directory).name}_{split}.txt", YOLO_ROW)
    write_file(f"set/{directory}/{config_name}", config)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("data.yaml", ""), ("config/data.yaml", ""), ("config/pets.yml", "../"), ("pets.yaml", "")],
)
def test_config_file_is_found_at_any_depth(name, prefix):
    splits = f"train: {prefix}images/day1\nval: {prefix}images/day2\n"
    write_export("download/pets", f"{splits}names: [cat]", name)
    write_file("set/download/code/data/coco.yaml", "train: train2017.txt\nnames: [person]")
    write_file("set/download/code/deploy.yaml", "a: 1\n---\nb: [")
    dataset = Dataset.load("set")
    assert (list_splits(dataset), dataset.notes) == ({"train": "pets_day1", "val": "pets_day2"}, ())
    assert load_labelled_boxes(dataset) == [("cat", BOX)]


def test_part_of_a_dataset_has_the_names_of_the_config_file_above_it():
    write_export("pets", "train: images/day1\nnames: [cat]")
    assert load_labelled_boxes("set/pets/labels/day1") == [("cat", BOX)]
    assert load_labelled_boxes("set/pets/labels/day2") == [("0", BOX)]


def test_each_export_keeps_the_names_of_its_own_config_file():
    write_export("first", "train: images/day1\nval: images/day2\nnames: [cat]")
    write_export("second", "names: [dog]")
    write_export("third", "fox", "classes.txt")
    dataset = Dataset.load("set")
    assert [label for label, _ in load_labelled_boxes(dataset)] == ["cat", "dog", "dog"]
    assert list_defects(dataset) == {"NO_CONFIG": ["third_day1.txt", "third_day2.txt"]}
    write_file("set/data.yaml", "names: [cat]")
    with pytest.raises(InputError, match="several config files"):
        Dataset.load("set")


def test_config_file_of_a_model_is_reported_and_not_used():
    write_export("pets", "names: [person]", "model/metadata.yaml")
    dataset = Dataset.load("set")
    assert (dataset.classes, list_defects(dataset)) == (
        ("0",),
        {"UNUSED_CONFIG": ["metadata.yaml"]},
    )


def split_trap_photos(root, site_count, get_seconds):
    """The (class, site, burst) of the training and the validation photos. A burst has three."""
    for index, (label, site, burst, frame) in enumerate(np.ndindex(2, site_count, 3, 3)):
        path = root / f"class{'ab'[label]}/site{site}_{label}{burst}{frame}.jpg"
        write_photo(path, get_seconds(index))
    splits = Dataset.load_image_labels(root).add_validation_split().splits.values()
    return [[(s.image.stem[6], s.image.stem[4], s.image.stem[7]) for s in part] for part in splits]


@pytest.mark.parametrize(("site_count", "is_split_by_site"), [(1, False), (6, True)])
def test_validation_keeps_a_burst_or_a_site_on_one_side(tmp_path, site_count, is_split_by_site):
    train, val = split_trap_photos(tmp_path, site_count, lambda index: index // 3 * 60 + index % 3)
    assert len(val) == 6 * (3 if is_split_by_site else 1) and set(train).isdisjoint(val)
    assert {label for label, _, _ in val} == {"0", "1"}
    assert {s for _, s, _ in train}.isdisjoint(s for _, s, _ in val) == is_split_by_site


def test_photos_that_are_all_one_burst_still_get_a_validation_split(tmp_path):
    _, val = split_trap_photos(tmp_path, 1, lambda _: 0)
    assert sorted(label for label, _, _ in val) == ["0", "1"]
