"""Pretrained Darknet weights against the same minutes from scratch: `fine_tuning.py [MINUTES]`."""

import sys
from dataclasses import replace

import numpy as np

import yolo9000
from common import Targets, format_maps, get_data_directory, make_work_directory

minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 1
data, work, targets = get_data_directory(), make_work_directory("fine-tuning"), Targets()
voc = yolo9000.Dataset.load(data / "voc100" / "gts" / "pascalvoc_format")
photos = voc.split("train")
is_test = np.arange(len(photos)) % 3 == 0
voc = replace(voc, splits={"train": photos[~is_test], "test": photos[is_test]})

for dataset, model, options in [
    (voc, "yolo-fastest-1.1", {"names": "coco"}),
    (yolo9000.Dataset.load("bccd"), "tiny-yolov2-trial3", {}),
]:
    weights, scores = data / "weights" / f"{model}.weights", {}
    starts = {
        "pretrained": {"weights": weights, **options},
        "scratch": {"model": weights.with_suffix(".cfg")},
    }
    if not options:
        starts["last layer only"] = {"weights": weights, "layers": "last"}
    for name, start in starts.items():
        run = yolo9000.fit(
            dataset, minutes=minutes, out=work / f"{model} {name}", quiet=True, **start
        )
        test = run.model.evaluate(dataset, "test")
        scores[name] = test.map50
        print(
            f"{model}, {name}: test {format_maps(test)} after {run.metrics['steps']} steps",
            flush=True,
        )
    targets.check_at_least(
        f"mAP50 gained on {dataset.name}", scores["pretrained"] - scores["scratch"], 0.05
    )
targets.exit()
