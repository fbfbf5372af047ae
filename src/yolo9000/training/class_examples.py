"""Turning a run's photos into the examples of each added class, and into negative examples."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.progress import track

from yolo9000.arrays import repeat_indices
from yolo9000.data.background_names import is_background_name
from yolo9000.data.sample import Samples
from yolo9000.data.spec import DEFAULT_SCORE
from yolo9000.errors import format_list
from yolo9000.scoring.evaluator import MIN_DETECTED_OBJECTNESS
from yolo9000.training.datasets import TrainingData
from yolo9000.training.object_finder import ObjectFinder, Objects, choose_objects, find_static_boxes
from yolo9000.wordtree.nodes import TOP

MAX_OCCUPIED_FRACTION = 0.5  # of a directory's photos, for its name to make it a background


@dataclass(frozen=True)
class ClassExamples:
    """The boxes that a run found in its photos.

    Attributes:
        classes: The objects of each label of the data's tree.
        is_val: For all of those in order, whether it is from a validation photo.
        image_paths: For all of those in order, the path of its photo.
        count: The number of objects that the labels promise, found or not.
        others: The other confident boxes in the same photos.
        other_owners: For each of those, the index of its photo's object among all of `classes`.
        background: The boxes in photos that show no object.
        lines: What to tell the user.
    """

    classes: dict[int, Objects]
    is_val: np.ndarray
    image_paths: np.ndarray
    count: int
    others: Objects | None
    other_owners: np.ndarray
    background: Objects | None
    lines: list[str]


def collect_examples(finder: ObjectFinder, data: TrainingData, console: Console) -> ClassExamples:
    parts = [data.boxed, data.image_labelled], [data.boxed_val, data.image_labelled_val]
    training, validation = (Samples.concatenate(part).load_readable_samples() for part in parts)
    samples, spec = [*training, *validation], finder.model.spec
    photos: dict[int, list[tuple[int, Objects]]] = defaultdict(list)
    images = list(
        track(finder(samples), "Finding objects", len(samples), console=console, transient=True)
    )
    masks = find_static_boxes([x.candidates for x in images], [x.image_labels for x in samples])
    negatives = [image.candidates[mask] for image, mask in zip(images, masks, strict=True)]
    for index, (sample, image, is_static) in enumerate(zip(samples, images, masks, strict=True)):
        pairs = [(label, image.candidates[~is_static]) for label in sample.image_labels]
        pairs += [(label, image.boxed[[n]]) for n, label in enumerate(image.box_labels.tolist())]
        for label, objects in pairs:
            photos[label].append((index, objects))
        if not (sample.image_labels or len(sample.boxes) or sample.covers is not None):
            negatives.append(image.candidates[~is_static])

    top_nodes = spec.tree.get_child_indices(TOP)
    candidates = {label: [objects for _, objects in pairs] for label, pairs in photos.items()}
    background = _find_background_labels(candidates, data)
    negatives += [objects for label in background for objects in candidates[label]]
    names = format_list(data.tree.labels[label] for label in sorted(background))
    lines = [f"Taken as photos of no object, and not as a class: {names}."] if names else []

    # An ancestor of other labels needs no mean, nor does a boxed class that the heads know.
    known = set(spec.head_nodes or range(len(spec.tree)))
    skipped = background | data.tree.add_ancestors(data.tree.parents[list(photos)].tolist())
    skipped |= {
        label
        for label in set(photos) - set(data.image_labelled.find_used_labels())
        if spec.tree.find(data.tree.labels[label]) in known
    }
    classes, indices, others = {}, [], []
    for label in (labels := sorted(set(photos) - skipped)):
        rows = choose_objects(candidates[label], top_nodes)
        chosen = [
            (*photo, row) for photo, row in zip(photos[label], rows, strict=True) if row is not None
        ]
        if chosen:
            classes[label] = Objects.concatenate([objects[[row]] for _, objects, row in chosen])
            indices += [index for index, _, _ in chosen]
            others += [objects[np.arange(len(objects)) != row] for _, objects, row in chosen]
    if lost := [data.tree.labels[label] for label in labels if label not in classes]:
        lines.append(f"Not added, as the model finds nothing in their photos: {format_list(lost)}.")
    return ClassExamples(
        classes,
        np.array(indices) >= len(training),
        np.array([str(samples[index].path) for index in indices]),
        sum(len(photos[label]) for label in labels),
        _concatenate_above(others, DEFAULT_SCORE),
        repeat_indices([np.sum(objects.objectness > DEFAULT_SCORE) for objects in others]),
        _concatenate_above(negatives, MIN_DETECTED_OBJECTNESS),
        lines,
    )


def _concatenate_above(parts: list[Objects], min_objectness: float) -> Objects | None:
    kept = [objects[objects.objectness > min_objectness] for objects in parts]
    return Objects.concatenate(kept) if kept else None


def _find_background_labels(candidates: dict[int, list[Objects]], data: TrainingData) -> set[int]:
    """Those that the user names, and those named like one if the model finds little there."""

    def is_mostly_empty(photos: list[Objects]) -> bool:
        is_occupied = [(objects.objectness > DEFAULT_SCORE).any() for objects in photos]
        return bool(np.mean(is_occupied) < MAX_OCCUPIED_FRACTION)

    return {
        label
        for label, photos in candidates.items()
        if label in data.background_labels
        or (is_background_name(data.tree.names[label]) and is_mostly_empty(photos))
    }
