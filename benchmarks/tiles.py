"""How the cost of `detect --tile` grows with an image's area, in CPU time.

`python benchmarks/tiles.py MODEL`; by default a small model with many low scores.
"""

import io
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

import yolo9000
from common import Targets, get_data_directory, make_work_directory
from yolo9000 import boxes
from yolo9000.cli import main

MODEL = sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1] / "tests/format1/model.keras"
SIDES = (1000, 3162)  # ten times the area


def measure_seconds(work, repeats: int = 2) -> float:
    def time_once() -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    return min(time_once() for _ in range(repeats))


def detect(image: Path, *options: str) -> None:
    arguments = ["detect", MODEL, image, "--tile", "--csv", work / "counts.csv", *options]
    with redirect_stdout(io.StringIO()):
        assert main(list(map(str, arguments))) == 0


work, targets = make_work_directory("tiles"), Targets()
yolo9000.load(MODEL)  # fills the graph cache
Image.new("RGB", (1000, 1000), "white").save(work / "blank.png")
blank = measure_seconds(partial(detect, work / "blank.png", "--score=0.99"))
print(f"A blank image of 1,000 px, with the hint: {blank:.2f} s")

smear = np.asarray(Image.open(min((get_data_directory() / "bccd").rglob("*.jpg"))))
costs = []
for side in SIDES:
    Image.fromarray(np.tile(smear, (7, 5, 1))[:side, :side]).save(image := work / f"{side}.bmp")
    costs.append(measure_seconds(partial(detect, image, "--score=0.001")))
    print(f"{side} px at --score 0.001: {costs[-1]:.2f} s")
targets.check_at_most("ten times the area, in times as long", costs[1] / costs[0], 12)

rng = np.random.default_rng(0)
for count in (1000, 3000, 10_000, 30_000):
    middles = rng.uniform(0, 5 * count**0.5, (count, 2))  # as dense as three anchors at stride 8
    corners = boxes.from_centres(middles, rng.uniform(10, 40, (count, 2)))
    suppress = partial(boxes.nms, corners, rng.random(count), np.zeros(count, int), 0.45)
    for form, least in {"all pairs": count + 1, "nearby boxes": 1}.items():
        with patch.object(boxes, "MIN_BOXES_FOR_GRID_NMS", least):
            print(f"NMS of {count} boxes among {form}: {1000 * measure_seconds(suppress):.0f} ms")
targets.exit()
