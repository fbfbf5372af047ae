"""Choosing between the pretrained backbones by a linear classifier of the ground-truth boxes.

DINOv2 leads by far on everyday classes. Where it does not, as with printed symbols, the features
have to be learned, and a CPU has time to train only MobileNet's.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from yolo9000.data.class_means import compute_standardisation, solve_discriminant
from yolo9000.data.grid import Grid
from yolo9000.data.images import read_reduced, resize_image
from yolo9000.data.spec import ModelSpec
from yolo9000.parallel import limit_blas_threads
from yolo9000.presets import PRESET_BACKBONES, PRESETS, Preset
from yolo9000.roi_heads.pooling import compute_pooling_factors
from yolo9000.training import time_budget
from yolo9000.training.datasets import TrainingData
from yolo9000.training.model_selection import BOXES_PER_IMAGE, ModelSelection
from yolo9000.training.recipes import PRETRAINED_RECIPE
from yolo9000.training.settings import LengthSettings, NetworkSettings

PROBE_SIZE, PROBED_IMAGES, FOLD_COUNT, SHRINKAGE = (288, 288), 120, 5, 0.5
MIN_CLASS_BOXES, MIN_PROBED_BOXES = 10, 100  # with fewer, chance would decide
MIN_LEAD = 0.06  # of DINOv2; training all of MobileNet's layers makes up for a smaller one
EASY_ACCURACY = 0.85  # above it, finding the objects matters more than telling them apart


def probe_backbones(
    choice: ModelSelection, network: NetworkSettings, length: LengthSettings, data: TrainingData
) -> ModelSelection:
    """`mobilenet` in place of a choice of `dinov2`, if its features are nearly as good."""
    seconds = time_budget.compute_time_limit(length, PRETRAINED_RECIPE, data)

    def is_unfrozen(preset: Preset) -> bool:
        size = network.input_size or time_budget.choose_budgeted_input_size(preset, data, seconds)
        arguments = preset, network.layers, data, size, seconds, length.epochs
        return time_budget.compute_frozen_fraction(*arguments) < 1

    if choice.model != "dinov2" or data.image_labelled:
        return choice
    if is_unfrozen(PRESETS["dinov2"]) or not is_unfrozen(PRESETS["mobilenet"]):
        return choice
    accuracy = measure_backbone_accuracies(data)
    if not accuracy or accuracy["dinov2"] >= min(accuracy["mobilenet"] + MIN_LEAD, EASY_ACCURACY):
        return choice
    reason = (
        f"a linear classifier is correct in {accuracy['dinov2']:.0%} of the boxes with dinov2's "
        f"features and in {accuracy['mobilenet']:.0%} with mobilenet's, which can be unfrozen"
    )
    return ModelSelection("mobilenet", reason)


def measure_backbone_accuracies(data: TrainingData) -> dict[str, float]:
    """The accuracy with each preset's frozen features. Empty if there are too few boxes."""
    order = np.random.default_rng(0).permutation(len(data.boxed_for_statistics))
    samples = [data.boxed_for_statistics[index] for index in order[:PROBED_IMAGES]]
    rows = [np.flatnonzero(~s.difficult & (s.labels >= 0))[:BOXES_PER_IMAGE] for s in samples]
    labels = np.concatenate([s.labels[kept] for s, kept in zip(samples, rows, strict=True)])
    folds = np.repeat(np.arange(len(samples)) % FOLD_COUNT, list(map(len, rows)))
    is_common = np.bincount(labels)[labels] >= MIN_CLASS_BOXES
    labels, folds = labels[is_common], folds[is_common]
    if len(labels) < MIN_PROBED_BOXES or min(len(set(labels)), len(set(folds))) < 2:
        return {}
    decoded = (read_reduced(sample.image, lambda _: PROBE_SIZE)[0] for sample in samples)
    images = [resize_image(pixels, PROBE_SIZE) for pixels in decoded]
    boxes = [s.boxes[kept] / (s.size * 2) for s, kept in zip(samples, rows, strict=True)]
    spec = ModelSpec(data.tree, Grid(()), PROBE_SIZE)
    return {
        preset: cross_validate_accuracy(
            _pool_features(PRESET_BACKBONES[preset], spec, images, boxes)[is_common], labels, folds
        )
        for preset in ("dinov2", "mobilenet")
    }


def _pool_features(
    backbone: str, spec: ModelSpec, images: list[np.ndarray], boxes: list[np.ndarray]
) -> np.ndarray:
    """(n, D) a backbone's deeper feature maps, averaged over each image's boxes from 0 to 1."""
    from yolo9000.model.backbones import Backbone
    from yolo9000.model.models import SpecModel
    from yolo9000.training.feature_cache import CALIBRATION_VIEWS, THREADS, Extractors

    model = SpecModel(Backbone.load(backbone).build_feature_extractor(), spec)
    extract = Extractors(model, spec).create_throughput_engine(images[:CALIBRATION_VIEWS])

    def pool_image(pixels: np.ndarray, image_boxes: np.ndarray) -> np.ndarray:
        _, *deeper = extract(pixels[None])
        return np.hstack([np.matmul(*compute_pooling_factors(x[0], image_boxes)) for x in deeper])

    with limit_blas_threads(), ThreadPoolExecutor(THREADS) as pool:
        return np.vstack(list(pool.map(pool_image, images, boxes)))


def cross_validate_accuracy(vectors: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> float:
    """A linear discriminant's mean accuracy over the classes, for (n, D), (n,) and (n,) inputs."""
    centre, scale = compute_standardisation(vectors)
    vectors, predicted = (vectors - centre) / scale, np.empty_like(labels)
    for fold in np.unique(folds):
        training = vectors[folds != fold]
        classes, indices = np.unique(labels[folds != fold], return_inverse=True)
        means = np.array([training[indices == n].mean(axis=0) for n in range(len(classes))])
        covariance = np.cov((training - means[indices]).T, bias=True)
        kernel, bias = solve_discriminant(covariance, means, SHRINKAGE, 1e-6)
        predicted[folds == fold] = classes[(vectors[folds == fold] @ kernel + bias).argmax(axis=1)]
    return float(np.mean([np.mean(predicted[labels == n] == n) for n in np.unique(labels)]))
