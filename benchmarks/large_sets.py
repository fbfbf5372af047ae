"""Reading and scoring generated labels of real size, and a tenth of it. About 8 minutes.

The files go to the directory given as an argument, where they are kept for the next run. They take
2 GB, and 2 million links to a few small images.
"""

import contextlib
import io
import json
import os
import sys
import time
from multiprocessing import Process
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import yolo9000
from common import Targets, make_work_directory, run_python

READY_TO_TRAIN = """
import sys
from yolo9000.training.plan import make_batches, make_plan
from yolo9000.training.run_directory import build_run_record
from yolo9000.training.settings import Settings
from yolo9000.training.datasets import read_training_data
settings = Settings.from_options(data=sys.argv[1])
build_run_record(settings, data := read_training_data(settings.sources), "torch", 1)
make_batches(make_plan(settings, data))[0]
"""
LINKS_PER_FILE = 60_000
rng = np.random.default_rng(0)


def link_images(directory: Path, names: list[str]) -> None:
    directory.mkdir(parents=True)
    for number, name in enumerate(names):
        if number % LINKS_PER_FILE == 0:
            pixels = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
            pixels.resize((640, 480)).save(original := f"{directory}/{name}")
        else:
            os.link(original, f"{directory}/{name}")


def sample_skewed_classes(classes: int, count: int) -> np.ndarray:
    return (rng.random(count) ** 3 * classes).astype(int)


def sample_rectangles(count: int) -> np.ndarray:
    return np.hstack([rng.uniform(0, 280, (count, 2)), rng.uniform(8, 200, (count, 2))]).round(2)


def write_open_images(directory: Path, boxes: int, images: int) -> None:
    ids = pl.Series([f"{number:016x}" for number in np.sort(rng.integers(2**62, size=images))])
    link_images(directory / "train", [f"{image_id}.jpg" for image_id in ids])
    labels = pl.Series([f"/m/0{number:x}" for number in range(600)])
    (directory / "class-descriptions.csv").write_text(
        "".join(f"{x},class {x[3:]}\n" for x in labels)
    )
    near, size = rng.uniform(0, 0.5, (2, boxes)), rng.uniform(0.02, 0.5, (2, boxes))
    image_indices = np.sort(np.append(np.arange(images), rng.integers(images, size=boxes - images)))
    columns = {"ImageID": ids.gather(image_indices), "Source": "xclick"}
    columns |= {"LabelName": labels.gather(sample_skewed_classes(600, boxes)), "Confidence": 1}
    columns |= {
        "XMin": near[0],
        "XMax": near[0] + size[0],
        "YMin": near[1],
        "YMax": near[1] + size[1],
    }
    for flag in ("Occluded", "Truncated", "GroupOf", "Depiction", "Inside"):
        columns[f"Is{flag}"] = (rng.random(boxes) < 0.05).astype(np.int8)
    pl.DataFrame(columns).write_csv(directory / "train-annotations-bbox.csv", float_precision=6)


def build_coco_content(boxes: int, images: int) -> dict:
    outline = [rng.uniform(0, 480, 56).round(2).tolist()]  # as long as COCO's, on average
    rows = zip(
        rng.integers(images, size=boxes).tolist(),
        sample_skewed_classes(80, boxes).tolist(),
        sample_rectangles(boxes).tolist(),
        strict=True,
    )
    return {
        "info": {},
        "images": [
            {"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480}
            for n in range(images)
        ],
        "categories": [{"id": n + 1, "name": f"class {n}"} for n in range(80)],
        "annotations": [
            {"segmentation": outline, "area": box[2] * box[3], "iscrowd": int(n % 100 == 0)}
            | {"image_id": image, "bbox": box, "category_id": label + 1, "id": n + 1}
            for n, (image, label, box) in enumerate(rows)
        ],
    }


def write_coco(directory: Path, boxes: int, images: int) -> None:
    link_images(directory / "train2017", [f"{n:012}.jpg" for n in range(images)])
    (directory / "instances_train2017.json").write_text(
        json.dumps(build_coco_content(boxes, images))
    )


def time_scoring(directory: Path, images: int) -> tuple[float, float, float]:
    """The seconds of yolo9000 and of pycocotools, and their metrics' largest difference."""
    content = build_coco_content(images * 7, images)
    annotations = content["annotations"]
    results = []
    for number, box in enumerate(sample_rectangles(images * 100)):
        result = {"image_id": number % images, "category_id": int(rng.integers(80)) + 1}
        if number < 4 * len(annotations):
            ground_truth = annotations[number % len(annotations)]
            result = {key: ground_truth[key] for key in result}
            box = np.abs(ground_truth["bbox"] + rng.normal(0, 6, 4)).round(2)
        results.append(result | {"bbox": box.tolist(), "score": round(rng.random(), 4)})
    directory.mkdir(exist_ok=True)
    (ground_truth := directory / "val.json").write_text(json.dumps(content))
    (detections_path := directory / "found.json").write_text(json.dumps(results))
    started = time.perf_counter()
    evaluation = yolo9000.score_detections(
        detections_path, ground_truth, protocol="coco"
    ).to_json()["coco"]
    middle = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(ground_truth)
        peer = COCOeval(coco, coco.loadRes(str(detections_path)), "bbox")
        peer.evaluate()
        peer.accumulate()
        peer.summarize()
    return (
        middle - started,
        time.perf_counter() - middle,
        abs(peer.stats - [*evaluation.values()]).max(),
    )


work, targets = Path(sys.argv[1]) if sys.argv[1:] else make_work_directory("large"), Targets()
for name, write, boxes, images, seconds in (
    ("Open Images", write_open_images, 12_000_000, 1_700_000, 30),
    ("COCO", write_coco, 860_000, 118_000, 10),
):
    costs = []
    for part in (10, 1):
        if not (directory := work / f"{name}-{part}").exists():
            # In a process of its own: a child's peak memory starts at its parent's.
            writer = Process(target=write, args=(directory, boxes // part, images // part))
            writer.start()
            writer.join()
        costs.append(cost := run_python("-c", READY_TO_TRAIN, directory))
        print(f"{name}, 1/{part}: {cost['wall']:.1f} s, {cost['peak_gb']:.2f} GB")
    targets.check_at_most(f"{name} ready to train on, seconds", cost["wall"], seconds)
    targets.check_at_most(f"{name} peak GB", cost["peak_gb"], 2)
    for key in ("wall", "peak_gb"):
        targets.check_at_most(f"{name} {key}, whole over a tenth", cost[key] / costs[0][key], 10)

small, large = (time_scoring(work / "scoring", images) for images in (500, 5000))
print(f"scoring: {small[0]:.2f} s for a tenth, {large[0]:.2f} s; pycocotools {large[1]:.1f} s")
targets.check_at_least("scoring, times quicker than pycocotools", large[1] / large[0], 5)
targets.check_at_most("largest difference from it, in 1e-6", large[2] * 1e6, 1)
targets.check_at_most("scoring, whole over a tenth", large[0] / small[0], 12)
targets.exit()
