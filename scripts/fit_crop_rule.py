"""Fit the parameters that join `base`'s two networks: `python scripts/fit_crop_rule.py`.

It writes data/base/crop_rule.json, from photos under YOLO9000_DATA that no benchmark scores. Each
group of parameters maximises the likelihood of their labels. About 8 minutes on two cores.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path

import msgspec
import numpy as np
from scipy.optimize import minimize
from scipy.special import logit

import yolo9000
from yolo9000.arrays import Table
from yolo9000.boxes import iou
from yolo9000.cli.runtime import configure_allocator
from yolo9000.data.head_configs import CropRule, QueryProposals
from yolo9000.data.images import get_array_size
from yolo9000.inference.proposals import create_proposal_decoder
from yolo9000.model.ready_made import OPEN_CLASSES, build_base, compute_row_priors
from yolo9000.presets import BASE, CROP_RULE_FILE
from yolo9000.roi_heads.crop_classifier import CropHead, compute_box_sides, crop_windows
from yolo9000.scoring.hierarchical import TREE_THRESHOLDS, LabelEvaluator
from yolo9000.wordtree.formats import list_shipped_trees
from yolo9000.wordtree.hierarchy import sigmoid

PHOTOS = Path(os.environ["YOLO9000_DATA"], "photos")
SET_WEIGHTS = {"coco": 2, "beyond-1k": 1, "imagenet": 2, "birds": 0.5, "traps": 0.5}
LABEL_NOISE = 0.002  # added to each likelihood, as some boxes are not on the labelled object
PRIOR_WEIGHT = 0.002
# At the default tree threshold, over the sets below: 0.9, plus a margin for sampling error.
TARGET_ACCURACY = 0.93
UNFAMILIAR_SETS = ("beyond-1k", "birds", "traps")
NO_OBJECT, MIN_ROOT_PROBABILITY, MIN_TRAP_SCORE = -1, 0.05, 0.1
INITIAL_RULE_VALUES, INITIAL_SUBJECT_GAIN = (0.7, 0.1, 10, 2, 1.5, 0.5, 1e-3, 1.5), 8.0
COCO = yolo9000.Dataset.load(PHOTOS / "coco")
COCO_SAMPLES = COCO.split("train")[200::5]  # the first ones are from DETR's training set


@dataclass(frozen=True, eq=False)
class Examples(Table):
    """n boxes, with the name of their set, their label and both networks' outputs."""

    sets: np.ndarray
    labels: np.ndarray
    objectness: np.ndarray
    sides: np.ndarray
    coarse: np.ndarray
    logits: np.ndarray

    def average(self, values: np.ndarray) -> float:
        """The weighted mean of the sets' means."""
        names = np.unique(self.sets)
        means = [values[self.sets == name].mean(dtype=float) for name in names]
        return float(np.average(means, weights=[SET_WEIGHTS[name] for name in names]))


def create_rule(values: Sequence[float], subject_gain: float = 0) -> CropRule:
    """From the rule's fields in order, with one value for each of the open classes."""
    end = 2 + len(OPEN_CLASSES)
    return CropRule(*values[:2], tuple(values[2:end]), *values[end:], subject_gain)


def read_row_tiers() -> np.ndarray:
    """For each of the classifier's rows: 2 in ImageNet-1k, 1 in ImageNet-12k, and else 0."""
    directory = Path(distribution("timm").locate_file("timm/data/_info"))
    rows, *subsets = (
        (directory / f"imagenet{name}_synsets.txt").read_text().split()
        for name in ("22k", "12k", "")
    )
    return np.maximum(np.isin(rows, subsets[0]), 2 * np.isin(rows, subsets[1]))


def list_labelled_photos(tree: yolo9000.WordTree) -> Iterator[tuple[str, Path, int]]:
    for name, directory, part in (
        ("beyond-1k", "beyond-1k", slice(3)),
        ("imagenet", "imagenet/one", slice(None)),
        ("birds", "birds/species", slice(5, 11)),
        ("traps", "traps/train", slice(None)),
    ):
        for class_directory in sorted((PHOTOS / directory).iterdir()):
            node = NO_OBJECT if class_directory.name == "empty" else tree.find(class_directory.name)
            if node is not None:
                yield from ((name, path, node) for path in sorted(class_directory.iterdir())[part])


def propose_boxes(detector: yolo9000.Detector, path: Path) -> tuple:
    """The preprocessed image, and DETR's proposals before the crop classifier."""
    image, spec = detector.preprocess(path), detector.spec
    outputs = dict(zip(spec.output_names, detector.run_engine(image), strict=True))
    size, floor = get_array_size(image.pixels), spec.roi_heads[0].min_subject_objectness
    return image, create_proposal_decoder(spec).generate_proposals(outputs, {}, size, floor, None)[
        0
    ]


