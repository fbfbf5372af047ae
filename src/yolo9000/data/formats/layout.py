"""What a layout implements, what its reader and writer are given, and their file helpers."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import msgspec
import numpy as np

from yolo9000.csv_files import normalise_header, read_table, sniff_delimiter
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.image_finder import ImageIndex, is_image_name, split_image_name
from yolo9000.data.sample import Boxes
from yolo9000.earlier_results import MARKER
from yolo9000.errors import InputError
from yolo9000.files import check_size, make_directory, read_text

MAX_PARENT_LEVELS = 3  # how far above a directory of labels its images and data.yaml are looked for
_PEEKED_BYTES = 2**17
_PEEKED_LINES = 20
_MAX_JSON_BYTES = 8 * 2**30  # COCO's largest file has 0.5 GB, and Objects365's about 5
_NAMES_FILE = re.compile(
    r"(.*_)?classes\.txt|((class_?)?names|labels|label_list)\.txt|_darknet\.labels|.*\.names"
)
_JSON_CELL = re.compile(r'\[\s*[]["{]|\{\s*["}]')
_LIST_WORD = re.compile(r"train|val|test|out|class|name|label|annot|list", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_IMAGE_DIRECTORY = re.compile(r"(jpeg)?images|imgs?|(train|val|test)\d{4}", re.IGNORECASE)
_SPLIT_DIRECTORY = re.compile(r"(train|val|valid|validation|test)(_\w+)?", re.IGNORECASE)
# Python's json module writes these, though they are not valid JSON.
_NOT_A_NUMBER = re.compile(r"(?<=[\[,:\s])(NaN|-?Infinity)(?=\s*[,\]}])")


Writer = Callable[[Path, Sequence["OutputImage"], Sequence[str], list[int] | None], None]


class NoBoxesError(InputError):
    """The source has no box labels, though it may have image-level labels."""


@dataclass(frozen=True)
class Layout:
    """One way to store boxes in files.

    Attributes:
        recognise: Returns the label files that are in this layout; none if the dataset is not.
        read: Adds the images and boxes of those files to a collector.
        write: Writes the label files. It takes the new dataset's directory, its images, the class
            names, and the classes' ids if they had any. None if the layout is only read.
        image_directory: Where a new dataset's images are copied to.
        flags: Which of the flags "difficult" and "crowd" its boxes can have.
        declares_classes: Whether its files list the classes, besides naming each box's class.
    """

    recognise: Callable[["FileIndex"], list[Path]]
    read: Callable[["FileIndex", list[Path], Collector], None]
    write: Writer | None = None
    image_directory: str = "images/{split}"
    flags: tuple[Literal["difficult", "crowd"], ...] = ()
    declares_classes: bool = True


class FileIndex(ImageIndex):
    """What a reader is given: every file under a dataset's directories, listed once.

    If those directories have labels but no images, nearby image directories are indexed too.

    Attributes:
        files: The files that are not images.
        main_file: The only file to read labels from, if the user named one.
    """

    def __init__(self, root: Path, *more: Path, main_file: Path | None = None) -> None:
        super().__init__(root=root)
        self.root, self.main_file = root, main_file
        directories = {root, *more}
        outermost = [
            directory for directory in directories if directories.isdisjoint(directory.parents)
        ]
        self.files = list(map(Path, sorted(self.add_directories(sorted(outermost)))))
        self._by_suffix: dict[str, list[Path]] = {}
        for file in self.files:
            self._by_suffix.setdefault(file.suffix.lower(), []).append(file)
        for level, parent in enumerate(root.absolute().parents[:MAX_PARENT_LEVELS]):
            if self.images or not self.files:
                break
            self.add_directories(
                directory
                for directory in sorted(parent.iterdir())
                if _is_image_directory(directory, is_sibling=level == 0)
            )

    def find_by_suffix(self, *suffixes: str) -> list[Path]:
        return [file for suffix in suffixes for file in self._by_suffix.get(suffix, ())]

    def find_label_candidates(self, *suffixes: str) -> list[Path]:
        """Like `find_by_suffix`, but limited to the main file if there is one."""
        if self.main_file:
            return [self.main_file] if self.main_file.suffix.lower() in suffixes else []
        return self.find_by_suffix(*suffixes)

    def find_names_files(self) -> list[Path]:
        """The lists of class names, such as `classes.txt` and `obj.names`."""
        lists = (path for path in self.files if _NAMES_FILE.fullmatch(path.name.lower()))
        return [p for p in lists if p not in self.text_sidecars and not contains_image_names(p)]

    @cached_property
    def text_sidecars(self) -> dict[Path, None]:
        """The `.txt` files that label the image of the same name, as an ordered set.

        A list such as `train.txt` or `classes.txt` is not one, even next to a `train.png`.
        """
        named = (path for path in self.find_by_suffix(".txt") if self.has_image(path.stem))
        return dict.fromkeys(path for path in named if not self._is_list(path))

    def _is_list(self, path: Path) -> bool:
        """Whether a text file lists images or classes. Only files with such a name are opened."""
        if not _LIST_WORD.search(path.name) or not (lines := peek_lines(path)):
            return False
        if _NAMES_FILE.fullmatch(path.name.lower()):
            return not any(map(is_row_of_numbers, lines))
        names = (split_image_name(line)[0] for line in lines)
        return any(is_image_name(name) or self.has_image(Path(name).name) for name in names)


def _is_image_directory(path: Path, is_sibling: bool) -> bool:
    """Whether a directory outside the dataset may hold its images. Drawings are not its images."""
    is_named = _IMAGE_DIRECTORY.fullmatch(path.name) or (
        is_sibling and _SPLIT_DIRECTORY.fullmatch(path.name)
    )
    return bool(is_named) and not (path / MARKER).exists()


@dataclass(frozen=True, eq=False)
class PredictedBoxes(Boxes):
    """Boxes that a model made, each with its confidence in `scores`."""

    scores: np.ndarray


@dataclass(frozen=True)
class OutputImage:
    """What a writer is given: an image that has been copied into the new dataset, with its boxes.

    Attributes:
        path: Relative to the dataset's directory, with forward slashes.
        size: Its width and height in pixels.
        id: The id that it had in a COCO file, or None.
        class_names: The class of each box.
    """

    split: str
    path: str
    size: list[int]
    id: Any
    boxes: Boxes
    class_names: list[str]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def scores(self) -> list[float] | None:
        """The confidence of each box, or None if the boxes are not predictions."""
        if not isinstance(self.boxes, PredictedBoxes):
            return None
        return [round(score, 5) for score in self.boxes.scores.tolist()]

    def iterate_objects(self) -> Iterator[tuple[str, list[float]]]:
        """The class name and the corners, in pixels, of each box."""
        return zip(self.class_names, self.boxes.corners.round(3).tolist(), strict=True)


def group_by_split(images: Sequence[OutputImage]) -> dict[str, list[OutputImage]]:
    splits = dict.fromkeys(image.split for image in images)
    return {split: [image for image in images if image.split == split] for split in splits}


def read_head_and_tail(path: Path) -> str:
    """The start and the end of a file, which are enough to recognise its layout.

    A wrong encoding is tolerated here, so that the layout's reader can report it.
    """
    try:
        with path.open("rb") as file:
            ends = file.read(_PEEKED_BYTES)
            file.seek(max(file.tell(), path.stat().st_size - _PEEKED_BYTES))
            ends += file.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    text = ends.replace(b"\0", b"").decode("utf-8-sig", "replace").lstrip("\ufffd")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def peek_lines(path: Path) -> list[str]:
    """A text file's first lines that are not blank, stripped."""
    lines = map(str.strip, read_head_and_tail(path).split("\n"))
    return list(islice(filter(None, lines), _PEEKED_LINES))


