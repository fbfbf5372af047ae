"""Subtypes from image-level labels alone: `joint.py [PART ...]`. About 20 minutes.

`same_laboratory` takes the boxes of smears/boxes, and `other_laboratory` those of BCCD. Runs are
limited by steps, so their results do not depend on the processor. The worst seed counts.
"""

import sys

from common import (
    SEEDS,
    Targets,
    evaluate,
    format_maps,
    get_data_directory,
    make_work_directory,
    train,
)

work, smears, targets = make_work_directory("joint"), get_data_directory() / "smears", Targets()


def train_jointly(name: str, boxes: object, epochs: int, seed: int) -> tuple[float, float]:
    """The subtypes' test mAP50, and the coarse classes' validation mAP50."""
    options = "--data", boxes, "--classify", smears / "subtypes", "--tree", "blood"
    metrics = train(run := work / f"{name}-{seed}", *options, "--epochs", epochs, "--seed", seed)
    test = evaluate(run, smears / "test", "test")
    print(
        f"{name}, seed {seed}, {metrics['steps']} steps: subtypes {format_maps(test)}; "
        f"label accuracy {metrics['label_accuracy']:.3f}; coarse {format_maps(metrics)}",
        flush=True,
    )
    return test["map50"], metrics["map50"]


def measure_same_laboratory() -> None:
    subtype_maps, losses = [], []
    for seed in SEEDS:
        subtype_map, coarse_map = train_jointly("same", smears / "boxes", 14, seed)
        options = "--data", smears / "boxes", "--tree", "blood", "--epochs", 21, "--seed", seed
        box_only = train(work / f"boxes-{seed}", *options)
        print(f"  boxes alone, {box_only['steps']} steps: {format_maps(box_only)}", flush=True)
        subtype_maps.append(subtype_map)
        losses.append(box_only["map50"] - coarse_map)
    targets.check_at_least("subtype mAP50 within 700 steps", min(subtype_maps), 0.97)
    targets.check_at_most("coarse mAP50 lost to joint training", max(losses), 0.02)


def measure_other_laboratory() -> None:
    worst = min(train_jointly("other", "bccd", 24, seed)[0] for seed in SEEDS)
    targets.check_at_least("subtype mAP50 within 1,000 steps", worst, 0.95)


PARTS = {"same_laboratory": measure_same_laboratory, "other_laboratory": measure_other_laboratory}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
targets.exit()
