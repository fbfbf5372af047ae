"""YOLO labels: one text file for each image, with rows of `class cx cy w h` in fractions."""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from yolo9000.boxes import get_box_centres, get_box_sizes
from yolo9000.data.checking import DefectType
from yolo9000.data.formats import yolo_config
from yolo9000.data.formats.annotations import (
    Corners,
    compute_bounding_box,
    convert_centred_box,
    match_label_files,
)
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.directory_matching import normalise_path
from yolo9000.data.formats.image_finder import ImageNames, get_directory
from yolo9000.data.formats.layout import (
    FileIndex,
    Layout,
    OutputImage,
    group_by_split,
    split_fields,
    write_lines,
)
from yolo9000.data.formats.split_lists import assign_splits, find_split_lists
from yolo9000.data.formats.text_layouts import group_sidecars
from yolo9000.data.formats.yolo_config import Config
from yolo9000.data.sample import FRACTIONS, MAX_FRACTION
from yolo9000.errors import InputError, format_list
from yolo9000.files import read_names, read_numbered_lines

ClassNames = dict[int, str] | None
"""The name of each class id, or None if the ids themselves are the names."""


class _Row(NamedTuple):
    line: int
    label: int
    values: Sequence[float]


def recognise(files: FileIndex) -> list[Path]:
    """The config files if there are any, or else the label files."""
    groups = group_sidecars(files)
    if groups and "YOLO" not in groups:  # Roboflow puts a data.yaml next to DOTA's rows too
        return []
    labels = groups.get("YOLO", [])
    return yolo_config.find_configs(files, {path.parent for path in labels}) or labels


def read_class_names(lists: Iterable[Path]) -> ClassNames:
    """The classes in a dataset's names files, which must all be the same."""
    contents = {tuple(read_names(path)): path for path in lists}
    if ("",) in contents:
        raise InputError(f"{contents['',]} is empty. Write one class on each line.")
    if len(contents) > 1:
        raise InputError(
            f"These lists of classes disagree: {format_list(contents.values())}. "
            "If they belong to different datasets, give the directory of each by itself."
        )
    return {n: name for n, name in enumerate(next(iter(contents))) if name} if contents else None


def get_class_name(class_id: float, names: ClassNames, where: str) -> str:
    """The name of a class id that was read at `where`. An id without a name is an error."""
    is_index = class_id.is_integer() and class_id >= 0
    if is_index and (names is None or class_id in names):
        return names[int(class_id)] if names else str(int(class_id))
    expected = f"one of the {len(names)} named classes" if names else "a whole number"
    hint = "Class ids count from 0. Correct it" + (", or add its name" if names else "")
    if names and is_index and class_id < max(names):
        hint = "Its line in the list of names is blank. Write the name on that line"
    raise InputError(f"{where}: class {class_id:g} is not {expected}. {hint}.")


