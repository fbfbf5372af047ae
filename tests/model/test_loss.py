"""The region loss, the image-level loss and the switch, on outputs with known gradients."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import ops

from support.common import make_view
from support.losses import LossProbe
from yolo9000 import WordTree
from yolo9000.data.assignment import ImageLabelAssigner
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.targets import PAPER_LOSS, LossSettings, TargetEncoder
from yolo9000.model import DetectionHead, DetectionLoss
from yolo9000.model.head import Predictions, compute_sibling_log_softmax

pytestmark = pytest.mark.keras
BLOOD = WordTree.load("blood")
WBC, RBC, NEUTROPHIL = map(BLOOD.index, ["WBC", "RBC", "neutrophil"])
COARSE = [5 + node for node in BLOOD.get_child_indices(BLOOD.parents[WBC])]
SUBTYPES = [5 + node for node in BLOOD.get_child_indices(BLOOD.parents[NEUTROPHIL])]
GRID = Grid((Scale(32, ((32, 32), (48, 16))),))
FAST = LossSettings()
CELL = [0, 0, 32, 32]  # exactly the first anchor


def make_loss_probe(settings, views, rule="ancestor", warm_up=False, grid=GRID, **options):
    rule = ImageLabelAssigner(
        rule, frozenset(BLOOD.add_ancestors([WBC, RBC])), frozenset([WBC, RBC])
    )
    return LossProbe(TargetEncoder(BLOOD, grid, rule=rule, **options), settings, views, warm_up)


def make_raw_outputs(batch=1, seed=None):
    shape = (batch, 2, 2, 2, 5 + len(BLOOD))
    return np.zeros(shape) if seed is None else np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("settings", [FAST, PAPER_LOSS])
@pytest.mark.parametrize("rule", ["ancestor", "paper", "objectness"])
def test_image_level_label_sends_no_gradient_to_box_coordinates(settings, rule):
    views = [make_view([[3, 5, 30, 40]], [RBC]), make_view(image_label=NEUTROPHIL)]
    (gradient,) = make_loss_probe(settings, views, rule, warm_up=True).compute_gradients(
        make_raw_outputs(2, seed=0)
    )
    assert not gradient[1, ..., :4].any()
    assert gradient[1][..., SUBTYPES].any()
    assert gradient[0, 0, 0, 0, :4].all()


def test_ancestor_rule_trains_only_below_the_boxed_ancestor():
    raw = make_raw_outputs()
    raw[0, 0, 0, 0, [4, 5 + RBC]] = 9  # the clearest object is a red cell
    raw[0, 1, 1, 0, [4, 5 + WBC]] = 3
    (gradient,) = make_loss_probe(FAST, [make_view(image_label=NEUTROPHIL)]).compute_gradients(raw)
    assert not np.delete(gradient, SUBTYPES, axis=-1).any()
    on_label = -gradient[0, ..., 5 + NEUTROPHIL].ravel()
    score = np.array([0.0, *[0.5 / 3] * 7])
    score[6] = np.exp(3) / (1 + np.exp(3)) * np.exp(3) / (np.exp(3) + 2)
    np.testing.assert_allclose(
        on_label, FAST.image_label * 0.8 * score**2 / (score**2).sum(), atol=1e-5
    )


@pytest.mark.parametrize(("rule", "chosen"), [("paper", 6), ("objectness", 0)])
def test_hard_rules_train_the_whole_path_at_one_anchor(rule, chosen):
    raw = make_raw_outputs()
    raw[0, 0, 0, 0, [4, 5 + RBC]] = 9
    raw[0, 1, 1, 0, [4, 5 + WBC]] = 3
    (gradient,) = make_loss_probe(
        PAPER_LOSS, [make_view(image_label=NEUTROPHIL)], rule
    ).compute_gradients(raw)
    rows = gradient.reshape(8, -1)
    assert np.flatnonzero(rows.any(axis=1)).tolist() == [chosen]
    assert rows[chosen, COARSE].all()
    assert rows[chosen, 4] == 0  # above the floor


def test_paper_floor_raises_objectness_of_assigned_anchor():
    raw = make_raw_outputs()
    raw[..., 4] = -5
    raw[0, 0, 1, 1, 4] = np.log(0.1 / 0.9)
    (gradient,) = make_loss_probe(
        PAPER_LOSS, [make_view(image_label=NEUTROPHIL)], "paper"
    ).compute_gradients(raw)
    assert gradient[0, 0, 1, 1, 4] == pytest.approx(-5 * (0.3 - 0.1) * 0.1 * 0.9)
    assert np.count_nonzero(gradient[..., 4]) == 1


@pytest.mark.parametrize(("squared", "push"), [(True, 0.2 * 0.1 * 0.9), (False, 0.9)])
@pytest.mark.parametrize("always", [True, False])
def test_floor_on_a_boxed_class_does_not_depend_on_the_form_of_the_loss(always, squared, push):
    raw = make_raw_outputs()
    raw[..., 4] = -5
    raw[0, 0, 1, 1, 4] = np.log(0.1 / 0.9)
    settings = replace(PAPER_LOSS, always_floor=always, squared_objectness=squared)
    (gradient,) = make_loss_probe(
        settings, [make_view(image_label=NEUTROPHIL)], "paper"
    ).compute_gradients(raw)
    assert gradient[0, 0, 1, 1, 4] == pytest.approx(-5 * push * always)


def test_image_with_an_image_level_label_has_no_region_loss():
    terms = make_loss_probe(
        PAPER_LOSS, [make_view(image_label=NEUTROPHIL)], warm_up=True
    ).compute_terms(make_raw_outputs(seed=0))
    assert [name for name, value in terms.items() if value] == ["image_label"]


def test_class_loss_of_a_box_stops_at_its_label():
    coarse, fine = (
        make_loss_probe(FAST, [make_view([CELL], [label])]) for label in (WBC, NEUTROPHIL)
    )
    assert coarse.compute_terms(make_raw_outputs())["class"] == pytest.approx(
        FAST.classes * np.log(3)
    )
    assert fine.compute_terms(make_raw_outputs())["class"] == pytest.approx(
        FAST.classes * np.log(3 * 5)
    )
    assert not coarse.compute_gradients(make_raw_outputs(seed=0))[0][..., SUBTYPES].any()


def test_loss_terms_match_known_values():
    terms = make_loss_probe(FAST, [make_view([[0, 0, 32, 40]], [RBC])]).compute_terms(
        make_raw_outputs()
    )
    assert terms["iou"] == pytest.approx(0.8)
    assert terms["recall"] == 1
    assert terms["box"] == pytest.approx(FAST.box * (0.2 + 4**2 / (32**2 + 40**2)))
    assert terms["object"] == pytest.approx(np.log(2))
    assert terms["background"] == pytest.approx(7 * np.log(2))
    assert terms["image_label"] == 0


def test_focal_objectness_terms_match_known_values():
    """Each cross-entropy is weighted by twice the distance of the objectness from its target."""
    outputs = make_raw_outputs()
    outputs[..., 4] = np.log(0.1 / 0.9)
    outputs[0, 0, 0, 0, 4] = np.log(
        0.6 / 0.4
    )  # the positive sample, whose target is its IoU of 0.8
    outputs[0, 1, 1, 1, 4] = np.log(0.9 / 0.1)  # one hard negative among six easy ones
    probe = make_loss_probe(replace(FAST, focal=True), [make_view([[0, 0, 32, 40]], [RBC])])
    terms = probe.compute_terms(outputs)
    assert terms["object"] == pytest.approx(0.4 * -(0.8 * np.log(0.6) + 0.2 * np.log(0.4)), 1e-5)
    assert terms["background"] == pytest.approx(6 * 0.2 * -np.log(0.9) + 1.8 * -np.log(0.1), 1e-5)


def test_square_root_box_term_matches_known_value():
    terms = make_loss_probe(
        replace(PAPER_LOSS, box_loss="sqrt"), [make_view([[0, 0, 32, 40]])]
    ).compute_terms(make_raw_outputs())
    assert terms["box"] == pytest.approx(0.5 * (0.125**2 + (0.625**0.5 - 0.5**0.5) ** 2))


def test_two_objects_in_one_cell_are_both_learned():
    (gradient,) = make_loss_probe(
        FAST, [make_view([CELL, [1, 1, 31, 31]], [WBC, RBC])]
    ).compute_gradients(make_raw_outputs())
    assert gradient[0, 0, 0, :, 5:].argmin(axis=-1).tolist() == [WBC, RBC]


def test_class_weights_scale_that_class_objects():
    weights = np.ones(len(BLOOD))
    weights[WBC] = 3
    views = [make_view([[1, 2, 30, 31], [33, 34, 62, 63]], [WBC, RBC])]
    (plain,) = make_loss_probe(PAPER_LOSS, views).compute_gradients(make_raw_outputs(seed=0))
    (weighted,) = make_loss_probe(PAPER_LOSS, views, class_weights=weights).compute_gradients(
        make_raw_outputs(seed=0)
    )
    plain[0, 0, 0, 0] *= 3
    np.testing.assert_allclose(weighted, plain, atol=1e-6)


def test_ignore_rule_and_warm_up_can_be_switched_off():
    raw, views = make_raw_outputs(), [make_view([CELL])]
    raw[0, 0, 0, 1, 2:4] = np.log([32 / 48, 2])  # the second anchor also predicts the object
    (on,) = make_loss_probe(PAPER_LOSS, views, warm_up=True).compute_gradients(raw)
    (off,) = make_loss_probe(replace(PAPER_LOSS, ignore_iou=1.0), views).compute_gradients(raw)
    np.testing.assert_allclose(on[0, 0, 0, 1, 2:5], [*0.01 * raw[0, 0, 0, 1, 2:4], 0], rtol=1e-5)
    np.testing.assert_allclose(off[0, 0, 0, 1, 2:5], [0, 0, 0.125])


def test_each_object_trains_the_scale_that_fits_it():
    grid = Grid((Scale(16, ((10, 10),)), Scale(32, ((32, 32), (48, 16)))))
    views = [make_view(), make_view([[34, 18, 44, 28], [32, 32, 64, 64]], [RBC, WBC])]
    fine, coarse = make_loss_probe(FAST, views, grid=grid).compute_gradients(
        np.zeros((2, 4, 4, 1, 14)), make_raw_outputs(2)
    )
    assert np.argwhere(fine[..., 5:] < -1e-6).tolist() == [[1, 1, 2, 0, RBC]]
    assert np.argwhere(coarse[..., 5:] < -1e-6).tolist() == [[1, 1, 1, 0, WBC]]


@pytest.mark.parametrize("settings", [FAST, PAPER_LOSS])
def test_empty_batches_and_extreme_outputs_stay_finite(settings):
    for views in ([make_view()], [make_view([CELL]), make_view(image_label=NEUTROPHIL)]):
        raw = 200 * make_raw_outputs(len(views), seed=3)
        assert np.isfinite(list(make_loss_probe(settings, views).compute_terms(raw).values())).all()
        assert np.isfinite(make_loss_probe(settings, views).compute_gradients(raw)).all()


def test_graph_softmax_matches_tree_softmax():
    logits = np.random.default_rng(0).normal(0, 5, (6, len(BLOOD))).astype(np.float32)
    groups = np.unique(BLOOD.parents, return_inverse=True)[1].astype(np.int32)
    actual = compute_sibling_log_softmax(
        ops.convert_to_tensor(logits), ops.convert_to_tensor(groups)
    )
    np.testing.assert_allclose(
        np.exp(ops.convert_to_numpy(actual)), BLOOD.softmax(logits), atol=1e-6
    )


def test_box_of_unknown_class_trains_everything_but_a_class():
    (gradient,) = make_loss_probe(FAST, [make_view([[3, 5, 30, 40]], [-1])]).compute_gradients(
        make_raw_outputs(seed=0)
    )
    assert gradient[0, 0, 0, 0, :5].all()
    assert not gradient[..., 5:].any()


def test_object_that_a_set_never_labels_is_not_trained_as_background():
    raw = make_raw_outputs(2)
    raw[:, 0, 0, 0, 5 + RBC] = raw[:, 1, 1, 0, 5 + WBC] = 20
    (gradient,) = make_loss_probe(FAST, [make_view(covers=[WBC]), make_view()]).compute_gradients(
        raw
    )
    partly, fully = gradient[..., 4].reshape(2, 8)
    np.testing.assert_allclose((partly / fully)[[0, 6, 1]], [0.02, 1, 0.02 + 0.98 / 3], atol=1e-5)


def test_image_level_label_whose_object_is_not_found_has_no_loss():
    raw = make_raw_outputs()
    raw[..., 4] = -4
    assert (
        not make_loss_probe(FAST, [make_view(image_label=NEUTROPHIL)])
        .compute_gradients(raw)[0]
        .any()
    )


def test_two_image_level_labels_on_one_image_each_find_their_object():
    other, raw = BLOOD.index("monocyte"), make_raw_outputs()
    raw[..., 4] = -9
    raw[0, 0, :, 0, 4] = raw[0, 0, :, 0, 5 + WBC] = 5
    raw[0, 0, 0, 0, 5 + NEUTROPHIL] = raw[0, 0, 1, 0, 5 + other] = 2
    (gradient,) = make_loss_probe(
        FAST, [make_view(image_label=[NEUTROPHIL, other])]
    ).compute_gradients(raw)
    assert gradient[0, 0, :, 0, 5:].argmin(axis=-1).tolist() == [NEUTROPHIL, other]


def test_class_with_no_boxed_ancestor_learns_through_objectness():
    tree, raw = WordTree.flat(["boxed", "novel"]), np.zeros((1, 2, 2, 2, 7))
    raw[..., 4] = -9
    raw[0, 1, 0, 1, 4] = -1.5
    encoder = TargetEncoder(
        tree, GRID, rule=ImageLabelAssigner("ancestor", frozenset([0]), frozenset([0]))
    )
    (gradient,) = LossProbe(encoder, FAST, [make_view(image_label=1)]).compute_gradients(raw)
    np.testing.assert_allclose(
        gradient[0, 1, 0, 1, 4:], [-0.8176, FAST.image_label / 2, -FAST.image_label / 2], atol=1e-3
    )


def test_parent_of_an_only_child_trains_the_implicit_other():
    encoder = TargetEncoder(WordTree(["dog", "terrier"], [-1, 0]), GRID)
    for label, push in ((0, 0.5), (1, -0.5)):
        (gradient,) = LossProbe(encoder, FAST, [make_view([CELL], [label])]).compute_gradients(
            np.zeros((1, 2, 2, 2, 7))
        )
        assert gradient[0, 0, 0, 0, 5:].tolist() == [0, FAST.classes * push]


def test_path_loss_on_9k_classes_equals_the_dense_computation():
    tree, rng = WordTree.load("9k"), np.random.default_rng(0)
    head, label = DetectionHead(2, len(tree)), tree.index("Norfolk terrier")
    maps = rng.normal(size=(1, 2, 2, 6)).astype(np.float32)
    head.build(maps.shape)
    kernel = rng.normal(size=(len(tree), 2, 6))
    head.class_kernel.assign(kernel)
    raw, features = head(maps)
    targets = TargetEncoder(tree, GRID)([make_view([[32, 0, 64, 32]], [label])])
    tensors = keras.tree.map_structure(ops.convert_to_tensor, targets)
    terms = DetectionLoss()(Predictions(raw, [features], [head], GRID), tensors)
    dense = -np.log(tree.probabilities(kernel[:, 0] @ maps[0, 0, 1])[label])
    assert float(ops.stop_gradient(terms["class"])) == pytest.approx(FAST.classes * dense, rel=1e-4)
    assert len(targets.columns.nodes) < 300
