"""Several sources, tables of image-level labels, and ground truth that is partial or coarse."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from support.common import write_file, write_image
from support.plans import build_batches, load_training_data
from yolo9000 import Dataset, InputError
from yolo9000.data.batches import WeightedSampleSequence


def write_boxed_set(name, labels, count=8, colour="grey"):
    write_file(f"{name}/classes.txt", "\n".join(dict.fromkeys(labels)))
    rows = [
        f"{list(dict.fromkeys(labels)).index(x)} .{n + 2} .5 .1 .2" for n, x in enumerate(labels)
    ]
    for number in range(count):
        write_image(f"{name}/{name}_{number:03}.png", colour=colour)
        write_file(f"{name}/{name}_{number:03}.txt", "\n".join(rows))
    return name


def read_labels(text):
    dataset = Dataset.load_image_labels(write_file("set/labels.csv", text))
    return {
        s.path.name: [dataset.classes[i] for i in s.image_labels] for s in dataset.split("train")
    }


@pytest.mark.parametrize(
    "text",
    [
        'image,label\nimg/cell_01.png,cat\nimg/cell_02.png,"cat, dog"',
        "\ufeffMy pets\r\n\r\nid;Class Name;File_Name\r\n"
        "7;cat;CELL_01.PNG\r\n;;\r\n8;CAT,dog ;cell_02\r\n",
        ',Image,Category\n,1,cat\n,2.0,"cat,dog"\n,3,\n,9,cat',
        "cell_01.png\tcat\ncell_02.png\tcat\ncell_02.png\tdog",
    ],
)
def test_label_table_reader_accepts_format_variants(text):
    for number in (1, 2, 3):
        write_image(f"set/img/cell_0{number}.png")
    assert read_labels(text) == {"cell_01.png": ["cat"], "cell_02.png": ["cat", "dog"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\na_1,", "no row with a label"),
        ("a,b,c\n1,2,3", "needs a header"),
        ("image,label,class\n1,a,b", "label, class could each be the label"),
        ("image,label\nnone.png,a", "None of the images"),
        ("image,label\n1,a", "could be .* Write its path"),
        ("image,label\na_1,cat,dog", "line 2 has more cells"),
    ],
)
def test_ambiguous_label_tables_are_rejected(text, message):
    write_image("set/a_1.png")
    write_image("set/b_1.png")
    with pytest.raises(InputError, match=message):
        read_labels(text)


@pytest.mark.parametrize(("name_pattern", "outcome"), [("{}.png", "1.png"), ("cell_{}.png", None)])
def test_table_images_are_not_confused_with_boxed_images(name_pattern, outcome):
    boxed = [write_image(f"boxed/smear_{number}.png") for number in (1, 2)]
    for number in (1, 2):
        write_image("own/images/" + name_pattern.format(number))
    table = write_file("own/labels.csv", "image,label\n1,cat\n2,dog")
    if outcome:
        assert Dataset.load_image_labels(table, boxed).split("train")[0].path.name == outcome
    else:
        with pytest.raises(InputError, match="Write its path"):
            Dataset.load_image_labels(table, boxed)


def test_sources_are_drawn_by_weight_and_in_full():
    mixture = WeightedSampleSequence([list("ab"), list("0123456789")], [3, 1], [0])
    drawn = Counter(mixture[position] for position in range(120))
    assert drawn == {"a": 45, "b": 45} | dict.fromkeys("0123456789", 3)


def test_each_set_covers_only_what_it_labels():
    sets = [
        write_boxed_set("white", ["WBC"]),
        write_boxed_set("all", ["wbc", "RBC", "?"]),
        write_boxed_set("one", ["monocyte"]),
    ]
    data = load_training_data(sets, tree="blood")
    covers = [source[0].covers for source in data.boxed_sources]
    assert covers == [{data.tree.index("WBC")}, None, {data.tree.index("monocyte")}]
    assert data.boxed_sources[1][0].labels[-1] == -1
    assert [sample.covers for sample in data.boxed_val] == covers


def test_image_level_label_refines_its_only_matching_box():
    sets = [write_boxed_set("one", ["WBC", "RBC"]), write_boxed_set("two", ["WBC", "WBC", "RBC"])]
    rows = [f"{path.name},monocyte" for path in sorted(Path().glob("*/*.png"))]
    data = load_training_data(sets, write_file("l.csv", "\n".join(rows)), tree="blood")
    first_labels = [data.tree.names[source[0].labels[0]] for source in data.boxed_sources]
    assert first_labels == ["monocyte", "WBC"]
    assert {s.path.name for s in data.image_labelled_val} == {s.path.name for s in data.boxed_val}


def test_bccd_with_its_subtype_table_trains_on_no_test_image(real_data):
    data = load_training_data(real_data / "bccd", real_data / "bccd-subtypes.csv", tree="blood")
    train = {sample.path for sample in Dataset.load(real_data / "bccd").split("train")}
    assert len(data.image_labelled) > 180
    assert {sample.path for sample in data.image_labelled} <= train
    labels = Counter(data.tree.names[label] for s in data.boxed for label in s.labels)
    assert labels["neutrophil"] > 90 > labels["WBC"]


@pytest.mark.parametrize(("colour", "moved"), [((131, 128, 126), False), ((250, 200, 90), True)])
def test_boxed_images_take_the_colours_of_another_camera(colour, moved):
    for number in range(4):
        write_image(f"labelled/monocyte/{number}.png", colour=colour)
    shifts = build_batches(
        write_boxed_set("boxes", ["WBC"]), classify="labelled", tree="blood"
    ).source.augment.domain_shifts
    assert len(shifts) == moved
    for shift in shifts:
        np.testing.assert_allclose(shift.colours @ [128, 128, 128, 1], colour)
