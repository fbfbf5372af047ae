"""Selecting some classes of a dataset, and balancing classes by capping or oversampling."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from yolo9000.data.checking import DefectLog, DefectType
from yolo9000.data.sample import Samples
from yolo9000.data.splits import compute_shuffle_order
from yolo9000.errors import InputError, check_counts, format_list
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.nodes import UNKNOWN_CLASS, Node

_MAX_REPEATS = 10
_LEFT_OUT, _IGNORED = -2, -1  # sentinels among the new class indices


def add_missing_classes(tree: WordTree | None, classes: Sequence[str]) -> WordTree:
    """The tree, with any of these classes that it lacks added as roots."""
    if tree is None:
        return WordTree.flat(classes)
    others = tree.find_missing_labels(classes)
    return WordTree.from_nodes([*tree.nodes, *map(Node, others)]) if others else tree


def choose_classes(
    counts: Mapping[str, int],
    tree: WordTree,
    classes: Sequence[str] | None,
    under: Sequence[str] | None,
    top: int | None,
) -> list[str]:
    """The classes that `Dataset.select` keeps, given each one's count. Empty if none is chosen."""
    check_counts(top=top)
    if not (classes or under or top):
        return []
    if under and tree.depths.max() == 1:
        raise InputError("--under needs a tree, and the dataset has no hierarchy. Give --tree.")
    tree = add_missing_classes(tree, list(counts))
    named, roots = (
        [tree.index(label) for label in ([labels] if isinstance(labels, str) else labels or ())]
        for labels in (classes, under)
    )
    spellings = {tree.index(name): name for name in counts if name != UNKNOWN_CLASS}
    totals = Counter[int]()
    for name, count in counts.items():
        totals[tree.index(name)] += count
    below = tree.add_descendants(roots) if named or roots else spellings
    chosen = list(dict.fromkeys([*named, *(n for n in spellings if n in below and totals[n])]))
    if not chosen:
        raise InputError(
            f"The dataset has no class under {format_list(under or ())}. Choose another."
        )
    most_frequent = set(sorted(chosen, key=lambda node: -totals[node])[:top])
    return [spellings.get(node, tree.labels[node]) for node in chosen if node in most_frequent]


def keep_classes(
    classes: Sequence[str],
    splits: dict[str, Samples],
    chosen: Sequence[str],
    tree: WordTree,
    prune: bool,
    log: DefectLog,
) -> dict[str, Samples]:
    """The splits, labelled with indices into `chosen`. See `Dataset.select` for `prune`."""
    new_index = _compute_index_map(classes, [tree.index(name) for name in chosen], tree)
    splits = {
        name: _relabel_samples(s, new_index, name == "train" and prune, log)
        for name, s in splits.items()
    }
    if not any(samples.find_used_labels() for samples in splits.values()):
        raise InputError(f"No image has any of {format_list(chosen)}. Choose other classes.")
    return {name: samples for name, samples in splits.items() if samples}


def _compute_index_map(classes: Sequence[str], chosen: list[int], tree: WordTree) -> np.ndarray:
    """For each class, the index of its nearest chosen ancestor; then one entry for the label -1.

    A box whose label is coarser than a chosen class may or may not show it, so it is ignored.
    """
    position, coarser = {node: n for n, node in enumerate(chosen)}, tree.add_ancestors(chosen)
    new_index = []
    for name, node in zip(classes, map(tree.index, classes), strict=True):
        above = [position[n] for n in tree.get_root_path(node) if n in position]
        ambiguous = node in coarser or name == UNKNOWN_CLASS
        new_index.append(above[-1] if above else _IGNORED if ambiguous else _LEFT_OUT)
    return np.array([*new_index, _IGNORED], np.int32)


def _relabel_samples(
    samples: Samples, new_index: np.ndarray, drop_emptied: bool, log: DefectLog
) -> Samples:
    had_labels = np.zeros(len(samples), bool)
    had_labels[samples.get_image_label_pairs()[0]] = True
    labels = new_index[samples.boxes.labels]
    log.record_count(DefectType.UNCHOSEN_BOX, int((labels == _LEFT_OUT).sum()))
    boxes = replace(samples.boxes, difficult=samples.boxes.difficult | (labels == _IGNORED))
    samples = replace(samples, boxes=boxes[labels != _LEFT_OUT]).remap_labels(new_index[:-1])
    emptied = had_labels
    emptied[samples.get_image_label_pairs()[0]] = False
    if drop_emptied:
        log.record_count(DefectType.UNCHOSEN_IMAGE, int(emptied.sum()))
    # Validation and test images stay, since they can show false positives. An image that has lost
    # its image-level labels is of no use in any split.
    return samples[~emptied] if drop_emptied or not len(labels) else samples


def _group_images_by_class(samples: Samples, ranks: np.ndarray) -> list[np.ndarray]:
    """For each class that occurs, the sorted ranks of the images that have it."""
    image_indices, labels = samples.get_image_label_pairs()
    labels, members = np.divmod(
        np.unique(labels * np.int64(len(ranks)) + ranks[image_indices]), len(ranks)
    )
    return np.split(members, np.flatnonzero(np.diff(labels)) + 1)


def compute_class_cap_mask(samples: Samples, cap: int) -> np.ndarray:
    """(images,) true for about `cap` images of each class, and as many background images.

    The rarest classes are filled first. A kept image keeps all its boxes.
    """
    ranks = np.argsort(compute_shuffle_order(samples))
    kept = np.zeros(len(samples), bool)
    by_class = _group_images_by_class(samples, ranks)
    for members in sorted(by_class, key=len):
        room = max(0, cap - int(kept[members].sum()))
        kept[members[~kept[members]][:room]] = True
    background = np.setdiff1d(ranks, np.concatenate(by_class))
    kept[background[:cap]] = True
    return kept[ranks]


def compute_repeat_factors(samples: Samples, power: float) -> np.ndarray:
    """(images,) how often each image appears in an epoch, when oversampling.

    That is (images of the most frequent class / images of its rarest class) ** `power`.
    """
    by_class = _group_images_by_class(samples, np.arange(len(samples)))
    most_frequent = max(map(len, by_class))
    repeats = np.ones(len(samples), int)
    for members in filter(len, by_class):
        times = min(_MAX_REPEATS, round((most_frequent / len(members)) ** power))
        repeats[members] = np.maximum(repeats[members], times)
    return repeats
