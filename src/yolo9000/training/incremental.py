"""Adding classes to a detector on a frozen backbone, with no gradients and no earlier images.

The detector finds each photo's object, and the class becomes the mean of those objects' features.
Its weights do not change, so it forgets nothing.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from msgspec import structs
from rich.console import Console

from yolo9000.data.class_means import ClassMeans
from yolo9000.data.head_configs import (
    AnyRoiHead,
    CropClassification,
    Format2Prototypes,
    PrototypeMatching,
    TreeExpansion,
)
from yolo9000.data.spec import DEFAULT_SCORE, ModelSpec
from yolo9000.errors import InputError, format_list
from yolo9000.files import read_text
from yolo9000.model.models import SpecModel
from yolo9000.presets import PROTOTYPE_RULE_FILE
from yolo9000.roi_heads.crop_classifier import compute_box_sides
from yolo9000.roi_heads.pooling import normalise_rows
from yolo9000.roi_heads.prototypes import PrototypeHead, find_unfamiliar_nodes
from yolo9000.scoring.evaluator import MIN_DETECTED_OBJECTNESS
from yolo9000.scoring.results import (
    ClassifierEvaluation,
    compute_confusion_matrix,
    list_misclassified,
)
from yolo9000.training.class_examples import ClassExamples, collect_examples
from yolo9000.training.datasets import TrainingData
from yolo9000.training.initialization import find_classes_without_data
from yolo9000.training.object_finder import Objects
from yolo9000.training.proposal_selection import ProposalChoice, choose_proposal_network
from yolo9000.training.tree_insertion import insert_classes

MIN_RECALL = 0.6  # with a lower recall of the given boxes, the model is trained
KNOWN_FRACTION = 0.9  # of its photos, from which the model needs no help with an inner class
BACKGROUND_KINDS = 4  # the number of means that a run makes of its background boxes
REPORTED_CHANGES = 12


@dataclass(frozen=True)
class AddClassesResult:
    """The model with its new classes.

    Attributes:
        evaluation: Their accuracy on the validation photos.
        found_fraction: The fraction of the photos in which the detector found an object.
        box_warning: Why its boxes are probably poor, if they are.
        lines: What to tell the user about the classes.
    """

    model: SpecModel
    evaluation: ClassifierEvaluation
    found_fraction: float
    box_warning: str | None
    lines: list[str]
    seconds: float


def choose_network_if_adding(
    source: SpecModel, data: TrainingData, console: Console
) -> ProposalChoice | None:
    """None if the run should train `source`, instead of adding classes to it."""
    if source.spec.means is None or not data.image_labelled:
        return None
    if data.boxed and not find_classes_without_data(source, data)[1]:
        return None  # with all the earlier data at hand, training loses nothing
    choice = choose_proposal_network(source, data)
    if choice.recall is not None and choice.recall < MIN_RECALL:
        console.print(
            f"The model finds only {choice.recall:.0%} of the ground-truth boxes, so it is trained "
            "on them. The new model has only the classes of these datasets."
        )
        return None
    return choice


def add_classes(
    choice: ProposalChoice, data: TrainingData, own_tree: bool, console: Console
) -> AddClassesResult:
    """Add the data's classes to the chosen model's spec. `own_tree` is as in `insert_classes`."""
    started, model = time.perf_counter(), choice.finder.model
    old, examples = model.spec, collect_examples(choice.finder, data, console)
    if not (old.means and examples.classes):
        raise InputError(
            "The model finds no object in the photos, or they cannot be read. Check them with "
            "`yolo9000 check`, or draw boxes and train with --data."
        )
    detected = {
        label: objects.densify_probabilities(len(old.tree)).mean(axis=0)
        for label, objects in examples.classes.items()
    }
    placed = insert_classes(old, data.tree, detected, own_tree)
    spec = replace(old, tree=placed.tree, head_nodes=old.head_nodes or tuple(range(len(old.tree))))
    configs = msgspec.json.decode(read_text(PROTOTYPE_RULE_FILE), type=dict[str, PrototypeMatching])
    config = configs["pooled" if old.means.channels else "crops"]

    groups = list(examples.classes.values())
    is_added = [
        not _is_known_inner_class(old, *pair) for pair in zip(placed.nodes, groups, strict=True)
    ]
    objects, is_val = Objects.concatenate(groups), examples.is_val
    nodes, seen_as, added = (
        np.repeat(column, list(map(len, groups)))
        for column in (placed.nodes, placed.seen_as, is_added)
    )
    is_familiar = ~find_unfamiliar_nodes(spec, nodes)
    prominence = np.clip(objects.contrast / config.full_contrast, 1 / config.max_gain, 1)
    columns = (
        nodes,
        objects.vectors,
        objects.objectness * np.maximum(prominence, is_familiar),
        seen_as,
        added,
    )
    means = _add_background(old.means, examples.background)
    means = means.add_examples(*(column[~is_val] for column in columns))
    validation = nodes[is_val], objects[is_val], examples.image_paths[is_val]
    evaluation = _evaluate(config, replace(spec, means=means), *validation)
    spec = replace(spec, means=means.add_examples(*(column[is_val] for column in columns)))

    head = PrototypeHead(config, spec)
    heads = _update_heads(spec, head, objects[added])
    model.spec = replace(spec, roi_heads=heads, accuracy_curve=(), selected=False)
    lines = [*choice.lines, *examples.lines, *placed.lines]
    lines += _describe_changes(head, old, nodes, objects, examples)
    found_fraction = float(np.sum(objects.objectness > MIN_DETECTED_OBJECTNESS) / examples.count)
    seconds = time.perf_counter() - started
    return AddClassesResult(model, evaluation, found_fraction, choice.box_warning, lines, seconds)


def _is_known_inner_class(spec: ModelSpec, node: int, objects: Objects) -> bool:
    """Whether the model finds and recognises it already. One mean would describe it worse."""
    if node >= len(spec.tree) or not spec.tree.heights[node]:
        return False
    is_known = objects.get_probabilities([node])[:, 0] > spec.tree_threshold
    return bool(np.mean(is_known & (objects.objectness > DEFAULT_SCORE)) >= KNOWN_FRACTION)


def _add_background(means: ClassMeans, objects: Objects | None) -> ClassMeans:
    """Group the boxes by spherical k-means, and add each group under a new negative node."""
    if not objects:
        return means
    vectors = objects.vectors
    centres = vectors[[objects.objectness.argmax()]]
    for _ in range(BACKGROUND_KINDS - 1):
        centres = np.vstack([centres, vectors[(vectors @ centres.T).max(axis=1).argmin()]])
    for _ in range(10):
        kinds = (vectors @ centres.T).argmax(axis=1)
        centres = normalise_rows((kinds == np.arange(BACKGROUND_KINDS)[:, None]) @ vectors)
    nodes = means.classes.nodes.min(initial=0) - 1 - kinds
    return means.add_examples(nodes, vectors, objects.objectness, added=True)


def _update_heads(spec: ModelSpec, head: PrototypeHead, objects: Objects) -> tuple[AnyRoiHead, ...]:
    """The spec's heads, ending in this one. The crop network must reach boxes like `objects`."""
    heads = [h for h in spec.roi_heads if not isinstance(h, Format2Prototypes | PrototypeMatching)]
    crop_head = spec.find_roi_head(CropClassification)
    if not (crop_head or spec.find_roi_head(TreeExpansion)):
        heads.append(TreeExpansion())
    if crop_head and objects and not (spec.means and spec.means.channels):
        likely = objects.get_probabilities(crop_head.trusted_nodes).max(axis=0) > crop_head.trust
        heads[heads.index(crop_head)] = structs.replace(
            crop_head,
            trusted_nodes=tuple(np.array(crop_head.trusted_nodes)[~likely].tolist()),
            min_objectness=min(crop_head.min_objectness, head.get_min_objectness(DEFAULT_SCORE)),
            min_side=min(crop_head.min_side, float(compute_box_sides(objects.boxes).min()) / 2),
        )
    return (*heads, head.config)


