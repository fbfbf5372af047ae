"""Building `base`: a proposal network with COCO's classes, under the crop classifier."""

import json
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from yolo9000.data.class_means import ClassMeans
from yolo9000.data.grid import Grid
from yolo9000.data.head_configs import (
    BoxVoting,
    CropClassification,
    CropRule,
    DuplicateSuppression,
    GridProposals,
    OutlineFitting,
    QueryProposals,
)
from yolo9000.data.spec import ModelSpec
from yolo9000.files import read_names, read_text
from yolo9000.model.backbones import Backbone, get_embedding_channels
from yolo9000.model.backbones.crop_network import append_dinov2_token, build_crop_network
from yolo9000.model.backbones.detr import build_detr
from yolo9000.model.models import DetectionModel, QueryModel, SpecModel
from yolo9000.model.weight_loading import load_neck, transfer_heads
from yolo9000.presets import BASE, CROP_RULE_FILE, PRESETS
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.formats import list_shipped_names, list_shipped_trees

DETR_SIZE, DINOV2_SIZE, CROP_SIDE = (448, 448), (384, 384), 192
TILE_SIZE = (640, 640)  # about that of COCO's photos
DETR_NMS = 0.7  # DETR seldom predicts an object twice
MAX_GRID_PROPOSALS = 300
OPEN_CLASSES = ("animal", "food")


def build_base(fitted: dict[str, Any] | None = None) -> QueryModel:
    """`fitted` takes the place of the file that scripts/fit_crop_rule.py writes."""
    fitted = fitted or json.loads(read_text(CROP_RULE_FILE))
    tree_path = list_shipped_trees()[BASE]
    tree, row_nodes = WordTree.load(tree_path), np.loadtxt(tree_path.with_suffix(".map"), int)
    coco_nodes = np.array(list(map(tree.index, read_names(list_shipped_names()["coco"]))))
    rows = np.argsort(row_nodes, kind="stable")
    tiers = np.array(list(fitted["row_tiers"]), int)
    priors = compute_row_priors(
        tree, row_nodes, tiers, fitted["tier_priors"], *fitted["group_penalty"]
    )
    crop_network = build_crop_network(CROP_SIDE, rows, fitted["logit_scale"], priors[rows])
    open_nodes = tuple(map(tree.index, OPEN_CLASSES))
    is_open = np.isin(tree.roots[coco_nodes], open_nodes)
    trusted_nodes = coco_nodes[(tree.heights[coco_nodes] == 0) & ~is_open]
    crop_head = CropClassification(
        side=CROP_SIDE,
        feature_widths=(crop_network.outputs[0].shape[-1],),
        row_nodes=tuple(row_nodes[rows].tolist()),
        open_nodes=open_nodes,
        secondary_nodes=(tree.index("person"),),
        trusted_nodes=tuple(trusted_nodes.tolist()),
        rule=msgspec.convert(fitted["rule"], CropRule),
    )
    head_nodes = tuple(sorted(coco_nodes.tolist()))
    spec = ModelSpec(
        tree,
        Grid(()),
        DETR_SIZE,
        "area",
        DETR_NMS,
        boxed=head_nodes,
        accuracy_curve=tuple(fitted["accuracy_curve"]),
        image_size=TILE_SIZE,
        large_object=DINOV2_SIZE,
        head_nodes=head_nodes,
        means=ClassMeans.create_empty(()),
        proposals=QueryProposals(*fitted["objectness"]),
        roi_heads=(crop_head,),
        tree_threshold=fitted["tree_threshold"],
    )
    return QueryModel(build_detr(np.argsort(coco_nodes)), spec, crop_network, name=BASE)


def compute_row_priors(
    tree: WordTree,
    row_nodes: np.ndarray,
    tiers: np.ndarray,
    tier_priors: list[float],
    group_penalty: float,
    group_size: float,
) -> np.ndarray:
    """The offsets on the classifier's logits. Common classes are in the higher tiers.

    The row of a group such as "mammal" is no evidence against any of its members, so it loses
    `group_penalty` times the logarithm of the group's size, in multiples of `group_size`. A
    smaller group such as "tomato" has photos of its own, and loses little.
    """
    sizes = np.append(tree.sum_subtrees(np.ones((1, len(tree))))[0], 1)  # the last is for -1
    penalties = group_penalty * np.log1p(sizes[row_nodes] / group_size)
    return np.array(np.take(tier_priors, tiers) - penalties, np.float32)


def extend_crop_network(base: SpecModel) -> QueryModel:
    """`base` with DINOv2's features for each crop too, which tell added classes apart better."""
    crop_head = base.spec.find_roi_head(CropClassification)
    assert crop_head
    crop_network = append_dinov2_token(base.crop_network)
    width, (own_width,) = crop_network.outputs[0].shape[-1], crop_head.feature_widths
    spec = replace(
        base.spec,
        means=ClassMeans.create_empty((), width),
        roi_heads=(structs.replace(crop_head, feature_widths=(own_width, width - own_width)),),
    )
    return QueryModel(base.network, spec, crop_network, name=BASE)


def replace_proposal_network(base: SpecModel) -> DetectionModel:
    """`base` with the `dinov2` preset's boxes, which are better for objects unlike COCO's."""
    network = Backbone.load("dinov2").build_network(PRESETS["dinov2"].strides)
    source, channels = load_neck("dinov2", network), get_embedding_channels(network)
    crop_head = base.spec.find_roi_head(CropClassification)
    assert crop_head
    spec = replace(
        base.spec,
        grid=source.spec.grid,
        input_size=DINOV2_SIZE,
        resize="stretch",
        nms=ModelSpec.nms,
        accuracy_curve=(),
        means=ClassMeans.create_empty(channels),
        proposals=GridProposals(voting=BoxVoting(), max_count=MAX_GRID_PROPOSALS),
        roi_heads=(
            OutlineFitting("map_0", channels[0]),
            DuplicateSuppression(),
            # These heads give an unfamiliar object a high objectness themselves.
            structs.replace(crop_head, rule=structs.replace(crop_head.rule, subject_gain=0)),
        ),
    )
    model = DetectionModel(network, spec, base.crop_network, name=BASE)
    transfer_heads(source, model)
    return model
