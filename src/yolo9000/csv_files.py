"""Reading CSV files as spreadsheets save them, and writing ones that are safe to open in one.

All tables are parsed by `_parse_rows`. Only `LargeTable` has a fast path through Polars, for text
on which the two agree. Polars is slow to import, so it is imported only there.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from yolo9000.errors import InputError
from yolo9000.files import open_for_writing, open_text, read_text

if TYPE_CHECKING:
    import polars as pl

Rows = list[tuple[int, list[str]]]
"""The rows that are not blank, with their line numbers and their cells trimmed."""

TABLE_SUFFIXES = (".csv", ".tsv")

_SEPARATORS = ",;\t|"
_FORMULA_MARKS = ("=", "+", "-", "@", "\t", "\r")
_SNIFFED_LINES = 50
_CHUNK_CHARACTERS = 2**24
_MAX_ROW_CHARACTERS = 2**20
_EXTRA_COLUMN = "surplus"  # the role of the column after the last, which must be empty
# A number with thousands separators, and one such as 1,200 whose mark could also be a decimal one.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])\d{3}((?P=mark)\d{3})*([.,]\d+)?")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d?([,.])\d{3}")


def _parse_rows(
    text: str, separator: str, path: Path, first_line: int = 1, strict: bool = False
) -> Rows:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    rows: Rows = []
    try:
        rows.extend((first_line - 1 + reader.line_num, list(map(str.strip, row))) for row in reader)
    except csv.Error as error:
        line = rows[-1][0] + 1 if rows else first_line
        raise InputError(
            f"Cannot read {path} as CSV: {error}. Check its quotes on line {line}."
        ) from None
    return [(number, row) for number, row in rows if any(row)]


def sniff_delimiter(text: str, path: Path) -> tuple[str, Rows]:
    """The separator that splits the most of a file's first lines, and those lines as rows."""
    start = "\n".join(text.split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES])
    readings = [(separator, _parse_rows(start, separator, path)) for separator in _SEPARATORS]
    # Count rows, not separators: a title has none, and labels and numbers may contain commas.
    return max(readings, key=lambda reading: sum(len(row) > 1 for _, row in reading[1]))


def read_table(path: Path) -> Rows:
    """A whole file, whichever separator it uses."""
    text = read_text(path)
    separator = sniff_delimiter(text, path)[0]
    rows = _parse_rows(text, separator, path)
    if '"' in text and any("\n" in cell for _, row in rows for cell in row):
        _parse_rows(
            text, separator, path, strict=True
        )  # or an unclosed quote would hide the next rows
    return rows


def normalise_header(row: list[str]) -> list[str]:
    """The cells of a header in lower case, without spaces or punctuation."""
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in row]


class NumberError(ValueError):
    """A cell that is not a number, or whose value is ambiguous."""

    def __init__(self, cell: str, problem: str) -> None:
        super().__init__(f"has {cell[:30]!r}{problem}")
        self.cell = cell


def parse_numbers(cells: Iterable[str]) -> dict[str, float]:
    """The value of each cell. "1,200" is read with the decimal mark that the other cells use."""
    values, ambiguous, decimal_marks = {}, [], set[str]()
    for cell in cells:
        if match := _AMBIGUOUS.fullmatch(text := cell.strip()):
            ambiguous.append((cell, match[1]))
            continue
        if (match := _GROUPED.fullmatch(text)) and not re.fullmatch(r"[^.,]*[.,]\d{3}", text):
            text = text.replace(match["mark"], "")
        decimal_marks.update(mark for mark in ".," if mark in text)
        try:
            values[cell] = float(text.replace(",", "."))
        except ValueError:
            raise NumberError(cell, " where a plain number is expected. Correct it") from None
    for cell, mark in ambiguous:
        if len(decimal_marks or {mark, "."}) > 1:
            raise NumberError(
                cell, ", which is ambiguous. Write decimal points, and no thousands separators"
            )
        values[cell] = float(cell.replace(mark, "." if mark in (decimal_marks or ".") else ""))
    return values


@dataclass(frozen=True)
class LargeTable:
    """A table of any length whose columns are known, to be read in chunks.

    Attributes:
        columns: The index of each requested column, by its role.
        width: How many cells a row may have.
        skipped: How many lines are above the first row of data.
    """

    path: Path
    separator: str
    columns: Mapping[str, int]
    width: int
    skipped: int

    def read_chunks(self) -> Iterator["Chunk"]:
        with open_text(self.path) as file:
            line = 1 + len(list(islice(file, self.skipped)))
            while text := file.read(_CHUNK_CHARACTERS):
                text += file.readline(_MAX_ROW_CHARACTERS)
                if "\0" in text:
                    raise UnicodeError
                if '"' in text and text.count('"') % 2:  # a quoted cell continues on the next line
                    text += _read_quoted_continuation(file)
                yield Chunk(self.path, self._read_chunk(text, line))
                line += text.count("\n")

    def _read_chunk(self, text: str, line: int) -> "pl.DataFrame":
        """The requested columns as strings, with each row's line number.

        `line` is the first one.
        """
        import polars as pl

        roles = {column: role for role, column in self.columns.items()} | {
            self.width: _EXTRA_COLUMN
        }
        if _has_plain_quotes(text, self.separator):
            # The fast path, for tables of Open Images' size: see benchmarks/large_sets.py.
            header = self.separator.join(roles.get(n, str(n)) for n in range(self.width + 1))
            return pl.read_csv(
                f"{header}\n{text}".encode(),
                separator=self.separator,
                columns=list(roles.values()),
                infer_schema=False,
                truncate_ragged_lines=True,
            ).with_row_index("line", line)
        rows = _parse_rows(text, self.separator, self.path, line)
        cells = {role: ["".join(row[n : n + 1]) for _, row in rows] for n, role in roles.items()}
        frame = pl.DataFrame(cells, dict.fromkeys(cells, pl.String))
        return frame.with_columns(line=pl.Series([number for number, _ in rows]))


