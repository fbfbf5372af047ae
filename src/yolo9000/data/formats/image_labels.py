"""Reading image-level labels from label files, from class directories, or from both."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from yolo9000.csv_files import TABLE_SUFFIXES
from yolo9000.data.checking import DefectLog, DefectType
from yolo9000.data.formats import coco, cvat, hugging_face, label_studio, simple_layouts, via
from yolo9000.data.formats.annotations import Annotation, find_listed_images
from yolo9000.data.formats.class_directories import LabelledImage, is_group_level
from yolo9000.data.formats.class_fields import choose_class_fields, get_class_values
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.dataset_io import find_layouts
from yolo9000.data.formats.image_finder import (
    get_directory,
    get_unique_image,
    is_image_name,
    split_image_name,
)
from yolo9000.data.formats.label_merging import merge_labels
from yolo9000.data.formats.label_tables import (
    NoImagesError,
    is_label_table,
    read_label_table,
    read_split_table,
)
from yolo9000.data.formats.layout import FileIndex, peek_lines, read_head_and_tail
from yolo9000.data.formats.split_lists import TRAINVAL, find_split_lists, read_split_lists
from yolo9000.data.formats.unsupported import (
    BINARY_FORMATS,
    IMAGE_FORMATS,
    LABEL_FORMATS,
    TEXT_LABEL_SUFFIXES,
    describe_file,
    describe_files,
    detect_format,
)
from yolo9000.data.formats.yolo_config import list_configs
from yolo9000.data.splits import find_split_in_name, infer_file_splits
from yolo9000.errors import InputError, format_list

# The layouts whose files may have image-level labels, with their parsers.
_PARSERS = (
    (label_studio.LAYOUT, label_studio.parse_files),
    (hugging_face.LAYOUT, hugging_face.parse_files),
    (coco.LAYOUT, coco.parse_image_labels),
    (cvat.LAYOUT, cvat.parse_files),
    (via.LAYOUT, via.parse_files),
    (simple_layouts.LABELME, simple_layouts.parse_labelme_files),
)

_LABEL_FILE_WORD = re.compile(r"annot|label|_classes", re.IGNORECASE)
_NOT_A_CLASS = re.compile(r"\d,\d|\d\.\d|\.(xml|json|txt|png|jpg)$", re.IGNORECASE)

_ByFile = dict[Path, list[LabelledImage]]


def read_image_labels(path: Path, known_images: Iterable[str], collector: Collector) -> None:
    """Read a directory or a label file. A table may also refer to `known_images`."""
    if path.is_dir():
        labelled = _read_directory(FileIndex(path), collector)
    elif path.suffix.lower() in TABLE_SUFFIXES and not _is_tool_table(path):
        labelled = list(read_label_table(path, known_images, collector))
    else:
        labelled = _read_main_file(path, known_images, collector)
    labels: dict[tuple[str | None, str], set[int]] = defaultdict(set)
    for image, split, names in labelled:
        labels[split, image].update(map(collector.register_class, names))
    for (split, image), classes in labels.items():
        collector.add(split, image, image_labels=sorted(classes))


def _is_tool_table(path: Path) -> bool:
    return label_studio.is_table(path) or via.is_table(path) or hugging_face.is_table(path)


def _read_main_file(
    path: Path, known_images: Iterable[str], collector: Collector
) -> list[LabelledImage]:
    files = FileIndex(path.parent, main_file=path)
    if labelled := _read_tool_exports(files, collector).get(path):
        return labelled
    if _find_labelled_lists(files) and not is_label_table(path):
        return merge_labels(files, _read_lists(files, {path: None}, collector), collector)
    if path.suffix.lower() in (*TEXT_LABEL_SUFFIXES, *LABEL_FORMATS):
        reason = "it has only boxes" if find_layouts(files) else describe_file(path)
        raise InputError(f"No image-level labels were read from {path}: {reason}.")
    return list(read_label_table(path, known_images, collector))


def _read_directory(files: FileIndex, collector: Collector) -> list[LabelledImage]:
    by_file = _read_tool_exports(files, collector)
    tables = [p for p in files.find_by_suffix(*TABLE_SUFFIXES) if not _is_tool_table(p)]
    label_tables = list(filter(is_label_table, tables))
    for path, split in collector.find_file_splits(label_tables, files.root).items():
        with suppress(NoImagesError):  # a table about something else, such as the classes
            by_file[path] = list(read_label_table(path, (), collector, split, files.root))
    others = [path for path in tables if path not in label_tables]
    for path, split in infer_file_splits(others, files.root).items():
        with suppress(NoImagesError):
            if entries := read_split_table(path, collector, split, files.root):
                by_file[path] = entries
    lists = dict.fromkeys(_find_labelled_lists(files)) | find_split_lists(files)
    by_file |= _read_lists(files, lists, collector)
    labelled = merge_labels(files, by_file, collector)
    unread = _find_unread_files(files, by_file)
    names = {name for entry in labelled for name in entry.labels}
    # Directories are no classes if they are those of a YOLO dataset, or batches with labels.
    is_yolo = files.text_sidecars and list_configs(files)
    if not names or (not by_file and (is_yolo or (unread and is_group_level(names)))):
        raise _make_no_classes_error(files, unread)
    collector.record_all(DefectType.UNRECOGNISED_FILE, map(str, unread))
    collector.record_all(
        DefectType.UNSUPPORTED_IMAGE, map(str, files.find_by_suffix(*IMAGE_FORMATS))
    )
    return labelled


def _read_tool_exports(files: FileIndex, collector: Collector) -> _ByFile:
    """The labels in the files of annotation tools, for the files that have any."""
    by_file: _ByFile = defaultdict(list)
    for layout, parse_files in _PARSERS:
        if not (paths := layout.recognise(files)):
            continue
        box_log = Collector(collector.root, collector.options)  # for the defects of their boxes
        parsed = parse_files(files, paths, box_log)
        if not any(annotation.image_fields for annotation in parsed):
            continue
        for defect in box_log.get_defects():
            if defect.defect_type in (DefectType.UNFINISHED_TASK, DefectType.UNKNOWN_SUBSET):
                collector.record_all(defect.defect_type, defect.locations)
        class_fields = choose_class_fields(
            [annotation.image_fields for annotation in parsed], paths[0]
        )
        if layout is simple_layouts.LABELME:
            parsed = [_rename_after_label_file(annotation, files) for annotation in parsed]
        for annotation, image, group in find_listed_images(files, parsed, collector):
            if labels := tuple(get_class_values(annotation.image_fields, class_fields)):
                by_file[annotation.source].append(LabelledImage(image, group.split, labels))
            elif files.main_file:  # otherwise it is reported as unlisted
                collector.record(DefectType.UNLABELLED_IMAGE, image)
    return dict(by_file)


def _rename_after_label_file(annotation: Annotation, files: FileIndex) -> Annotation:
    """The image's name inside a file that is named like its image is often out of date."""
    stem = annotation.source.stem
    return replace(annotation, image=stem) if files.has_image(stem) else annotation


