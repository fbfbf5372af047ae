"""Image-level labels in a table: a column of labels, or a column of 0 and 1 for each class."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from yolo9000.csv_files import Rows, normalise_header, read_table, sniff_delimiter
from yolo9000.data.checking import DefectLog, DefectType
from yolo9000.data.formats.class_directories import LabelledImage
from yolo9000.data.formats.csv_boxes import LABEL_COLUMNS, find_columns
from yolo9000.data.formats.image_finder import (
    ImageIndex,
    ImageNames,
    get_unique_image,
    is_image_name,
    list_images,
    resolve_conflicts,
    strip_image_suffix,
)
from yolo9000.data.formats.layout import read_head_and_tail
from yolo9000.data.splits import parse_split, split_name
from yolo9000.errors import InputError, format_list

_Reference = tuple[str | None, str]
"""A row's split, and the text in its image column."""
_Matches = dict[_Reference, Sequence[str]]
"""The candidate images of each reference that has any."""

_LABEL_SEPARATOR = re.compile(r"[,;|]")
_FLAG = re.compile(r"(?P<set>1([.,]0+)?|true|yes)|0([.,]0+)?|false|no|", re.IGNORECASE)
_MAX_HEADER_ROW = 50
_SAMPLED_ROWS = 20
_ROBOFLOW_TABLE = "_classes"
_OTHER_COLUMN = re.compile(  # of predictions, or of boxes
    r"score|confidence|probability|b?box(es|.)?|polygons?|points|coord(inate)?s|left|top"
    r"|(b?box)?(c?[xy][01]?|[xy](min|max|cent(er|re))|(min|max)[xy])"
)


class _Row(NamedTuple):
    line: int
    image: str
    labels: Sequence[str] | None  # None if the table has no labels
    split: str = ""


class NoImagesError(InputError):
    """A table names none of the images."""


def is_label_table(path: Path) -> bool:
    """Whether a table in a dataset has image-level labels, and not boxes or predictions."""
    rows = sniff_delimiter(read_head_and_tail(path), path)[1]
    if "submission" in path.stem.lower():
        return False
    if path.stem != _ROBOFLOW_TABLE:
        for _, row in rows:
            words = normalise_header(row)
            is_header = any(word and re.fullmatch(LABEL_COLUMNS["image"], word) for word in words)
            if is_header and any(map(_OTHER_COLUMN.fullmatch, words)):
                return False
    if _find_flag_columns(rows, path) or any(find_columns(r, LABEL_COLUMNS, path) for _, r in rows):
        return True
    # A table whose header was not recognised has some other column, such as a caption.
    rows = [(line, row) for line, row in rows if len(list(filter(None, row))) > 1]
    return _has_two_columns(rows) and is_image_name(next(filter(None, rows[0][1])))


def read_label_table(
    path: Path,
    known_images: Iterable[str],
    log: DefectLog,
    default_split: str | None = None,
    root: Path | None = None,
) -> Iterator[LabelledImage]:
    """Read a CSV file whose images are among `known_images`, or under `root` or its directory."""
    rows = list(_read_rows(path))
    if not any(row.labels for row in rows):
        raise InputError(f"{path} has no row with a label. Fill in its label column.")
    log.record_all(
        DefectType.NO_LABEL, (f"{path}, line {row.line}" for row in rows if not row.labels)
    )
    return _resolve_rows(rows, path, known_images, log, default_split, root or path.parent)


def read_split_table(
    path: Path, log: DefectLog, default_split: str | None, root: Path
) -> list[LabelledImage]:
    """The images in a table that gives only their splits. Any other table gives none."""
    start = sniff_delimiter(read_head_and_tail(path), path)[1]
    columns = [
        index
        for _, header in start
        if not any(map(is_image_name, header))
        for index, word in enumerate(normalise_header(header))
        if re.fullmatch(LABEL_COLUMNS["split"], word)
    ]
    if not start or (not columns and len(list(filter(None, start[-1][1]))) > 2):
        return []
    rows = []
    for line, cells in read_table(path):
        if images := list(filter(is_image_name, cells)):
            others = cells[columns[0] :][:1] if columns else [c for c in cells if c not in images]
            split = "".join(others)
            if not (columns or (parse_split(split) if split else default_split)):
                return []
            rows.append(_Row(line, images[0], None, split))
    return list(_resolve_rows(rows, path, (), log, default_split, root)) if rows else []


