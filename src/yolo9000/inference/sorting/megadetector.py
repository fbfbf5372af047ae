"""MegaDetector's batch output format, version 1.6: <https://lila.science/megadetector-output-format>."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from yolo9000.data.spec import DEFAULT_SCORE
from yolo9000.files import open_for_writing
from yolo9000.inference.result_names import ResultNames
from yolo9000.inference.sorting.categories import CATEGORIES, find_category
from yolo9000.inference.sorting.photos import Box, Photo
from yolo9000.output_paths import OutputFileType

MEGADETECTOR = OutputFileType(
    "result of `detect --megadetector`",
    rb'\{"info": \{"format_version": "[\d.]+", "detector": "yolo9000"',
)


def write_megadetector_file(
    path: Path, photos: Iterable[Photo], names: ResultNames, empty_score: float
) -> None:
    """The categories follow the images, as only those that occur are declared."""
    categories = {label: str(number) for number, label in enumerate(CATEGORIES, start=1)}
    classes: dict[tuple[str, ...], str] = {}

    def convert_box(box: Box) -> dict[str, Any]:
        x0, y0, x1, y1 = (round(corner, 4) for corner in box.xyxy.tolist())
        category = find_category(box.top_label)
        detection = {
            "category": categories.setdefault(category, str(len(categories) + 1)),
            "conf": round(box.score, 3),
            "bbox": [x0, y0, round(x1 - x0, 4), round(y1 - y0, 4)],
        }
        if box.is_confident:
            class_id = classes.setdefault(tuple(label for label, _ in box.path), str(len(classes)))
            detection["classifications"] = [[class_id, round(box.path[-1][1] / box.path[0][1], 3)]]
        return detection

    thresholds = {
        "typical_detection_threshold": DEFAULT_SCORE,
        "conservative_detection_threshold": empty_score,
    }
    info = {"format_version": "1.6", "detector": "yolo9000", "detector_metadata": thresholds}
    with open_for_writing(path) as file:
        file.write(f'{{"info": {json.dumps(info)},\n"images": [')
        for index, photo in enumerate(photos):
            entry: dict[str, Any] = {"file": names.get_relative_path(Path(photo.image))}
            if photo.error:
                entry |= {"failure": photo.error, "detections": None}
            else:
                entry["detections"] = list(map(convert_box, photo.boxes))
            file.write(f"{',' * bool(index)}\n{json.dumps(entry)}")
        tables = {
            "detection_categories": {number: label for label, number in categories.items()},
            "classification_categories": {n: lineage[-1] for lineage, n in classes.items()},
            "classification_category_descriptions": {n: ";".join(x) for x, n in classes.items()},
        }
        file.write(f"\n],{json.dumps(tables, indent=1)[1:]}\n")
