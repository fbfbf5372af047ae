"""Finding the object that each photo's label is about, and that object's features."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from yolo9000.arrays import Table, subsample_evenly, to_object_array
from yolo9000.boxes import clip_boxes, compute_box_areas, iou, nms
from yolo9000.data.head_configs import CropClassification, Format2Prototypes, PrototypeMatching
from yolo9000.data.images import Letterboxed
from yolo9000.data.sample import Sample, Samples
from yolo9000.data.spec import ModelSpec
from yolo9000.inference.detections import sparsify_probabilities
from yolo9000.inference.detector import Detector
from yolo9000.model.models import SpecModel
from yolo9000.parallel import limit_blas_threads
from yolo9000.roi_heads import pooling
from yolo9000.roi_heads.base import BatchContext, ImageContext, Proposals
from yolo9000.roi_heads.crop_classifier import CropHead, crop_windows
from yolo9000.roi_heads.prototypes import compute_box_vectors
from yolo9000.scoring.evaluator import MIN_DETECTED_OBJECTNESS
from yolo9000.training.feature_cache import Extractors
from yolo9000.wordtree.nodes import TOP

MIN_OBJECTNESS = 0.01
MAX_PROPOSALS = 100  # of a photo, from which NMS picks the candidates
CANDIDATE_COUNT, CANDIDATE_IOU = 5, 0.45  # the boxes that a photo keeps until its class is complete
CROP_COUNT, MIN_CROP_OBJECTNESS = 3, 0.1
PROBED_IMAGES = 24
MIN_RELATIVE_SCORE = 0.2
MAX_STATIC_AREA, STATIC_IOU, MIN_STATIC_COUNT, STATIC_REFERENCE_COUNT = 0.03, 0.7, 3, 200
TOP_PROBABILITY_OFFSET = 0.15  # added to a candidate's probability of its class's usual top node


@dataclass(frozen=True, eq=False)
class Objects(Table):
    """The candidate boxes of one photo, a ground-truth box, or the chosen objects of many photos.

    Attributes:
        boxes: (n, 4) corners, from 0 to 1 across the network's input.
        contrast: (n,) as from `compute_feature_contrast`, or infinite without pooled features.
        probabilities: (n,) dictionaries from each likely node to its probability.
        vectors: (n, D) for `ClassMeans`.
    """

    boxes: np.ndarray
    objectness: np.ndarray
    contrast: np.ndarray
    probabilities: np.ndarray
    vectors: np.ndarray

    @property
    def ranks(self) -> np.ndarray:
        """(n,) the objectness, raised for large boxes, as a photo is mostly of its subject."""
        return self.objectness * compute_box_areas(self.boxes) ** 0.25

    def densify_probabilities(self, node_count: int) -> np.ndarray:
        table = np.zeros((len(self), node_count), np.float32)
        for row, likely in zip(table, self.probabilities, strict=True):
            row[list(likely)] = list(likely.values())
        return table

    def get_probabilities(self, nodes: Sequence[int]) -> np.ndarray:
        """(n, len(nodes))."""
        rows = [[likely.get(node, 0) for node in nodes] for likely in self.probabilities]
        return np.array(rows, np.float32).reshape(len(self), len(nodes))


@dataclass(frozen=True)
class ImageObjects:
    """A sample's candidates for its image-level labels, and its ground-truth boxes with labels."""

    candidates: Objects
    boxed: Objects
    box_labels: np.ndarray


