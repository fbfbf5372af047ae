"""`audit`: the probable label errors of a dataset, from frozen features and no training run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from yolo9000.arrays import subsample_evenly
from yolo9000.data.dataset import Dataset
from yolo9000.data.sample import Sample
from yolo9000.data.selection import add_missing_classes
from yolo9000.errors import InputError, format_list
from yolo9000.files import PathLike
from yolo9000.presets import BASE
from yolo9000.review import features, label_errors
from yolo9000.review.box_errors import NO_BOX, MatchedProposals, find_box_errors, match_proposals
from yolo9000.review.page import write_audit_page
from yolo9000.review.suspects import MIN_SCORE, Issue, Suspect, write_suspects
from yolo9000.wordtree import WordTree

PROBED_IMAGES = 48
SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Audit:
    """The result of `audit`.

    Attributes:
        title: The dataset's name, and the number of images that were read.
        suspects: The probable label errors, most probable first.
        notes: What was left out or could not be checked.
    """

    title: str
    suspects: list[Suspect]
    notes: list[str]

    def write_csv(self, path: PathLike) -> None:
        """Write a row for each suspect."""
        write_suspects(Path(path), self.suspects)

    def write_page(self, path: PathLike) -> None:
        """Write one HTML file that shows the suspects, with their labels and suggested ones."""
        write_audit_page(Path(path), self.title, self.suspects, self.notes)


@dataclass(frozen=True)
class _Image:
    """An image's (D,) vector, and the (n,) class, (n, D) vector and box of each of its labels."""

    sample: Sample
    split: str
    vector: np.ndarray
    labels: np.ndarray
    label_vectors: np.ndarray
    boxes: Sequence[np.ndarray | None]
    proposals: MatchedProposals | None = None


def audit(
    data: PathLike | Dataset, *, tree: PathLike | WordTree | None = None, **options: Any
) -> Audit:
    """Find probable label errors in all splits of a dataset. Its files are never changed.

    Args:
        data: A dataset with boxes, or with image-level labels.
        tree: The class hierarchy, by default the dataset's own. An ancestor of an object's class
            is a correct label for it.
        options: The fields of `ReadOptions`.
    """
    if tree is not None and not isinstance(tree, WordTree):
        tree = WordTree.load(tree)
    dataset = Dataset.load_any(data, **options)
    includes = _build_inclusion_matrix(tree or dataset.tree, dataset.classes)
    notes = list(dataset.notes)
    if not (images := list(_extract_features(dataset, notes))):
        raise InputError(f"No image of {dataset.name} can be read. See `yolo9000 check`.")
    notes += _describe_limits(images, dataset, bool(tree or dataset.tree))
    suspects = [
        *_find_label_suspects(images, dataset.classes, includes),
        *_find_duplicate_suspects(images, dataset.classes),
        *_find_box_suspects(images, dataset.classes),
    ]
    suspects.sort(key=lambda suspect: -suspect.score)
    return Audit(f"Audit of {dataset.name}: {len(images)} images", suspects, notes)


def _build_inclusion_matrix(tree: WordTree | None, classes: Sequence[str]) -> np.ndarray:
    """(classes, classes) true where the first class is the second or its ancestor."""
    tree = add_missing_classes(tree, classes)
    nodes = list(map(tree.index, classes))
    return np.array([np.isin(nodes, tree.get_root_path(node)) for node in nodes], bool).T


def _extract_features(dataset: Dataset, notes: list[str]) -> Iterator[_Image]:
    """The features of each readable image. It adds to `notes`."""
    rows = [
        (s, name) for name, part in dataset.splits.items() for s in part.load_readable_samples()
    ]
    extractor = features.load_feature_extractor()
    if boxed := [sample for sample, _ in rows if len(sample.boxes)]:
        recall = extractor.choose_proposal_network(subsample_evenly(boxed, PROBED_IMAGES))
        if recall < features.MIN_RECALL:
            notes.append(
                f"The detector finds only {recall:.0%} of the boxed objects, so it overlooks "
                "many missing and misplaced boxes."
            )
    for index, pixels in features.read_images([sample.image for sample, _ in rows], "Auditing"):
        sample, split = rows[index]
        if boxed:
            boxes = features.normalise_boxes(sample.boxes, sample.size)
            vectors = extractor.embed_boxes(pixels, np.vstack([features.WHOLE_IMAGE, boxes]))
            proposals = match_proposals(extractor, pixels, sample, vectors[1:])
            kept = np.flatnonzero(~sample.difficult & (sample.labels >= 0))
            columns = sample.labels[kept], vectors[1 + kept], list(sample.boxes[kept])
            yield _Image(sample, split, vectors[0].copy(), *columns, proposals)
        else:
            candidates = extractor.propose_boxes(pixels)
            whole, joined = extractor.embed_image(pixels, candidates.boxes, candidates.objectness)
            count = int(len(sample.image_labels) == 1)
            labels = np.array(sample.image_labels[:count], int)
            yield _Image(sample, split, whole, labels, joined[None][:count], [None] * count)


