"""Deciding which directories of images belong to which labels, from the directories' names.

Each path is reduced to its keywords, which leave out generic words such as "images" and "labels".
Both `images/Valid/cam1` and `val/labels/cam1` become ("val", "cam1"), so they belong together.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from yolo9000.data.splits import SPLITS, extract_keywords, split_name

Keywords = tuple[str, ...]
_Key = TypeVar("_Key")

_ABSOLUTE = re.compile(r"[/\\]|\w+:")


@dataclass(frozen=True)
class Origin:
    """What is known about the location of some images that labels refer to.

    Attributes:
        directory: The directory of the label files.
        prefix: The directories that the labels write before the images' file names, or "".
        by_stem: The images are named like the label files, instead of being listed in them.
    """

    directory: Path
    prefix: str
    split: str | None
    by_stem: bool


def normalise_path(path: Path | str) -> Path:
    """An absolute path without `..`. Links are not resolved, since labels are next to the link."""
    return Path(os.path.normpath(Path(path).absolute()))


def split_path(path: str) -> list[str]:
    """The parts of a path that was written on any operating system."""
    return [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")]


def collect_keywords(directories: Iterable[str]) -> Keywords:
    keywords: list[str] = []
    for words in map(extract_keywords, directories):
        keywords += filter(None, map(split_name, words))
        # "train2017" gives both "train" and "train2017", so that it differs from "train2014".
        keywords.append("".join(w for w in words if not (w.isalpha() and split_name(w))))
    return tuple(dict.fromkeys(filter(None, keywords)))


class DirectoryMatcher:
    """Compares the directories of a dataset's images with the origins of all its labels.

    Args:
        directories: The directories that have images, each with a separator at its end.
        root: The dataset's top directory, or None if the labels are kept somewhere unrelated.
        has_labelled_images: Whether the labels name any image in some directories.
        has_common_stems: Whether a directory has an image that is named like one in some other
            directories, as a directory of segmentation masks does.

    Attributes:
        directories: The same directories, by their normalised paths.
    """

    def __init__(
        self,
        directories: Iterable[str],
        origins: Iterable[Origin],
        root: Path | None,
        has_labelled_images: Callable[[list[str]], bool],
        has_common_stems: Callable[[str, list[str]], bool],
    ) -> None:
        self.directories = {normalise_path(directory): directory for directory in directories}
        self._base = (
            Path(os.path.commonpath([*self.directories, normalise_path(root)])) if root else None
        )
        self._bases = [normalise_path(root), self._base] if root and self._base else []
        self._has_common_stems = has_common_stems
        images = {
            directory: collect_keywords(self._get_relative_parts(path) if root else path.parts)
            for path, directory in self.directories.items()
        }
        splits = {word for keywords in images.values() for word in keywords if word in SPLITS}
        labels = {origin: self._get_origin_keywords(origin, splits) for origin in origins}
        label_words, image_words = (
            _normalise_numbers(set[str]().union(*side.values())) for side in (labels, images)
        )
        self._same_naming = not label_words.isdisjoint(image_words)
        self._label_keywords = _drop_constant_words(labels, image_words)
        self._image_keywords = _drop_constant_words(images, label_words)
        self._directories_with = defaultdict(list)
        for directory, keywords in self._image_keywords.items():
            self._directories_with[keywords].append(directory)
        self._exact_matches = set(self._label_keywords.values()) & self._directories_with.keys()
        if () in self._exact_matches and not has_labelled_images(self._directories_with[()]):
            self._exact_matches.remove(())  # the top directory has only a logo or a plot
        self._distances: dict[tuple[Origin, str], int | None] = {}

    def _get_relative_parts(self, path: Path) -> tuple[str, ...]:
        base = self._base
        return path.relative_to(base).parts if base and path.is_relative_to(base) else ()

    def _get_origin_keywords(self, origin: Origin, splits_with_directories: set[str]) -> Keywords:
        directories = self._get_relative_parts(normalise_path(origin.directory))
        keywords = collect_keywords([*directories, *split_path(origin.prefix)])
        # A split's labels may refer to images anywhere, unless that split has an image directory.
        if origin.split in splits_with_directories and splits_with_directories.isdisjoint(keywords):
            return str(origin.split), *keywords
        return keywords

    def resolve_prefix(self, origin: Origin) -> Path | None:
        """The directory that the labels write before the file names, if it exists."""
        bases = [origin.directory, *self._bases] if origin.prefix else []
        paths = [normalise_path(base / origin.prefix.replace("\\", "/")) for base in bases]
        with_images = filter(self.directories.__contains__, paths)
        return next(with_images, None) or next(filter(os.path.isdir, paths), None)

    def contains(self, directory: Path) -> bool:
        """Whether a directory is in the deepest directory that has all the images."""
        return directory.is_relative_to(self._common_directory)

    @cached_property
    def _common_directory(self) -> str:
        return os.path.commonpath(list(self.directories))

    def find_exact_directories(self, origin: Origin) -> list[str]:
        """The image directories that have the same keywords as these labels."""
        return self._directories_with.get(self._label_keywords[origin], [])

    def compute_distance(self, origin: Origin, directory: str) -> int | None:
        """In how many keywords an image directory differs, or None if it contradicts the labels."""
        if (origin, directory) not in self._distances:
            labels, images = self._label_keywords[origin], self._image_keywords[directory]
            fits = labels == images or self._is_compatible(origin, directory)
            self._distances[origin, directory] = len(set(labels) ^ set(images)) if fits else None
        return self._distances[origin, directory]

    def _is_compatible(self, origin: Origin, directory: str) -> bool:
        """Whether labels may refer to the images of a directory that has different keywords."""
        labels, images = self._label_keywords[origin], self._image_keywords[directory]
        differing = set(labels) ^ set(images)
        if labels in self._exact_matches:
            # These labels have an image directory. A plain file name in a list may also be in one
            # of its subdirectories, unless that holds copies or masks of the same images.
            is_plain_name = not (origin.by_stem or origin.prefix)
            return (
                is_plain_name
                and _is_subsequence(labels, images)
                and not self._has_common_stems(directory, self.find_exact_directories(origin))
            )
        if _is_subsequence(labels, images):  # `labels/` and `images/cam1/`
            return True
        has_exact_match = images in self._exact_matches
        if _is_subsequence(images, labels):  # `labels/cam1/` and `images/`
            is_absolute = bool(_ABSOLUTE.match(origin.prefix))
            return not has_exact_match or is_absolute or differing <= set(SPLITS)
        # `labels/train/` and `images/cam1/` may match; cam1 and cam2, or train and val, may not.
        return not (has_exact_match or self._same_naming or len(differing & set(SPLITS)) > 1)


def _is_subsequence(part: Keywords, whole: Keywords) -> bool:
    rest = iter(whole)
    return all(word in rest for word in part)


def _normalise_numbers(words: Iterable[str]) -> set[str]:
    """The words that are not splits, with all numbers made equal: cam1 and cam2 become one."""
    return {re.sub(r"\d+", "0", word) for word in words if word not in SPLITS}


def _drop_constant_words(side: dict[_Key, Keywords], other_side: set[str]) -> dict[_Key, Keywords]:
    """Drop a word such as "shots", which is in all paths of one side and none of the other."""
    in_all = set.intersection(*map(set, side.values())) if side else set()
    dropped = {word for word in in_all if _normalise_numbers([word]) - other_side}
    return {key: tuple(w for w in keywords if w not in dropped) for key, keywords in side.items()}
