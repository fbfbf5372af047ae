"""`yolo9000` at 544 px with 9,418 classes against 80; building and loading a large tree.

The weights are random, with the objectness set so that 50 anchors pass, as in a busy photo.
"""

import time
from statistics import median

import numpy as np

import yolo9000
from common import Targets, get_data_directory, make_work_directory, run_python
from yolo9000.cli.runtime import configure_allocator, prepare_backend
from yolo9000.data.augment import View
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.spec import ModelSpec
from yolo9000.data.targets import TargetEncoder
from yolo9000.wordtree.hierarchy import sigmoid

prepare_backend()
from yolo9000.model import DetectionLoss, DetectionModel, build_network  # noqa: E402
from yolo9000.training.trainer import build_optimizer  # noqa: E402

BATCH, BOXES, CANDIDATES = 8, 7, 50
GRID = Grid((Scale(32, ((25, 36), (96, 138), (295, 308))),))
darknet, rng = get_data_directory() / "darknet", np.random.default_rng(0)
big = yolo9000.WordTree.load(darknet / "9k.tree")
coco = list(map(big.index, big.read_map(darknet / "coco9k.map")))
image = rng.integers(0, 256, (544, 544, 3), np.uint8)


def measure_seconds(function) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def build_timed_functions(tree, box_labels):
    model = DetectionModel(build_network("yolo9000", 1.0, (32,)), ModelSpec(tree, GRID, (544, 544)))
    (head,) = model.heads
    head.class_kernel.assign(rng.standard_normal(head.class_kernel.shape, np.float32) / 30)
    detector = yolo9000.Detector.of(model)
    raw, features = detector.engine(image[None])
    bias = head.box_bias.numpy()
    bias[4::5] -= np.sort(raw[0, :, 4])[-CANDIDATES - 1 :][:2].mean()
    head.box_bias.assign(bias)

    (candidates,) = detector.predict_candidates([detector.preprocess(image)], 0.5)
    dense = np.einsum("nc,kac->nak", features[0], head.class_kernel.numpy(), optimize=True)
    passing = sigmoid(detector.engine(image[None])[0][0, :, 4]) > 0.5
    expected = tree.probabilities(dense.reshape(-1, len(tree))[passing])
    error = abs(candidates.probabilities - expected).max()

    corners = rng.uniform(0, 300, (BATCH, BOXES, 2))
    views = [
        View(image, np.hstack([c, c + 150]), rng.choice(box_labels, BOXES), np.zeros(BOXES, bool))
        for c in corners
    ]
    for index in range(BATCH // 2):
        label = (int(rng.integers(len(tree))),)
        views[index] = View(image, np.empty((0, 4)), np.empty(0, int), np.empty(0, bool), label)
    batch = np.stack([image] * BATCH), TargetEncoder(tree, GRID)(views)
    model.compile(build_optimizer("adamw", 1e-6), DetectionLoss(partly_labelled=False))
    return lambda: detector.detect(image, score=0.5), lambda: model.train_on_batch(*batch), error


small = build_timed_functions(yolo9000.WordTree.flat(list(map(str, range(80)))), range(80))
large = build_timed_functions(big, coco)
targets = Targets()
targets.check_at_most("difference from the dense computation, in 1e-4", large[2] * 1e4, 1)
with configure_allocator():
    for task, (name, rounds, target) in enumerate(
        [("inference", 15, 1.1), ("training step", 3, 1.3)]
    ):
        times = np.array(
            [[measure_seconds(s[task]) for s in (small, large)] for _ in range(rounds + 1)]
        )[1:]
        print(f"{name}: {np.median(times, axis=0).round(3)} s for 80 and 9,418 classes")
        targets.check_at_most(
            f"{name}, 9,418 classes over 80", np.median(times[:, 1] / times[:, 0]), target
        )

out = make_work_directory("tree") / "9k.tree"
build = run_python("-m", "yolo9000", "tree", "build", "--from", darknet / "9k.labels", "--out", out)
targets.check_at_most("building the 9k tree, whole process, seconds", build["wall"], 10)
load = median(measure_seconds(lambda: yolo9000.WordTree.load("9k").path("dog")) for _ in range(9))
targets.check_at_most("loading it and finding a path, ms", 1000 * load, 50)
targets.exit()