def _resolve_rows(
    rows: list[_Row],
    path: Path,
    known_images: Iterable[str],
    log: DefectLog,
    default_split: str | None,
    root: Path,
) -> Iterator[LabelledImage]:
    """Find each row's image and split. Rows whose label is blank are left out."""
    cells = {row.split for row in rows}
    default_split = default_split or ("train" if any(cells) else None)
    splits = {cell: parse_split(cell) if cell else default_split for cell in cells}
    references = list(dict.fromkeys((splits[row.split], row.image) for row in rows))
    images = _find_images(references, path, known_images, root)
    for row in (row for row in rows if row.labels or row.labels is None):
        where, split = f"{path}, line {row.line}", splits[row.split]
        if not (image := images.get((split, row.image))):
            log.record(DefectType.MISSING_IMAGE, where)
        elif row.split and not split:
            raise InputError(f"{where} has the split {row.split!r}. Write train, val or test.")
        else:
            yield LabelledImage(image, split, tuple(row.labels or ()))


def _split_labels(cell: str) -> list[str]:
    """The labels in a cell, which may be a list as Python prints it."""
    if is_list := cell.startswith("[") and cell.endswith("]"):
        cell = cell[1:-1]
    names = (name.strip(" '\"" if is_list else None) for name in _LABEL_SEPARATOR.split(cell))
    return list(filter(None, names))


def _read_rows(path: Path) -> Iterator[_Row]:
    table = read_table(path)
    if flags := _find_flag_columns(table, path):
        yield from _read_flag_rows(table, *flags, path)
        return
    for start, (_, header) in enumerate(table, start=1):
        if columns := find_columns(header, LABEL_COLUMNS, path):
            for line, cells in table[start:]:
                if any(cells[len(header) :]):
                    raise InputError(
                        f"{path}, line {line} has more cells than the header. "
                        "If it has several labels, put them in one pair of quotes."
                    )
                cell_at = dict(enumerate(cells))
                image, labels, split = (cell_at.get(columns.get(r, -1), "") for r in LABEL_COLUMNS)
                yield _Row(line, image, _split_labels(labels), split)
            return
    rows = [(line, cells) for line, row in table if len(cells := list(filter(None, row))) > 1]
    if not _has_two_columns(rows):
        raise InputError(f"{path} needs a header row with the columns `image` and `label`.")
    yield from (_Row(line, image, _split_labels(labels)) for line, (image, labels) in rows)


def _has_two_columns(rows: Rows) -> bool:
    """Whether a table without a header has exactly two columns: the image and its labels."""
    pairs = [list(filter(None, row)) for _, row in rows]
    if any(len(cells) != 2 for cells in pairs):
        return False
    return not all(split_name(cells[1]) for cells in pairs[1:] or pairs)


def _find_flag_columns(table: Rows, path: Path) -> tuple[int, dict[str, int], list[int]] | None:
    """The header's index, the image and split columns, and the columns of 0 and 1, if any."""
    for start, (_, header) in enumerate(table[:_MAX_HEADER_ROW]):
        words, rows = (
            normalise_header(header),
            [row for _, row in table[start + 1 : start + 1 + _SAMPLED_ROWS]],
        )
        columns = [["".join(row[i : i + 1]) for row in rows] for i in range(len(words))]
        flags = [i for i, cells in enumerate(columns) if words[i] and _is_flag_column(cells)]
        roles = {
            role: index
            for index, word in reversed(list(enumerate(words)))
            for role, pattern in LABEL_COLUMNS.items()
            if word and index not in flags and re.fullmatch(pattern, word)
        }
        if "image" not in roles or not rows:
            continue
        has_label = "label" in roles or not {"label", "labels", "class"}.isdisjoint(words)
        has_only_flags = len(flags) + len(roles) == len(list(filter(None, words)))
        is_plain = len(flags) > 1 and has_only_flags and not has_label
        if flags and (is_plain or path.stem == _ROBOFLOW_TABLE):
            return start, roles, flags
    return None


def _is_flag_column(cells: list[str]) -> bool:
    """A column with a few other cells is still one, so that those are reported."""
    filled = list(filter(None, cells))
    return 2 * sum(bool(_FLAG.fullmatch(cell)) for cell in filled) >= len(filled)


