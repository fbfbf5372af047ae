"""The crop classifier's probabilities as priors among the added classes that it knows."""

from dataclasses import replace

import numpy as np
import pytest

from support.exports import FORMAT2_PROTOTYPES
from support.ready_made import TREE, build_base_spec
from yolo9000 import WordTree
from yolo9000.data.head_configs import PrototypeMatching
from yolo9000.roi_heads.prototypes import PrototypeHead


def compute_fractions(monkeypatch, before, wren_probabilities, **priors):
    """For the added classes badger, wren and tern, of which the crop classifier lacks the last."""
    tree = WordTree([*TREE.names, "tern"], [*TREE.parents, TREE.index("bird")])
    spec, nodes = build_base_spec(1, (3,)), list(map(tree.index, ["badger", "wren", "tern"]))
    means = spec.means.add_examples(np.array(nodes), np.eye(3), np.ones(3), added=True)
    config = PrototypeMatching(FORMAT2_PROTOTYPES.discriminant, prior_exponent=2, **priors)
    head = PrototypeHead(config, replace(spec, tree=tree, means=means))
    monkeypatch.setattr(head, "classify_vectors", lambda *_: np.array([before] * 2))
    probabilities = np.zeros((2, len(tree)))
    probabilities[:, tree.index("wren")] = wren_probabilities
    return head.compute_fractions(np.eye(3)[:2], probabilities)


def test_priors_redistribute_only_the_fractions_of_known_classes(monkeypatch):
    # A probability of 0.4 gives a weight of 25, against badger's 1.
    fractions = compute_fractions(monkeypatch, [0.5, 0.1, 0.3], [0.4, 0], prior_offset=0.1)
    assert fractions == pytest.approx(np.array([[0.1, 0.5, 0.3], [0.5, 0.1, 0.3]]), abs=1e-3)


def test_only_a_confident_prior_recovers_a_class_whose_mean_fails(monkeypatch):
    priors = {"prior_offset": 0.01, "prior_floor": 1e-3}
    fractions = compute_fractions(monkeypatch, [0.9, 0, 0], [0.99, 0.09], **priors)
    expected = np.array([[1 / 11, 10 / 11, 0], [10 / 11, 1 / 11, 0]]) * 0.9
    assert fractions == pytest.approx(expected, abs=2e-3)
