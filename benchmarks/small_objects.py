"""Fine-tuning on small objects: `small_objects.py [RUN ...]`. Five minutes for each run.

Each image of the set is a grid of reduced photos from one split of `photos/vehicles`. The runs are
compared on the validation split; only the default one is scored on the test split.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from common import (
    evaluate,
    format_maps,
    get_data_directory,
    make_work_directory,
    train,
)
from yolo9000 import Dataset
from yolo9000.data.sample import Sample

GRID_SIDE, TILE_SIZE = 4, (128, 96)
IMAGE_COUNTS = {"train": 400, "val": 40, "test": 120}
MIN_BOX_SIDE = 4  # pixels; a smaller box is marked as difficult
RUNS = {
    "default": (),
    "mobilenet": ("--model", "mobilenet"),
    "smaller": ("--model", "dinov2", "--size", "544x384"),  # within the usual time budget
}


def tile_samples(samples: list[Sample], path: Path) -> Sample:
    """Write a grid of these photos, and return it with their boxes."""
    image, boxes = Image.new("RGB", tuple(GRID_SIDE * side for side in TILE_SIZE)), []
    for sample, cell in zip(samples, itertools.product(range(GRID_SIDE), repeat=2), strict=True):
        corner = np.multiply(cell, TILE_SIZE)
        image.paste(Image.open(sample.path).resize(TILE_SIZE), tuple(corner))
        boxes.append(sample.boxes / (sample.size * 2) * (TILE_SIZE * 2) + np.tile(corner, 2))
    image.save(path, quality=95)
    boxes, labels = np.vstack(boxes), np.concatenate([sample.labels for sample in samples])
    is_difficult = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) < MIN_BOX_SIDE
    return Sample(path, image.size, boxes, labels, is_difficult)


def write_small_object_set(directory: Path) -> Path:
    source = Dataset.load(get_data_directory() / "photos" / "vehicles")
    rng, splits = np.random.default_rng(0), {}
    for split, count in IMAGE_COUNTS.items():
        samples = source.split(split).load_readable_samples()
        draws = (rng.choice(len(samples), GRID_SIDE**2, replace=False) for _ in range(count))
        splits[split] = [
            tile_samples([samples[row] for row in rows], directory / f"{split}{index}.jpg")
            for index, rows in enumerate(draws)
        ]
    Dataset("small", source.classes, splits).save(directory / "small", "voc")
    return directory / "small"


if __name__ == "__main__":
    data = write_small_object_set(work := make_work_directory("small-objects"))
    for name in sys.argv[1:] or RUNS:
        run = train(work / name, "--data", data, *RUNS[name])
        scores = format_maps(evaluate(work / name, data, "val"))
        print(f"{name}: {run['model']} at {run['input_size']}, {run['steps']} steps, val {scores}")
        if name == "default":
            print("  test", format_maps(evaluate(work / name, data, "test")), flush=True)