class ObjectFinder:
    """Runs a detector as it was before any class was added."""

    def __init__(self, model: SpecModel) -> None:
        self.model, spec = model, _create_search_spec(model.spec)
        engine = Extractors(model, spec).exact
        self._detector = Detector(spec, lambda: engine, lambda: model)

    def __call__(self, samples: Iterable[Sample]) -> Iterator[ImageObjects]:
        detector, samples = self._detector, list(samples)
        weights, remaining = detector.engine.get_class_weights(), iter(samples)
        options = BatchContext(
            MIN_OBJECTNESS, detector.engine.run_crop_network, None, MAX_PROPOSALS
        )
        inputs = detector.preprocess_each(sample.image for sample in samples)
        for images, outputs in detector.run_in_batches(inputs):
            with limit_blas_threads():
                pixels = [image.pixels for image in images]
                decoded = zip(
                    images, *detector.decoder.decode(pixels, outputs, weights, options), strict=True
                )
                found = [self._extract_objects(next(remaining), *parts) for parts in decoded]
            yield from found

    def _extract_objects(
        self, sample: Sample, image: Letterboxed, proposals: Proposals, context: ImageContext
    ) -> ImageObjects:
        spec = self._detector.spec
        assert spec.means
        proposals = replace(proposals, boxes=clip_boxes(proposals.boxes, (1, 1)))
        objects = self._describe_boxes(proposals, context)
        usable = np.flatnonzero(objects.vectors.any(axis=1) & (objects.objectness > 0))
        best = nms(objects.boxes[usable], objects.objectness[usable], usable * 0, CANDIDATE_IOU)
        candidates = objects[usable[best[:CANDIDATE_COUNT]]]

        rows = ~sample.difficult & (sample.labels >= 0)
        if not (rows.any() and len(proposals)):
            return ImageObjects(candidates, objects[:0], sample.labels[:0])
        boxes = image.to_normalised(sample.boxes[rows]).astype(np.float32)
        overlaps = iou(boxes[:, None], proposals.boxes)
        scores = (overlaps >= 0.5) * proposals.objectness
        matches = proposals[(scores + overlaps * 1e-3).argmax(axis=1)]
        matches = replace(matches, boxes=boxes, objectness=scores.max(axis=1))
        for head in self._detector.decoder.heads:
            if isinstance(head, CropHead) and not spec.means.channels:
                windows = head.find_windows(boxes, context.size)
                crops = crop_windows(context.pixels, windows, head.config.side)
                features = self._detector.engine.run_crop_network(crops)[0].reshape(len(crops), -1)
                matches = replace(matches, features=features)  # type: ignore[call-arg]
        return ImageObjects(candidates, self._describe_boxes(matches, context), sample.labels[rows])

    def _describe_boxes(self, proposals: Proposals, context: ImageContext) -> Objects:
        spec, contrast = self._detector.spec, np.full(len(proposals), np.inf)
        if spec.means and spec.means.channels:
            maps = context.outputs[spec.pooled_maps[0]]
            contrast = pooling.compute_feature_contrast(
                spec.means.channels[0], maps, proposals.boxes
            )
        likely = to_object_array(sparsify_probabilities(proposals.probabilities))
        vectors = compute_box_vectors(spec, proposals, context)
        return Objects(proposals.boxes, proposals.objectness, contrast, likely, vectors)

    def find_labelled_objects(self, photos: Sequence[Sample]) -> list[Objects | None]:
        """For each photo, the one object that its image-level labels are about, if it is found."""
        candidates, groups = [image.candidates for image in self(photos)], defaultdict(list)
        masks = find_static_boxes(candidates, [sample.image_labels for sample in photos])
        candidates = [objects[~mask] for objects, mask in zip(candidates, masks, strict=True)]
        for index, sample in enumerate(photos):
            groups[sample.image_labels].append(index)
        top_nodes, rows = self.model.spec.tree.get_child_indices(TOP), dict[int, int | None]()
        for indices in groups.values():
            chosen = choose_objects([candidates[index] for index in indices], top_nodes)
            rows.update(zip(indices, chosen, strict=True))
        return [None if rows[n] is None else x[[rows[n]]] for n, x in enumerate(candidates)]

    def measure_recall(self, boxed: Samples) -> float:
        """The fraction of a few images' ground-truth boxes that the detector finds."""
        samples = subsample_evenly(boxed[boxed.count_boxes() > 0], PROBED_IMAGES)
        samples = samples.load_readable_samples()
        found = sum((x.boxed.objectness > MIN_DETECTED_OBJECTNESS).sum() for x in self(samples))
        return float(found / max(sum((~s.difficult & (s.labels >= 0)).sum() for s in samples), 1))


def _create_search_spec(spec: ModelSpec) -> ModelSpec:
    """The spec without added classes. It crops a few boxes of any class, and raises none."""
    heads = [h for h in spec.roi_heads if not isinstance(h, Format2Prototypes | PrototypeMatching)]
    limits = {"min_objectness": MIN_CROP_OBJECTNESS, "max_crops": CROP_COUNT, "min_side": 0}
    limits |= {"trust": 1, "min_subject_objectness": MIN_OBJECTNESS}
    if head := spec.find_roi_head(CropClassification):
        rule = structs.replace(head.rule, subject_gain=0)
        heads[heads.index(head)] = structs.replace(head, rule=rule, **limits)
    return replace(spec, roi_heads=tuple(heads))


def find_static_boxes(photos: Sequence[Objects], labels: Sequence[Hashable]) -> list[np.ndarray]:
    """For each photo, a mask of the small boxes that also occur in photos with other labels.

    A camera's logo or a rock lies at one position whatever the label, so it is no label's object.
    """
    if not photos:
        return []
    groups = np.array(list(map({label: n for n, label in enumerate(labels)}.get, labels)))
    indices = subsample_evenly(np.arange(len(photos)), STATIC_REFERENCE_COUNT)
    references = np.vstack([photos[index].boxes for index in indices])
    reference_groups = np.repeat(groups[indices], [len(photos[index]) for index in indices])
    masks = []
    for objects, group in zip(photos, groups, strict=True):
        matches = iou(objects.boxes[:, None], references[reference_groups != group]) > STATIC_IOU
        is_small = compute_box_areas(objects.boxes) < MAX_STATIC_AREA
        masks.append(is_small & (matches.sum(axis=1) >= max(MIN_STATIC_COUNT, len(indices) / 20)))
    return masks


def _find_usual_node(photos: Sequence[Objects], top_nodes: Sequence[int]) -> int:
    """The top-level node that most photos of one class show."""
    supports = [objects.ranks[:, None] * objects.get_probabilities(top_nodes) for objects in photos]
    return top_nodes[int(np.argmax(sum(support.max(axis=0, initial=0) for support in supports)))]


def choose_objects(photos: Sequence[Objects], top_nodes: Sequence[int]) -> list[int | None]:
    """For each photo of one class, the row of its best candidate of the class's usual kind.

    It is None if that is far weaker than in most photos, as when an animal has left the frame.
    """
    usual = [_find_usual_node(photos, top_nodes)]
    scores = [x.ranks * (x.get_probabilities(usual)[:, 0] + TOP_PROBABILITY_OFFSET) for x in photos]
    floor = MIN_RELATIVE_SCORE * np.median([values.max(initial=0) for values in scores])
    return [int(values.argmax()) if (values > floor).any() else None for values in scores]
