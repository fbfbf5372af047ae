"""Listing image files, and finding the one that a label refers to.

A matching file name is enough unless the directories contradict it: `labels/cam2/2.txt` is never
paired with `images/cam1/2.png`. `directory_matching` decides which directories belong together.

Images are plain strings here, because a million `Path` objects would take a gigabyte.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from yolo9000.data.formats.directory_matching import (
    DirectoryMatcher,
    Origin,
    collect_keywords,
    split_path,
)
from yolo9000.data.images import IMAGE_SUFFIXES
from yolo9000.errors import InputError
from yolo9000.files import walk

_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(-|__)", re.IGNORECASE)
_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
_NAME_AND_REST = re.compile(rf'"?(.*?(?:{_SUFFIX_PATTERN}))"?((?:[\s,;].*)?)', re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ImageNames:
    """The images that some labels refer to: by path, by file name, or by name without a suffix.

    Attributes:
        source: The label file, or the directory of them, to name in an error.
        directory: The directory that the labels are in.
        split: The split that the labels belong to, if that is known.
        by_stem: The names are the stems of label files that are named like their images.
        copied: A path to a file outside the dataset refers to the dataset's own copy of it.
    """

    source: Path
    directory: Path
    names: Sequence[str]
    split: str | None = None
    by_stem: bool = False
    copied: bool = False


def normalise_name(name: str) -> str:
    """A file name regardless of letter case, spacing and Unicode form, for inexact matches."""
    return unicodedata.normalize("NFC", " ".join(name.casefold().split()))


def _make_upload_key(stem: str) -> str:
    decomposed = unicodedata.normalize("NFD", stem.casefold())
    return re.sub(r"[^-\w.]", "", decomposed.strip().replace(" ", "_"))


def strip_image_suffix(name: str) -> str:
    """A name without its image suffix. Any other suffix is kept."""
    dot = name.rfind(".")
    return name[:dot] if dot >= 0 and name[dot:].lower() in IMAGE_SUFFIXES else name


def is_image_name(name: str) -> bool:
    return strip_image_suffix(name) != name


def split_image_name(line: str) -> tuple[str, str]:
    """The image's name that starts a line of a list, and what follows it.

    A name without an image suffix is the whole line.
    """
    match = _NAME_AND_REST.fullmatch(line := line.strip())
    return (match[1], match[2].strip(' \t,;"')) if match else (line.strip('",;'), "")


def get_directory(image: str) -> str:
    """A path up to and including its last separator."""
    return image[: image.rfind(os.sep) + 1]


class ImageIndex:
    """Image files, indexed by their stems.

    Args:
        root: The dataset's top directory, or None if the labels are kept somewhere unrelated.
    """

    def __init__(self, images: Iterable[str] = (), root: Path | None = None) -> None:
        self.images: list[str] = []
        self._directories: set[str] = set()
        self._root = root
        self._by_stem: dict[str, str] = {}  # the first image with each stem
        self._shared_stems: dict[str, dict[str, list[str]]] = {}  # all of them, by directory
        for image in images:
            self._add(
                directory := get_directory(image),
                strip_image_suffix(image[len(directory) :]),
                image,
            )

    def add_directories(self, directories: Iterable[Path]) -> list[str]:
        """Index the images under these directories. Returns the files that are not images."""
        others = []
        for directory in directories:
            for prefix, names in walk(directory):
                for name in names:
                    if (stem := strip_image_suffix(name)) == name:
                        others.append(prefix + name)
                    else:
                        self._add(prefix, stem, prefix + name)
        return others

    def _add(self, directory: str, stem: str, image: str) -> None:
        self.images.append(image)
        self._directories.add(directory)
        if (first := self._by_stem.setdefault(stem, image)) is not image:
            by_directory = self._shared_stems.setdefault(stem, {get_directory(first): [first]})
            by_directory.setdefault(directory, []).append(image)

    def has_image(self, stem: str) -> bool:
        return stem in self._by_stem or bool(self._find_other_spellings(stem))

    def find(self, groups: Sequence[ImageNames]) -> list[list[str | None]]:
        """The image of each name in each group, or None if it is missing.

        Give all of a dataset's names in one call, since they decide which directories go together.
        """
        matches = list(map(choose_images, groups, self.find_candidates(groups)))
        _drop_images_of_other_splits(groups, matches)
        return matches

    def find_candidates(self, groups: Sequence[ImageNames]) -> Iterator[Iterator[Sequence[str]]]:
        """Like `find`, but gives for each name all the images that match it equally well."""

        def has_labelled_images(directories: list[str]) -> bool:
            stems = (self._split_name(name, group)[2] for group in groups for name in group.names)
            return any(map(set(directories).intersection, map(self._group_by_directory, stems)))

        def has_common_stems(directory: str, others: list[str]) -> bool:
            shared = self._shared_stems.values()
            return any(
                directory in by_directory and by_directory.keys() & others
                for by_directory in shared
            )

        origins = list(map(self._find_origins, groups))
        distinct = {origin for by_prefix in origins for origin in by_prefix.values()}
        matcher = DirectoryMatcher(
            self._directories, distinct, self._root, has_labelled_images, has_common_stems
        )
        return (
            self._iterate_candidates(*pair, matcher) for pair in zip(groups, origins, strict=True)
        )

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        for stem in self._by_stem:
            if (key := normalise_name(stem)) != stem:
                spellings[key].append(stem)
        return spellings

    def _find_other_spellings(self, stem: str) -> list[str]:
        return self._find_spellings(stem) or self._find_original_stems(stem)

    def _find_spellings(self, stem: str) -> list[str]:
        key = normalise_name(stem)
        return [
            spelling
            for spelling in (key, *self._spellings.get(key, ()))
            if spelling in self._by_stem
        ]

    def is_renamed(self, stem: str) -> bool:
        """Whether a stem matches an image only as its name before an upload."""
        return stem not in self._by_stem and not self._find_spellings(stem) and self.has_image(stem)

    def _find_original_stems(self, stem: str) -> list[str]:
        """The images that Label Studio may have renamed to `stem`.

        It percent-encodes a name in a URL. To an upload it adds a prefix, and it replaces the
        spaces and drops the punctuation.
        """
        if "%" in stem and (stems := self._find_spellings(stem := Path(unquote(stem)).name)):
            return stems
        if not (prefix := _UPLOAD_PREFIX.match(stem)):
            return []
        stem = stem[prefix.end() :]
        return self._find_spellings(stem) or self._by_upload_name.get(_make_upload_key(stem), [])

    @cached_property
    def _by_upload_name(self) -> dict[str, list[str]]:
        stems = defaultdict(list)
        for stem in self._by_stem:
            stems[_make_upload_key(stem)].append(stem)
        return stems

    def _group_by_directory(self, stem: str) -> dict[str, list[str]]:
        if (image := self._by_stem.get(stem)) is None:
            return {}
        return self._shared_stems.get(stem) or {get_directory(image): [image]}

    def _split_name(self, name: str, group: ImageNames) -> tuple[str, str, str]:
        """A name's prefix of directories, its file name, and its stem."""
        if group.by_stem:
            return "", name, name
        if "/" not in name and "\\" not in name:
            return "", name, strip_image_suffix(name)
        cut = name.rfind("/") + 1
        if "\\" in name and strip_image_suffix(name[cut:]) not in self._by_stem:
            cut = max(cut, name.rfind("\\") + 1)  # a Windows separator, not a part of the name
        return name[:cut], name[cut:], strip_image_suffix(name[cut:])

    def _find_origins(self, group: ImageNames) -> dict[str, Origin]:
        """The origin of the names that have each prefix."""
        prefixes = {
            self._split_name(name, group)[0] if "/" in name or "\\" in name else ""
            for name in group.names
        }
        return {p: Origin(group.directory, p, group.split, group.by_stem) for p in prefixes}

    def _iterate_candidates(
        self, group: ImageNames, origins: dict[str, Origin], matcher: DirectoryMatcher
    ) -> Iterator[Sequence[str]]:
        resolved = {prefix: matcher.resolve_prefix(origin) for prefix, origin in origins.items()}
        if group.copied:
            resolved = {p: path for p, path in resolved.items() if path and matcher.contains(path)}
        # The image directories that each prefix has matched so far. Most names then need no search.
        matched: dict[str, set[str]] = defaultdict(set)
        for name in group.names:
            prefix, file, stem = "", name, name
            if "." in name or not (image := self._by_stem.get(name)):  # else the name is a stem
                prefix, file, stem = self._split_name(name, group)
                image = self._by_stem.get(stem)
            is_matched = image and image[: image.rfind(os.sep) + 1] in matched[prefix]
            if image and is_matched and stem not in self._shared_stems:
                yield (image,)
                continue
            origin, directory = origins[prefix], resolved.get(prefix)
            if (
                directory
                and directory not in matcher.directories
                and os.path.isfile(directory / file)  # noqa: PTH113 (is_file raises on a long name)
            ):
                yield (str(directory / file),)
                continue
            only_in = matcher.directories.get(directory) if directory else None
            images = self._find_closest(
                name, [stem], origin, only_in, matcher
            ) or self._find_closest(
                name, [file, *self._find_other_spellings(stem)], origin, only_in, matcher
            )
            matched[prefix].update(map(get_directory, images))
            yield images

    def _find_closest(
        self,
        name: str,
        stems: list[str],
        origin: Origin,
        only_in: str | None,
        matcher: DirectoryMatcher,
    ) -> list[str]:
        """The images with these stems whose directories match best, or that are in `only_in`."""
        distances: dict[str, int] = {}
        for by_directory in map(self._group_by_directory, stems):
            if only_in is not None:
                distances |= dict.fromkeys(by_directory.get(only_in, ()), 0)
                continue
            for directory in [
                f for f in matcher.find_exact_directories(origin) if f in by_directory
            ] or by_directory:
                if (distance := matcher.compute_distance(origin, directory)) is not None:
                    distances |= dict.fromkeys(by_directory[directory], distance)
        if len(distances) < 2:
            return list(distances)

        def rank(image: str) -> tuple[int, int, int, bool]:
            differing = set(Path(image).parent.parts) ^ set(origin.directory.parts)
            # Segmentation masks are named like their images, so an "images" directory wins a tie.
            among_images = any("images" in part.lower() for part in differing)
            shared = 0 if origin.by_stem else _count_common_suffix_parts(name, image)
            return distances[image], -shared, len(differing), not among_images

        best = min(map(rank, distances))
        return [image for image in distances if rank(image) == best]


