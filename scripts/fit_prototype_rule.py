"""Fit when a box gets an added class: `python scripts/fit_prototype_rule.py`.

It writes data/base/prototype_rule.json, with one rule for crops' features and one for pooled ones.
In each trial, half of 25 bird species are added from five training photos of each, and other photos
of all species are classified. The weight of the crop classifier's own classes is fitted on those
birds, and on camera traps at sites that are left out. About six minutes.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import structs
from scipy.optimize import brentq, minimize

import yolo9000
from yolo9000.cli.runtime import configure_allocator
from yolo9000.data.head_configs import PrototypeDiscriminant, PrototypeMatching
from yolo9000.data.spec import ModelSpec
from yolo9000.model.ready_made import extend_crop_network, replace_proposal_network
from yolo9000.presets import BASE, PROTOTYPE_RULE_FILE
from yolo9000.roi_heads.prototypes import PrototypeHead
from yolo9000.training.object_finder import ObjectFinder, Objects
from yolo9000.training.tree_insertion import insert_classes
from yolo9000.wordtree import WordTree

PHOTOS = Path(os.environ["YOLO9000_DATA"], "photos")
SPECIES, TRAPS = PHOTOS / "birds" / "species", PHOTOS / "traps" / "train"
TRIAL_COUNT, ADDED_COUNT, EXAMPLE_COUNT, PHOTO_COUNT = 20, 13, 5, 20
FALSE_RATE = 0.13  # of the other species' photos that get an added name
TEMPERATURES, RECALL_TOLERANCE = (80, 160, 320), 0.015
THRESHOLD_RANGE = (0.3, 0.9)
LABEL_NOISE = 0.01  # added to each likelihood, as some boxes are not on the labelled object


class Examples(NamedTuple):
    """The object of each of n photos, and the (n,) class and site of each."""

    tree: WordTree
    objects: Objects
    labels: np.ndarray
    sites: np.ndarray


def collect_examples(finder: ObjectFinder, directory: Path) -> Examples:
    dataset = yolo9000.Dataset.load_image_labels(directory)
    samples, tree = list(dataset.split("train")), WordTree.flat(dataset.classes)
    groups = {
        label: [sample for sample in samples if sample.image_labels == (label,)][:PHOTO_COUNT]
        for label, name in enumerate(tree.names)
        if name != "empty"
    }
    samples = [sample for own in groups.values() for sample in own]
    rows = [
        (objects, sample.image_labels[0], sample.path.name.split("_")[0])
        for sample, objects in zip(samples, finder.find_labelled_objects(samples), strict=True)
        if objects
    ]
    objects, labels, sites = zip(*rows, strict=True)
    return Examples(tree, Objects.concatenate(objects), np.array(labels), np.array(sites))


def create_config(temperature: float, threshold: float) -> PrototypeMatching:
    return PrototypeMatching(
        PrototypeDiscriminant(
            shrinkage=1.0,
            few_examples=200,
            min_uncertainty=0.3,
            temperature=temperature,
            temperature_range=(temperature / 16, temperature / 2),
            prior_similarity=0.55,
            known_threshold=round(threshold, 3),
            known_softness=0.16,
        )
    )


def run_trials(config: PrototypeMatching, spec: ModelSpec, vectors: list[np.ndarray]) -> tuple:
    """The correct class's probability for added species, and every class's for the others."""
    rng, correct, others = np.random.default_rng(0), [], []
    for _ in range(TRIAL_COUNT):
        classes = [rng.permutation(vectors[index]) for index in rng.permutation(len(vectors))]
        examples = np.vstack([rows[:EXAMPLE_COUNT] for rows in classes[:ADDED_COUNT]])
        nodes = np.repeat(range(ADDED_COUNT), EXAMPLE_COUNT)
        means = spec.means.add_examples(nodes, examples, np.ones(len(nodes)), added=True)
        head = PrototypeHead(config, replace(spec, means=means))
        for node, rows in enumerate(classes):
            probabilities = head.classify_vectors(rows[EXAMPLE_COUNT:])
            if node < ADDED_COUNT:
                correct.append(probabilities[:, node])
            else:
                others.append(probabilities)
    return np.concatenate(correct), np.vstack(others)


def fit_config(spec: ModelSpec, vectors: list[np.ndarray]) -> PrototypeMatching:
    """The highest temperature whose recall at `FALSE_RATE` is near the best of any temperature."""

    def measure_rates(temperature, threshold):
        correct, others = run_trials(create_config(temperature, threshold), spec, vectors)
        return [np.mean(x > spec.tree_threshold) for x in (correct, others.max(axis=1))]

    def fit_threshold(temperature):
        def compute_excess(threshold):
            return measure_rates(temperature, threshold)[1] - FALSE_RATE

        return brentq(compute_excess, *THRESHOLD_RANGE, xtol=0.004)

    # The threshold must do the rejecting, as no soft discriminant does that among few classes.
    usable = [x for x in TEMPERATURES if measure_rates(x, THRESHOLD_RANGE[0])[1] > FALSE_RATE]
    pairs = [(temperature, fit_threshold(temperature)) for temperature in usable]
    recalls = np.array([measure_rates(*pair)[0] for pair in pairs])
    print(f"Recall at the temperatures {usable}: {recalls.round(3)}")
    return create_config(*pairs[np.flatnonzero(recalls >= recalls.max() - RECALL_TOLERANCE)[-1]])


def prepare_fold(
    config: PrototypeMatching, spec: ModelSpec, examples: Examples, is_added: np.ndarray
) -> tuple:
    """A head with these examples added, and the others' vectors, probabilities and columns."""
    vectors, probabilities = (
        examples.objects.vectors,
        examples.objects.densify_probabilities(len(spec.tree)),
    )
    labels, classes = examples.labels, np.unique(examples.labels[is_added])
    detected = {n: probabilities[is_added & (labels == n)].mean(axis=0) for n in classes.tolist()}
    placed = insert_classes(spec, examples.tree, detected, own_tree=False)
    nodes = np.take(placed.nodes, np.searchsorted(classes, labels), mode="clip")
    means = spec.means.add_examples(
        nodes[is_added], vectors[is_added], np.ones(is_added.sum()), added=True
    )
    head = PrototypeHead(config, replace(spec, tree=placed.tree, means=means))
    rows = ~is_added & np.isin(labels, classes)
    padded = np.pad(probabilities[rows], [(0, 0), (0, len(placed.tree) - len(spec.tree))])
    return head, vectors[rows], padded, np.searchsorted(means.classes.nodes, nodes[rows])