def read(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    if paths[0].suffix.lower() not in yolo_config.CONFIG_SUFFIXES:
        _read_dataset(files, None, collector)
        collector.record_all(DefectType.UNUSED_CONFIG, map(str, yolo_config.list_configs(files)))
        return
    directories = {path.parent for path in files.text_sidecars}
    used: set[Path] = set()
    for path in paths:
        root = yolo_config.find_dataset_root(path, files.root, directories)
        config = yolo_config.read_config(normalise_path(path), normalise_path(root))
        used.update(_read_dataset(files, config, collector))
    if not files.main_file and any(path.parent != files.root for path in paths):
        unused = (path for path in files.text_sidecars if normalise_path(path) not in used)
        collector.record_all(DefectType.NO_CONFIG, map(str, unused))


def _read_dataset(files: FileIndex, config: Config | None, collector: Collector) -> Iterable[Path]:
    """Read what `config` describes, or without one all of `files`. Returns the label files."""
    sources, missing_splits = config.split_sources() if config else ({}, {})
    # A config file, or a list of images, may point outside its own directory.
    directories = config.list_image_directories(chain(*sources.values())) if config else []
    root = config.root if config else normalise_path(files.root)
    files = FileIndex(root, *directories, *map(_get_labels_directory, directories))
    label_files = _match_label_files(files, collector)
    if sources:
        splits = _list_split_images(files, sources, collector)
    else:
        splits = _assign_images(files, label_files, collector)
    listed = {image for images in splits.values() for image in images}
    unlisted = sorted(label_files.keys() - listed) if sources else []
    for name, error in missing_splits.items():
        # Roboflow names all three splits, even those that it does not export. But if labelled
        # images are left over, the path is probably wrong.
        if unlisted and name != "test":
            raise error
        collector.record(DefectType.MISSING_SPLIT, f"{name} in {config and config.path.name}")
    collector.record_all(DefectType.NO_SPLIT, unlisted)

    names = config.names if config and config.names else read_class_names(files.find_names_files())
    if not names and (unread := [p for p in files.find_by_suffix(".yaml") if p.stem == "data"]):
        raise yolo_config.make_no_names_error(unread[0])
    names = names or yolo_config.find_names_above(root, label_files)
    rows = {}
    for image in filter(listed.__contains__, label_files):
        with collector.catch_read_errors():
            rows[image] = _read_rows(label_files[image], names)
    all_rows = list(chain(*rows.values()))
    names = names or {row.label: str(row.label) for row in all_rows}
    class_index = collector.register_class_ids(dict(sorted(names.items())))
    box_of = _create_box_parser([row.values for row in all_rows], config)
    source = config.path if config else None
    labelled_directories = set(map(get_directory, label_files))
    for split, images in splits.items():
        backgrounds = set[str]()
        if config and config.is_ultralytics:
            backgrounds = _find_background_directories(
                images, labelled_directories, is_listed=bool(sources)
            )
        for image in dict.fromkeys(images):
            if image in rows:
                with collector.catch_read_errors():
                    path = label_files[image]
                    boxes = [(box_of(r, path), class_index[r.label], False) for r in rows[image]]
                    collector.add(split, image, boxes, FRACTIONS, source=source)
            elif image not in label_files and get_directory(image) in backgrounds:
                collector.record(DefectType.BACKGROUND, image)
                collector.add(split, image, (), FRACTIONS, source=source)
            elif image not in label_files:
                collector.record(DefectType.NO_LABEL_FILE, image)
    return label_files.values()


def _find_background_directories(
    images: list[str], labelled: set[str], is_listed: bool
) -> set[str]:
    """The directories of a split in which an image without a label file is a background image.

    That is Ultralytics' rule. It is not applied to a split that has no labels at all.

    Args:
        labelled: The image directories in which some image has a label file.
        is_listed: The config file names this split, so all its directories are meant as data.
    """
    directories = set(map(get_directory, images))
    mirrored = {
        f
        for f in directories
        if (path := _get_labels_directory(Path(f))) != Path(f) and path.is_dir()
    }
    with_labels = (directories & labelled) | mirrored
    return directories if with_labels and is_listed else with_labels


def _get_labels_directory(directory: Path) -> Path:
    """Ultralytics' label directory for these images: the last "images" becomes "labels"."""
    before, match, after = str(directory).rpartition("images")
    return Path(f"{before}labels{after}") if match else directory


def _assign_images(
    files: FileIndex, label_files: dict[str, Path], collector: Collector
) -> dict[str | None, list[str]]:
    """The images of each split, if no config file names the splits."""
    locations = {image: label_files.get(image) or Path(image) for image in files.images}
    splits = defaultdict(list)
    for image, names in assign_splits(files, locations, collector).items():
        for split in names:
            splits[split].append(image)
    return splits


def _list_split_images(
    files: FileIndex, sources: dict[str, list[Path]], collector: Collector
) -> dict[str | None, list[str]]:
    """The images in each split's directories and lists."""
    splits: dict[str | None, list[str]] = defaultdict(list)
    lists = []
    for split, source in ((split, path) for split, paths in sources.items() for path in paths):
        if source.is_dir():
            splits[split] += [i for i in files.images if i.startswith(f"{source}{os.sep}")]
        else:
            lists.append(
                ImageNames(source, source.parent, yolo_config.read_image_list(source), split)
            )
    for listed, images in zip(lists, files.find(lists), strict=True):
        splits[str(listed.split)] += filter(None, images)
        missing = (name for name, image in zip(listed.names, images, strict=True) if not image)
        collector.record_all(
            DefectType.MISSING_IMAGE, (n for n in missing if not n.startswith("#"))
        )
    return splits


def _match_label_files(files: FileIndex, collector: Collector) -> dict[str, Path]:
    """The label file of each image that has one."""
    groups = group_sidecars(files)
    paths = groups.get("YOLO", []) if groups else list(files.text_sidecars)
    # A text file without an image is a label file only if it is among other label files.
    directories = {path.parent for path in paths}
    lists = {*files.find_names_files(), *find_split_lists(files)}
    paths += [
        path
        for path in files.find_by_suffix(".txt")
        if path not in files.text_sidecars
        and path not in lists
        and (path.parent in directories or _is_among_labels(path, files))
    ]
    pairs = match_label_files(files, dict.fromkeys(paths, ""))
    collector.record_all(DefectType.NO_IMAGE, map(str, sorted(set(paths) - set(pairs.values()))))
    return pairs


def _is_among_labels(path: Path, files: FileIndex) -> bool:
    return "labels" in path.parts[len(files.root.parts) : -1]


def _read_rows(path: Path, names: ClassNames) -> list[_Row]:
    rows = []
    for number, line in read_numbered_lines(path):
        try:
            label, *values = map(float, split_fields(line))
        except ValueError:
            values = []
        if len(values) < 4:
            raise InputError(
                f"{path}, line {number}: expected the five numbers `class cx cy w h`, or a class "
                f"and a polygon, not {line[:60]!r}. Correct that line."
            )
        if not names or label not in names:
            get_class_name(label, names, f"{path}, line {number}")  # raises if the id is invalid
        rows.append(_Row(number, int(label), array("d", values)))
    return rows


def _create_box_parser(
    rows: list[Sequence[float]], config: Config | None
) -> Callable[[_Row, Path], Corners]:
    """A function from a row to its box. One row can be ambiguous, so all rows are looked at first.

    After the class comes a box, a polygon (which may be an oriented box), or a box with keypoints.
    After that, a prediction may have its confidence, and a tracked object its track id.
    """
    long = [values for values in rows if len(values) > 5]
    keypoints = (config.keypoint_values if config else 0) or _infer_keypoint_values(long)
    has_track_id = all(values[-1].is_integer() and values[-1] >= 1 for values in long) and (
        len(long) > 2 or any(values[-1] > MAX_FRACTION for values in long)
    )
    has_confidence = all((len(values) - has_track_id) % 2 for values in long)

    def parse_box(row: _Row, path: Path) -> Corners:
        values, count = row.values, len(row.values)
        is_box = count - has_track_id <= 5 or (keypoints and 0 <= count - 4 - keypoints <= 2)
        values = values[: 4 if is_box else count - has_track_id - has_confidence]
        if len(values) % 2:
            raise InputError(
                f"{path}, line {row.line}: a polygon needs an x and a y for each point."
            )
        if max(map(abs, values)) > MAX_FRACTION:
            raise InputError(
                f"{path}, line {row.line}: coordinates must be fractions of the image (0 to 1). "
                "Divide pixel values by the image's width and height."
            )
        return convert_centred_box(*values) if is_box else compute_bounding_box(values)

    return parse_box


def _infer_keypoint_values(rows: list[Sequence[float]]) -> int:
    """How many numbers follow each box, if every third is a visibility flag (0, 1 or 2); else 0."""
    if len(lengths := set(map(len, rows))) != 1 or (count := lengths.pop() - 4) % 3:
        return 0
    flags = [flag for values in rows for flag in values[6::3]]
    # A few 0s and 1s could also be the coordinates of a polygon at the image's edge.
    return count if set(flags) <= {0, 1, 2} and (2 in flags or len(flags) > 3 or count % 2) else 0


def write(
    directory: Path, images: Sequence[OutputImage], classes: Sequence[str], _: object
) -> None:
    for image in images:
        boxes = image.boxes
        rows = np.hstack([get_box_centres(boxes.corners), get_box_sizes(boxes.corners)]) / (
            image.size * 2
        )
        lines = (
            f"{label % len(classes)} {' '.join(f'{value:.6f}' for value in row)}"
            for label, row in zip(boxes.labels, rows, strict=True)
        )
        write_lines(directory / "labels" / image.split / f"{image.stem}.txt", lines)
    splits = {split: f"images/{split}" for split in group_by_split(images)}
    # Ultralytics requires both keys. If `val` is the same as `train`, it is read back as absent.
    config: dict[str, object] = {"train": None, "val": splits.get("train"), **splits}
    config |= {"nc": len(classes), "names": list(classes)}
    text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    (directory / "data.yaml").write_text(text, encoding="utf-8")


LAYOUT = Layout(recognise, read, write)
