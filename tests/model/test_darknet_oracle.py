"""The paper recipe's gradients and the tree's maths, against libdarknet."""

from pathlib import Path

import numpy as np
import pytest

from oracles import run_darknet
from support.common import make_view
from support.losses import LossProbe, compute_gradients
from yolo9000 import WordTree
from yolo9000.boxes import from_centres, get_box_centres, get_box_sizes, iou
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.targets import PAPER_LOSS, TargetEncoder
from yolo9000.model import TreeLoss
from yolo9000.wordtree.hierarchy import sigmoid

pytestmark = pytest.mark.keras
ANCHORS = np.array([[1.0, 1.5], [2.0, 2.0], [3.5, 2.5]])


def compute_region_gradient(outputs, views, anchors, seen, options=""):
    """Darknet's gradient for (B, rows, columns, anchors, 5 + classes) outputs."""
    batch, rows, columns, count, width = outputs.shape
    cfg = (
        f"[net]\nbatch={batch}\nsubdivisions=1\nwidth={columns}\nheight={rows}\n"
        f"channels={count * width}\n[region]\nanchors={','.join(map(str, anchors.flat))}\n"
        f"classes={width - 5}\nnum={count}\ncoords=4\nsoftmax=1\nbias_match=1\nrescore=1\n"
        f"thresh=.6\nobject_scale=5\nnoobject_scale=1\nclass_scale=1\ncoord_scale=1\n{options}"
    )
    ground_truth, size = np.zeros((batch, 30, 5)), (32 * columns, 32 * rows)
    for table, view in zip(ground_truth, views, strict=True):
        fractions = np.hstack(
            [get_box_centres(view.boxes) / size, get_box_sizes(view.boxes) / size]
        )
        table[: len(fractions)] = np.column_stack([fractions, view.labels])
    channels_first = outputs.transpose(0, 3, 4, 1, 2)
    delta = run_darknet(
        "compute_region_delta", cfg, outputs=channels_first, ground_truth=ground_truth, seen=seen
    )
    delta = delta.transpose(0, 3, 4, 1, 2)
    squashed = sigmoid(outputs[..., [0, 1, 4]])
    delta[..., [0, 1, 4]] *= squashed * (1 - squashed)
    return -delta / batch


def build_grid(anchors):
    return Grid((Scale(32, tuple(map(tuple, (anchors * 32).tolist()))),))


@pytest.mark.parametrize("warm_up", [False, True])
def test_region_gradients_match_darknet(warm_up):
    rng, size = np.random.default_rng(1), (224, 160)
    views = []
    for count in (30, 4, 0):
        cells = np.column_stack(divmod(rng.permutation(35)[:count], 5))
        box_centres = (cells + rng.uniform(0.05, 0.95, cells.shape)) * 32
        boxes = from_centres(box_centres, rng.uniform(50, 110, cells.shape))
        views.append(make_view(boxes, rng.integers(4, size=count), size))
    outputs = rng.normal(0, 0.3, (3, 5, 7, 3, 9)).astype(np.float32)
    encoder = TargetEncoder(WordTree.flat(list("abcd")), build_grid(ANCHORS))

    expected = compute_region_gradient(outputs, views, ANCHORS, seen=0 if warm_up else 20000)
    (actual,) = LossProbe(encoder, PAPER_LOSS, views, warm_up).compute_gradients(outputs)

    np.testing.assert_allclose(actual, expected, atol=2e-6)
    predicted = encoder.grid.decode(outputs[0].reshape(-1, 9), encoder.grid.priors(size))
    overlapping = iou(predicted[:, None], views[0].boxes).max(axis=1) > 0.6
    assert (overlapping & (expected[0, ..., 4].ravel() == 0)).sum() >= 3  # the ignore branch ran


def test_tree_probabilities_and_path_loss_match_darknet(real_data):
    path = real_data / "darknet" / "9k.tree"
    tree, rng = WordTree.load(path), np.random.default_rng(0)
    Path("9k.tree").symlink_to(path)
    outputs = rng.normal(0, 2, (1, 1, 1, 1, 5 + len(tree))).astype(np.float32)
    anchor, logits = np.array([[0.5, 0.5]]), outputs[0, 0, 0, :, 5:]

    absolute = run_darknet("compute_tree_probabilities", "", conditional=tree.softmax(logits[0]))
    np.testing.assert_allclose(tree.probabilities(logits[0]), absolute, rtol=1e-4, atol=1e-12)

    label = tree.index("Norfolk terrier")
    views = [make_view([[4, 4, 20, 24]], [label], (32, 32))]
    expected = compute_region_gradient(outputs, views, anchor, 20000, "tree=9k.tree\n")[
        ..., 5:
    ].ravel()
    (actual,) = compute_gradients(lambda x: TreeLoss(tree)(np.array([label]), x), logits)
    np.testing.assert_allclose(actual[0], expected, atol=1e-5)
    assert np.count_nonzero(expected) > 50
