"""Image-level labels from the names of directories: finding which level has the classes.

Above or below the classes there may be splits, sites or batches, and single directories that only
wrap the rest, as after unzipping. Those levels are removed from the top until the classes remain.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from yolo9000.data.checking import DefectLog, DefectType
from yolo9000.data.formats.image_finder import get_directory
from yolo9000.data.formats.layout import FileIndex
from yolo9000.data.splits import find_directory_splits, find_split_in_name, parse_plain_split
from yolo9000.errors import InputError, format_list
from yolo9000.files import read_names
from yolo9000.wordtree.nodes import normalise_label

# Patterns for a name as `normalise_label` returns it.
_CONTAINER = re.compile(
    r"((all|raw) )?((jpe?g ?)?images?|imgs?|pics|pictures|photos|data(set)?|frames|dcim)"
    r"|image ?\d+"
)
_NO_IMAGES = re.compile(r"masks|labels|annotations|segmentation.*|unlabell?ed")
_GROUP = re.compile(
    r"(site|location|loc|station|camera|cam|trap|deployment|plot|transect|batch|session|day|visit"
    r"|patient|subject|slide|part|fold|video|seq(uence)?|directory)([ -].+|\d.*|[a-z])"
    r"|(19|20)\d\d([ .-]?\d\d){0,2}|\d{3}[a-z]{5}"  # a date, or a camera's 100MEDIA
)
# These are classes too, so they count only if the levels are otherwise ambiguous.
_POSSIBLE_GROUP = re.compile(
    r".*\d.*|.|(north|south)? ?(east|west)?|day|night|spring|summer|autumn|fall|winter|old|new"
    r"|(jan|feb|apr|aug|sep|oct|nov|dec)(uary|ruary|il|ust|tember|ober|ember)?|mar(ch)?|may|june?"
    r"|july?"
)


class AmbiguousClassesError(InputError):
    """Either of two levels of directories could be the classes."""


class LabelledImage(NamedTuple):
    image: str
    split: str | None
    labels: tuple[str, ...]


@dataclass(frozen=True)
class _Directory:
    """A directory of images, with the levels of its path that have not been removed yet."""

    path: str
    names: tuple[str, ...]
    split: str | None = None

    def drop_level(self, index: int = 0, split: str | None = None) -> "_Directory":
        names = self.names[:index] + self.names[index + 1 :]
        return replace(self, names=names, split=self.split or split)


def infer_directory_labels(files: FileIndex, log: DefectLog) -> list[LabelledImage]:
    """Every image, with its split and its class. One outside any class directory has no label."""
    image_counts = Counter(map(get_directory, files.images))
    paths = [path for path in image_counts if Path(path).is_relative_to(files.root)]
    directories = [_Directory(path, Path(path).relative_to(files.root).parts) for path in paths]
    declared: set[str] = set()
    for path in files.find_names_files():
        with suppress(InputError):
            declared.update(map(normalise_label, read_names(path)))
    if "runs" not in declared:  # where detectors write by default
        directories = [directory for directory in directories if "runs" not in directory.names]
    while simpler := _remove_level(directories, image_counts, declared, files.root, log):
        directories = simpler
    names = {name for directory in directories for name in directory.names[:1]}
    has_classes = _is_class_level(names) or not declared.isdisjoint(map(normalise_label, names))
    by_path = {d.path: (d.split, d.names[:1] if has_classes else ()) for d in directories}
    return [LabelledImage(i, *by_path.get(get_directory(i), (None, ()))) for i in files.images]


def _is_class_level(names: Collection[str]) -> bool:
    """Names such as `train` and `images` are classes only next to one that is neither."""
    return not all(parse_plain_split(n) or _is_container(n) for n in names)


def is_group_level(names: Iterable[str], pattern: re.Pattern[str] = _GROUP) -> bool:
    """Whether all names are like `site1`, `batch_b` or `2024-05-01`."""
    return all(
        pattern.fullmatch(key) or _GROUP.fullmatch(key) for key in map(normalise_label, names)
    )


def _remove_level(
    directories: list[_Directory],
    image_counts: Counter[str],
    declared: set[str],
    root: Path,
    log: DefectLog,
) -> list[_Directory] | None:
    """The directories without one level that is not the classes, or None if the top one is."""
    children: dict[str, set[str]] = {}
    for names in (directory.names for directory in directories if directory.names):
        children.setdefault(names[0], set()).update(names[1:2])
    if not children:
        return None
    is_declared = declared >= set(map(normalise_label, children))
    if not is_declared and (simpler := _remove_splits(directories, children)):
        return simpler
    if simpler := _remove_inner_splits(directories):
        return simpler
    if is_declared:
        return None
    if simpler := _remove_wrappers(directories, image_counts):
        return simpler
    is_deep = all(directory.names[2:] for directory in directories if directory.names)
    if (is_deep and is_group_level(children)) or _has_classes_below(children, declared, root):
        log.record_all(DefectType.GROUP_DIRECTORY, sorted(children))
        return [directory.drop_level() for directory in directories]
    return None


def _remove_splits(
    directories: list[_Directory], children: dict[str, set[str]]
) -> list[_Directory] | None:
    """Remove the top level if it has splits, and not classes like `bus`, `car` and `train`."""
    if any(directory.split for directory in directories):
        return None
    by_path = find_directory_splits(map(Path, children), Path())
    splits = {path.name: split for path, split in by_path.items() if split}
    if not _is_split_level(splits, children):
        return None
    classes = set[str]().union(*(children[name] for name in splits))
    simpler = []
    for directory in directories:
        if directory.names[:1] and directory.names[0] in splits:
            simpler.append(directory.drop_level(split=splits[directory.names[0]]))
        elif "train" not in splits.values() and not classes.isdisjoint(children):
            simpler.append(directory)  # `bus` and `car` are for training, next to `val/bus`
        else:  # next to the splits, only a known class is one
            simpler.append(
                replace(directory, names=tuple(n for n in directory.names if n in classes)[:1])
            )
    return simpler


def _is_split_level(splits: dict[str, str], children: dict[str, set[str]]) -> bool:
    """Whether the directories that are named like splits are splits.

    Args:
        splits: The split that each of those directories is named like.
        children: The subdirectories of those directories and of all their siblings.
    """
    others = children.keys() - splits.keys()
    nested = [name for name in splits if children[name]]
    if {"train"} < set(splits.values()) and len(others) <= len(splits):
        return True
    if not others:  # `toy train` and `steam train` are classes
        return bool(nested) or all(map(parse_plain_split, splits))
    if any(children[name] & others for name in nested) or len({splits[n] for n in nested}) > 1:
        return True
    return len(nested) >= len(others) + any(children[name] for name in others)


def _remove_inner_splits(directories: list[_Directory]) -> list[_Directory] | None:
    """Remove the second level if it has splits, as in `cat/train` and `cat/test`."""
    splits = {
        name: parse_plain_split(name) for directory in directories for name in directory.names[1:2]
    }
    if not all(splits.values()) or len(set(splits.values())) < 2:
        return None
    return [d.drop_level(1, splits[d.names[1]]) if d.names[1:] else d for d in directories]


def _remove_wrappers(
    directories: list[_Directory], image_counts: Counter[str]
) -> list[_Directory] | None:
    """Remove a directory that has no sibling and holds the classes, in all splits or in one."""

    named = [directory for directory in directories if directory.names]
    if wrappers := _find_wrappers(named, image_counts):
        return [
            directory.drop_level()
            if wrappers.intersection(directory.names[:1])
            else replace(directory, names=())
            for directory in directories
        ]
    by_split = defaultdict(list)
    for directory in named:
        by_split[directory.split].append(directory)
    for split, members in by_split.items():
        name, *siblings = {member.names[0] for member in members}
        is_class = any(
            directory.names[0] == name for directory in named if directory.split != split
        )
        # As in `test/images` and `seg_train/seg_train/forest`.
        is_repeated = find_split_in_name(name) and all(member.names[1:] for member in members)
        if split and not (siblings or is_class) and (_is_container(name) or is_repeated):
            return [
                directory.drop_level() if directory.split == split else directory
                for directory in directories
            ]
    return None


def _find_wrappers(directories: list[_Directory], image_counts: Counter[str]) -> set[str]:
    """The top directories that are not classes but hold them. Their siblings hold none."""
    names = {directory.names[0] for directory in directories}
    containers = set(filter(_is_container, names))
    if containers == names:
        return {name for name in names if not _NO_IMAGES.fullmatch(normalise_label(name))}
    # A directory that has no sibling, or `images` next to `docs`, if most images are inside it.
    candidates = names if len(names) == 1 else containers
    deeper = [
        directory
        for directory in directories
        if directory.names[0] in candidates and directory.names[1:]
    ]
    inside, total = (sum(image_counts[d.path] for d in group) for group in (deeper, directories))
    has_batches = is_group_level(d.names[1] for d in deeper) and not any(
        d.names[2:] for d in deeper
    )
    return candidates if 2 * inside > total and not has_batches else set()


def _is_container(name: str) -> bool:
    return any(pattern.fullmatch(normalise_label(name)) for pattern in (_CONTAINER, _NO_IMAGES))


def _has_classes_below(children: dict[str, set[str]], declared: set[str], root: Path) -> bool:
    """Whether directories are `site/species`, and not `species/site`."""
    parent_counts = Counter(name for names in children.values() for name in names)
    inner = [name for name in parent_counts if not _is_container(name)]
    if parent_counts and declared >= set(map(normalise_label, parent_counts)):
        return True
    if inner and is_group_level(children) and not is_group_level(inner):
        return True
    # The names of classes are repeated in each site, but so may those of sites be in each class.
    if len(inner) < 2 or max(parent_counts[name] for name in inner) < 2:
        return False
    if is_group_level(inner) and not is_group_level(children):
        return False
    is_outer_group, is_inner_group = (is_group_level(n, _POSSIBLE_GROUP) for n in (children, inner))
    if is_outer_group == is_inner_group:
        raise AmbiguousClassesError(
            f"The classes in {root} could be the directories {format_list(sorted(children), 4)}, "
            f"or {format_list(sorted(inner), 4)} inside them. "
            f"List the classes in {root / 'classes.txt'}."
        )
    return is_outer_group
