"""Comparing an export's outputs with those of the Keras model, before it is written."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from yolo9000.boxes import clip_boxes, from_centres
from yolo9000.data.head_configs import CropClassification
from yolo9000.data.images import Letterboxed
from yolo9000.errors import TrainingError
from yolo9000.export.tracing import UnroundedPixels
from yolo9000.export.yolo_output import CROP_COUNT, OutputLayout
from yolo9000.inference.decoding import Candidates, Decoder
from yolo9000.inference.engines import to_nchw_float
from yolo9000.inference.engines.file_engines import PortableEngine
from yolo9000.inference.engines.keras_engine import KerasEngine
from yolo9000.inference.selection import compute_top_level_scores
from yolo9000.model import backend
from yolo9000.model.models import SpecModel
from yolo9000.roi_heads.base import BatchContext
from yolo9000.wordtree.hierarchy import sigmoid

MAX_DIFFERENCE = 1e-3  # relative to the largest output; float32 engines reach about 1e-5
TEST_IMAGE_SIZE = (500, 281)
BOXES_CHECKED = 15


class ExportVerifier:
    """The Keras model's outputs for a generated, non-square image, to compare an export with.

    Attributes:
        shapes: The shapes of the network's outputs.
    """

    def __init__(self, model: SpecModel) -> None:
        blotches = np.random.default_rng(0).integers(0, 256, (18, 32, 3), np.uint8)
        self._image = cv2.resize(blotches, TEST_IMAGE_SIZE)
        self._spec, self._keras = model.spec, KerasEngine(model)
        self._crop_network: Any = model.crop_network
        self._pixels = model.spec.preprocess(self._image).pixels[None]
        self._outputs = self._keras(self._pixels)
        self.shapes = [output.shape for output in self._outputs]

    def check_network(self, engine: PortableEngine) -> float:
        """The largest relative difference, at the input size and if possible at the image's."""
        cases = [(self._pixels, self._outputs)]
        if not engine.metadata.fixed_size:
            pixels = self._spec.preprocess(self._image, own_size=True).pixels[None]
            cases.append((pixels, self._keras(pixels)))
        with backend.disable_tf32():  # a SavedModel may run on a GPU too
            pairs = [
                p for pixels, expected in cases for p in zip(expected, engine(pixels), strict=True)
            ]
            if head := self._spec.find_roi_head(CropClassification):
                crops = cv2.resize(self._image, (head.side, head.side))[None]
                runs = (tested.run_crop_network(crops) for tested in (self._keras, engine))
                pairs += zip(*runs, strict=True)
        return _check_export_tolerance(
            np.max([abs(a - b).max() / (abs(a).max() + 1e-6) for a, b in pairs])
        )

    def check_standard_output(
        self,
        run: Callable[[np.ndarray], np.ndarray],
        layout: OutputLayout,
        box_unit: tuple[int, int] = (1, 1),
    ) -> float:
        """The distance of the top boxes and their scores from the nearest ones in `output0`.

        This is the median, as rounding may put a single box on the other side of a threshold.
        `run` gives `output0` for (B, 3, H, W) floats. The image comes last in a batch of others.
        """
        image = to_nchw_float(self._pixels)
        output = run(np.concatenate([*[1 - image] * ((layout.batch_size or 2) - 1), image]))[-1]
        spec, tree, outputs = self._spec, self._spec.tree, [o[0] for o in self._outputs]
        if not spec.is_detector:
            differences = abs(output - tree.probabilities(outputs[0])[layout.nodes])
            is_scored = layout.per_class | (tree.heights[layout.nodes] == 0)
            return _check_export_tolerance(differences[is_scored].max())
        if not len(candidates := self._decode_top_candidates(outputs)):
            return 0.0
        probabilities = candidates.probabilities[:, layout.nodes]
        if layout.per_class:
            columns = probabilities.argmax(axis=1)
            scores = candidates.objectness * probabilities.max(axis=1)
        else:
            scored_tree = tree.restrict_to_nodes(layout.nodes.tolist())
            columns = scored_tree.descend(probabilities, spec.tree_threshold)
            scores = compute_top_level_scores(candidates, tree, layout.nodes[columns])
        middles, extents = np.split(output[:4].T * np.tile(box_unit, 2), 2, axis=1)
        boxes = clip_boxes(from_centres(middles, extents), spec.input_size)
        gaps = abs(candidates.boxes[:, None] - boxes).max(axis=2) / max(spec.input_size)
        gaps = np.maximum(gaps, abs(output[4 + columns] - scores[:, None])).min(axis=1)
        return _check_export_tolerance(np.median(gaps))

    def _decode_top_candidates(self, outputs: list[np.ndarray]) -> Candidates:
        """Those of the highest objectness, or with a crop network those that it ran on."""
        spec, crop_counts = self._spec, []

        def run_crop_network(crops: np.ndarray) -> list[np.ndarray]:
            crop_counts.append(len(crops))
            with backend.disable_tf32():  # an engine would take only uint8
                return list(map(backend.as_array, self._crop_network(crops)))

        options = BatchContext(0, run_crop_network, max_crops=CROP_COUNT)
        if not spec.find_roi_head(CropClassification):  # so that only a few anchors are classified
            floor = 0.99 * np.sort(sigmoid(outputs[0][:, 4]))[-BOXES_CHECKED:][0]
            options = replace(options, min_score=floor)
        image = Letterboxed(self._pixels[0], spec.input_size, "stretch")
        image.pixels = image.pixels.view(UnroundedPixels)
        weights = self._keras.get_class_weights()
        (candidates,) = Decoder(spec).decode_candidates([image], [outputs], weights, options)
        if crop_counts:
            return candidates[: crop_counts[0]]
        return candidates[np.argsort(-candidates.objectness, kind="stable")[:BOXES_CHECKED]]


def _check_export_tolerance(difference: float) -> float:
    if not difference <= MAX_DIFFERENCE:
        raise TrainingError(
            f"Nothing was written: the export's outputs differ from Keras's by {difference:.2%}, "
            f"above the tolerance of {MAX_DIFFERENCE:.2%}."
        )
    return float(difference)
