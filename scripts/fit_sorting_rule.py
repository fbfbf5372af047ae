"""Fit when a burst is empty: `python scripts/fit_sorting_rule.py`. About a minute.

It prints the defaults of three fields of `SortingRule`, from `base` on photos/traps/train. Many
values have the lowest cost there, so it takes their middle, which leaves a margin on both sides.
"""

import os
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import yolo9000
from yolo9000.data.head_configs import SortingRule
from yolo9000.inference.sorting.labelling import PhotoLabeller, is_uncertain
from yolo9000.inference.sorting.photos import EMPTY, UNCERTAIN
from yolo9000.inference.sorting.thumbnails import measure_motion
from yolo9000.presets import BASE

PHOTOS = Path(os.environ["YOLO9000_DATA"], "photos", "traps", "train")
# Higher scores or factors lose resting animals, of which these sites have too few to show it.
GRID = {
    "empty_score": np.geomspace(0.01, 0.02, 3),
    "empty_motion": np.geomspace(1.6, 4, 17),
    "still_factor": np.geomspace(1, 5, 9),
}
LOST_ANIMAL_COST = 6  # of a lost animal over a kept empty photo, as 30% is to 5% in the targets


class Burst(NamedTuple):
    """`score` is infinite if the burst gets a class."""

    score: float
    motion: float
    photo_count: int
    is_empty: bool


def measure_bursts() -> list[Burst]:
    detector = yolo9000.load(BASE)
    with PhotoLabeller(detector, use_directories=False) as labeller:
        labeller.rule = SortingRule(empty_score=-1)  # so that a burst with no class is uncertain
        for result in detector.stream(PHOTOS, weak_score=GRID["empty_score"][0]):
            labeller.add(result)
        motions = [
            measure_motion([photo.thumbnail for photo in photos])
            for _, photos in labeller.iterate_bursts()
        ]
        labeller.label_photos()
        return [
            Burst(
                first.confidence if first.label == UNCERTAIN else np.inf,
                motion,
                1 + len(others),
                Path(first.image).parent.name == EMPTY,
            )
            for (_, (first, *others)), motion in zip(
                labeller.iterate_bursts(), motions, strict=True
            )
        ]


def measure_rule(bursts: list[Burst], rule: SortingRule) -> tuple[float, float]:
    """The fraction of the photos with animals that is kept, and of the others that is set aside."""
    counts, is_empty = (np.array(column) for column in list(zip(*bursts, strict=True))[2:])
    is_kept = np.array(
        [is_uncertain(x.score, partial(float, x.motion), x.photo_count, rule) for x in bursts]
    )
    return np.average(is_kept, weights=counts * ~is_empty), np.average(
        ~is_kept, weights=counts * is_empty
    )


def create_rule(values: np.ndarray) -> SortingRule:
    return SortingRule(**dict(zip(GRID, (float(f"{x:.2g}") for x in values), strict=True)))


def main() -> None:
    bursts, candidates = measure_bursts(), np.array(list(product(*GRID.values())))
    kept, set_aside = np.transpose([measure_rule(bursts, create_rule(x)) for x in candidates])
    costs = LOST_ANIMAL_COST * (1 - kept) + (1 - set_aside)
    rule = create_rule(np.exp(np.log(candidates[np.isclose(costs, costs.min())]).mean(axis=0)))
    print({name: getattr(rule, name) for name in GRID})
    print("{:.1%} kept, {:.1%} set aside".format(*measure_rule(bursts, rule)))


if __name__ == "__main__":
    main()