def _read_flag_rows(
    table: Rows, start: int, roles: dict[str, int], flags: list[int], path: Path
) -> Iterator[_Row]:
    header = table[start][1]
    for line, cells in table[start + 1 :]:
        cell_at, labels = dict(enumerate(cells)), []
        for index in sorted({*flags, *range(len(header), len(cells))}):
            match = _FLAG.fullmatch(cell := cell_at.get(index, ""))
            if not match or (cell and index >= len(header)):
                raise InputError(
                    f"{path}, line {line} has {cell[:30]!r} in column {index + 1}. "
                    "Write 0 or 1 for each class in the header."
                )
            # Roboflow gives the images that have no class a column of their own.
            if match["set"] and header[index].lower() != "unlabeled":
                labels.append(header[index])
        image, split = (cell_at.get(roles.get(role, -1), "") for role in ("image", "split"))
        yield _Row(line, image, labels, split)


def _find_images(
    references: list[_Reference], table: Path, known_images: Iterable[str], root: Path
) -> dict[_Reference, str | None]:
    """The image of each reference, which is a path, a file name, or the number that ends one."""
    paths = {
        reference: str(table.parent / reference[1].replace("\\", "/")) for reference in references
    }
    exists = [is_image_name(path) and os.path.isfile(path) for path in paths.values()]  # noqa: PTH113 (Path.is_file raises if a name is too long)
    if all(exists):
        return dict(paths)
    # If some paths start from the table's directory, it is not about the images of other datasets.
    by_real_path = {} if any(exists) else {os.path.realpath(i): i for i in known_images}
    known = list(by_real_path.values())
    nearby = [i for i in list_images(root) if os.path.realpath(i) not in by_real_path]

    # The whole column is either names or numbers, whichever matches more images.
    interpretations = [
        [
            _match_by_name(references, known, table, None),
            _match_by_name(references, nearby, table, root),
        ],
        [_match_by_number(references, known), _match_by_number(references, nearby)],
    ]
    chosen = max(
        interpretations, key=lambda interpretation: max(map(_match_counts, interpretation))
    )
    worse, best = sorted(chosen, key=_match_counts)
    if not best:
        examples = format_list((name for _, name in references), 3)
        raise NoImagesError(
            f"None of the images that {table} names ({examples}) is under its directory or in a "
            "--data dataset. Write each image's path relative to that directory."
        )
    # If the known and the nearby images both match well, a reference to both is ambiguous.
    also = worse if 2 * _match_counts(worse)[0] > _match_counts(best)[0] else {}
    images = [
        get_unique_image([*matches, *also.get(r, ())], table, r[1]) for r, matches in best.items()
    ]
    names = [
        Path(image or "").name if _normalise_integer(name) else name
        for (_, name), image in zip(best, images, strict=True)
    ]
    return dict(
        zip(best, resolve_conflicts(ImageNames(table, table.parent, names), images), strict=True)
    )


def _match_by_name(
    references: list[_Reference], images: list[str], table: Path, root: Path | None
) -> _Matches:
    """`root` is None for images of other datasets, which have separate directories and splits."""
    names = defaultdict(list)
    for split, name in references:
        names[split].append(name)
    groups = [ImageNames(table, table.parent, n, s if root else None) for s, n in names.items()]
    return {
        (split, name): matches
        for split, candidates in zip(
            names, ImageIndex(images, root).find_candidates(groups), strict=True
        )
        for name, matches in zip(names[split], candidates, strict=True)
        if matches and images
    }


def _match_by_number(references: list[_Reference], images: list[str]) -> _Matches:
    numbered = defaultdict(list)
    for image in images:
        if digits := re.search(r"\d+$", strip_image_suffix(image)):
            numbered[_normalise_integer(digits[0])].append(image)
    return {r: numbered[key] for r in references if (key := _normalise_integer(r[1])) in numbered}


def _normalise_integer(text: str) -> str:
    """A whole number without its leading zeros, or "" for any other text."""
    digits = re.fullmatch(r"(\d+)(?:[.,]0+)?", text)
    return (digits[1].lstrip("0") or "0") if digits else ""


def _match_counts(matches: _Matches) -> tuple[int, int]:
    """How many references have exactly one image, and how many have any."""
    return sum(len(images) == 1 for images in matches.values()), len(matches)