def fit_priors(
    config: PrototypeMatching, spec: ModelSpec, birds: Examples, traps: Examples
) -> PrototypeMatching:
    """The prior's parameters with the highest likelihood. Both sets count equally."""
    ranks = np.arange(len(birds.labels)) - np.searchsorted(birds.labels, birds.labels)
    sets = [
        [prepare_fold(config, spec, birds, ranks // EXAMPLE_COUNT == n) for n in range(3)],
        [prepare_fold(config, spec, traps, traps.sites != site) for site in np.unique(traps.sites)],
    ]

    def apply_values(logs):
        exponent, offset, floor = (float(f"{value:.3g}") for value in np.exp(logs))
        return structs.replace(
            config, prior_exponent=exponent, prior_offset=offset, prior_floor=floor
        )

    def compute_loss(logs):
        total = 0
        for folds in sets:
            likelihoods = []
            for head, vectors, probabilities, columns in folds:
                head.config = apply_values(logs)
                fractions = head.compute_fractions(vectors, probabilities)
                likelihoods += list(fractions[np.arange(len(columns)), columns])
            total -= np.log(np.add(likelihoods, LABEL_NOISE)).mean()
        return total

    start = np.log([1.2, 0.03, 3e-4])
    options = {"xatol": 0.05, "initial_simplex": start - np.eye(4, 3)}
    # No weight may overflow float16, and only a confident classifier may overrule the examples.
    bounds = np.log([(0.1, 2), (0.01, 1), (1e-5, 1e-3)])
    result = minimize(compute_loss, start, method="Nelder-Mead", bounds=bounds, options=options)
    return apply_values(result.x)


def main() -> None:
    base, configs = yolo9000.load(BASE, engine="keras").model, {}
    tree = WordTree.flat(list(map(str, range(ADDED_COUNT))))
    for name, build in {"crops": extend_crop_network, "pooled": replace_proposal_network}.items():
        finder = ObjectFinder(model := build(base))
        birds, traps = (collect_examples(finder, directory) for directory in (SPECIES, TRAPS))
        vectors = [birds.objects.vectors[birds.labels == n] for n in np.unique(birds.labels)]
        config = fit_config(replace(model.spec, tree=tree, head_nodes=None, roi_heads=()), vectors)
        configs[name] = fit_priors(config, model.spec, birds, traps)
    print(configs)
    PROTOTYPE_RULE_FILE.write_bytes(msgspec.json.format(msgspec.json.encode(configs)) + b"\n")


if __name__ == "__main__":
    with configure_allocator():
        main()
