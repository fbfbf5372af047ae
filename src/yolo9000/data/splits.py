"""Recognising splits by the names of files and directories, and choosing a validation split."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import digits

import numpy as np

from yolo9000.data.bursts import find_burst_indices
from yolo9000.data.sample import Samples

SPLITS = ("train", "val", "test")
_VALIDATION_FRACTION = 0.15
_MAX_VALIDATION_IMAGES = 1000
_SEED = b"9000"  # not the run's seed, so that all runs on a dataset validate on the same images

_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "holdout": "test",
    "heldout": "test",
}
_SPLIT_NAME = re.compile(rf"({'|'.join(_SPELLINGS)})(?:sets?|data(?:set)?|images|imgs|list)?\d*")
# Hugging Face's other names. They are common words, so they count only next to a training split.
_SECONDARY_SPELLINGS = {"dev": "val", "eval": "test", "evaluation": "test"}
_AMBIGUOUS_WORDS = ("test", "testing", "valid", "validation")  # as in "test_tubes"
_GENERIC_WORDS = re.compile(
    r"(jpeg)?images?|imgs?|pictures|pics|photos|(image)?labels?|ann(s|os?|ots?|otations?)?|gts?"
    r"|b?box(es)?|instances|obj|data(set)?|(image)?sets?|main|splits?|lists?|for"
    r"|(xml|json|txt|csv)s?|yolo|voc|coco|cvat|labelme|createml"
)


def split_name(word: str) -> str | None:
    """The split that a word is the name of, as in "Valid", "train2017" or "TestSet"."""
    match = _SPLIT_NAME.fullmatch(word.lower())
    return _SPELLINGS[match[1]] if match else None


def parse_split(text: str) -> str | None:
    """The split in a field that is meant to hold one, such as "Test set", "hold-out" or "dev"."""
    word = "".join(extract_keywords(text))
    return find_split_in_name(text) or split_name(word) or _SECONDARY_SPELLINGS.get(word)


def extract_keywords(name: str) -> list[str]:
    """The words of a file's or directory's name, without generic ones such as "images"."""
    words = re.findall(r"[^\W_]+", name.casefold())
    return [word for word in words if not _GENERIC_WORDS.fullmatch(word)]


def find_split_in_name(name: str) -> str | None:
    """The first split that any word of a name refers to."""
    return next(filter(None, map(split_name, extract_keywords(name))), None)


def _extract_unversioned_words(name: str) -> list[str]:
    return [word for word in extract_keywords(name) if not re.fullmatch(r"v?\d+|dev", word)]


def _find_cooccurring_words(word: str, names: list[str]) -> set[str]:
    """The words that occur in a name together with `word`, except those for splits."""
    word_lists = (words for words in map(_extract_unversioned_words, names) if word in words)
    return {other for words in word_lists for other in words if not split_name(other)}


def parse_plain_split(name: str) -> str | None:
    """The split of a name with no other distinctive word, like "instances_test2017"."""
    words = _extract_unversioned_words(name)
    is_one_word = len(words) == 1 or words[1:] == ["out"]  # as in "hold_out"
    return split_name("".join(words)) if is_one_word else None


def _get_parent_names(path: Path, root: Path) -> tuple[str, ...]:
    return path.relative_to(root).parent.parts if path.is_relative_to(root) else ()


def find_directory_splits(directories: Iterable[Path], root: Path) -> dict[Path, str | None]:
    """The split of each directory, from the names below `root`, as in `infer_file_splits`."""
    splits = infer_file_splits([directory / "_" for directory in dict.fromkeys(directories)], root)
    return {path.parent: split for path, split in splits.items()}


def find_image_splits(images: Iterable[str]) -> dict[str, str | None]:
    """The split of each directory of `images`, if they are divided as `train/` and `test/` are.

    Each key ends with a separator. Without a training split and another split, the result is empty.
    """
    directories = {image[: image.rfind(os.sep) + 1] for image in images}
    paths = {directory: Path(directory).absolute() for directory in directories}
    if len(paths) < 2:
        return {}
    splits = find_directory_splits(paths.values(), Path(os.path.commonpath(list(paths.values()))))
    is_divided = "train" in splits.values() and not {"val", "test"}.isdisjoint(splits.values())
    return {directory: splits[path] for directory, path in paths.items()} if is_divided else {}


def find_doubtful_paths(splits: Mapping[Path, str | None], root: Path) -> list[str]:
    """Paths such as `test_night` next to `train`, which have no split but may be meant as one."""
    unassigned = [path for path, split in splits.items() if not split]
    if len(unassigned) == len(splits):
        return []
    return [
        str(path)
        for path in unassigned
        if find_split_in_name(" ".join([*_get_parent_names(path, root), path.name]))
    ]


def _find_plain_splits(names: Mapping[Path, list[str]]) -> dict[Path, str | None]:
    """The split of the first of each path's names that is nothing but a split's name."""
    # In `test/train` and `test/val`, the first directory does not tell the two apart.
    shared = set.intersection(*map(set, names.values())) if names else set()
    ordered = {path: sorted(parts, key=shared.__contains__) for path, parts in names.items()}
    splits = {
        path: next(filter(None, map(parse_plain_split, parts)), None)
        for path, parts in ordered.items()
    }
    if "train" in splits.values():
        for path in [path for path, split in splits.items() if not split]:
            words = ("".join(extract_keywords(name)) for name in names[path])
            splits[path] = next(filter(None, map(_SECONDARY_SPELLINGS.get, words)), None)
    return splits


def infer_file_splits(paths: Sequence[Path], root: Path) -> dict[Path, str | None]:
    """The split of each label file that lists many images, from its name or its directories' names.

    "test" and "valid" are also ordinary words, as in `test_tubes.csv`. In a longer name they count
    only if another split's name shares one of the other words: `fish_test` is a split next to
    `fish_train`, but not next to `train`.
    """
    names = {path: [path.stem, *_get_parent_names(path, root)] for path in paths}
    words = {
        path: Counter(
            word for name in path_names for word in extract_keywords(name) if split_name(word)
        )
        for path, path_names in names.items()
    }
    # A split word that is in every name, as in `train_cars_val`, does not tell them apart.
    shared = Counter(next(iter(words.values()), ()))
    for path_words in words.values():
        shared &= path_words
    split_words = {
        path: next(reversed(path_words - shared or path_words), "")
        for path, path_words in words.items()
    }
    plain = _find_plain_splits(names)
    splits = {path: plain[path] or split_name(split_words[path]) for path in paths}
    other_words = {path: _find_cooccurring_words(split_words[path], names[path]) for path in paths}
    seen = {(word, splits[path]) for path in paths for word in other_words[path]}
    splits_with = Counter(word for word, _ in seen)
    return {
        path: split
        if plain[path]
        or split_words[path] not in _AMBIGUOUS_WORDS
        or any(splits_with[word] > 1 for word in other_words[path])
        else None
        for path, split in splits.items()
    }


def compute_shuffle_order(samples: Samples) -> np.ndarray:
    """A random order that depends only on the file names, and not on where the dataset is."""
    seeded = hashlib.blake2s(key=_SEED)
    digests = bytearray()
    for path in samples.images.paths:
        digest = seeded.copy()
        digest.update(os.fsencode(path.rpartition(os.sep)[2]))
        digests += digest.digest()[:8]
    return np.argsort(np.frombuffer(digests, ">u8").astype(np.uint64), kind="stable")


def choose_validation(train: Samples) -> np.ndarray:
    """(images,) true for the training images that become the validation split.

    Photos with EXIF times stay with their site if the split is then as good, or else with their
    burst, unless that leaves most classes without a validation image.
    """

    def count_classes(mask: np.ndarray) -> int:
        return len(train[mask].find_used_labels())

    by_image = _choose_groups(train, None)
    if (bursts := find_burst_indices(paths := train.images.paths.tolist())) is None:
        return by_image
    by_burst = _choose_groups(train, bursts)
    if 2 * count_classes(by_burst) <= count_classes(by_image):
        return by_image
    by_site = _choose_groups(train, _find_site_indices(paths)[bursts])
    is_as_good = count_classes(by_site) >= count_classes(by_burst)
    return by_site if is_as_good and by_site.sum() <= 2 * by_burst.sum() else by_burst


def _find_site_indices(paths: Sequence[str]) -> np.ndarray:
    """(images,) equal for `SITE/class/name`, and for names that differ only in a final number."""
    sites = [f"{path.parent.parent}/{path.stem.rstrip(digits)}" for path in map(Path, paths)]
    return np.unique(sites, return_inverse=True)[1]


def _choose_groups(train: Samples, groups: np.ndarray | None) -> np.ndarray:
    """A validation mask that is equal for all images with the same of the (images,) `groups`.

    Each image is in the stratum of its rarest class, and each stratum gives the same fraction of
    its images. A class that is in two or more images is in both splits, unless that would take
    another class's last training image.
    """
    image_indices, labels = train.get_image_label_pairs(include_difficult=False)
    totals = np.bincount(labels)
    by_rarity = np.argsort(totals, kind="stable")
    strata = np.full(len(train), len(totals), np.int32)  # the last stratum has the backgrounds
    np.minimum.at(strata, image_indices, np.argsort(by_rarity).astype(np.int32)[labels])
    order = compute_shuffle_order(train)
    by_stratum = order[np.argsort(strata[order], kind="stable")]
    members = np.split(by_stratum, np.cumsum(np.bincount(strata, minlength=len(totals) + 1))[:-1])
    fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_IMAGES / len(train))
    (chosen, visited), remaining = np.zeros((2, len(train)), bool), totals.copy()

    def choose_images(rows: np.ndarray, count: int) -> None:
        """Reach `count` of `rows`, by the first groups that leave their classes in training."""
        count -= chosen[rows].sum()
        for row in rows:
            if count <= 0:
                return
            if visited[row]:
                continue
            group = np.array([row]) if groups is None else np.flatnonzero(groups == groups[row])
            visited[group] = True
            group_labels = np.concatenate(list(map(train.list_labels, group.tolist())))
            classes, counts = np.unique(group_labels, return_counts=True)
            if (remaining[classes] > counts).all() and 2 * len(group) <= len(train):
                remaining[classes] -= counts
                chosen[group], count = True, count - np.sum(strata[group] == strata[row])

    for label, rows in zip(by_rarity, members, strict=False):
        choose_images(rows, round(fraction * len(rows)))
        if remaining[label] == totals[label] > 1:
            choose_images(rows, 1)
        if remaining[label] == totals[label] > 1:  # its other images also have rarer classes
            choose_images(order[np.isin(order, image_indices[labels == label], kind="table")], 1)
    if len(backgrounds := members[-1]) > 1:
        choose_images(backgrounds, max(1, round(fraction * len(backgrounds))))
    return chosen
