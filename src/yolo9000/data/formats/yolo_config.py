"""A YOLO dataset's config file, `data.yaml` or Darknet's `.data`: its classes and splits."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import yaml

from yolo9000.data.formats.directory_matching import normalise_path, split_path
from yolo9000.data.formats.image_finder import get_directory
from yolo9000.data.formats.layout import MAX_PARENT_LEVELS, FileIndex, read_head_and_tail
from yolo9000.data.splits import parse_plain_split, split_name
from yolo9000.errors import InputError, format_list
from yolo9000.files import read_names, read_numbered_lines, read_text

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_CLASSES_KEY = re.compile(r"""(^ *|[{,] *)["']?(names|classes)["']?\s*[:=]""", re.I | re.M)
_MAX_YAML_BYTES = 2**20  # 9,418 names take a fifth of this


@dataclass(frozen=True)
class Config:
    """A parsed config file.

    Attributes:
        root: The directory of the dataset that it describes.
        names: None if it has no class names.
    """

    path: Path
    root: Path
    entries: dict[str, Any]
    names: dict[int, str] | None

    @property
    def is_ultralytics(self) -> bool:
        return not _is_darknet_config(self.path)

    @property
    def bases(self) -> list[Path]:
        """The directories that its paths may be relative to.

        Its `path` may be from another machine.
        """
        directories = list(dict.fromkeys([self.path.parent, self.root]))
        if not isinstance(stated := self.entries.get("path"), str):
            return directories
        parts = split_path(stated)
        tails = (d.joinpath(*parts[skip:]) for d in directories for skip in range(len(parts)))
        joined = self.path.parent / stated.replace("\\", "/")
        return [joined, *filter(os.path.isdir, tails), *directories]

    @property
    def keypoint_values(self) -> int:
        """How many numbers follow each box in a pose dataset."""
        shape = self.entries.get("kpt_shape", ["0", "0"])
        if not isinstance(shape, list) or [str(n).isdecimal() for n in shape] != [True, True]:
            raise InputError(f"{self.path}: `kpt_shape` must be two whole numbers, like [17, 3].")
        return int(shape[0]) * int(shape[1])

    def split_sources(self) -> tuple[dict[str, list[Path]], dict[str, InputError]]:
        """The image directories and lists of each split, and an error for each that is missing."""
        splits: dict[str, list[Path]] = {}
        missing: dict[str, InputError] = {}
        for key, entries in self.entries.items():
            if (split := parse_plain_split(key)) and entries not in ("", "null", "~", "None"):
                for entry in entries if isinstance(entries, list) else [entries]:
                    if not isinstance(entry, str):
                        raise InputError(
                            f"{self.path}: `{key}` must name a directory or a list of images."
                        )
                    try:
                        source = _resolve_entry(entry, self.bases, self.path)
                    except InputError as error:
                        missing.setdefault(split, error)
                    else:
                        splits.setdefault(split, []).append(normalise_path(source))
        if missing and not splits:
            raise next(iter(missing.values()))
        if "val" in splits and splits["val"] == splits.get("train"):
            del splits["val"]  # the usual placeholder, since Ultralytics requires the key
        return splits, missing

    def list_image_directories(self, sources: Iterable[Path]) -> list[Path]:
        """The directories that hold the images of these directories and lists."""
        directories = []
        for source in sources:
            if source.is_dir():
                directories.append(source)
                continue
            prefixes = {
                line.replace("\\", "/").rpartition("/")[0] for line in read_image_list(source)
            }
            existing = (
                _find_first_existing(prefix, [source.parent, *self.bases]) for prefix in prefixes
            )
            directories += map(normalise_path, filter(None, existing))
        return directories


def list_configs(files: FileIndex) -> list[Path]:
    """The YAML and `.data` files that name classes, at any depth."""
    return [
        path
        for path in files.find_label_candidates(*CONFIG_SUFFIXES)
        if files.main_file or _has_class_names(path, files.root)
    ]


def _has_class_names(path: Path, root: Path) -> bool:
    """A file of another program is not parsed, so it is no error if it is not valid YAML."""
    is_candidate = _CLASSES_KEY.search(read_head_and_tail(path)) or (path.parent, path.stem) == (
        root,
        "data",
    )
    return bool(is_candidate) and not {"names", "classes"}.isdisjoint(_read_entries(path))


def find_configs(files: FileIndex, label_directories: Collection[Path]) -> list[Path]:
    """The config file of each dataset under a directory. YAML is preferred to Darknet's `.data`."""
    by_root = defaultdict(list)
    for path in list_configs(files):
        root = find_dataset_root(path, files.root, label_directories)
        if path.parent == files.root or _is_dataset_config(path, root, label_directories):
            by_root[root].append(path)
    configs = {}
    for root, paths in by_root.items():
        paths = [path for path in paths if path.parent == root] or paths
        paths = [path for path in paths if not _is_darknet_config(path)] or paths
        if len(paths) > 1:
            raise _make_ambiguous_config_error(paths)
        configs[root] = paths[0]
    outermost = [root for root in configs if configs.keys().isdisjoint(root.parents)]
    for root in outermost:
        # An outer file that names no splits would give its names to the inner files' class ids.
        paths = [path for inner, path in configs.items() if inner.is_relative_to(root)]
        if paths[1:] and not any(map(parse_plain_split, _read_entries(configs[root]))):
            names = [read_config(path, path.parent).names for path in paths]
            if any(other != names[0] for other in names):
                raise _make_ambiguous_config_error(paths)
    return [configs[root] for root in outermost]


def find_names_above(root: Path, images: Iterable[str]) -> dict[int, str] | None:
    """The classes in a `data.yaml` above `root`, if one of its splits has some of `images`."""
    directories = set(map(Path, set(map(get_directory, images))))
    for parent in root.parents[:MAX_PARENT_LEVELS]:
        with suppress(InputError):
            config = read_config(parent / "data.yaml", parent)
            listed = config.list_image_directories(chain(*config.split_sources()[0].values()))
            if any(
                subdirectory.is_relative_to(path) for path in listed for subdirectory in directories
            ):
                return config.names
    return None


def _make_ambiguous_config_error(paths: list[Path]) -> InputError:
    return InputError(
        f"This dataset has several config files: {format_list(paths)}. "
        "Give one of them instead of the directory."
    )


def find_dataset_root(config: Path, root: Path, label_directories: Collection[Path]) -> Path:
    """The nearest directory from `config` up to `root` that has label files under it."""
    for directory in takewhile(root.__ne__, config.parents):
        if any(labels.is_relative_to(directory) for labels in label_directories):
            return directory
    return root


def _is_dataset_config(config: Path, root: Path, label_directories: Collection[Path]) -> bool:
    """Whether a config file in a subdirectory is for the labels, and not for a model."""
    if not label_directories:
        return False
    if config.parent == root or config.stem.lower() in ("data", "dataset", "obj"):
        return True
    try:
        return bool(
            read_config(normalise_path(config), normalise_path(config.parent)).split_sources()[0]
        )
    except InputError:
        return False


def _is_darknet_config(path: Path) -> bool:
    return path.suffix.lower() == ".data"


def _read_entries(path: Path) -> dict[str, Any]:
    if _is_darknet_config(path):
        pairs = (line.partition("=") for _, line in read_numbered_lines(path))
        return {key.strip().lower(): value.strip().strip('"') for key, _, value in pairs}
    try:
        # BaseLoader runs no tags and builds only strings, so a class called "no" keeps its name.
        content = yaml.load(read_text(path, _MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"Cannot read {path} as YAML: {reason}. Fix that line.") from None
    return {key.lower(): value for key, value in content.items()} if type(content) is dict else {}


def read_config(path: Path, root: Path) -> Config:
    entries = _read_entries(path)
    names, count_key = entries.get("names"), "classes" if _is_darknet_config(path) else "nc"
    if _is_darknet_config(path):
        if not names:
            return Config(path, root, entries, None)
        names = read_names(_resolve_entry(names, [path.parent, path.parent.parent], path))
    numbered = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(numbered, dict) or not all(
        str(index).isdecimal() and len(str(index)) < 9 and isinstance(name, str)
        for index, name in numbered.items()
    ):
        raise make_no_names_error(path)
    named = {int(index): name for index, name in numbered.items() if name.strip()}
    if entries.get(count_key, str(len(numbered))) != str(len(numbered)):
        blanks = " (blank lines count too)" if len(named) < len(numbered) else ""
        raise InputError(
            f"{path}: `{count_key}` does not match its {len(numbered)} names{blanks}. "
            "Correct the count or the names."
        )
    return Config(path, root, entries, named)


def make_no_names_error(path: Path) -> InputError:
    return InputError(f"{path} needs its classes as a list, like `names: [cat, dog]`.")


def read_image_list(path: Path) -> list[str]:
    """The lines of a list of images. One that starts with # is kept, as it may be a file name."""
    return list(filter(None, (line.strip().strip('"') for line in read_text(path).split("\n"))))


def _generate_candidate_paths(entry: str, bases: list[Path]) -> list[Path]:
    """Where a path may be if the dataset was moved: under a base, without some leading parts."""
    parts = Path(entry.replace("\\", "/")).parts
    # A split's name is never dropped, or a missing `test/images` would become `images`.
    last = next((i for i, part in enumerate(parts) if split_name(part)), max(0, len(parts) - 1))
    tails = [Path(*parts[skip:]) for skip in range(last + 1)]
    if parts[:1] == ("..",):  # Roboflow writes ../train/images for a directory next to the file
        tails[:2] = reversed(tails[:2])
    return list(dict.fromkeys(base / tail for tail in tails for base in bases))


def _find_first_existing(entry: str, bases: list[Path]) -> Path | None:
    return next(filter(os.path.exists, _generate_candidate_paths(entry, bases)), None)


def _resolve_entry(entry: str, bases: list[Path], named_in: Path) -> Path:
    if path := _find_first_existing(entry, bases):
        return path
    tried = format_list(_generate_candidate_paths(entry, bases))
    raise InputError(f"{named_in} names {entry}, which was not found at {tried}. Fix the path.")
