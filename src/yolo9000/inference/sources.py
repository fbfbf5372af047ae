"""Finding the images and videos of a directory or a pattern, in the natural order of names."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from yolo9000.data.images import is_image
from yolo9000.earlier_results import ResultFilter
from yolo9000.errors import InputError, format_list, warn_input
from yolo9000.file_types import UNSUPPORTED_IMAGE_TYPES, is_video, warn_unsupported_images
from yolo9000.files import list_files

# `12.25` is a time, but in `cam1.25` the two numbers are separate.
_NUMBER = re.compile(r"((?<![^\W_]|\.)[0-9]+\.[0-9]+(?![0-9]|\.[0-9])|[0-9]+)")
_WILDCARD = re.compile(r"[*?[]")


def list_media_files(source: str, videos: bool = True) -> list[str]:
    """A file, or the images and videos of a directory or a pattern. Notes list any other files."""
    source = os.path.expanduser(source)  # noqa: PTH111 (a Path would change how it is written)
    kinds = "images or videos" if videos else "images"
    if Path(source).is_file():
        if videos or not is_video(source):
            return [source]
        warn_input(f"Ignored {source}, as only images are classified.")
        return []
    matches = [source] if Path(source).is_dir() else glob.glob(source, recursive=True)  # noqa: PTH207
    results = ResultFilter(get_named_directory(source))
    media_paths: list[str] = []
    others: dict[str, list[str]] = defaultdict(list)
    for path in sorted(
        filter(os.path.isfile, _expand_pattern(matches, results)), key=get_natural_key
    ):
        is_media = is_image(Path(path)) or (videos and is_video(path))
        (media_paths if is_media else others[Path(path).suffix.lower()]).append(path)
    results.warn_ignored()
    if not (media_paths or results.ignored):
        defect_type = "holds no images" if matches else "does not exist"
        examples = (paths[0] + _describe_suffix(suffix) for suffix, paths in others.items())
        only = f", only {format_list(examples)}" if others else ""
        raise InputError(f"{source} {defect_type}{only}. Give {kinds}, or a directory of them.")
    # A note for each type, so that many label files hide no other.
    for suffix, paths in others.items():
        if suffix in UNSUPPORTED_IMAGE_TYPES:
            warn_unsupported_images(paths)
        else:
            warn_input(f"Ignored {format_list(paths, 5)}: not a known type of {kinds}.")
    return media_paths


def _expand_pattern(matches: list[str], results: ResultFilter) -> Iterator[str]:
    """Each match and the files under it, once. `**` matches a directory and also its files."""
    paths = {}
    for match in matches:
        if not results.is_excluded(Path(match)):
            inside = list_files(Path(match), results) if os.path.isdir(match) else [match]  # noqa: PTH112
            paths.update({os.path.normpath(path): path for path in inside})
    return iter(paths.values())


def _describe_suffix(suffix: str) -> str:
    return f" ({UNSUPPORTED_IMAGE_TYPES[suffix]})" if suffix in UNSUPPORTED_IMAGE_TYPES else ""


def get_named_directory(source: str) -> Path:
    """A directory itself, a file's directory, or a pattern up to its first wildcard."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path raises for a file named ~a.jpg)
    if path.exists():
        return path if path.is_dir() else path.parent
    return Path(*takewhile(lambda part: not _WILDCARD.search(part), path.parts))


def get_natural_key(path: str) -> Any:
    """A sort key that keeps each directory's files together, and puts `f2` before `f10`."""
    directory, name = os.path.split(path)
    stem = os.path.splitext(name)[0]  # noqa: PTH122 (a Path is slow for a million files)
    return list(map(_split_numbers, directory.split(os.sep))), directory, _split_numbers(stem), name  # noqa: PTH206


def _split_numbers(text: str) -> list[Any]:
    parts: list[Any] = _NUMBER.split(text.casefold())
    parts[1::2] = (float(part) if "." in part else int(part) for part in parts[1::2])
    return parts


def sort_frames(paths: Sequence[str]) -> list[str]:
    """Put consecutive images of one directory in natural order, which a shell's `*` does not."""
    groups = groupby(paths, lambda path: is_image(Path(path)) and Path(path).parent)
    return [
        path
        for directory, group in groups
        for path in (sorted(group, key=get_natural_key) if directory else group)
    ]
