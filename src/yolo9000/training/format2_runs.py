"""The validation split and the recipe of formats 1 and 2, with which their runs must resume."""

from dataclasses import replace

import numpy as np

from yolo9000.data.sample import IMAGE_LABEL, Samples
from yolo9000.data.splits import compute_shuffle_order
from yolo9000.training.plan import Plan
from yolo9000.training.settings import Settings


def restore_format2_plan(plan: Plan, settings: Settings) -> Plan:
    """The plan without Muon and edge voting, and with those formats' weight on image labels."""
    recipe, learning = plan.recipe, settings.learning
    if learning.recipe == "fast":
        loss = replace(recipe.loss, image_label=learning.loss_weights.get("image_label", 2.0))
        recipe = replace(recipe, loss=loss, optimizer=learning.optimizer or "adamw")
    return replace(plan, recipe=recipe, spec=replace(plan.spec, roi_heads=()))


def choose_format2_validation(train: Samples) -> np.ndarray:
    """(images,) true for validation, stratified by image-level labels but not by boxes' classes."""
    labelled = train.tags[train.tags.kinds == IMAGE_LABEL]
    hashes = np.random.default_rng(0).integers(2**40, size=labelled.labels.max(initial=0) + 1)
    strata = (train.count_boxes() > 0).astype(np.int64)
    np.add.at(strata, labelled.image_indices, 2 * hashes[labelled.labels])
    order = compute_shuffle_order(train)
    order = order[np.argsort(strata[order], kind="stable")]
    _, starts, counts = np.unique(strata[order], return_index=True, return_counts=True)
    fraction = min(0.15, 1000 / len(train))
    remaining = np.bincount(train.boxes.labels + 1)
    chosen = np.zeros(len(train), bool)
    for start, count in zip(starts[counts > 1], counts[counts > 1], strict=True):
        for row in order[start : start + max(1, round(fraction * count))]:
            labels = train.get_boxes(row).labels + 1
            after = remaining - np.bincount(labels, minlength=len(remaining))
            if after[labels].all():
                chosen[row], remaining = True, after
    return chosen
