"""The outputs of `detect`, and its JSON and CSV files, written one result at a time.

Each kind of output is a context manager. It yields a function that writes one result, and
completes its file on exit.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from yolo9000.cli.image_outputs import (
    Writer,
    open_crop_writer,
    open_drawing_writer,
    open_label_writer,
)
from yolo9000.csv_files import open_csv_writer
from yolo9000.data.images import is_image
from yolo9000.earlier_results import MARKER, ResultFilter
from yolo9000.errors import format_list
from yolo9000.file_types import is_video
from yolo9000.files import list_files, make_directory, make_unique_directory, open_for_writing
from yolo9000.inference.detections import Counts
from yolo9000.inference.result_names import ResultNames
from yolo9000.inference.sorting.labelling import PhotoLabeller
from yolo9000.inference.sorting.outputs import PHOTO_FILE_TYPES, write_photo_outputs
from yolo9000.inference.sources import get_named_directory
from yolo9000.inference.video import is_live
from yolo9000.output_paths import OutputFileType, build_json_prefix_pattern, check_destinations
from yolo9000.wordtree import WordTree

MAX_COUNT_COLUMNS = 1000
DETECTIONS = OutputFileType(
    "result of `detect --json`",
    rb"\[\r?\n(\]|%b|%b)"
    % (
        build_json_prefix_pattern("image", "label", "score", "box"),
        build_json_prefix_pattern("image", "frame", "label", "score", "box"),
    ),
)
COUNTS = OutputFileType(
    "result of `detect --csv`",
    rb"\xef\xbb\xbfimage,frame,(.*,total|label,count(,undecided)?)\r?\n",
    is_checksummed=True,
)
TABLE_HEADING = "image,frame,seconds,track,label,score,label_score,x0,y0,x1,y1,path"
TABLE = OutputFileType(
    "result of `detect --table`",
    rb"\xef\xbb\xbf%b\r?\n" % TABLE_HEADING.encode(),
    is_checksummed=True,
)


def check_outputs(
    output_paths: dict[str, Path], default_out: Path, inputs: list[str | None], is_resumed: bool
) -> None:
    """Reject any output that would replace a file other than an earlier result of its kind."""
    file_types = {"json": DETECTIONS, "csv": COUNTS, "table": TABLE} | PHOTO_FILE_TYPES
    crops = output_paths.get("crops")
    has_own_crops = is_resumed and crops is not None and (crops / MARKER).exists()
    check_destinations(
        [(output_paths.get(key), kind) for key, kind in file_types.items()],
        directories=[] if output_paths else [default_out.parent],
        locked_directory=output_paths.get("out"),
        new_directories=map(output_paths.get, ("labels", "sort", "crops")),
        resumed_directory=crops if has_own_crops else None,
        inputs=inputs,
    )


def open_writers(
    output_paths: dict[str, Path],
    layout: str,
    detector: Any,
    default_out: Path,
    sources: Sequence[str],
    resume: bool,
) -> Iterator[AbstractContextManager[Writer]]:
    # These two are opened first and so closed last: if they fail, the rest is written.
    names = ResultNames(sources)
    if "labels" in output_paths:
        yield open_label_writer(output_paths["labels"], layout, detector.tree, names)
    if out := output_paths.get("out"):
        yield open_drawing_writer(
            lambda: make_directory(out), _is_shared(out, sources), names, resume
        )
    elif not output_paths:
        yield open_drawing_writer(lambda: make_unique_directory(default_out), False, names, resume)
    if "json" in output_paths:
        yield _open_json_writer(output_paths["json"])
    if "csv" in output_paths:
        members = getattr(detector, "detectors", [detector])
        yield _open_count_writer(
            output_paths["csv"], detector.tree, [member.tree for member in members]
        )
    if "table" in output_paths:
        yield _open_table_writer(output_paths["table"])
    if "crops" in output_paths:
        yield open_crop_writer(output_paths["crops"], names, resume)


def report_photos(
    output_paths: dict[str, Path], labeller: PhotoLabeller, sources: Sequence[str]
) -> None:
    """Label the photos, write the outputs that have an entry for each, and print their counts."""
    photos = labeller.label_photos()
    write_photo_outputs(output_paths, photos, sources, labeller.rule)
    counts = Counter(photo.label or "unreadable" for photo in photos).most_common()
    print(f"Photos by label: {format_list((f'{count} {label}' for label, count in counts), 30)}")
    if "sort" in output_paths:
        print(f"Sorted copies are in {output_paths['sort']}")


def _is_shared(out: Path, sources: Sequence[str]) -> bool:
    """Whether `out` is more than a directory of results, so that it cannot be marked as one."""
    inputs = {
        Path(),
        *(get_named_directory(path) for path in sources if not is_live(path)),
    }
    if any(directory.resolve().is_relative_to(out.resolve()) for directory in inputs):
        return True
    files = () if (out / MARKER).exists() else list_files(out, ResultFilter(out))
    return any(is_image(Path(path)) or is_video(path) for path in files)


@contextmanager
def _open_json_writer(path: Path) -> Iterator[Writer]:
    separator = ""

    def add(result: Any) -> None:
        nonlocal separator
        start = {"image": result.source} | ({} if result.frame is None else {"frame": result.frame})
        end = {} if result.seconds is None else {"seconds": round(result.seconds, 3)}
        for record in result.detections.records():
            file.write(f"{separator}\n{json.dumps(start | record | end)}")
            separator = ","

    with open_for_writing(path) as file:
        file.write("[")
        yield add
        file.write("\n]\n")


@contextmanager
def _open_count_writer(path: Path, tree: WordTree, hierarchies: list[WordTree]) -> Iterator[Writer]:
    """A row of counts for each image or frame; when tracking, for each video.

    Each class has a column. With very many classes, each one that is found has a row instead.
    """
    wide = len(tree) <= MAX_COUNT_COLUMNS
    parents = (
        hierarchy.labels[node]
        for hierarchy in hierarchies
        for node in set(hierarchy.parents)
        if node >= 0
    )
    inner = dict.fromkeys(tree.labels[node] for node in sorted(map(tree.index, parents)))
    last: Any = None

    def write_counts(name: str, frame: int | None, counts: Counts) -> None:
        exact = counts.exact
        if wide:
            columns = *(counts[label] for label in tree.labels), *(exact[label] for label in inner)
            write([name, frame, *columns, counts.total()])
        for label, count in () if wide else counts.most_common() or [("", 0)]:
            write([name, frame, label, count, *[exact[label] * (label in inner)] * bool(inner)])

    def add(result: Any) -> None:
        nonlocal last
        if result.objects is None:
            write_counts(result.source, result.frame, result.detections.counts())
            return
        if last and not result.is_same_video(last):
            write_counts(last.video, None, last.objects)
        last = result

    with open_csv_writer(path) as write:
        if wide:
            write(["image", "frame", *tree.labels, *(f"{x} (undecided)" for x in inner), "total"])
        else:
            write(["image", "frame", "label", "count", *["undecided"] * bool(inner)])
        yield add
        if last:
            write_counts(last.video, None, last.objects)


@contextmanager
def _open_table_writer(path: Path) -> Iterator[Writer]:
    def add(result: Any) -> None:
        detections, seconds = result.detections, result.seconds
        start = result.source, result.frame, seconds and round(seconds, 3)
        columns = detections.records(), detections.label_scores.tolist(), detections.lineages()
        for record, label_score, lineage in zip(*columns, strict=True):
            label = record.get("track"), record["label"], record["score"], round(label_score, 5)
            write([*start, *label, *record["box"], " > ".join(lineage)])

    with open_csv_writer(path) as write:
        write(TABLE_HEADING.split(","))
        yield add
