"""Class directories whose images show no object: they hold negative examples, not a class."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from yolo9000.data.dataset import Dataset
from yolo9000.data.sample import Samples
from yolo9000.errors import InputError, format_list
from yolo9000.wordtree.nodes import normalise_label


def find_named_classes(names: Sequence[str], datasets: Sequence[Dataset]) -> set[str]:
    """The datasets' spellings of the `--background` names."""
    classes = [name for dataset in datasets for name in dataset.classes]
    keys = set(map(normalise_label, names))
    if unknown := keys - set(map(normalise_label, classes)):
        raise InputError(
            f"background is {format_list(sorted(unknown))}, but the classes of --classify are "
            f"{format_list(classes) or 'missing'}. Give one of those."
        )
    return {name for name in classes if normalise_label(name) in keys}


def move_background_images(
    names: set[str], boxed: Dataset, label_sets: Sequence[Dataset]
) -> tuple[Dataset, list[Dataset]]:
    """Drop these classes, and give their training images to `boxed` as images without boxes."""
    kept_sets, negatives = [], []
    for dataset in label_sets:
        is_background = np.isin(dataset.classes, list(names))
        splits = {}
        for split, samples in dataset.splits.items():
            rows = np.zeros(len(samples), bool)
            rows[samples.tags.image_indices[is_background[samples.tags.labels]]] = True
            splits[split] = samples[~rows]
            if split == "train":
                negatives.append(samples[rows].remap_labels(np.full(len(dataset.classes), -1)))
        if classes := [name for name in dataset.classes if name not in names]:
            kept_sets.append(replace(dataset, splits=splits).select(classes))
    train = Samples.concatenate([boxed.split("train"), *negatives])
    return replace(boxed, splits=boxed.splits | {"train": train}), kept_sets
