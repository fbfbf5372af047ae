"""`sort_photos`, and the steps that it shares with the `detect` command."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolo9000.data.images import as_series
from yolo9000.errors import InputError, format_list, warn_input
from yolo9000.file_types import is_video
from yolo9000.files import PathLike
from yolo9000.inference.journal import find_journal_path, open_journal
from yolo9000.inference.sorting.labelling import PhotoLabeller
from yolo9000.inference.sorting.outputs import PHOTO_FILE_TYPES, write_photo_outputs
from yolo9000.inference.sorting.photos import Photo
from yolo9000.inference.sources import list_media_files
from yolo9000.inference.video import format_source_name, is_live
from yolo9000.output_paths import check_destinations


def sort_photos(
    detector: Any,
    sources: PathLike | Sequence[PathLike],
    *,
    summary: PathLike | None = None,
    sort: PathLike | None = None,
    megadetector: PathLike | None = None,
    empty_score: float | None = None,
    resume: bool = False,
    **options: Any,
) -> list[Photo]:
    """Give each image one label: a class, "empty" or "uncertain". Results are in input order.

    Args:
        detector: A `Detector` or an `Ensemble`.
        sources: Image files, directories or patterns.
        summary: A CSV file to write, with a row for each image.
        sort: A new directory, which gets a copy of each image in a directory for its label.
        megadetector: A JSON file to write, in MegaDetector's batch format.
        empty_score: A burst with a box above this score is not empty; by default the model's.
        resume: Continue an unfinished call that had the same arguments.
        options: The fields of `DetectOptions`.
    """
    sources = list(as_series(sources))
    if not sources or not all(isinstance(source, str | os.PathLike) for source in sources):
        raise InputError("sort_photos reads files. Give paths of images, or directories of them.")
    names = [os.fspath(source) for source in sources]
    paths = select_images([p for n in names for p in ([n] if is_live(n) else list_media_files(n))])
    given = {"summary": summary, "megadetector": megadetector, "sort": sort}
    output_paths = {key: Path(path).expanduser() for key, path in given.items() if path}
    files = [(output_paths.get(key), kind) for key, kind in PHOTO_FILE_TYPES.items()]
    check_destinations(files, new_directories=[output_paths.get("sort")], inputs=paths)
    journal_path = find_journal_path(output_paths, resume)
    labeller = PhotoLabeller(detector, options, empty_score)
    options["weak_score"] = labeller.rule.empty_score
    with (
        labeller,
        open_journal(journal_path, detector, options, paths, resume, output_paths) as journal,
    ):
        for result in journal.merge_results(detector.stream(journal.remaining_paths, **options)):
            labeller.add(result)
        photos = labeller.label_photos()
        write_photo_outputs(output_paths, photos, names, labeller.rule)
        return list(photos)


def select_images(paths: Sequence[str]) -> list[str]:
    """The paths without videos and live sources, which get a note."""
    videos = dict.fromkeys(path for path in paths if is_live(path) or is_video(path))
    names = format_list(map(format_source_name, videos), 3)
    if not (images := [path for path in paths if path not in videos]):
        raise InputError(
            f"Only images are sorted, and the sources have none{f': {names}' * bool(videos)}."
        )
    if videos:
        warn_input(f"Ignored {names}, as only images are sorted.")
    return images
