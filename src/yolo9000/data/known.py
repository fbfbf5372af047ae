"""The datasets that can be given by name: `bccd`, which is downloaded, and `demo`, which is drawn.

`demo` is for trying joint training without a download. Its training and validation boxes say only
"round" or "angular". The kinds of round shape are known only from image-level labels, and the test
boxes are labelled with those kinds.
"""

import hashlib
import io
import os
import re
import shutil
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from yolo9000.data.formats.dataset_io import find_layouts
from yolo9000.data.formats.layout import FileIndex
from yolo9000.downloads import get_cache_directory, is_offline
from yolo9000.errors import InputError, format_list
from yolo9000.files import PathLike, list_files, make_directory
from yolo9000.wordtree import WordTree

# In the directory of `demo`:
TREE_FILE = "shapes.tree"
IMAGE_LABELS_DIRECTORY = "pictures"

_TREE = WordTree(["shape", "round", "disc", "ring", "target", "angular"], [-1, 0, 1, 1, 1, 0])
_ROUND_CLASSES = ("disc", "ring", "target")
_SIDE = 128
_BOXED_IMAGES = {"train": 96, "val": 24, "test": 40}
_IMAGES_PER_ROUND_CLASS = 60
_SUPERSAMPLING = 2
_GRID = 3  # each shape has its own cell of a 3 x 3 grid, so that none hides another
_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class _Archive:
    """A zip file on the web.

    Attributes:
        members: A pattern for the entries to unpack. Its group is their path in the new directory.
        digest: `compute_content_digest` of those entries. A digest of the zip file itself would not
            last, because hosts recompress archives.
        max_bytes: The limit on the download, and on what it unpacks to.
    """

    url: str
    members: str
    digest: str
    max_bytes: int


_BCCD_COMMIT = "d272fb14cdff6e473fafeeeba32aba5f560e9e43"
BCCD = _Archive(
    url=f"https://github.com/Shenggan/BCCD_Dataset/archive/{_BCCD_COMMIT}.zip",
    members=r"[^/]+/BCCD/((?:Annotations|JPEGImages|ImageSets/Main)/\w+\.(?:xml|jpg|txt))",
    digest="debd2d76b13c300a3999f96a08cbe9ada5f231c3f882f9877a65a01a695872d1",
    max_bytes=100_000_000,
)


def get_builtin_dataset_name(source: object) -> str | None:
    """The known dataset that `source` names, unless it is also the path of a local dataset."""
    name = source.lower() if isinstance(source, str) else None
    return name if name in _DATASET_WRITERS and not _is_local_dataset(Path(str(source))) else None


def _is_local_dataset(path: Path) -> bool:
    """False for an empty directory, and for a run's, as after `--data bccd --out bccd`."""
    if not path.is_dir():
        return path.exists()
    if (path / "run.json").exists():
        return bool(find_layouts(FileIndex(path)))
    return any(list_files(path))


def resolve_dataset_path(source: PathLike) -> Path:
    """The directory or main file of a dataset, given its path or its name."""
    if name := get_builtin_dataset_name(source):
        return fetch(name)
    path = Path(source).expanduser()
    if not str(source) or not path.exists():
        raise InputError(
            f"{source} does not exist. "
            f"Give a directory, or one of: {format_list(_DATASET_WRITERS)}."
        )
    return path


def fetch(name: str) -> Path:
    """A built-in dataset's directory: in `YOLO9000_DATA`, or else in the cache, made if needed."""
    data_directory = os.environ.get("YOLO9000_DATA")
    if data_directory and Path(data_directory, name).is_dir():
        return Path(data_directory, name)
    cached = get_cache_directory() / name
    if not cached.is_dir():
        # It is built in a temporary directory and then renamed, so the cache never has half a
        # dataset.
        temporary_path = Path(
            tempfile.mkdtemp(prefix=f".{name}-", dir=make_directory(cached.parent))
        )
        try:
            _DATASET_WRITERS[name](temporary_path)
            with suppress(OSError):  # another process has created it
                temporary_path.rename(cached)
        except InputError as error:
            raise InputError(
                f"The dataset {name} is neither in YOLO9000_DATA ({data_directory or 'not set'}) "
                f"nor at {cached}, and {error}. Download it yourself and give its directory."
            ) from None
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)
    return cached


