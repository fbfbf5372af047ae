"""The outputs that have one entry for each photo: the summary, and the sorted copies."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from yolo9000.csv_files import open_csv_writer
from yolo9000.data.head_configs import SortingRule
from yolo9000.earlier_results import mark_directory
from yolo9000.files import find_unused_path, write_directory_atomically
from yolo9000.inference.result_names import LabelDirectories, ResultNames
from yolo9000.inference.sorting.megadetector import MEGADETECTOR, write_megadetector_file
from yolo9000.inference.sorting.photos import EMPTY, UNCERTAIN, Photo
from yolo9000.output_paths import OutputFileType

SUMMARY_HEADING = "image,time,label,confidence,count,path,error"
SUMMARY = OutputFileType(
    "result of `detect --summary`",
    rb"\xef\xbb\xbf%b\r?\n" % SUMMARY_HEADING.encode(),
    is_checksummed=True,
)
PHOTO_FILE_TYPES = {"summary": SUMMARY, "megadetector": MEGADETECTOR}


def write_photo_outputs(
    output_paths: Mapping[str, Path],
    photos: Iterable[Photo],
    sources: Sequence[str],
    rule: SortingRule,
) -> None:
    """Write the "summary", "megadetector" and "sort" paths. Each iterates over `photos`."""
    if path := output_paths.get("summary"):
        _write_summary(path, photos)
    if path := output_paths.get("megadetector"):
        write_megadetector_file(path, photos, ResultNames(sources), rule.empty_score)
    if path := output_paths.get("sort"):
        copy_photos(path, photos, ResultNames(sources))


def _write_summary(path: Path, photos: Iterable[Photo]) -> None:
    with open_csv_writer(path) as write:
        write(SUMMARY_HEADING.split(","))
        for photo in photos:
            label = photo.label, photo.confidence and round(photo.confidence, 3), photo.count
            write([photo.image, photo.time, *label, " > ".join(photo.path), photo.error])


def copy_photos(output_directory: Path, photos: Iterable[Photo], names: ResultNames) -> None:
    with write_directory_atomically(output_directory) as root:
        mark_directory(root)
        directories = LabelDirectories(root, reserved_names=(EMPTY, UNCERTAIN))
        for photo in photos:
            if photo.label is None:
                continue
            if photo.path:
                directory = directories.get_directory(photo.label)
            elif not (directory := root / photo.label).exists():
                directory.mkdir()
                if photo.label == UNCERTAIN:  # so that training does not take it for a class
                    mark_directory(directory)
            source = Path(photo.image)
            name = names.get_copy_name(source)
            copy = shutil.copyfile(source, find_unused_path(directory / name))
            status = source.stat()
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
