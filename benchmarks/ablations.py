"""The gain of defaults that are measured on the data: `ablations.py [PART ...]`.

Each part trains twice for the same number of steps, and compares validation mAP. About 20 minutes.
"""

import sys
from unittest.mock import patch

import numpy as np

import yolo9000
from common import format_maps, get_data_directory, make_work_directory
from yolo9000 import Dataset
from yolo9000.data import statistics
from yolo9000.data.images import read_image
from yolo9000.training import object_scale

work, smears = make_work_directory("ablations"), get_data_directory() / "smears"


def validate(name: str, on: object, data: object, **options: object) -> None:
    run = yolo9000.fit(data, out=work / name, quiet=True, **options)
    print(f"{name}: {format_maps(run.model.evaluate(on, 'val'))}", flush=True)


def measure_flips() -> None:
    validate("flips from the data", "bccd", "bccd", epochs=20)
    validate("horizontal flips only", "bccd", "bccd", epochs=20, flips="mirror")


def measure_handedness() -> None:
    """Drawn triangles whose class is the way that they point."""
    rng, images, boxes = np.random.default_rng(0), [], []
    triangle = abs(np.arange(24)[:, None] - 11.5) < np.arange(24) / 2
    for number in range(240):
        x, y = rng.integers(0, 40, 2)
        images.append(rng.integers(0, 80, (64, 64, 3), np.uint8))
        images[-1][y : y + 24, x : x + 24][triangle[:, :: 1 - number % 2 * 2]] = 255
        boxes.append([[x, y, x + 24, y + 24]])
    labels, splits = [[n % 2] for n in range(240)], ["train"] * 160 + ["val"] * 80
    data = Dataset.from_images(images, boxes, labels, classes=["left", "right"], splits=splits)
    options = {"model": "nano", "size": 64, "epochs": 15}
    validate("triangles, flips from the data", data, data, **options)
    validate("triangles, horizontal flips", data, data, flips="mirror", **options)


def measure_domain_shift() -> None:
    options = {"classify": smears / "subtypes", "tree": "blood", "epochs": 40}
    validate("with domain shift", smears / "val", "bccd", **options)
    with patch.object(statistics, "measure_domain_shifts", return_value=()):
        validate("without domain shift", smears / "val", "bccd", **options)


def close_up(sample, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The part of an image around a point, of half its sides, and the (4,) shift of its boxes."""
    width, height = side = np.array(sample.size) // 2
    x, y = np.clip(np.int32(centre) - side // 2, 0, sample.size - side)
    return read_image(sample.image)[y : y + height, x : x + width].copy(), np.array([x, y] * 2)


def measure_object_size() -> None:
    """The cells with image-level labels are twice as large in the input as the boxed ones."""
    subtypes, boxed = Dataset.load_image_labels(smears / "subtypes"), Dataset.load(smears / "val")
    samples = list(subtypes.split("train")[::2])
    labelled = Dataset.from_images(
        [close_up(sample, np.divide(sample.size, 2))[0] for sample in samples],
        labels=[subtypes.classes[sample.image_labels[0]] for sample in samples],
    )
    images, boxes, labels = [], [], []
    for sample in boxed.split("val"):
        image, shift = close_up(sample, sample.boxes[0].reshape(2, 2).mean(axis=0))
        images.append(image)
        boxes.append(np.clip(sample.boxes[:1] - shift, 0, image.shape[1::-1] * 2))
        labels.append(sample.labels[:1].tolist())
    splits = ["val"] * len(images)
    val = Dataset.from_images(images, boxes, labels, classes=boxed.classes, splits=splits)
    options = {"classify": labelled, "tree": "blood", "epochs": 20}
    validate("with size measuring", val, smears / "boxes", **options)
    with patch.object(object_scale, "MEASUREMENT_FRACTIONS", ()):
        validate("without size measuring", val, smears / "boxes", **options)


parts = {
    part.__name__.removeprefix("measure_"): part
    for part in (measure_flips, measure_handedness, measure_domain_shift, measure_object_size)
}
for part in sys.argv[1:] or parts:
    parts[part]()
