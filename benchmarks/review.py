"""`audit` on planted errors, its scaling, and `select`: `review.py [PART ...]`. Half an hour."""

import csv
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import (
    SEEDS,
    Targets,
    get_data_directory,
    make_work_directory,
    run_python,
    train,
)
from yolo9000 import Dataset, load
from yolo9000.boxes import iou

MOVED_FRACTION, CHANGED_FRACTION, SELECTED_COUNT = 0.07, 0.05, 75
photos, work, targets = get_data_directory() / "photos", make_work_directory("review"), Targets()
birds = sorted((photos / "birds" / "species").glob("*/*"))


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def run_audit(directory: Path) -> tuple[list[dict[str, str]], float]:
    """The suspects, and the wall time."""
    out = directory.with_name(f"{directory.name}-audit")
    seconds = run_python("-m", "yolo9000", "audit", directory, "--out", out)["wall"]
    return read_rows(out / "audit.csv"), seconds


def copy_birds(name: str, paths: list[Path], labels: dict[Path, str] | None = None) -> Path:
    """Class directories of these photos. `labels` replaces the class of some."""
    for path in paths:
        directory = work / name / (labels or {}).get(path, path.parent.name)
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, directory / path.name)
    return work / name


def measure_folders() -> None:
    species, fractions = sorted({path.parent.name for path in birds}), []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        moved = {
            path: str(rng.choice([name for name in species if name != path.parent.name]))
            for path in rng.choice(birds, round(MOVED_FRACTION * len(birds)), replace=False)
        }
        rows, _ = run_audit(copy_birds(f"moved-{seed}", birds, moved))
        top = {Path(row["image"]).parts[-2:] for row in rows[: len(moved)]}
        fractions.append(np.mean([(label, path.name) in top for path, label in moved.items()]))
    print("Each draw:", np.round(fractions, 3))
    targets.check_at_least("moved photos among the top suspects", np.mean(fractions), 0.85)


def plant_box_errors(dataset: Dataset, seed: int) -> tuple[Dataset, dict[str, list]]:
    """The changed dataset, and the image name and box of each error by its issue."""
    rng, splits = np.random.default_rng(seed), {}
    total = sum(len(samples.boxes) for samples in dataset.splits.values())
    count, ranks = round(CHANGED_FRACTION * total), iter(rng.permutation(total))
    errors: dict[str, list] = {"missing box": [], "wrong class": []}
    for split, samples in dataset.splits.items():
        for sample in samples:
            group = np.array([next(ranks) // count for _ in sample.boxes])
            for index, planted in enumerate(errors.values()):
                planted += [(sample.path.name, box) for box in sample.boxes[group == index]]
            shifts = rng.integers(1, len(dataset.classes), len(group)) * (group == 1)
            labels, kept = (sample.labels + shifts) % len(dataset.classes), group != 0
            columns = {"boxes": sample.boxes, "labels": labels, "difficult": sample.difficult}
            changed = replace(sample, **{name: values[kept] for name, values in columns.items()})
            splits.setdefault(split, []).append(changed)
    return replace(dataset, splits=splits), errors


def compute_top_recall(rows: list[dict[str, str]], planted: list) -> float:
    """The fraction of the planted errors that are among as many top rows."""
    top = [
        (Path(row["image"]).name, np.array([row[key] for key in ("x0", "y0", "x1", "y1")], float))
        for row in rows[: len(planted)]
    ]
    return np.mean([any(n == name and iou(b, box) >= 0.5 for n, b in top) for name, box in planted])


def measure_boxes() -> None:
    fractions: dict[str, list[float]] = {}
    for seed in SEEDS:
        dataset, errors = plant_box_errors(Dataset.load(photos / "vehicles"), seed)
        dataset.save(work / f"vehicles-{seed}", "coco")
        rows, _ = run_audit(work / f"vehicles-{seed}")
        for issue, planted in errors.items():
            of_issue = [row for row in rows if row["issue"] == issue]
            fractions.setdefault(issue, []).append(compute_top_recall(of_issue, planted))
    for (issue, values), target in zip(fractions.items(), (0.6, 0.8), strict=True):
        print("Each draw:", np.round(values, 3))
        targets.check_at_least(f"{issue} among the top suspects", np.mean(values), target)


def measure_scaling() -> None:
    run_audit(copy_birds("warm-up", birds[:40]))  # builds and caches the model
    few, many = (run_audit(copy_birds(f"every-{step}", birds[::step]))[1] for step in (10, 1))
    print(f"{len(birds[::10])} photos take {few:.0f} s, and {len(birds)} take {many:.0f} s")
    targets.check_at_most("time on ten times the photos", many / few, 12)


def score_training_set(name: str, paths: list[Path]) -> float:
    """The mAP over all species. One that the model lacks has an AP of 0."""
    train(work / f"{name}-run", "--classify", copy_birds(name, paths), "--weights", "base")
    model, test_set = (
        load(work / f"{name}-run"),
        Dataset.load(photos / "birds" / "boxed-by-species"),
    )
    known = [species for species in test_set.classes if species in model.tree]
    score = (
        model.evaluate(test_set, "test", classes=known).map50 * len(known) / len(test_set.classes)
    )
    print(f"{name}: {len({path.parent for path in paths})} species, mAP {score:.3f}", flush=True)
    return score


def measure_selection() -> None:
    options = "--count", SELECTED_COUNT, "--out", work / "out", "--csv", work / "selected.csv"
    run_python("-m", "yolo9000", "select", "base", photos / "birds" / "species", *options)
    selected = [Path(row["image"]) for row in read_rows(work / "selected.csv")]
    score = score_training_set("selected", selected)
    draws = [np.random.default_rng(s).choice(birds, SELECTED_COUNT, replace=False) for s in SEEDS]
    baseline = np.mean([score_training_set(f"random-{n}", draw) for n, draw in enumerate(draws)])
    targets.check_at_least("mAP gained over random photos", score - baseline, 0.05)


PARTS = {
    "folders": measure_folders,
    "boxes": measure_boxes,
    "scaling": measure_scaling,
    "selection": measure_selection,
}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
targets.exit()
