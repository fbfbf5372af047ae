"""Which proposal network a run chooses, given what each of them finds."""

from types import SimpleNamespace

import pytest

from yolo9000.data.class_means import ClassMeans
from yolo9000.data.head_configs import QueryProposals
from yolo9000.training import proposal_selection


@pytest.mark.parametrize(
    ("has_boxes", "fractions", "expected"),
    [
        (False, {"detr": 0.95}, "detr"),  # the other network is not even built
        (False, {"detr": 0.37, "dinov2": 0.74}, "detr"),  # a camera trap, with empty frames
        (False, {"detr": 0.35, "dinov2": 1.0}, "dinov2"),  # groceries
        (True, {"detr": 0.7, "dinov2": 0.8}, "dinov2"),
        (True, {"detr": 0.8, "dinov2": 0.8}, "detr"),
    ],
)
def test_dinov2_heads_need_a_large_lead_without_boxes(monkeypatch, has_boxes, fractions, expected):
    replacements = {
        "extend_crop_network": lambda _: "detr",
        "replace_proposal_network": lambda _: "dinov2",
        "ObjectFinder": str,
        "_Probe": lambda finder, *_: SimpleNamespace(finder=finder, fraction=fractions[finder]),
        "_select_photos": lambda _: [],
        "_check_boxes": lambda _: None,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(proposal_selection, name, replacement)
    spec = SimpleNamespace(proposals=QueryProposals(1, 0), means=ClassMeans.create_empty(()))
    source, data = SimpleNamespace(spec=spec), SimpleNamespace(boxed=has_boxes)
    assert proposal_selection.choose_proposal_network(source, data).finder == expected