def list_images(directory: Path) -> list[str]:
    index = ImageIndex()
    index.add_directories([directory])
    return index.images


_CONVERTED_SUFFIXES = (".heic", ".heif", ".hif", ".jp2", ".j2k")


def choose_images(group: ImageNames, candidates: Iterable[Sequence[str]]) -> list[str | None]:
    """One image or None for each name, given its candidates. An ambiguous name is an error."""
    pairs = zip(group.names, candidates, strict=True)
    images = [c[0] if len(c) == 1 else get_unique_image(c, group.source, name) for name, c in pairs]
    return resolve_conflicts(group, images)


def get_unique_image(candidates: Sequence[str], source: Path, name: str) -> str | None:
    """The image that `name` in the file `source` refers to. Several candidates are an error.

    A HEIC or JPEG 2000 file beside its converted copy is no second candidate.
    """
    paths = list(map(Path, candidates))
    converted = {p.with_suffix("") for p in paths if p.suffix.lower() not in _CONVERTED_SUFFIXES}
    candidates = [
        candidate
        for candidate, path in zip(candidates, paths, strict=True)
        if path.suffix.lower() not in _CONVERTED_SUFFIXES or path.with_suffix("") not in converted
    ]
    if len(candidates) > 1:
        raise InputError(
            f"{source}: the image {name!r} could be {candidates[0]} or {candidates[1]}. "
            "Write its path in the labels, or rename one of those files."
        )
    return candidates[0] if candidates else None


