"""Label Studio's JSON, JSON-MIN and CSV exports: tasks, with regions and whole-image choices.

The JSON export has a list of results for each annotation. Those of one region share an id. The
other two have a row for each annotation and a field for each control, and no such ids.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from yolo9000.csv_files import TABLE_SUFFIXES
from yolo9000.data.checking import DefectType
from yolo9000.data.formats import annotations
from yolo9000.data.formats.annotations import Annotation
from yolo9000.data.formats.class_fields import Region, assign_region_classes
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.image_finder import is_image_name
from yolo9000.data.formats.label_studio_project import LOCAL_FILES, write_project
from yolo9000.data.formats.label_studio_shapes import GEOMETRY_KEYS, compute_corners
from yolo9000.data.formats.layout import (
    FileIndex,
    Layout,
    has_columns,
    is_json_with,
    read_json,
    read_records,
)
from yolo9000.data.sample import FRACTIONS
from yolo9000.errors import InputError, warn_input

_HINT = "Export the project from Label Studio again, as JSON."
_METADATA_KEYS = frozenset(
    "id annotation_id annotator created_at updated_at lead_time agreement".split()  # noqa: SIM905
)

_Row = dict[str, Any]


class _Result(msgspec.Struct):
    id: str | int | None = None
    from_name: str = "choices"
    to_name: str = ""
    item_index: int | None = None
    value: dict[str, Any] = {}
    original_width: Any = None
    original_height: Any = None


class _Submission(msgspec.Struct):
    """One annotator's work on a task."""

    id: int | None = None
    result: list[_Result] = []
    was_cancelled: bool = False
    skipped: bool = False
    ground_truth: bool = False
    created_at: str | None = None
    updated_at: str | None = None

    def get_precedence(self) -> tuple[bool, float, int]:
        seconds = 0.0
        with suppress(ValueError, OverflowError, OSError):
            seconds = datetime.fromisoformat(self.updated_at or self.created_at or "").timestamp()
        return self.ground_truth, seconds, self.id or 0


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Submission] = []
    completions: list[_Submission] = []  # what `annotations` was called before version 1


class _Choices(msgspec.Struct):
    choices: list[str | list[str]] = []  # a nested choice is its path, as in `taxonomy`
    taxonomy: list[list[str]] = []

    def list_values(self) -> list[str]:
        paths = ([choice] if isinstance(choice, str) else choice for choice in self.choices)
        return [path[-1] for path in (*paths, *self.taxonomy) if path]


@dataclass
class _Merged:
    """The results of one region, or of the whole image."""

    value: dict[str, Any]
    labels: dict[str, list[str]]
    fields: dict[str, list[str]]


def is_table(path: Path) -> bool:
    return has_columns(path, "annotationid", "annotator")


def _has_predictions(path: Path) -> bool:
    return is_json_with(path, "[", "data", "predictions")


def recognise(files: FileIndex) -> list[Path]:
    """Exports; or if there is none, files of predictions that are yet to be imported."""
    tables = files.find_label_candidates(*TABLE_SUFFIXES)
    documents = files.find_label_candidates(".json")
    exports = [
        path
        for path in documents
        if is_json_with(path, "[", "data", "annotations|completions")
        or (is_json_with(path, "[", "original_width|annotation_id") and not _has_predictions(path))
    ] + [path for path in tables if is_table(path)]
    return exports or list(filter(_has_predictions, documents))


