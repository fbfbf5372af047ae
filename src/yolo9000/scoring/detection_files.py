"""Evaluating detections that were saved as JSON, by `detect --json` or as COCO results."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from yolo9000.data.dataset import Dataset
from yolo9000.data.formats.coco import Id
from yolo9000.data.formats.image_finder import ImageIndex, ImageNames, choose_images
from yolo9000.data.formats.layout import read_json
from yolo9000.data.sample import Samples
from yolo9000.errors import InputError, check_fractions, format_list
from yolo9000.files import PathLike
from yolo9000.scoring.evaluator import Evaluator
from yolo9000.scoring.protocols import DetectionTable
from yolo9000.scoring.results import Evaluation
from yolo9000.wordtree import WordTree

Box = tuple[float, float, float, float]
_HINT = "Give what `detect --json` writes, or COCO results: image_id, category_id, bbox, score."


class _Detection(msgspec.Struct, gc=False):
    """`detect --json` writes `image`, `label` and `box`. COCO results have the last three."""

    score: float
    image: str | None = None
    label: str | None = None
    box: Box | None = None
    image_id: Id | None = None
    category_id: int | None = None
    bbox: Box | None = None


class _CocoFile(msgspec.Struct):
    """Results with their own images and categories, whose ids may not be the dataset's."""

    annotations: list[_Detection]
    images: list[dict[str, Any]] = []
    categories: list[dict[str, Any]] = []


def score_detections(
    detections: PathLike,
    data: PathLike | Dataset,
    split: str | None = None,
    *,
    protocol: str = "voc",
    score: float | None = None,
    classes: Sequence[str] = (),
) -> Evaluation:
    """Evaluate a JSON file of detections. A COCO dataset needs no image files for this.

    The other arguments are those of `Detector.evaluate`, except that the confidence threshold
    `score` defaults to the one with the highest F1.
    """
    check_fractions(score=score)
    path = Path(detections).expanduser()
    whole = Dataset.load(data, repair=protocol != "coco", need_images=False)
    dataset = whole.select(classes, prune=False)
    split = split or dataset.get_default_evaluation_split()
    names = {
        *whole.get_known_classes(),
        *(whole.class_graph.ancestors if whole.class_graph else ()),
    }
    tree = WordTree.flat(sorted(names))
    evaluator = Evaluator.from_dataset(dataset, split, tree, None, protocol)
    table = _read_detections(path, whole, evaluator.samples, tree)
    table = table[np.isin(table.labels, evaluator.nodes) & (table.image_indices >= 0)]
    return replace(evaluator.evaluate(table, tree_threshold=0), score=score)


def _read_detections(
    path: Path, dataset: Dataset, samples: Samples, tree: WordTree
) -> DetectionTable:
    """The file's detections, with -1 for an image or a label that is not in the split."""
    content = read_json(path, list[_Detection] | _CocoFile, _HINT)
    file = content if isinstance(content, _CocoFile) else _CocoFile(content)
    rows, is_native = file.annotations, all(annotation.box for annotation in file.annotations)
    if not is_native and not all(row.bbox for row in rows):
        raise InputError(f"{path} has detections without a box. {_HINT}")
    numbers = list(chain.from_iterable(row.box or row.bbox or () for row in rows))
    corners = np.array(numbers, float).reshape(-1, 4)
    if not is_native:
        corners[:, 2:] += corners[:, :2]
    images = [row.image if is_native else row.image_id for row in rows]
    labels = [row.label if is_native else row.category_id for row in rows]

    image_indices = _find_image_indices(set(images), file, is_native, path, dataset, samples)
    names = {category.get("id"): category.get("name") for category in file.categories}
    names = names or {number: name for name, number in dataset.class_ids.items()}
    named = {label: str(names.get(label, label)) for label in set(labels)}
    nodes = dict(zip(named, tree.find_all(list(named.values())), strict=True))
    for kind, known in (
        ("images", [k for k, v in image_indices.items() if v >= 0]),
        ("labels", [k for k, v in nodes.items() if v is not None]),
    ):
        if rows and not known:
            seen = format_list(sorted(map(str, image_indices if kind == "images" else nodes)), 5)
            raise InputError(
                f"None of the {kind} in {path} ({seen}) is in this split. Check --data and --split."
            )
    return DetectionTable(
        np.array([image_indices[image] for image in images], np.int32),
        corners,
        np.array([-1 if (node := nodes[label]) is None else node for label in labels], np.int32),
        np.array([row.score for row in rows], float),
    )


def _find_image_indices(
    images: set[Any], file: _CocoFile, by_name: bool, path: Path, dataset: Dataset, samples: Samples
) -> dict[Any, int]:
    """The row in `samples` of each image that the detections give by name or id, or -1."""
    by_id = {str(key): row for row, key in enumerate(samples.images.ids) if key is not None}
    files = {image.get("id"): str(image.get("file_name")) for image in file.images}
    if by_id and not (by_name or files):
        return {image: by_id.get(str(image), -1) for image in images}
    # Search all splits, or the detections of train/1.jpg would be evaluated on val/1.jpg.
    index = ImageIndex(
        {image_path for split in dataset.splits.values() for image_path in split.images.paths}
    )
    rows = {image_path: row for row, image_path in enumerate(samples.images.paths)}
    keys = sorted(images, key=str)
    mentions = ImageNames(
        path, Path(), [files.get(image, str(image)) for image in keys], copied=True
    )
    (candidates,) = index.find_candidates([mentions])
    matches = choose_images(
        mentions,
        ([image_path for image_path in fitting if image_path in rows] for fitting in candidates),
    )
    return {key: rows.get(image, -1) for key, image in zip(keys, matches, strict=True)}