def _evaluate(
    config: PrototypeMatching,
    spec: ModelSpec,
    nodes: np.ndarray,
    objects: Objects,
    paths: np.ndarray,
) -> ClassifierEvaluation:
    """The accuracy on the validation objects, among the classes that have a mean."""
    assert spec.means
    tree, classes = spec.tree, spec.means.classes
    has_mean = np.isin(nodes, classes.nodes)
    if not len(nodes := nodes[has_mean]):
        return ClassifierEvaluation("val", 0, 0.0, 0.0, {}, None)
    fractions = PrototypeHead(config, spec).classify_vectors(objects.vectors[has_mean])
    order = np.argsort(-np.where(classes.nodes >= 0, fractions, -1), axis=1)[:, :5]
    correct = classes.nodes[order] == nodes[:, None]
    per_class = {
        tree.labels[node]: (int(np.sum(nodes == node)), float(correct[nodes == node, 0].mean()))
        for node in np.unique(nodes)
    }
    top1, top5 = float(correct[:, 0].mean()), float(correct.any(axis=1).mean())
    pairs = nodes.tolist(), classes.nodes[order[:, 0]].tolist()
    confusion = compute_confusion_matrix(tree, *pairs)
    mistakes = list_misclassified(tree, paths[has_mean], *pairs)
    return ClassifierEvaluation(
        "val", len(nodes), top1, top5, per_class, None, confusion, misclassified=mistakes
    )


def _describe_changes(
    head: PrototypeHead,
    old: ModelSpec,
    nodes: np.ndarray,
    objects: Objects,
    examples: ClassExamples,
) -> list[str]:
    """How the default labels differ from before, on the run's own photos."""
    tree = head.spec.tree

    def count_changes(boxes: Objects, targets: Sequence[int]) -> Counter[tuple[int, int, bool]]:
        changes = Counter[tuple[int, int, bool]]()
        for row, target in enumerate(targets):  # one at a time, as the tree may be large
            before = boxes[[row]].densify_probabilities(len(tree))
            after = head.mix_probabilities(
                before, head.compute_fractions(boxes.vectors[[row]], before)
            )
            first, second = tree.descend(np.vstack([before, after]), old.tree_threshold).tolist()
            if first != second:
                changes[first, second, target in tree.get_root_path(second)] += 1
        return changes

    changes = count_changes(objects, nodes.tolist())
    if examples.others:
        targets = nodes[examples.other_owners].tolist()
        changes += count_changes(examples.others, targets)
    lines = []
    for is_own, heading in ((True, "to their photo's class"), (False, "to another class")):
        texts = [
            f"{old.tree.labels[first]} to {tree.labels[second]} ({count})"
            for (first, second, own), count in changes.most_common()
            if own == is_own
        ]
        if texts:
            lines.append(f"Labels that changed {heading}: {format_list(texts, REPORTED_CHANGES)}.")
    return lines or ["No label changed in these photos."]