def compute_content_digest(files: dict[str, bytes]) -> str:
    """SHA-256 over the names and contents of files."""
    lines = (f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _download_archive(archive: _Archive, directory: Path) -> None:
    """Download and unpack an archive. Nothing is written unless its content is as expected."""
    if is_offline():
        raise InputError(f"YOLO9000_OFFLINE forbids downloading {archive.url}")
    try:
        with urllib.request.urlopen(archive.url, timeout=_TIMEOUT_SECONDS) as response:
            files = _unpack_archive(response.read(archive.max_bytes), archive)
    except (OSError, HTTPException, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"downloading {archive.url} failed ({error})") from None
    if compute_content_digest(files) != archive.digest:
        raise InputError(f"{archive.url} does not contain the expected files")
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def _unpack_archive(content: bytes, archive: _Archive) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as zipped:
        selected_entries = {
            match[1]: entry
            for entry in zipped.infolist()
            if (match := re.fullmatch(archive.members, entry.filename))
        }
        if sum(entry.file_size for entry in selected_entries.values()) > archive.max_bytes:
            raise InputError(f"{archive.url} unpacks to more than {archive.max_bytes} bytes")
        return {name: zipped.read(entry) for name, entry in selected_entries.items()}


def _draw_demo(directory: Path) -> None:
    rng = np.random.default_rng(9000)
    names = _TREE.names[1:]
    for split, count in _BOXED_IMAGES.items():
        for part in ("images", "labels"):
            (directory / part / split).mkdir(parents=True)
        for number in range(count):
            kinds = list(rng.choice([*_ROUND_CLASSES, "angular", "angular"], rng.integers(2, 6)))
            image, boxes = _draw_scene(kinds, rng)
            image.save(directory / "images" / split / f"{split}-{number:03}.png")
            labels = [
                "round" if kind in _ROUND_CLASSES and split != "test" else kind for kind in kinds
            ]
            rows = (
                f"{names.index(label)} {x:.4f} {y:.4f} {size:.4f} {size:.4f}\n"
                for label, (x, y, size) in zip(labels, boxes, strict=True)
            )
            (directory / "labels" / split / f"{split}-{number:03}.txt").write_text("".join(rows))
    for kind in _ROUND_CLASSES:
        (directory / IMAGE_LABELS_DIRECTORY / kind).mkdir(parents=True)
        for number in range(_IMAGES_PER_ROUND_CLASS):
            image, _ = _draw_scene([kind] + ["angular"] * rng.integers(0, 4), rng)
            image.save(directory / IMAGE_LABELS_DIRECTORY / kind / f"{kind}-{number:03}.png")
    splits = "".join(f"{split}: images/{split}\n" for split in _BOXED_IMAGES)
    (directory / "data.yaml").write_text(f"{splits}names: [{', '.join(names)}]\n")
    _TREE.save(directory / TREE_FILE)


def _draw_scene(kinds: list[str], rng: np.random.Generator) -> tuple[Image.Image, np.ndarray]:
    """An image of these shapes, and their (n, 3) centres and sizes in fractions of its side."""
    side = _SIDE * _SUPERSAMPLING
    blotches = Image.fromarray(rng.integers(150, 256, (4, 4, 3), np.uint8))
    image = blotches.resize((side, side), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    cells = np.column_stack(divmod(rng.permutation(_GRID**2)[: len(kinds)], _GRID))
    sizes = rng.uniform(0.55, 0.95, (len(kinds), 1))
    centres = cells + 0.5 + rng.uniform(-0.5, 0.5, cells.shape) * (1 - sizes)
    boxes = np.hstack([centres, sizes]) / _GRID
    for kind, (x, y, size) in zip(kinds, boxes * side, strict=True):
        colour, radius = tuple(rng.integers(0, 140, 3).tolist()), size / 2
        if kind == "angular":
            # One corner on each side of the box, so the box is tight.
            slide = rng.uniform(-radius, radius)
            offsets = [(slide, -radius), (radius, slide), (-slide, radius), (-radius, -slide)]
            pen.polygon([(x + dx, y + dy) for dx, dy in offsets], fill=colour)
        elif kind == "disc":
            pen.circle((x, y), radius, fill=colour)
        else:
            pen.circle((x, y), radius, outline=colour, width=round(radius / 3.5))
            if kind == "target":
                pen.circle((x, y), radius / 3, fill=colour)
    return image.reduce(_SUPERSAMPLING), boxes


_DATASET_WRITERS: dict[str, Callable[[Path], None]] = {
    "bccd": lambda directory: _download_archive(BCCD, directory),
    "demo": _draw_demo,
}
