"""`base` at other input sizes and in int8: `python benchmarks/detr_profile.py`. About six minutes.

It scores the validation split of `photos/coco`, whose photos have at most 352 px.
"""

from dataclasses import replace
from functools import partial
from statistics import median
from timeit import timeit
from unittest.mock import patch

import yolo9000
from common import format_maps, get_data_directory, make_work_directory
from yolo9000.cli.runtime import prepare_backend

SIDES = (320, 448, 544)


def print_profile(name: str, detector: yolo9000.Detector, dataset: yolo9000.Dataset) -> None:
    scores, paths = detector.evaluate(dataset, "val"), dataset.split("val").images.paths[:30]
    seconds = [timeit(partial(detector.detect, path), number=1) for path in paths]
    milliseconds = 1000 * median(seconds)
    print(f"{name}: {format_maps(scores)}, {milliseconds:.0f} ms", flush=True)


if __name__ == "__main__":
    prepare_backend()
    coco = yolo9000.Dataset.load(get_data_directory() / "photos" / "coco")
    for side in SIDES:
        print_profile(f"{side} px", yolo9000.load("base", size=side), coco)
    path = make_work_directory("detr") / "int8.onnx"
    calibration = replace(coco, splits=coco.splits | {"train": coco.split("train")[::100]})
    with patch("yolo9000.export.quantization.LAYER_RANGES", ((0, 1.0),)):  # all layers
        yolo9000.load("base").export(path, int8=calibration)
    print_profile("int8", yolo9000.load(path), coco)