def _has_plain_quotes(text: str, separator: str) -> bool:
    """Whether all quotes enclose whole cells on one line, so that Polars matches `_parse_rows`."""
    import polars as pl

    mark = f"\\x{ord(separator):02x}"
    cell = f'("[^"\\n]*"|[^"\\n{mark}]*)'
    return '"' not in text or pl.Series([text]).str.contains(f"^({cell}[\\n{mark}])*{cell}$")[0]


def _read_quoted_continuation(lines: Iterator[str]) -> str:
    rest = ""
    for line in islice(lines, 100):
        rest += line
        if line.count('"') % 2:
            break
    return rest


class Chunk:
    """Some rows of a `LargeTable` that has an "image" column. Blank rows are left out."""

    def __init__(self, path: Path, frame: "pl.DataFrame") -> None:
        import polars as pl

        self._path, self._frame = path, frame
        if (frame["image"].str.strip_chars().fill_null("") == "").any():
            cells = pl.exclude("line").str.strip_chars().fill_null("")
            self._frame = frame.filter(pl.any_horizontal(cells != ""))
        surplus = self._frame[_EXTRA_COLUMN].str.strip_chars().fill_null("") != ""
        self.require(
            ~surplus.to_numpy(), "has more cells than the header. Quote any cell with a comma"
        )

    def __contains__(self, role: str) -> bool:
        return role in self._frame.columns

    def __len__(self) -> int:
        return len(self._frame)

    def require(self, valid: np.ndarray, problem: str) -> None:
        """Raise an error that names the first row for which the (rows,) mask is false."""
        if not valid.all():
            raise InputError(
                f"{self._path}, line {self._frame['line'].filter(~valid)[0]} {problem}."
            )

    def get_categorical_column(self, role: str) -> tuple[list[str], np.ndarray]:
        """A column's distinct cells, trimmed, and (rows,) indices into them."""
        import polars as pl

        column = self._frame[role].fill_null("")
        distinct = column.unique(maintain_order=True)
        codes = column.cast(pl.Enum(distinct)).to_physical()
        # Undo `_escape_formula`.
        marks = "".join(f"\\x{ord(mark):02x}" for mark in _FORMULA_MARKS)
        cleaned = distinct.str.strip_chars().str.replace(f"^'([{marks}])", "$1")
        return cleaned.to_list(), codes.to_numpy().astype(np.int32, copy=False)

    def get_numeric_columns(self, *roles: str) -> tuple[np.ndarray, np.ndarray]:
        """(rows, roles) values, and true where the cell is empty."""
        import polars as pl

        cells = self._frame.select(roles)
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count().row(0) == cells.null_count().row(0):
            return values.to_numpy(writable=True), cells.select(pl.all().is_null()).to_numpy()
        cells = cells.select(pl.all().str.strip_chars().fill_null(""))
        try:
            known = parse_numbers(filter(None, pl.concat(cells).unique(maintain_order=True)))
        except NumberError as error:
            self.require(np.asarray((cells != error.cell).to_numpy().all(axis=1)), str(error))
        values = cells.select(pl.all().replace_strict(known | {"": np.nan}))
        return values.to_numpy(writable=True), (cells == "").to_numpy()

    def get_boolean_column(self, role: str) -> np.ndarray:
        """(rows,) true where the column exists and says 1, true or yes."""
        if role not in self:
            return np.zeros(len(self), bool)
        cells, codes = self.get_categorical_column(role)
        yes = ("1", "1.0", "1,0", "1.00", "1,00", "true", "yes")
        return np.array([cell.lower() in yes for cell in cells], bool)[codes]


def _escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_MARKS) else text


@contextmanager
def open_csv_writer(path: Path) -> Iterator[Callable[[Sequence[object]], object]]:
    """Yields a function that writes one row. The byte-order mark tells Excel that it is UTF-8."""
    with open_for_writing(path, encoding="utf-8-sig") as file:
        write = csv.writer(file, lineterminator="\n").writerow
        yield lambda row: write([_escape_formula(c) if isinstance(c, str) else c for c in row])