def fit_objectness(detector: yolo9000.Detector) -> list[float]:
    """Platt scaling to the probability that a proposal is a true positive of its class."""
    objectness, is_match = [], []
    nodes = np.array(list(map(detector.tree.index, COCO.classes)))
    for sample in COCO_SAMPLES:
        image, proposals = propose_boxes(detector, sample.image)
        overlaps = iou(proposals.boxes[:, None], image.to_normalised(sample.boxes))
        predicted = np.take(detector.spec.head_nodes, proposals.probabilities.argmax(axis=1))
        overlaps *= predicted[:, None] == nodes[sample.labels]
        for row in overlaps:
            is_match.append(row.max(initial=0) > 0.5)
            if is_match[-1]:
                overlaps[:, row.argmax()] = 0
        objectness += proposals.objectness.tolist()
    log_odds, signs = logit(np.minimum(objectness, 1 - 1e-7)), np.where(is_match, 1, -1)
    result = minimize(lambda x: -np.log(sigmoid(signs * (log_odds * x[0] + x[1]))).mean(), [1, 0])
    return result.x.round(2).tolist()


def collect_examples(detector: yolo9000.Detector) -> Examples:
    """COCO's boxes that the detector finds, and the subject of each other photo."""
    (head,), tree, parts = detector.decoder.heads, detector.tree, []
    config = head.config

    def add_examples(name, image, proposals, labels):
        if len(proposals):
            windows = head.find_windows(proposals.boxes, get_array_size(image.pixels))
            crops = crop_windows(image.pixels, windows, config.side)
            logits = detector.engine.run_crop_network(crops)[1][:, 0]
            columns = proposals.objectness, compute_box_sides(proposals.boxes)
            sets = np.full(len(crops), name)
            parts.append(
                Examples(sets, np.array(labels), *columns, proposals.probabilities, logits)
            )

    nodes = np.array(list(map(tree.index, COCO.classes)))
    for sample in COCO_SAMPLES:
        image, proposals = propose_boxes(detector, sample.image)
        is_large = compute_box_sides(proposals.boxes) > config.min_side
        proposals = proposals[is_large & (proposals.objectness > config.min_objectness)][:8]
        if len(sample.boxes):
            overlaps = iou(proposals.boxes[:, None], image.to_normalised(sample.boxes))
            rows = overlaps.max(axis=1) > 0.7
            labels = nodes[sample.labels[overlaps.argmax(axis=1)]]
            add_examples("coco", image, proposals[rows], labels[rows])
    is_animal = tree.roots[list(detector.spec.head_nodes)] == tree.index("animal")
    for name, path, node in list_labelled_photos(tree):
        image, proposals = propose_boxes(detector, path)
        if name == "traps" and node != NO_OBJECT:  # the label is a burst's, so it may show nothing
            scores = proposals.objectness * (proposals.probabilities @ is_animal)
            proposals = proposals[scores > MIN_TRAP_SCORE]
        add_examples(name, image, proposals[np.argsort(-head.rank_subjects(proposals))[:1]], [node])
    return Examples.concatenate(parts)


def minimise_loss(
    compute_loss: Callable[[np.ndarray], float], start: Sequence[float]
) -> list[float]:
    """The positive parameters with the lowest loss, to three digits.

    A weak prior keeps one near its start if the likelihood hardly depends on it.
    """

    def compute_total_loss(logs):
        penalty = PRIOR_WEIGHT * np.square(logs - np.log(start)).sum()
        return compute_loss(np.exp(logs).astype(np.float32)) + penalty

    options = {"eps": 0.01, "ftol": 3e-4}
    result = minimize(
        compute_total_loss,
        np.log(start),
        method="L-BFGS-B",
        options=options,
    )
    return [float(f"{value:.3g}") for value in np.exp(result.x)]


