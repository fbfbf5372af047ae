"""Choosing the proposal network that suits a run's photos, and judging its boxes."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from yolo9000.arrays import subsample_evenly
from yolo9000.boxes import compute_box_areas, iou
from yolo9000.data.augment import flip_boxes_horizontally
from yolo9000.data.background_names import is_background_name
from yolo9000.data.head_configs import QueryProposals
from yolo9000.data.images import read_image
from yolo9000.data.sample import Sample
from yolo9000.data.spec import DEFAULT_SCORE
from yolo9000.model.models import SpecModel
from yolo9000.model.ready_made import extend_crop_network, replace_proposal_network
from yolo9000.training.datasets import TrainingData
from yolo9000.training.object_finder import (
    PROBED_IMAGES,
    ObjectFinder,
    Objects,
)

MAX_OBJECT_AREA = 0.9  # of its photo; a larger box locates nothing
# Without boxes, the dinov2 heads must locate an object in this fraction of the photos more than
# DETR does. They find something in almost any photo, even in a camera trap's empty ones.
MIN_DINOV2_LEAD = 0.5
MIN_STABLE_FRACTION, STABLE_IOU = 0.7, 0.7
PROBE_ZOOM = 0.7


@dataclass(frozen=True)
class ProposalChoice:
    """A finder with the chosen network.

    Attributes:
        recall: The fraction of the ground-truth boxes that it finds, if the run has any.
        box_warning: Why its boxes are probably poor, if they are.
        lines: What to tell the user about the choice.
    """

    finder: ObjectFinder
    recall: float | None = None
    box_warning: str | None = None
    lines: list[str] = field(default_factory=list)


@dataclass
class _Probe:
    """What one finder finds in a few photos."""

    finder: ObjectFinder
    data: TrainingData
    photos: list[Sample]

    @cached_property
    def objects(self) -> list[Objects | None]:
        return self.finder.find_labelled_objects(self.photos)

    @cached_property
    def fraction(self) -> float:
        """Its recall, or without boxes the fraction of the photos whose object it locates."""
        if self.data.boxed:
            return self.finder.measure_recall(self.data.boxed)
        is_located = [
            x is not None
            and x.objectness[0] > DEFAULT_SCORE
            and compute_box_areas(x.boxes)[0] < MAX_OBJECT_AREA
            for x in self.objects
        ]
        return float(np.mean(is_located or 0))


def choose_proposal_network(source: SpecModel, data: TrainingData) -> ProposalChoice:
    """Only `base` has a choice, and only until a class has been added to it."""
    spec, photos = source.spec, _select_photos(data)
    assert spec.means
    has_choice = isinstance(spec.proposals, QueryProposals) and not len(spec.means.classes)
    probe = _Probe(
        ObjectFinder(extend_crop_network(source) if has_choice else source), data, photos
    )
    lines = []
    if has_choice:
        measured = "the ground-truth boxes" if data.boxed else "the photos' objects"
        line = f"Boxes come from DETR, which finds {probe.fraction:.0%} of {measured}."
        required_fraction = probe.fraction + (0 if data.boxed else MIN_DINOV2_LEAD)
        if required_fraction < 1:
            other = _Probe(ObjectFinder(replace_proposal_network(source)), data, photos)
            if other.fraction > required_fraction:
                line = (
                    f"Boxes come from the dinov2 heads, which find {other.fraction:.0%} of "
                    f"{measured}, where DETR finds {probe.fraction:.0%}."
                )
                probe = other
        lines.append(line)
    if data.boxed:
        return ProposalChoice(probe.finder, probe.fraction, None, lines)
    return ProposalChoice(probe.finder, None, _check_boxes(probe), lines)


def _select_photos(data: TrainingData) -> list[Sample]:
    """A few photos, spread over the classes that are no background."""
    samples, skipped = data.image_labelled, list(data.background_labels)
    skipped += [node for node, name in enumerate(data.tree.names) if is_background_name(name)]
    rows = np.unique(samples.tags.image_indices[~np.isin(samples.tags.labels, skipped)])
    return samples[subsample_evenly(rows, PROBED_IMAGES)].load_readable_samples()


def _check_boxes(probe: _Probe) -> str | None:
    """A box on a whole object stays there when its photo is mirrored and zoomed out."""
    finder, photos = probe.finder, probe.photos
    altered = []
    for sample in photos:
        pixels = read_image(sample.image, finder.model.spec.intensity_range)[:, ::-1]
        margins = [(0, round(side / PROBE_ZOOM) - side) for side in pixels.shape[:2]]
        altered.append(replace(sample, pixels=np.pad(pixels, [*margins, (0, 0)], "symmetric")))
    is_stable = [
        iou(flip_boxes_horizontally(objects.boxes, 1) * PROBE_ZOOM, image.candidates.boxes).max(
            initial=0
        )
        > STABLE_IOU
        for objects, image in zip(probe.objects, finder(altered), strict=True)
        if objects and objects.objectness[0] > DEFAULT_SCORE / 3
    ]
    fraction = np.mean(is_stable or 1)
    if fraction >= MIN_STABLE_FRACTION:
        return None
    return (
        f"the boxes are probably poor: {1 - fraction:.0%} of them move when their photo is "
        "mirrored and zoomed out"
    )