def contains_image_names(path: Path) -> bool:
    return any(is_image_name(split_image_name(line)[0]) for line in peek_lines(path))


def split_fields(line: str) -> list[str]:
    """The fields of a row of numbers, whichever separator and decimal mark it has."""
    line = line.replace('"', "")
    if "," not in line and ";" not in line:
        return line.split()
    # Commas are separators if there are no others. Otherwise they are decimal commas.
    fields = re.split(r",?[\s;]+", line.strip(" \t;,"))
    return [field.replace(",", ".") for field in fields] if fields[1:] else fields[0].split(",")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def is_row_of_numbers(line: str) -> bool:
    """Whether a line has enough numbers for a box, and names no image."""
    has_box = sum(map(is_number, split_fields(line))) >= 4
    return has_box and not is_image_name(split_image_name(line)[0])


def is_json_with(path: Path, bracket: str | tuple[str, ...], *keys: str) -> bool:
    """Whether a file starts with `bracket`, and its head or tail has a key for every pattern."""
    text = read_head_and_tail(path)
    return text.lstrip().startswith(bracket) and all(re.search(f'"({k})"\\s*:', text) for k in keys)


def read_json(path: Path, schema: Any, hint: str) -> Any:
    """Decode a file as `schema`, a type that msgspec supports. An error ends with `hint`."""
    text = read_text(path, _MAX_JSON_BYTES)
    decoder = msgspec.json.Decoder(schema, strict=False)
    try:
        with suppress(msgspec.DecodeError):  # replacing NaN first would take half as long again
            return decoder.decode(text)
        return decoder.decode(_NOT_A_NUMBER.sub("null", text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. {hint}") from None


def has_columns(path: Path, *words: str) -> bool:
    """Whether a table has a header with these words, as `normalise_header` gives them."""
    return any(
        set(words) <= set(normalise_header(row))
        for _, row in sniff_delimiter(read_head_and_tail(path), path)[1]
    )


def read_records(path: Path, header_word: str, names: Iterable[str] = ()) -> list[dict[str, Any]]:
    """The rows of a table below the header that has `header_word`. JSON in a cell is decoded.

    A column that is one of `names`, apart from case and punctuation, gets that name as its key.
    """
    rows = dropwhile(lambda row: header_word not in normalise_header(row[1]), read_table(path))
    _, header = next(rows, (0, []))
    spellings = dict(zip(normalise_header(names := list(names)), names, strict=True))
    header = [
        spellings.get(w, cell) for w, cell in zip(normalise_header(header), header, strict=True)
    ]
    records = []
    for line, cells in rows:
        try:
            values = [msgspec.json.decode(c) if _JSON_CELL.match(c) else c for c in cells]
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {error}. Export it again, as JSON.") from None
        records.append(dict(zip(header, values, strict=False)))
    return records


def read_xml(path: Path, limit: int) -> ElementTree.Element:
    """The root of a file of at most `limit` bytes. Tags are in lower case, without namespaces."""
    try:
        check_size(path, limit)
        content = path.read_bytes()
        if b"<!ENTITY" in content.replace(b"\0", b""):  # in UTF-16 too
            raise InputError(f"{path} declares XML entities, which are unsafe. Expand them.")
        root = ElementTree.fromstring(content.lstrip())
    except InputError:
        raise
    except (ValueError, LookupError):
        raise InputError(
            f"{path} declares an encoding that is not UTF-8. "
            'Save it as UTF-8, with encoding="utf-8" in its first line.'
        ) from None
    except (ElementTree.ParseError, OSError) as error:
        read_text(path)  # raises a clearer error if the cause is a wrong encoding
        raise InputError(f"Cannot read {path} as XML: {error}. Correct it.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def write_lines(path: Path, lines: Iterable[str]) -> None:
    make_directory(path.parent)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_xml(path: Path, root: ElementTree.Element) -> None:
    make_directory(path.parent)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8")


def add_element(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
    """Append an XML element, with a child element for each keyword."""
    element = ElementTree.SubElement(parent, tag)
    for name, text in children.items():
        ElementTree.SubElement(element, name).text = str(text)
    return element