def resolve_conflicts(group: ImageNames, images: list[str | None]) -> list[str | None]:
    """If `day1/a.png` and `day2/a.png` both matched one image, keep only the better match."""
    if len(set(filter(None, images))) == len(images) - images.count(None):
        return images
    names_of, wrong = defaultdict(set), set()
    for name, image in zip(group.names, images, strict=True):
        if image:
            names_of[image].add(name)
    for image, names in names_of.items():
        best, *others = sorted(
            names, key=lambda n: (-_count_common_suffix_parts(n, image), -len(n), n)
        )
        for other in (other for other in others if not _can_be_same_file(best, other)):
            if _count_common_suffix_parts(other, image) == _count_common_suffix_parts(best, image):
                raise InputError(
                    f"{group.source}: {image} could be {best} or {other}. "
                    "Move the images into the directories that the labels name."
                )
            wrong.add(other)
    return [None if n in wrong else image for n, image in zip(group.names, images, strict=True)]


def _get_reversed_parts(path: str) -> list[str]:
    return split_path(normalise_name(path))[::-1]


def _count_common_suffix_parts(first: str, second: str) -> int:
    """How many parts at the ends of two paths are the same."""
    same = map(str.__eq__, _get_reversed_parts(first), _get_reversed_parts(second))
    return len(list(takewhile(bool, same)))


def _can_be_same_file(first: str, second: str) -> bool:
    (file, *directories), (other, *others) = _get_reversed_parts(first), _get_reversed_parts(second)
    same_name = (
        file == other or strip_image_suffix(file) == other or strip_image_suffix(other) == file
    )
    return same_name and all(a == b for a, b in zip(directories, others, strict=False))


def _drop_images_of_other_splits(
    groups: Sequence[ImageNames], matches: list[list[str | None]]
) -> None:
    """`1.png` in `val.csv` may be `train/1.png`, but not if `train.csv` lists that image too."""
    in_splits = [(g, images) for g, images in zip(groups, matches, strict=True) if g.split]
    if len({group.split for group, _ in in_splits}) < 2:
        return
    directories = [{get_directory(image) for image in images if image} for _, images in in_splits]
    for (group, group_images), group_directories in zip(in_splits, directories, strict=True):
        group_directories = {
            directory
            for directory in group_directories
            if group.split in collect_keywords(split_path(directory)[-2:])
        }
        for (other, images), used in zip(in_splits, directories, strict=True):
            if other.split != group.split and not group_directories.isdisjoint(used):
                claimed = {
                    image
                    for image in group_images
                    if image and get_directory(image) in group_directories
                }
                for row, (name, image) in enumerate(zip(other.names, images, strict=True)):
                    if image in claimed and _count_common_suffix_parts(name, image) < 2:
                        images[row] = None