def fit_parameters(head: CropHead, examples: Examples, tiers: np.ndarray) -> dict:
    """`tiers` are in the order of the head's rows."""
    tree, is_object = head.spec.tree, examples.labels != NO_OBJECT
    objects, row_nodes = examples[is_object], np.array(head.config.row_nodes)

    def compute_evidence(values, boxes):
        priors = compute_row_priors(tree, row_nodes, tiers, [0, *values[1:3]], *values[3:])
        return head.sum_rows(boxes.logits * values[0] + priors)

    def join_probabilities(rule, evidence):
        return head.join_probabilities(rule, evidence, objects.coarse, objects.sides[:, None])

    def compute_label_loss(rule, evidence):
        likelihoods = join_probabilities(rule, evidence)[np.arange(len(objects)), objects.labels]
        return objects.average(-np.log(likelihoods + LABEL_NOISE))

    logit_values = minimise_loss(
        lambda values: compute_label_loss(
            create_rule(INITIAL_RULE_VALUES), compute_evidence(values, objects)
        ),
        [1.3, 2, 3, 1.5, 30],
    )
    evidence = compute_evidence(logit_values, objects)
    rule_values = minimise_loss(
        lambda values: compute_label_loss(create_rule(values), evidence),
        INITIAL_RULE_VALUES,
    )

    probabilities = join_probabilities(create_rule(rule_values), evidence)
    threshold, curve = choose_threshold(tree, objects, probabilities)
    all_evidence = compute_evidence(logit_values, examples)

    def compute_subject_loss(values):
        """Objects outside COCO against empty photos, with equal weight."""
        rule = create_rule(rule_values, *values)
        gains = head.compute_subject_gains(rule, all_evidence, examples.sides[:, None])
        raised = examples.objectness + (1 - examples.objectness) * gains
        positives, negatives = raised[is_object & (examples.sets != "coco")], raised[~is_object]
        return -sum(np.log(x + LABEL_NOISE).mean(dtype=float) for x in (positives, 1 - negatives))

    (subject_gain,) = minimise_loss(compute_subject_loss, [INITIAL_SUBJECT_GAIN])
    return {
        "rule": msgspec.structs.asdict(create_rule(rule_values, subject_gain)),
        "logit_scale": logit_values[0],
        "tier_priors": [0, *logit_values[1:3]],
        "group_penalty": logit_values[3:],
        "tree_threshold": threshold,
        "accuracy_curve": curve,
    }


def choose_threshold(
    tree: yolo9000.WordTree, objects: Examples, probabilities: np.ndarray
) -> tuple[float, list[float]]:
    """The default tree threshold, and the accuracy at each threshold."""
    # A photo's subject that is of another kind altogether is not the object of its label.
    rows = np.arange(len(objects))
    is_labelled = probabilities[rows, tree.roots[objects.labels]] > MIN_ROOT_PROBABILITY
    curves = {}
    for name in SET_WEIGHTS:
        evaluator, kept = LabelEvaluator(tree), objects.sets == name
        kept &= is_labelled | (name != "imagenet")
        evaluator.add(probabilities[kept], objects.labels[kept].tolist())
        curves[name] = np.array(evaluator.compute_accuracy_curve())
    is_accurate = np.mean([curves[name] for name in UNFAMILIAR_SETS], axis=0) >= TARGET_ACCURACY
    threshold = max(round(float(TREE_THRESHOLDS[is_accurate.argmax()]), 2), 0.5)
    is_exact = probabilities[rows, objects.labels] > threshold
    print(f"Threshold {threshold}; the fraction of exact labels, and the accuracy:")
    for name, curve in curves.items():
        print(
            f"  {name}: {is_exact[objects.sets == name].mean():.2f}, "
            f"{curve[round(threshold * 100)]:.2f}"
        )
    curve = np.average(list(curves.values()), axis=0, weights=list(SET_WEIGHTS.values()))
    return threshold, curve.round(3).tolist()


def load_unfitted_base(row_tiers: str, directory: Path) -> yolo9000.Detector:
    unfitted = {
        "rule": msgspec.structs.asdict(create_rule(INITIAL_RULE_VALUES)),
        "row_tiers": row_tiers,
    }
    unfitted |= {
        "objectness": [1, 0],
        "logit_scale": 1,
        "tier_priors": [0] * 3,
        "group_penalty": [0, 1],
        "tree_threshold": 0.5,
    }
    build_base(unfitted | {"accuracy_curve": []}).save(directory / "model.keras")
    return yolo9000.load(directory)


def main() -> None:
    tiers = read_row_tiers()
    row_tiers = "".join(map(str, tiers))
    with tempfile.TemporaryDirectory() as directory:
        detector = load_unfitted_base(row_tiers, Path(directory))
        calibration = fit_objectness(detector)
        detector.spec = replace(detector.spec, proposals=QueryProposals(*calibration))
        examples = collect_examples(detector)
    row_nodes = np.loadtxt(list_shipped_trees()[BASE].with_suffix(".map"), int)
    sorted_tiers = tiers[np.argsort(row_nodes, kind="stable")]
    fitted = fit_parameters(detector.decoder.heads[0], examples, sorted_tiers)
    fitted["objectness"] = calibration
    print({name: value for name, value in fitted.items() if name != "accuracy_curve"})
    CROP_RULE_FILE.write_text(json.dumps(fitted | {"row_tiers": row_tiers}) + "\n")


if __name__ == "__main__":
    with configure_allocator():
        main()
