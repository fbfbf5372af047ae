"""Sorting camera-trap photos: `python benchmarks/traps.py [base] [added] [scaling] [card]`.

`base` and `added` score the summary of photos/traps/test, before and after adding the classes of
photos/traps/train. `scaling` times `base` on 40 and 400 photos. `card` times a small model on
10,000 and 100,000 small photos, where the rest of the command dominates. About 25 minutes in all.
"""

import csv
import io
import shutil
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from common import Targets, get_data_directory, make_work_directory, run_python, train

TRAPS = get_data_directory() / "photos" / "traps"
SMALL_MODEL = get_data_directory() / "weights" / "yolo-fastest-1.1.weights"
TIME_FORMAT, PHOTOS_PER_CAMERA = "%Y:%m:%d %H:%M:%S", 5000
targets, work_directory = Targets(), make_work_directory("traps")


def summarize(model: object, source: Path, *options: str) -> tuple[list[dict], dict]:
    """The rows of the summary, and the command's cost."""
    path = work_directory / "summary.csv"
    cost = run_python("-m", "yolo9000", "detect", model, source, "--summary", path, *options)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file)), cost


def label_test_photos(model: object) -> tuple[np.ndarray, np.ndarray]:
    """The ground truth and the labels. The photos are in a directory for each site."""
    ground_truth = {}
    for path in TRAPS.glob("test/*/*.jpg"):
        (site := work_directory / "test" / path.name.split("_")[0]).mkdir(
            parents=True, exist_ok=True
        )
        ground_truth[shutil.copy(path, site)] = path.parent.name
    rows, _ = summarize(model, work_directory / "test")
    labels = np.array([row["label"] for row in rows])
    print(f"{model}: {np.mean(labels == 'uncertain'):.1%} of {len(rows)} photos are uncertain")
    return np.array([ground_truth[row["image"]] for row in rows]), labels


def measure_base() -> None:
    ground_truth, labels = label_test_photos("base")
    is_empty = ground_truth == "empty"
    targets.check_at_least("photos with animals kept", np.mean(labels[~is_empty] != "empty"), 0.95)
    targets.check_at_least("empty photos set aside", np.mean(labels[is_empty] == "empty"), 0.7)


def measure_added() -> None:
    train(run := work_directory / "added", "--classify", TRAPS / "train", "--weights", "base")
    ground_truth, labels = label_test_photos(run)
    for name in np.unique(ground_truth):
        predictions, counts = np.unique(labels[ground_truth == name], return_counts=True)
        print(f"{name}: {dict(zip(predictions.tolist(), counts.tolist(), strict=True))}")
    targets.check_at_least("photos with the correct label", np.mean(labels == ground_truth), 0.7)


def write_card(photo_count: int, width: int) -> Path:
    """Copies of the training photos at this width, as bursts of three every ten minutes."""
    start, contents = datetime(2024, 1, 1), []
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{start:{TIME_FORMAT}}"
    for path in sorted(TRAPS.glob("train/*/*.jpg"), key=lambda path: path.name):
        (image := Image.open(path)).thumbnail((width, width))
        image.save(content := io.BytesIO(), "JPEG", exif=exif)
        contents.append(content.getvalue())
    card = work_directory / f"card-{photo_count}"
    for index in range(photo_count):
        (camera := card / f"camera{index // PHOTOS_PER_CAMERA}").mkdir(parents=True, exist_ok=True)
        times = (f"{start + timedelta(minutes=m):{TIME_FORMAT}}" for m in (0, index // 3 * 10))
        content = contents[index % len(contents)].replace(*map(str.encode, times))
        (camera / f"IMG_{index:06}.JPG").write_bytes(content)
    return card


def compare_costs(model: object, photo_count: int, width: int, *options: str) -> None:
    costs = []
    for count in (2, photo_count, 10 * photo_count):  # the first fills the caches
        costs.append(cost := summarize(model, card := write_card(count, width), *options)[1])
        print(f"{count} photos: {cost['wall']:.1f} s, {cost['peak_gb']:.2f} GB", flush=True)
        shutil.rmtree(card)
    ratio = costs[2]["wall"] / costs[1]["wall"]
    targets.check_at_most(f"time for ten times {photo_count} photos", ratio, 12)


PARTS = {
    "base": measure_base,
    "added": measure_added,
    "scaling": lambda: compare_costs("base", 40, 544),
    "card": lambda: compare_costs(SMALL_MODEL, 10_000, 128, "--names", "coco", "--size", "96"),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
    targets.exit()
