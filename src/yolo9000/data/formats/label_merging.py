"""Reconciling the image-level labels in a dataset's files with the names of its directories."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from yolo9000.data.checking import DefectLog, DefectType
from yolo9000.data.formats import yolo
from yolo9000.data.formats.class_directories import (
    AmbiguousClassesError,
    LabelledImage,
    infer_directory_labels,
    is_group_level,
)
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.layout import FileIndex
from yolo9000.wordtree.nodes import normalise_label

_ByImage = dict[str, LabelledImage]


def merge_labels(
    files: FileIndex, by_file: Mapping[Path, Sequence[LabelledImage]], collector: Collector
) -> list[LabelledImage]:
    """The label files decide. An image's directory gives the class or split that they do not."""
    listed = [entry for entries in by_file.values() for entry in entries]
    directory_log = DefectLog()
    try:
        by_directory = {
            entry.image: entry for entry in infer_directory_labels(files, directory_log)
        }
    except AmbiguousClassesError:
        if not (listed and all(entry.labels for entry in listed)):
            raise
        by_directory = {image: LabelledImage(image, None, ()) for image in files.images}
    listed = _resolve_class_ids(listed, by_directory, files)
    classes, file_classes = _collect_classes(by_directory.values()), _collect_classes(listed)
    if file_classes and classes.isdisjoint(file_classes):
        # Only one of the two has the classes. It is the files if they label most of the images.
        inside = [entry.image for entry in by_directory.values() if entry.labels]
        labelled = {entry.image for entry in listed if entry.labels}.intersection(inside)
        is_class_tree = len(classes) > 1 and not is_group_level(classes) and not files.main_file
        if is_class_tree and 2 * len(labelled) < len(inside):
            unread = [path for path, entries in by_file.items() if _collect_classes(entries)]
            collector.record_all(DefectType.UNREAD_FILE, map(str, unread))
            listed = [entry for entry in listed if not entry.labels]
        else:
            collector.record_all(
                DefectType.OVERRIDDEN_DIRECTORY, sorted(labelled) if is_class_tree else []
            )
            by_directory = {i: entry._replace(labels=()) for i, entry in by_directory.items()}
            directory_log = DefectLog()
    for defect in directory_log.get_defects():
        collector.record_all(defect.defect_type, defect.locations)
    names: dict[str | None, set[str]] = defaultdict(set)
    for entry in by_directory.values():
        names[entry.split].update(entry.labels)
    for split_names in names.values():
        collector.register_classes(split_names)
    merged = list(_fill_entries(listed, by_directory, collector))
    return (
        merged
        if files.main_file
        else merged + list(_find_unlisted(listed, by_directory, collector))
    )


def _collect_classes(entries: Iterable[LabelledImage]) -> set[str]:
    return set(map(normalise_label, {name for entry in entries for name in entry.labels}))


def _resolve_class_ids(
    listed: list[LabelledImage], by_directory: _ByImage, files: FileIndex
) -> list[LabelledImage]:
    """Replace class ids by the directories' names if those correspond, or else by a names file."""
    ids = {label for entry in listed for label in entry.labels}
    if not (ids and all(map(str.isdecimal, ids))):
        return listed
    declared = yolo.read_class_names(files.find_names_files()) or {}
    declared = {n: re.sub(rf"^{n}\s+", "", name) for n, name in declared.items()}  # as in "0 cat"
    pairs = {
        (label, "".join(by_directory.get(entry.image, entry._replace(labels=())).labels))
        for entry in listed
        for label in entry.labels
    }
    names = dict(pairs)
    directories = set(map(normalise_label, names.values()))
    is_one_to_one = len(pairs) == len(ids) == len(directories - {""})
    if not (
        is_one_to_one
        and (not declared or directories <= set(map(normalise_label, declared.values())))
    ):
        if not declared or ids <= set(declared.values()):
            return listed
        names = {n: yolo.get_class_name(float(n), declared, str(files.root)) for n in sorted(ids)}
    return [entry._replace(labels=tuple(map(names.__getitem__, entry.labels))) for entry in listed]


def _fill_entries(
    listed: list[LabelledImage], by_directory: _ByImage, log: DefectLog
) -> Iterator[LabelledImage]:
    labels, splits = defaultdict[str, list[str]](list), {}
    for image, split, names in listed:  # one file may have an image's split, and another its class
        labels[image] += names
        if split:
            splits[image] = split
    for image, split, _ in listed:
        _, directory_split, directory_labels = by_directory.get(image) or (image, None, ())
        keys = set(map(normalise_label, labels[image]))
        if keys and not keys.issuperset(map(normalise_label, directory_labels)):
            log.record(DefectType.OVERRIDDEN_DIRECTORY, image)
        if names := tuple(labels[image]) or directory_labels:
            yield LabelledImage(image, split or splits.get(image) or directory_split, names)
        else:
            log.record(DefectType.NO_CLASS_DIRECTORY, image)


def _find_unlisted(
    listed: list[LabelledImage], by_directory: _ByImage, log: DefectLog
) -> Iterator[LabelledImage]:
    """The images that only their directories label. If their split has a list, they are in none."""
    images, splits = {entry.image for entry in listed}, {entry.split for entry in listed}
    for entry in by_directory.values():
        if entry.image in images:
            continue
        if not entry.labels:
            log.record(
                DefectType.UNLABELLED_IMAGE if listed else DefectType.NO_CLASS_DIRECTORY,
                entry.image,
            )
        elif (entry.split or "train") in splits:
            log.record(DefectType.NO_SPLIT, entry.image)
        else:
            yield entry
