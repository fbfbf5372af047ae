"""KITTI, DOTA and VisDrone. Like YOLO they have a `.txt` file for each image, but in pixels.

    KITTI: class truncation occlusion alpha x0 y0 x1 y1, then seven numbers of a 3D box
    DOTA: x1 y1 x2 y2 x3 y3 x4 y4 class difficult
    VisDrone: x,y,width,height,score,category,truncation,occlusion

`group_sidecars` tells the four apart by their rows.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path

from yolo9000.data.formats import annotations
from yolo9000.data.formats.annotations import Annotation, Shape
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.layout import FileIndex, Layout, is_number, peek_lines, split_fields
from yolo9000.data.sample import MAX_FRACTION
from yolo9000.errors import InputError
from yolo9000.files import read_text
from yolo9000.wordtree.nodes import UNKNOWN_CLASS

_SAMPLED_FILES = 3  # of each directory
_DOTA_HEADER = re.compile(r"\s*(imagesource|gsd|acquisition dates)\s*:", re.IGNORECASE)
_NO_ROW = re.compile(r"[\s,;]*(#(\s.*)?)?")  # a comment, but not a spreadsheet's #N/A
_VISDRONE_CLASSES = (
    *(UNKNOWN_CLASS, "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle"),
    *("awning-tricycle", "bus", "motor", "others"),
)


def _parse_kitti_row(fields: list[str]) -> Shape | None:
    """A prediction has a 16th field, its confidence."""
    if len(fields) not in (15, 16) or not all(map(is_number, fields[1:])):
        return None
    if is_number(label := fields[0]) or label.endswith(":"):  # a polygon, or a calibration matrix
        return None
    is_ignored = label.lower() == "dontcare"
    return Shape(UNKNOWN_CLASS if is_ignored else label, list(map(float, fields[4:8])), is_ignored)


def _parse_dota_row(fields: list[str]) -> Shape | None:
    if len(fields) < 9 or not all(map(is_number, fields[:8])):
        return None
    points, words = list(map(float, fields[:8])), fields[8:]
    is_difficult = bool(float(words.pop())) if words[1:] and is_number(words[-1]) else False
    # With a number for its class, only the pixels tell it from a YOLO polygon with a track id.
    if is_number(words[0]) and not (len(fields) == 10 and fields[9] in ("0", "1", "2")):
        return None
    if is_number(words[0]) and max(points[1:]) <= MAX_FRACTION:
        return None
    return Shape(" ".join(words), annotations.compute_bounding_box(points), is_difficult)


def _parse_visdrone_row(fields: list[str]) -> Shape | None:
    """A score of 0 marks a box to ignore, and category 0 an ignore region."""
    if len(fields) != 8 or not all(map(is_number, fields)):
        return None
    x, y, width, height, score, category, *flags = map(float, fields)
    has_flags = all(flag in (-1, 0, 1, 2) for flag in flags)
    if not has_flags or category not in range(len(_VISDRONE_CLASSES)):
        return None
    if max(abs(y), width, height) <= MAX_FRACTION and not all(map(str.isdecimal, fields[:4])):
        return None  # a YOLO box with a keypoint
    corners = x, y, x + width, y + height
    return Shape(_VISDRONE_CLASSES[int(category)], corners, not score or not category)


# The parser of each layout's rows, which gives None for any other row, and the rows' form.
_ROW_FORMATS: dict[str, tuple[Callable[[list[str]], Shape | None], str]] = {
    "KITTI": (_parse_kitti_row, "a class and 14 numbers"),
    "DOTA": (_parse_dota_row, "`x1 y1 x2 y2 x3 y3 x4 y4 class difficult`"),
    "VisDrone": (
        _parse_visdrone_row,
        "`x,y,width,height,score,category,truncation,occlusion` with a category from 0 to 11",
    ),
}


def _detect_row_layout(line: str) -> str | None:
    fields = split_fields(line)
    for name, (parse_row, _) in _ROW_FORMATS.items():
        if parse_row(fields):
            return name
    if _DOTA_HEADER.match(line):
        return "DOTA"
    return "YOLO" if fields[1:] and all(map(is_number, fields[:2])) else None


def _detect_directory_layout(paths: Iterable[Path]) -> str | None:
    """The layout of most rows in the first files: "" if all are blank, None if it is unknown."""
    sampled = islice(filter(None, map(peek_lines, paths)), _SAMPLED_FILES)
    if not (names := [_detect_row_layout(line) for lines in sampled for line in lines]):
        return ""
    # A damaged row of another layout looks like YOLO's, so YOLO loses a tie.
    return max(filter(None, names), key=lambda n: (names.count(n), n != "YOLO"), default=None)


def group_sidecars(files: FileIndex) -> dict[str, list[Path]]:
    """The text files of "YOLO", "KITTI", "DOTA" and "VisDrone", for those that a dataset has."""
    by_directory = defaultdict(list)
    for path in () if files.main_file else files.text_sidecars:
        by_directory[path.parent].append(path)
    layouts = {
        directory: _detect_directory_layout(paths) for directory, paths in by_directory.items()
    }
    by_name = {directory.name: layout for directory, layout in layouts.items() if layout}
    is_blank = set(layouts.values()) == {""}
    main_layout = next(iter(by_name.values()), "YOLO" if is_blank else None)
    groups: dict[str, list[Path]] = defaultdict(list)
    for directory, paths in by_directory.items():
        # Unknown rows are reported by the reader, except those of KITTI's `calib` and `planes`.
        is_other_data = layouts[directory] is None and main_layout == "KITTI"
        default = None if is_other_data else main_layout
        if layout := layouts[directory] or by_name.get(directory.name, default):
            groups[layout] += paths
    return groups


def _recognise_layout(name: str, files: FileIndex) -> list[Path]:
    """Label files without an image are included, so that they are reported."""
    paths = set(group_sidecars(files).get(name, []))
    directories, lists = {path.parent for path in paths}, set(files.find_names_files())
    return [
        path
        for path in files.find_by_suffix(".txt")
        if path in paths
        or (
            path.parent in directories
            and path not in lists
            and _detect_directory_layout([path]) == name
        )
    ]


def _read_layout(name: str, files: FileIndex, paths: list[Path], collector: Collector) -> None:
    parse_row, row_format = _ROW_FORMATS[name]
    parsed = []
    for path in paths:
        with collector.catch_read_errors():
            shapes = []
            for number, line in enumerate(read_text(path).split("\n"), start=1):
                if shape := parse_row(split_fields(line)):
                    shapes.append(shape)
                elif not _NO_ROW.fullmatch(line) and not _DOTA_HEADER.match(line):
                    raise InputError(
                        f"{path}, line {number}: expected a {name} row of {row_format}, "
                        f"not {line[:60]!r}. Correct that line."
                    )
            parsed.append(Annotation(path, "", shapes))
    annotations.add_sidecars(files, paths, parsed, collector)


KITTI, DOTA, VISDRONE = (
    Layout(partial(_recognise_layout, name), partial(_read_layout, name)) for name in _ROW_FORMATS
)
