"""Choosing classes, capping them and sampling rare ones more often."""

from collections import Counter

import numpy as np
import pytest

from support.common import load_labelled_boxes
from support.plans import build_plan, load_training_data
from yolo9000 import Dataset, InputError, WordTree

BLOOD = WordTree.load("blood")


def make_dataset(*labels):
    images = [np.full((64, 64, 3), number, np.uint8) for number in range(len(labels))]
    boxes = [
        [[n * 10, 0, n * 10 + 9, 20] for n in range(len(image_labels))] for image_labels in labels
    ]
    return Dataset.from_images(images, boxes, labels)


CELLS = make_dataset(
    ["RBC", "RBC", "monocyte"], ["RBC", "WBC"], ["Platelets"], ["basophil", "monocyte"], []
)


@pytest.mark.parametrize(
    ("choice", "labels", "images"),
    [
        ({"classes": ["rbc"]}, {"RBC": 3}, 3),
        ({"classes": ["WBC"]}, {"WBC": 4}, 4),
        ({"under": ["WBC"]}, {"monocyte": 2, "WBC": 1, "basophil": 1}, 4),
        ({"top": 1}, {"RBC": 3}, 3),
    ],
)
def test_selection_keeps_only_the_chosen_classes(choice, labels, images):
    chosen = CELLS.select(**choice, tree=BLOOD)
    assert Counter(label for label, _ in load_labelled_boxes(chosen)) == labels
    assert len(chosen.split("train")) == images
    assert "boxes of classes that were not chosen" in chosen.notes[0]


def test_coarser_box_is_ignored_as_it_may_be_a_chosen_class():
    chosen = CELLS.select(["monocyte"], tree=BLOOD, prune=False).split("train")[1]
    assert (chosen.labels.tolist(), chosen.difficult.tolist()) == ([-1], [True])


def test_impossible_selection_is_rejected():
    with pytest.raises(InputError, match="Did you mean 'RBC'"):
        CELLS.select(["RBCs"])
    with pytest.raises(InputError, match="needs a tree"):
        CELLS.select(under=["WBC"])


def test_cap_keeps_all_images_of_rare_classes():
    capped = make_dataset(*[["a"]] * 20, *[["a", "b"]] * 2, ["c"]).select(cap=3)
    assert Counter(label for label, _ in load_labelled_boxes(capped)) == {"a": 3, "b": 2, "c": 1}


@pytest.mark.parametrize(("power", "times"), [(None, 1), (0.5, 3), (1, 9)])
def test_oversampling_repeats_rare_classes(power, times):
    dataset = make_dataset(*[["a"]] * 18, *[["b"]] * 2)
    val = Dataset.from_images([np.eye(64)], [[[0, 0, 9, 9]]], ["a"])
    drawn = build_plan(dataset, val=val, oversample=power).sampler.boxed
    assert Counter(int(drawn[n].labels[0]) for n in range(len(drawn))) == {0: 18, 1: 2 * times}


def test_commonest_classes_of_open_images_keep_their_hierarchy(real_data):
    data = load_training_data(real_data / "openimages", under=["Person", "Vehicle"], top=4)
    assert len(data.tree) == 4
    assert data.tree.path("Man") == ["Person", "Man"]
