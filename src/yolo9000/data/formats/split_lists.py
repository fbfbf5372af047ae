"""The splits of images that have no label file in common: by lists, or else by directories.

A list is a text file such as `train.txt` or `val_list.txt`. Each line is an image's path, name or
stem, which may be followed by more, such as its class or its label file.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from yolo9000.data.checking import DefectType
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.directory_matching import split_path
from yolo9000.data.formats.image_finder import (
    ImageNames,
    get_directory,
    is_image_name,
    split_image_name,
    strip_image_suffix,
)
from yolo9000.data.formats.layout import (
    FileIndex,
    contains_image_names,
    is_row_of_numbers,
    peek_lines,
)
from yolo9000.data.splits import (
    SPLITS,
    extract_keywords,
    find_directory_splits,
    find_doubtful_paths,
    infer_file_splits,
    parse_plain_split,
)
from yolo9000.files import read_text

TRAINVAL = "trainval"  # training images, except those that another list has


class ListEntry(NamedTuple):
    """A line of a list, with the images that match its name, and the text after that name."""

    source: Path
    split: str | None
    name: str
    images: Sequence[str]
    rest: str


def find_split_lists(files: FileIndex) -> dict[Path, str]:
    """The split of each list of images."""
    paths = [path for path in files.find_by_suffix(".txt") if path not in files.text_sidecars]
    # VOC's ImageSets/Main is for detection. The directories next to it are for its other tasks.
    main = [path for path in paths if path.parent.name.lower() == "main"]
    return _choose_lists(main, files) or _choose_lists(paths, files)


def _choose_lists(paths: list[Path], files: FileIndex) -> dict[Path, str]:
    by_directory = defaultdict(list)
    for path in paths:
        by_directory[path.parent].append(path)
    splits: dict[Path, str] = {}
    for directory, members in by_directory.items():
        named = {p: split for p, split in infer_file_splits(members, directory).items() if split}
        named |= {path: TRAINVAL for path in members if _is_trainval(path.stem)}
        lists = [path for path in named if not any(map(is_row_of_numbers, peek_lines(path)))]
        if not any(_contains_known_image(path, files) for path in lists):
            continue  # such as `requirements/test.txt`
        # VOC's `cat_train.txt` is about one class, so next to `train.txt` it is no split.
        plain = [path for path in lists if parse_plain_split(path.stem) or _is_trainval(path.stem)]
        has_plain_train = any(named[path] in ("train", TRAINVAL) for path in plain)
        splits |= {
            path: named[path]
            for path in lists
            if path in plain or (not has_plain_train and contains_image_names(path))
        }
    return splits


def _contains_known_image(path: Path, files: FileIndex) -> bool:
    if contains_image_names(path):
        return True
    lines = (line.strip().strip('",;') for line in read_text(path).split("\n"))
    names = (name for line in filter(None, lines) for name in (line, *line.split()[:1]))
    return any(files.has_image(_get_stem(name)) for name in names)


def _is_trainval(stem: str) -> bool:
    return "".join(extract_keywords(stem)) == TRAINVAL


def read_split_lists(
    files: FileIndex, lists: Mapping[Path, str | None], aliases: Mapping[str, str]
) -> Iterator[ListEntry]:
    """The entries of all `lists`.

    Args:
        aliases: The image of each label file, by that file's stem, which is what a list may give.
    """

    def parse_line(line: str) -> tuple[str, str]:
        name, rest = split_image_name(line)
        if stem := next((text for text in (line, name) if text in aliases), None):
            return Path(aliases[stem]).name, ""
        if is_image_name(name) or files.has_image(_get_stem(name)):
            return name, rest
        stem, *fields = name.split()
        return (stem, " ".join(fields)) if files.has_image(_get_stem(stem)) else (name, "")

    rows = {
        path: [parse_line(line) for line in read_text(path).split("\n") if line.strip(' \t,;"')]
        for path in lists
    }
    groups = [ImageNames(path, path.parent, [name for name, _ in rows[path]]) for path in lists]
    for (path, split), candidates in zip(lists.items(), files.find_candidates(groups), strict=True):
        for (name, rest), images in zip(rows[path], candidates, strict=True):
            if images or not name.startswith("#"):
                yield ListEntry(path, split, name, images, rest)


def _get_stem(name: str) -> str:
    return strip_image_suffix("".join(split_path(name)[-1:]))


def assign_splits(
    files: FileIndex, label_files: Mapping[str, Path], collector: Collector
) -> dict[str, list[str | None]]:
    """The splits of each image in `label_files`. They are [None] if nothing names any split.

    An image that no list has is in the split of its label file's directory. If that split
    has a list, the image is in no split, and is reported.
    """
    image_splits = find_directory_splits(
        map(Path, set(map(get_directory, files.images))), files.root
    )
    by_directory = {get_directory(str(path / "_")): split for path, split in image_splits.items()}
    label_splits = find_directory_splits((path.parent for path in label_files.values()), files.root)
    lists = find_split_lists(files)
    aliases = {path.stem: image for image, path in label_files.items()} if lists else {}
    listed = defaultdict(set)
    for entry in read_split_lists(files, lists, aliases):
        in_split = [i for i in entry.images if by_directory.get(get_directory(i)) == entry.split]
        for image in in_split or entry.images:
            listed[image].add(entry.split)
        if not entry.images:
            collector.record(DefectType.MISSING_IMAGE, entry.name)
    if not lists:
        collector.record_all(
            DefectType.DOUBTFUL_SPLIT, find_doubtful_paths(label_splits, files.root)
        )
    splits_with_lists = {"train" if split == TRAINVAL else split for split in lists.values()}
    splits: dict[str, list[str | None]] = {}
    for image, path in label_files.items():
        split = label_splits[path.parent]
        if names := listed.get(image):
            if split == "train" and len(names) > 1:
                names.discard("test")  # KITTI numbers `training` and `testing` alike
            splits[image] = [name for name in SPLITS if name in names] or ["train"]
        elif (split or "train") in splits_with_lists:
            collector.record(DefectType.NO_SPLIT, image)
            splits[image] = []
        else:
            splits[image] = [split]
    return splits
