"""The model `base`, and classes added to it: `ready_made.py [PART ...]`. About 25 minutes."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import median

import numpy as np

import yolo9000
from common import (
    Targets,
    check_out_release,
    get_data_directory,
    make_work_directory,
    run_python,
    train,
)
from yolo9000.data.images import read_image, resize_image

TIMING_ROUNDS, TIMED_PHOTOS = 3, 40
TIMING_PROGRAM = """
import sys, time, yolo9000
detector = yolo9000.load("base")
for _ in sys.stdin:
    started = time.perf_counter()
    for path in sys.argv[1:]:
        detector.detect(path)
    print(1000 * (time.perf_counter() - started) / len(sys.argv[1:]), flush=True)
"""

data, work, targets = get_data_directory(), make_work_directory("ready-made"), Targets()
photos = data / "photos"
species = sorted((photos / "birds" / "species").iterdir())
boxed_birds = yolo9000.Dataset.load(photos / "birds" / "boxed-by-species")


def measure_voc() -> None:
    scores = yolo9000.load("base").evaluate(photos / "voc")
    targets.check_at_least("VOC mAP50", scores.map50, 0.81)
    targets.check_at_least("VOC mAP50-95", scores.map50_95, 0.57)


def is_related(tree: yolo9000.WordTree, node: int, ground_truth: int) -> bool:
    """Correct or an ancestor. A subclass is correct, as the ground truth says nothing about it."""
    return node in tree.get_root_path(ground_truth) or ground_truth in tree.get_root_path(node)


def measure_beyond_1k() -> None:
    """The first three photos of each class were used for fitting."""
    base = yolo9000.load("base")
    directories = sorted((photos / "beyond-1k").iterdir())
    paths = [path for directory in directories for path in sorted(directory.iterdir())[3:]]
    tree, exact, named, related = base.tree, [], [], []
    for path, found in zip(paths, base.detect_each(paths), strict=True):
        node = tree.index(path.parent.name)
        exact.append(node in found.class_ids)
        named.append(any(node in tree.get_root_path(label) for label in found.class_ids))
        related.append(len(found) and is_related(tree, found.class_ids[0], node))
    targets.check_at_least("beyond-1k: photos that get their exact label", np.mean(exact), 0.55)
    print(f"       that label or one of its subclasses: {np.mean(named):.3f}")
    targets.check_at_least("  best detection correct or an ancestor", np.mean(related), 0.9)


def measure_imagenet() -> None:
    base = yolo9000.load("base")
    tree, paths = base.tree, sorted(photos.glob("imagenet/val/*/*"))
    nodes = [tree.index(path.parent.name) for path in paths]
    hits = [
        any(node in tree.get_root_path(leaf) for leaf in found.class_ids[:3])
        for node, found in zip(nodes, base.detect_each(paths, score=0.01, leaf=True), strict=True)
    ]
    exact = [n in found.class_ids for n, found in zip(nodes, base.detect_each(paths), strict=True)]
    targets.check_at_least("ImageNet: the leaf among three boxes", np.mean(hits), 0.65)
    targets.check_at_least("  photos that get their exact label", np.mean(exact), 0.45)


def measure_traps() -> None:
    base = yolo9000.load("base")
    tree, related = base.tree, []
    paths = [path for path in sorted(photos.glob("traps/test/*/*")) if path.parent.name != "empty"]
    for path, found in zip(paths, base.detect_each(paths), strict=True):
        name = path.parent.name
        node = tree.index("antelope" if name == "duiker" else name)  # WordNet has no duiker
        related += [is_related(tree, label, node) for label in found.under("animal").class_ids]
    what = f"traps: of {len(related)} labels of animals, correct or an ancestor"
    targets.check_at_least(what, np.mean(related), 0.9)


def measure_speed() -> None:
    """The two versions take turns, each in its own process. The first round is not counted."""
    paths = sorted(photos.glob("voc/val/*.jpg"))[:TIMED_PHOTOS]
    command = [sys.executable, "-c", TIMING_PROGRAM, *paths]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command, env=env, **pipes) for env in (None, check_out_release())]

    def time_round(worker: subprocess.Popen) -> float:
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    rounds = [list(map(time_round, workers)) for _ in range(1 + TIMING_ROUNDS)]
    for worker in workers:
        worker.communicate()
    current, released = np.median(rounds[1:], axis=0)
    what = f"a VOC photo: {current:.0f} ms over 0.3.0's {released:.0f} ms"
    targets.check_at_most(what, current / released, 1.3)
    command = "-m", "yolo9000", "detect", data / "darknet" / "dog.jpg", "--out", work / "drawn"
    seconds = median(run_python(*command)["wall"] for _ in range(TIMING_ROUNDS))
    targets.check_at_most("`detect`, seconds", seconds, 2)


def add_classes(
    name: str, directories: Iterable[Path], photo_count: int | None = None, start: object = "base"
) -> float:
    """Add these class directories, with so many photos of each. Returns the seconds."""
    for directory in directories:
        (copy := work / f"{name}-photos" / directory.name).mkdir(parents=True)
        for path in sorted(directory.iterdir())[:photo_count]:
            (copy / path.name).symlink_to(path)
    return train(work / name, "--classify", work / f"{name}-photos", "--weights", start)["wall"]


def evaluate_run(name: str, dataset: object = boxed_birds) -> tuple[float, float]:
    scores = yolo9000.load(work / name).evaluate(dataset)
    print(f"{name}: mAP50 {scores.map50:.3f}, mAP50-95 {scores.map50_95:.3f}", flush=True)
    return scores.map50, scores.map50_95


def join_photo_pairs() -> yolo9000.Dataset:
    """The test photos in pairs of different species, brought to one height."""
    samples = sorted(boxed_birds.split("test"), key=lambda sample: sample.labels[0])
    images, boxes, labels = [], [], []
    for left, right in zip(samples, samples[len(samples) // 2 : -1], strict=False):
        zoom = left.size[1] / right.size[1]
        other = resize_image(read_image(right.image), (round(right.size[0] * zoom), left.size[1]))
        images.append(np.hstack([read_image(left.image), other]))
        boxes.append(np.vstack([left.boxes, right.boxes * zoom + [left.size[0], 0] * 2]))
        labels.append([*left.labels, *right.labels])
    return yolo9000.Dataset.from_images(images, boxes, labels, classes=boxed_birds.classes)


def measure_all_photos() -> None:
    targets.check_at_most("all photos, seconds", add_classes("all", species), 180)
    targets.check_at_least("  species mAP50", single := evaluate_run("all")[0], 0.9)
    paired = evaluate_run("all", join_photo_pairs())[0]
    targets.check_at_most("  lost on two side by side", single - paired, 0.05)
    detector, others = yolo9000.load(work / "all"), yolo9000.Dataset.load(photos / "voc")
    bird = others.classes.index("bird")
    images = [sample.path for sample in others.split("val") if bird not in sample.labels]
    new = {detector.tree.index(directory.name) for directory in species}
    named = [not new.isdisjoint(found.class_ids) for found in detector.detect_each(images)]
    targets.check_at_most(
        "  share of photos without a bird that get a species", np.mean(named), 0.03
    )


def measure_five_photos() -> None:
    targets.check_at_most("five photos of each, seconds", add_classes("five", species, 5), 60)
    map50, map50_95 = evaluate_run("five")
    targets.check_at_least("  species mAP50", map50, 0.9)
    targets.check_at_least("  species mAP50-95", map50_95, 0.72)


def measure_open_set() -> None:
    """A name that `base` gives by itself counts as an added name too."""
    add_classes("half", species[::2], 5)
    detector, samples = yolo9000.load(work / "half"), list(boxed_birds.split("test"))
    names = [directory.name for directory in species[::2]]
    added = {detector.tree.index(name): name for name in names}
    correct, mistaken = [], []
    for sample, found in zip(samples, detector.detect_each(s.path for s in samples), strict=True):
        paths = map(detector.tree.get_root_path, found.class_ids)
        given = {added[node] for path in paths for node in path if node in added}
        if (name := boxed_birds.classes[sample.labels[0]]) in names:
            correct.append(name in given)
        else:
            mistaken.append(bool(given))
    targets.check_at_least("13 species added: their recall", np.mean(correct), 0.75)
    targets.check_at_most("  photos of others that get an added name", np.mean(mistaken), 0.15)


def measure_unlike_coco() -> None:
    """White blood cells, which are not even photographed objects, and packages on shelves."""
    add_classes("cells", sorted((data / "smears" / "subtypes").iterdir()), 20)
    targets.check_at_least("  mAP50", evaluate_run("cells", data / "smears" / "test")[0], 0.783)
    add_classes("groceries", sorted((photos / "groceries" / "folders").iterdir()))
    map50 = evaluate_run("groceries", photos / "groceries" / "boxed")[0]
    targets.check_at_least("  mAP50", map50, 0.45)


def measure_many_classes() -> None:
    directories = sorted((photos / "imagenet" / "one").iterdir())
    few, many = add_classes("hundred", directories[::10]), add_classes("thousand", directories)
    print(f"100 and 1,000 classes: {few:.0f} and {many:.0f} s")
    targets.check_at_most("  their ratio", many / few, 10)


parts = {
    name.removeprefix("measure_"): part
    for name, part in globals().items()
    if name.startswith("measure_")
}
for part in sys.argv[1:] or parts:
    parts[part]()
targets.exit()
