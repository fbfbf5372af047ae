"""Finding the class among fields that the user named: VIA's attributes, Label Studio's choices."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from yolo9000.csv_files import normalise_header
from yolo9000.data.checking import DefectType
from yolo9000.data.formats.annotations import Annotation, Corners, Shape
from yolo9000.data.formats.collector import Collector
from yolo9000.errors import InputError, format_list
from yolo9000.wordtree.nodes import UNKNOWN_CLASS

Fields = Mapping[str, Sequence[str]]
"""The values of each field that has any."""

# Patterns for the class field's name, as `normalise_header` gives it, from the most certain one
# down.
_CLASS_FIELDS = (
    r"(object)?(labels?|class(es)?|categor(y|ies))(names?)?",
    r"species|taxon(omy)?",
    r"(object)?(type|kind)|objects?|choices?|tags?",
    r"(object)?names?",
)
_ONLY_CLASS = "object"  # of a project that has no classes


@dataclass(frozen=True)
class Region:
    """An object whose class is in its `labels`, or else in one of its `fields`."""

    corners: Corners
    labels: Sequence[str] = ()
    fields: Fields = field(default_factory=dict)


def choose_class_fields(records: Sequence[Fields], path: Path) -> set[str]:
    """The fields that hold classes: one, or all if no record has values in several."""
    names = sorted({name for record in records for name in record})
    if all(len(record) <= 1 for record in records):
        return set(names)
    words = dict(zip(names, normalise_header(names), strict=True))
    matches = ([n for n in names if re.fullmatch(pattern, words[n])] for pattern in _CLASS_FIELDS)
    if len(candidates := next(filter(None, matches), names)) > 1:
        raise InputError(
            f"{path}: the fields {format_list(candidates)} could each be the class. "
            "Rename one of them to `class`, and only that one."
        )
    return set(candidates)


def get_class_values(record: Fields, class_fields: set[str]) -> list[str]:
    return [value for name in record if name in class_fields for value in record[name]]


def assign_region_classes(
    images: Sequence[tuple[Annotation, Sequence[Region]]], path: Path, collector: Collector
) -> list[Annotation]:
    """The annotations of the file `path`, with a shape for each class of each of their regions."""
    regions = [region for _, members in images for region in members]
    class_fields = choose_class_fields([r.fields for r in regions if not r.labels], path)
    unused = {name for r in regions for name in r.fields if r.labels or name not in class_fields}
    collector.record_all(DefectType.UNUSED_FIELD, sorted(unused))
    has_classes = class_fields or any(region.labels for region in regions)
    labelled = []
    for annotation, members in images:
        shapes = []
        for region in members:
            if not (labels := region.labels or get_class_values(region.fields, class_fields)):
                labels = [UNKNOWN_CLASS if has_classes else _ONLY_CLASS]
                collector.record_all(DefectType.NO_CLASS, [annotation.image] if has_classes else [])
            shapes += [Shape(label, region.corners) for label in labels]
        labelled.append(replace(annotation, shapes=shapes))
    return labelled