def _describe_limits(images: list[_Image], dataset: Dataset, has_tree: bool) -> Iterator[str]:
    paths = {Path(path) for samples in dataset.splits.values() for path in samples.images.paths}
    if unread := sorted(paths - {image.sample.path for image in images}):
        yield f"{len(unread)} images cannot be read: {format_list(unread, 5)}."
    classes = dataset.classes
    counts = np.bincount(np.concatenate([image.labels for image in images])).tolist()
    minimum = label_errors.MIN_EXAMPLES
    if rare := [name for name, count in zip(classes, counts, strict=False) if 0 < count < minimum]:
        yield f"Classes with fewer than {minimum} examples are not checked: {format_list(rare)}."
    if count := sum(len(image.sample.image_labels) > 1 for image in images):
        yield f"The classes of images with several labels are not checked: {count} images."
    if not has_tree:
        tree = WordTree.load(BASE)
        nodes = {node: name for name in classes if (node := tree.find(name)) is not None}
        pairs = [
            f"{nodes[ancestor]} includes {name}"
            for node, name in nodes.items()
            for ancestor in tree.get_root_path(node)[:-1]
            if ancestor in nodes
        ]
        if pairs:
            yield f"If {format_list(pairs, 3)}, add --tree {BASE} to accept the coarser labels."


def _find_label_suspects(
    images: list[_Image], classes: Sequence[str], includes: np.ndarray
) -> Iterator[Suspect]:
    if not (rows := [(n, box) for n, image in enumerate(images) for box in image.boxes]):
        return
    labels = np.concatenate([image.labels for image in images])
    vectors = np.concatenate([image.label_vectors for image in images])
    image_indices = np.array([index for index, _ in rows])
    wrong, suggested = label_errors.score_wrong_classes(vectors, labels, image_indices, includes)
    outlying = label_errors.score_outliers(
        vectors, np.where(wrong > 0.5, suggested, labels), includes
    )
    for row in np.flatnonzero(np.maximum(wrong, outlying) >= MIN_SCORE).tolist():
        # What is unlike even its likeliest class belongs to none, so it gets no suggestion.
        is_outlier = outlying[row] > min(wrong[row], 0.5)
        issue = Issue.OUTLIER if is_outlier else Issue.WRONG_CLASS
        names = classes[labels[row]], "" if is_outlier else classes[suggested[row]]
        image, score = images[image_indices[row]], float(max(wrong[row], outlying[row]))
        yield Suspect(image.sample, image.split, issue, score, *names, rows[row][1])


def _find_duplicate_suspects(images: list[_Image], classes: Sequence[str]) -> Iterator[Suspect]:
    splits = np.array([SPLITS.index(image.split) for image in images])
    scores, matches = label_errors.score_duplicates(np.stack([x.vector for x in images]), splits)
    for index in np.flatnonzero(scores >= MIN_SCORE).tolist():
        image, other = images[index], images[matches[index]].sample
        label = ", ".join(classes[label] for label in image.sample.image_labels)
        values = Issue.NEAR_DUPLICATE, float(scores[index]), label, str(other.path)
        yield Suspect(image.sample, image.split, *values, duplicate=other)


def _find_box_suspects(images: list[_Image], classes: Sequence[str]) -> Iterator[Suspect]:
    if not (proposals := [image.proposals for image in images if image.proposals is not None]):
        return
    for error in find_box_errors([image.sample for image in images], proposals, len(classes)):
        image, score = images[error.image_index], float(error.score)
        if error.box_row == NO_BOX:
            issue, label, suggested, box = Issue.MISSING_BOX, "", classes[error.label], None
        else:
            issue, box = Issue.MISPLACED_BOX, image.sample.boxes[error.box_row]
            label = classes[image.sample.labels[error.box_row]]
            suggested = " ".join(f"{corner:.0f}" for corner in error.box)
        yield Suspect(image.sample, image.split, issue, score, label, suggested, box, error.box)
