"""Migrating a stored spec of format 1 or 2, which held neither its stages nor their constants.

The values here are those with which release 0.3.0 ran such a model. Never change them.
"""

from typing import Any

from yolo9000.data.head_configs import get_pooled_map_names

_RIVAL_OBJECTNESS = [0.5, 0.8]
_VOTING = {"type": "BoxVoting", "min_objectness": 0.1, "min_iou": 0.5, "max_voters": 400}
_OUTLINES = {
    "type": "OutlineFitting",
    "feature_map": "map_0",
    "min_objectness": 0.1,
    "max_boxes": 400,
    "seed_spread": 0.06,
    "object_spread": 0.8,
    "search_scale": 1.5,
    "iterations": 3,
    "unfamiliar_boundary": 0.79,
    "familiar_boundary": 0.54,
    "softness": 0.04,
    "full_line": 0.9,
    "edge_margin": 0.4,
    "even_area": 0.08,
    "leak_penalty": 24.0,
    "outward_factor": 5.0,
}
_IMAGENET = {
    "type": "Format2ImageNet",
    "rival_objectness": _RIVAL_OBJECTNESS,
    "full_trust_side": 0.8,
    "context_weight": 0.65,
    "logit_scale": 1.3,
    "head_exponent": 0.75,
    "support": 250.0,
    "novelty": 100.0,
    "max_novel_odds": 2.0,
    "unknown_weight": 4.0,
    "unlisted_priors": [0.4, 0.05],
}
_PROTOTYPES = {
    "type": "Format2Prototypes",
    "discriminant": {
        "type": "PrototypeDiscriminant",
        "shrinkage": 1.0,
        "few_examples": 200,
        "min_uncertainty": 0.3,
        "temperature": 160.0,
        "temperature_range": [11.0, 80.0],
        "prior_similarity": 0.55,
        "known_threshold": 0.6,
        "known_softness": 0.06,
    },
    "rival_objectness": _RIVAL_OBJECTNESS,
    "parent_saturation": 0.1,
    "similarity_power": 3,
    "target_objectness": 0.6,
    "max_gain": 4.0,
    "full_contrast": 0.4,
}


def migrate_config(config: dict[str, Any], feature_output_count: int) -> dict[str, Any]:
    """The same spec in format 3, for a network with this many outputs after `raw`."""
    scales, imagenet, means = config["scales"], config.get("imagenet"), config.get("means")
    heads: list[dict[str, Any]] = []
    if imagenet and means:
        heads.append(_OUTLINES | {"channels": means["channels"][0]})
    if config.get("head_nodes") is not None:
        heads.append({"type": "TreeExpansion"})
    if imagenet:
        heads.append(_IMAGENET | {"nodes": imagenet})
    if means and any(means["classes"]["added"]):
        heads.append(_PROTOTYPES)
    pooled_count = feature_output_count - len(scales) - bool(imagenet) if scales else 0
    proposals = {
        "type": "GridProposals",
        "pooled_maps": get_pooled_map_names(pooled_count),
        "voting": _VOTING if config.get("coding") == "relative" else None,
        "max_count": None,
    }
    return config | {
        "task": "detection" if scales else "classification",
        "proposals": proposals,
        "roi_heads": heads,
        "cross_class_iou": 0.7,
        "tree_threshold": 0.5,
    }
