"""`select`: the unlabelled images that are most worth labelling."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from yolo9000.data.dataset import Dataset
from yolo9000.data.images import as_series, read_image_size
from yolo9000.data.spec import DEFAULT_SCORE, ModelSpec
from yolo9000.errors import InputError, check_counts, format_list, warn_input
from yolo9000.files import PathLike
from yolo9000.inference.classifier import Classifier
from yolo9000.inference.detections import Detections
from yolo9000.inference.detector import Detector
from yolo9000.inference.sources import list_media_files
from yolo9000.review import features
from yolo9000.review.label_errors import compute_similarities

Strategy = Literal["typical", "uncertain"]
WEAK_SCORE = 0.1
MIN_WEIGHT = 0.02  # of an image in which the model sees nothing, or about which it has no doubt
COPY_SIMILARITY = 0.995
POOL_SIZE, PICKS_PER_POOL = 4000, 400  # these limit the memory and the time of each pick


@dataclass(frozen=True, eq=False)
class SelectedImage:
    """An image to label.

    Attributes:
        image: Its file.
        label: The label of its most confident box, or a classifier's; None if it has no box.
        confidence: The model's confidence in that label, or 0.
        uncertainty: From 0 to 1, the probability that the model's best guess is wrong.
        detections: Its predicted boxes; None for a classifier.
    """

    image: str
    label: str | None
    confidence: float
    uncertainty: float
    detections: Detections | None = field(default=None, repr=False)


def select(
    model: Detector | Classifier,
    sources: PathLike | Sequence[PathLike],
    count: int,
    *,
    labelled: PathLike | Dataset | Sequence[PathLike | Dataset] = (),
    strategy: Strategy | None = None,
    **options: Any,
) -> list[SelectedImage]:
    """The `count` images that are most worth labelling, best first.

    Args:
        sources: Image files, directories or patterns.
        labelled: The datasets that are labelled already. Their images, and copies of those, are
            never selected, and images unlike them are preferred.
        strategy: "typical" selects varied images that each stand for many. "uncertain" selects
            varied images among those that the model is unsure of. By default it is "typical" for
            `base` without added classes and for Darknet's models.
        options: The fields of `DetectOptions`.
    """
    check_counts(count=count)
    if strategy not in (None, *get_args(Strategy)):
        raise InputError(
            f"strategy is {strategy!r}. Give one of {format_list(get_args(Strategy))}."
        )
    if options and isinstance(model, Classifier):
        raise InputError(f"A classifier takes no {format_list(options)}. Leave that out.")
    files = (p for s in as_series(sources) for p in list_media_files(os.fspath(s), videos=False))
    paths = list({os.path.realpath(path): path for path in files}.values())
    datasets = map(
        Dataset.load_any, [labelled] if isinstance(labelled, Dataset) else as_series(labelled)
    )
    labelled_paths = [p for d in datasets for part in d.splits.values() for p in part.images.paths]

    extractor = features.load_feature_extractor()
    described = list(_describe_images(model, paths, extractor, options))
    if not described:
        raise InputError("There is no readable image to select from. Give a directory of images.")
    images, object_scores, vectors = zip(*described, strict=True)
    known = [vector for *_, vector in _describe_images(model, labelled_paths, extractor, options)]
    if (strategy or choose_strategy(model.spec)) == "typical":
        weights = np.minimum(np.array(object_scores) / DEFAULT_SCORE, 1)
    else:
        weights = np.array([image.uncertainty for image in images])
    rows = select_covering_rows(
        np.stack([*vectors, *known]), np.maximum(weights, MIN_WEIGHT), count
    )
    if not rows:
        raise InputError("All of these images are labelled already. Give other images.")
    if len(rows) < count:
        warn_input(f"count is {count}, but there are only {len(rows)} unlabelled images.")
    return [images[row] for row in rows]


def choose_strategy(spec: ModelSpec) -> Strategy:
    """A model's doubts are informative only once it has been trained on the user's classes."""
    is_base = spec.is_ready_made and not (spec.means and len(spec.means.classes))
    return "typical" if is_base or spec.darknet else "uncertain"


def _describe_images(
    model: Detector | Classifier,
    paths: list[str],
    extractor: features.FeatureExtractor,
    options: dict[str, Any],
) -> Iterator[tuple[SelectedImage, float, np.ndarray]]:
    """Each readable image's prediction, its highest object score, and its unit vector."""
    for index, pixels in features.read_images(paths, "Selecting"):
        if isinstance(model, Classifier):
            (best,) = model.classify(paths[index], top=1)
            image = SelectedImage(paths[index], best.label, best.score, 1 - best.score)
            boxes, scores, object_score = np.empty((0, 4)), np.empty(0), 1.0
        else:
            detections = model.detect(paths[index], **{"weak_score": WEAK_SCORE} | options)
            parts = [detections, *filter(None, [detections.weak])]
            boxes = np.concatenate([part.xyxy for part in parts])
            boxes = features.normalise_boxes(boxes, read_image_size(paths[index]))
            scores = np.concatenate([part.scores for part in parts])
            label, confidence = next(
                zip(detections.labels, detections.label_scores.tolist(), strict=True), (None, 0.0)
            )
            uncertainty, object_score = _compute_uncertainty(parts), float(scores.max(initial=0))
            image = SelectedImage(paths[index], label, confidence, uncertainty, detections)
        yield image, object_score, extractor.embed_image(pixels, boxes, scores)[1]


def _compute_uncertainty(parts: Sequence[Detections]) -> float:
    """1 minus the probability of a box's likeliest outcome, which is a leaf class or no object.

    The boxes are averaged with their scores as weights.
    """
    scores, doubts = [], []
    for part in parts:
        assert part.tree and part.probabilities is not None
        for score, likely in zip(part.scores.tolist(), part.probabilities, strict=True):
            leaves = (value for node, value in likely.items() if not part.tree.heights[node])
            scores.append(score)
            doubts.append(1 - max(1 - score, score * max(leaves, default=0)))
    return float(np.average(doubts, weights=scores)) if scores else 0.0


def select_covering_rows(vectors: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    """Greedy facility location: each pick most raises the rows' similarity to their nearest pick.

    Args:
        vectors: (n + m, D) unit vectors. The last m count as picked already.
        weights: (n,) how much each other row matters, as a pick and as a row to be covered.
    """
    rows, picks = np.arange(len(weights)), list[int]()
    coverage = _compute_coverage(vectors, rows, np.arange(len(weights), len(vectors)))
    is_open, generator = coverage < COPY_SIMILARITY, np.random.default_rng(0)
    while len(picks) < count and is_open.any():
        chances = weights * is_open / weights[is_open].sum()
        pool = np.sort(generator.choice(rows, min(POOL_SIZE, is_open.sum()), False, chances))
        similarities, covered = vectors[pool] @ vectors[pool].T, coverage[pool]
        for _ in range(min(count - len(picks), PICKS_PER_POOL, len(pool))):
            gains = np.maximum(similarities - covered, 0) @ weights[pool].astype(np.float32)
            best = np.where(is_open[pool], gains * weights[pool], -1).argmax()
            picks.append(int(pool[best]))
            is_open[pool[best]], covered = False, np.maximum(covered, similarities[best])
        coverage = np.maximum(
            coverage, _compute_coverage(vectors, rows, np.array(picks[-PICKS_PER_POOL:]))
        )
    return picks


def _compute_coverage(vectors: np.ndarray, rows: np.ndarray, picks: np.ndarray) -> np.ndarray:
    blocks = compute_similarities(vectors, rows, picks)
    return np.concatenate([block.max(axis=1, initial=0) for block in blocks])
