"""What Open Images adds to its CSV files of boxes: class names, a hierarchy and verified labels.

A verified label is an image-level label that a person checked: the class is present in the image,
or absent from it. An image has complete boxes only for the classes that were verified in it.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from yolo9000.csv_files import TABLE_SUFFIXES, LargeTable, normalise_header, sniff_delimiter
from yolo9000.data.checking import DefectType
from yolo9000.data.formats.collector import Collector, Part
from yolo9000.data.formats.image_finder import ImageNames
from yolo9000.data.formats.layout import FileIndex, read_head_and_tail
from yolo9000.data.sample import ABSENT, FRACTIONS, PRESENT, Images, Samples, Tags, sort_by_image
from yolo9000.data.splits import find_split_in_name, infer_file_splits
from yolo9000.wordtree.formats import ClassGraph, read_class_names

_VERIFIED_COLUMNS = {"image": "imageid", "label": "labelname", "confidence": "confidence"}
_ID_PREFIXES = ("/m/", "/g/")


def read_names_and_hierarchy(
    files: FileIndex, labels: dict[str, int], collector: Collector
) -> dict[str, str]:
    """The class name of each id such as `/m/01g317`, if the labels are such ids.

    The hierarchy goes to the collector, and its classes are added to `labels`.
    """
    names: dict[str, str] = {}
    if any(label.startswith(_ID_PREFIXES) for label in labels):
        for path in _find_nearby_files(files, "*class*.csv"):
            names |= read_class_names(path)
        if hierarchies := _find_nearby_files(files, "*hierarchy*.json"):
            collector.class_graph = ClassGraph.read(hierarchies[-1], names)
            for label in collector.class_graph.ids:
                labels.setdefault(label, len(labels))
    return names


def _find_nearby_files(files: FileIndex, pattern: str) -> list[Path]:
    """The matching files in the directory above the dataset, and then those in the dataset."""
    above = sorted(files.root.absolute().parent.glob(pattern))
    return above + [path for path in files.files if Path(path.name.lower()).match(pattern)]


def open_verified_labels(path: Path) -> LargeTable | None:
    """A table of verified labels, or None if the file is something else."""
    separator, rows = sniff_delimiter(read_head_and_tail(path), path)
    for line, row in rows:
        words = normalise_header(row)
        if set(_VERIFIED_COLUMNS.values()) <= set(words) and "xmin" not in words:
            required_columns = _VERIFIED_COLUMNS | (
                {"source": "source"} if "source" in words else {}
            )
            columns = {role: words.index(word) for role, word in required_columns.items()}
            return LargeTable(path, separator, columns, len(words), line)
    return None


def add_verified_labels(
    parts: list[Part], labels: dict[str, int], files: FileIndex, collector: Collector
) -> list[Part]:
    """Add the verified labels of each split that has a table of them."""
    opened = map(open_verified_labels, files.find_by_suffix(*TABLE_SUFFIXES))
    tables = {table.path: table for table in opened if table}
    splits = infer_file_splits([*tables, *(part.source for part in parts)], files.root)
    for path, table in tables.items():
        # The split is one word of many, as in `validation-annotations-human-imagelabels.csv`.
        named_split = splits[path] or find_split_in_name(path.stem)
        split = named_split or "train"
        if in_split := [part for part in parts if (part.split or "train") == split]:
            with collector.catch_read_errors():
                names, tags = _read_verified(table, labels, collector)
                (images,) = files.find([ImageNames(path, path.parent, names, named_split)])
                samples = Samples.concatenate(part.samples for part in in_split)
                samples = _add_tags(samples, images, tags, len(labels))
                parts = [part for part in parts if (part.split or "train") != split]
                parts.append(Part(in_split[0].source, split, samples))
    return parts


def _read_verified(
    table: LargeTable, labels: dict[str, int], collector: Collector
) -> tuple[list[str], Tags]:
    """The image names in a table, and its verified labels as tags that index those names."""
    index_of: dict[str, int] = {}
    tags, has_unverified = [Tags.from_rows()], False
    for chunk in table.read_chunks():
        names, codes = chunk.get_categorical_column("label")
        classes = np.array([labels.get(name, -1) for name in names], np.int32)[codes]
        confidence = chunk.get_numeric_columns("confidence")[0][:, 0]
        verified = (confidence == 0) | (confidence == 1)
        if "source" in chunk:
            names, codes = chunk.get_categorical_column("source")
            verified &= np.array([name.lower() != "machine" for name in names], bool)[codes]
        has_unverified |= not verified.all()
        usable = verified & (classes >= 0)
        names, codes = chunk.get_categorical_column("image")
        image_indices = np.zeros(len(names), np.int32)
        for code in np.unique(codes[usable]).tolist():
            image_indices[code] = index_of.setdefault(names[code], len(index_of))
        kinds = np.where(confidence == 1, PRESENT, ABSENT).astype(np.int8)
        tags.append(Tags(image_indices[codes], classes, kinds)[usable])
    if has_unverified:
        collector.record(DefectType.UNVERIFIED_ROW, table.path)
    return list(index_of), Tags.concatenate(tags)


def _add_tags(samples: Samples, images: list[str | None], tags: Tags, class_count: int) -> Samples:
    """Add tags that index `images`, and mark all other classes as unlabelled in each image."""
    rows = {image: row for row, image in enumerate(samples.images.paths)}
    indices = np.array([rows.setdefault(i, len(rows)) if i else -1 for i in images], np.int32)
    tags = replace(tags, image_indices=indices[tags.image_indices])
    if not len(tags := tags[tags.image_indices >= 0]):
        return samples
    without_boxes = Images.from_paths(list(rows)[len(samples) :], FRACTIONS)
    samples = Samples.concatenate(
        [samples, Samples(without_boxes, samples.boxes[:0], Tags.from_rows())]
    )
    # A class that has a box in an image is present there, whether or not it was verified.
    boxes = samples.boxes
    pairs = np.unique(boxes.image_indices * np.int64(class_count) + boxes.labels)
    image_indices, labels = (column.astype(np.int32) for column in np.divmod(pairs, class_count))
    boxed = Tags(image_indices, labels, np.full(len(pairs), PRESENT, np.int8))
    tags = sort_by_image(Tags.concatenate([boxed, samples.tags, tags]))
    return Samples(replace(samples.images, covers=np.full(len(samples), frozenset())), boxes, tags)