def read(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    annotations.add_listed(files, parse_files(files, paths, collector), collector)


def parse_files(files: FileIndex, paths: list[Path], collector: Collector) -> list[Annotation]:
    parsed: list[Annotation] = []
    for path in paths:
        with collector.catch_read_errors():
            if path.suffix.lower() == ".json":
                rows = read_json(path, list[_Row], _HINT)
            else:
                rows = read_records(path, "annotationid", _METADATA_KEYS)
            try:
                parsed += assign_region_classes(
                    list(_parse_tasks(rows, path, collector)), path, collector
                )
            except msgspec.ValidationError as error:
                raise InputError(f"Cannot read {path}: {error}. {_HINT}") from None
    return parsed


def _parse_tasks(
    rows: list[_Row], path: Path, collector: Collector
) -> Iterator[tuple[Annotation, list[Region]]]:
    """Each image's annotation and regions, from the ground truth or else the latest submission."""
    per_region = _find_region_controls([row for row in rows if not _is_full_task(row)])
    submissions: dict[str, list[tuple[_Submission, list[_Result]]]] = {}
    for row in rows:
        # Every exported task has `annotations`, so predictions that await review are never read.
        if "predictions" in row and row.keys().isdisjoint(("annotations", "completions")):
            warn_input(f"{path} has a model's predictions, which nobody has reviewed.")
            row["annotations"] = row["predictions"]
        task = msgspec.convert(
            row if _is_full_task(row) else _expand_row(row, per_region), _Task, strict=False
        )
        images = _find_images(task.data, path)
        default = images.get("image") or next(iter(images.values()))
        finished = (
            s for s in task.annotations or task.completions if not (s.was_cancelled or s.skipped)
        )
        submissions.setdefault(default, [])
        for submission in finished:
            # A task may have a list of images, or several <Image> tags.
            results = {images[key]: list[_Result]() for key in images if isinstance(key, int)}
            results.setdefault(default, [])
            for result in submission.result:
                key = result.to_name if result.item_index is None else result.item_index
                results.setdefault(images.get(key, default), []).append(result)
            for image, members in results.items():
                submissions.setdefault(image, []).append((submission, members))
    for image, candidates in submissions.items():
        if candidates:
            _, chosen = max(reversed(candidates), key=lambda pair: pair[0].get_precedence())
            yield _parse_results(chosen, image, path, collector)
        else:
            collector.record(DefectType.UNFINISHED_TASK, image)


def _is_full_task(row: _Row) -> bool:
    return isinstance(row.get("data"), dict) and "annotation_id" not in row


def _parse_results(
    results: list[_Result], image: str, path: Path, collector: Collector
) -> tuple[Annotation, list[Region]]:
    merged: dict[object, _Merged] = defaultdict(lambda: _Merged({}, {}, {}))
    for result in results:
        entry = merged[_make_geometry_key(result.value) if result.id is None else result.id]
        size = {"original_width": result.original_width, "original_height": result.original_height}
        entry.value |= {key: side for key, side in size.items() if side} | result.value
        for key in filter(lambda key: key.endswith("labels"), result.value):
            names = msgspec.convert(result.value[key] or [], list[str])
            entry.labels.setdefault(key, []).extend(names)
        if choices := msgspec.convert(result.value, _Choices).list_values():
            entry.fields.setdefault(result.from_name, []).extend(choices)
    regions = []
    image_fields: dict[str, list[str]] = {}
    for entry in merged.values():
        if corners := compute_corners(entry.value):
            plain = entry.labels.pop("labels", [])
            labels = [name for names in entry.labels.values() for name in names] or plain
            regions.append(Region(corners, list(dict.fromkeys(labels)), entry.fields))
        elif entry.labels or _make_geometry_key(entry.value):
            collector.record(DefectType.NOT_AN_AREA, image)
        else:
            image_fields |= entry.fields
    return Annotation(path, image, size=FRACTIONS, image_fields=image_fields), regions


def _make_geometry_key(value: object) -> str:
    """A text that is the same for all results of one region, and "" for those of no region."""
    if not isinstance(value, dict):
        return ""
    return "".join(f"{key}={value[key]} " for key in GEOMETRY_KEYS if key in value)


def _list_controls(row: _Row) -> dict[str, list[Any]]:
    """The results of each control in a JSON-MIN row. A single choice is only its text."""
    names = list(row)
    # The task's own data comes first, then its id, and then the controls.
    data = names[: names.index("id")] if "id" in row else []
    has_order = any(_parse_image_url(row[name]) for name in data)
    controls = {}
    for name, value in row.items():
        items = value if isinstance(value, list) else [value]
        is_data = has_order and name in data and not any(isinstance(i, dict) for i in items)
        if not (is_data or name in _METADATA_KEYS or any(map(_parse_image_url, items))):
            controls[name] = [item for item in items if item and isinstance(item, str | dict)]
    return {name: items for name, items in controls.items() if items}


def _list_region_keys(controls: dict[str, list[Any]]) -> list[str]:
    keys = (_make_geometry_key(item) for items in controls.values() for item in items)
    return list(dict.fromkeys(filter(None, keys)))


def _find_region_controls(rows: list[_Row]) -> set[str]:
    """The controls whose choices are for regions, and not for the whole image."""
    counts = defaultdict(set)
    for controls in map(_list_controls, rows):
        region_count = len(_list_region_keys(controls))
        for name, items in controls.items():
            counts[name].add((len(items), region_count))
    return {
        name
        for name, pairs in counts.items()
        if pairs == {(1, 1)} or any(count > 1 and regions for count, regions in pairs)
    }


def _expand_row(row: _Row, region_controls: set[str]) -> _Row:
    """A JSON-MIN row as a task of the JSON export."""
    controls, results = _list_controls(row), []
    keys = _list_region_keys(controls)
    # Choices are in the order of their regions, which is known only if one control drew them all.
    is_ordered = any(list(map(_make_geometry_key, items)) == keys for items in controls.values())
    for name, items in controls.items():
        for index, item in enumerate(items):
            key = _make_geometry_key(item)
            if not key and name in region_controls:
                if not (is_ordered and len(items) == len(keys)):
                    continue  # the regions get no class from it, which is reported
                key = keys[index]
            value = {"choices": [item]} if isinstance(item, str) else item
            results.append({"id": key or None, "from_name": name, "value": value})
    submission = {key: row.get(key) or None for key in ("created_at", "updated_at")}
    submission |= {"id": row.get("annotation_id") or None, "result": results}
    is_finished = keys or submission["id"]
    return {"data": row, "annotations": [submission] if is_finished else []}


def _find_images(data: dict[str, Any], path: Path) -> dict[str | int, str]:
    """A task's images, by the name of their field or by their index in a list."""
    urls: dict[str | int, Any] = dict(data.items())
    for values in data.values():
        if isinstance(values, list) and any(map(_parse_image_url, values)):
            if "annotation_id" in data:
                raise InputError(f"{path} does not say which image each region is in. {_HINT}")
            urls |= dict(enumerate(values))
    if images := {key: name for key, url in urls.items() if (name := _parse_image_url(url))}:
        return images
    raise InputError(
        f"{path} has a task that names no image file. Label Studio's projects for video, audio "
        "and text are not supported."
    )


def _parse_image_url(url: object) -> str | None:
    """The path in the URL of an image, or None for any other value."""
    if not isinstance(url, str):
        return None
    path = unquote(url.rpartition(LOCAL_FILES)[2].partition("?")[0])
    # The server keeps an upload in a directory of its own.
    name = path.rpartition("/")[2] if "upload/" in path else path
    return name if is_image_name(name) else None


LAYOUT = Layout(recognise, read, write_project, declares_classes=False)