def _find_labelled_lists(files: FileIndex) -> list[Path]:
    """The text files in which each line has an image's name, and then its class."""
    paths = (
        path for path in files.find_label_candidates(".txt") if path not in files.text_sidecars
    )
    rows = {path: list(map(split_image_name, peek_lines(path))) for path in paths}
    return [p for p in rows if rows[p] and all(_parse_list_label(rest) for _, rest in rows[p])]


def _parse_list_label(text: str) -> tuple[str, ...]:
    """The class after an image's name in a list. Boxes, and paths of label files, are not one."""
    if _NOT_A_CLASS.search(text):
        return ()
    # More numbers may follow the class, as in Oxford's pets and Tiny ImageNet.
    return tuple(filter(None, [re.sub(r"(\s+\d+){2,}$", "", text)]))


def _read_lists(files: FileIndex, lists: Mapping[Path, str | None], log: DefectLog) -> _ByFile:
    """The split of each image in lists such as `train.txt`, and the class that may follow it."""
    by_file: _ByFile = {path: [] for path in lists}
    entries = list(read_split_lists(files, lists, {}))
    listed = {image for e in entries if e.split not in (TRAINVAL, None) for image in e.images}
    for source, split, name, images, rest in entries:
        if not (image := get_unique_image(images, source, name)):
            log.record(DefectType.MISSING_IMAGE, name)
        elif split != TRAINVAL or image not in listed:
            split = "train" if split == TRAINVAL else split
            by_file[source].append(LabelledImage(image, split, _parse_list_label(rest)))
    return by_file


def _find_unread_files(files: FileIndex, read: Collection[Path]) -> list[Path]:
    """The files that may have labels or splits. Those that are named like an image have boxes."""
    texts = files.find_by_suffix(*TEXT_LABEL_SUFFIXES, ".txt")
    skipped = {*read, *files.find_names_files(), *(p for p in texts if p.stem.startswith("README"))}
    texts = [path for path in texts if path not in skipped and not files.has_image(path.stem)]
    return files.find_by_suffix(*LABEL_FORMATS) + [
        path
        for path in texts
        if find_split_in_name(path.stem)
        or _LABEL_FILE_WORD.search(path.stem)
        or detect_format(path)
        or _contains_image_names(path, files)
    ]


def _contains_image_names(path: Path, files: FileIndex) -> bool:
    words = re.findall(r"[\w.-]+", read_head_and_tail(path))
    return any(is_image_name(w) or (not w.isdecimal() and files.has_image(w)) for w in set(words))


def _make_no_classes_error(files: FileIndex, unread: list[Path]) -> InputError:
    if layouts := find_layouts(files):
        name, (path, *_) = next(iter(layouts.items()))
        reason = f" {path.name} is in the layout {name}: give boxes to --data."
    else:
        others = unread + files.find_by_suffix(*BINARY_FORMATS)
        reason = f" Not read: {describe_files(others)}." if others else ""
    directories = sorted({Path(path).name for path in set(map(get_directory, files.images))})
    location = f" (in {format_list(directories, 4)})" if directories else ""
    return InputError(
        f"{files.root} has {len(files.images)} images{location} and no image-level labels for "
        f"them.{reason} Give a directory with a subdirectory for each class, or a CSV file with "
        "the columns image and label."
    )
