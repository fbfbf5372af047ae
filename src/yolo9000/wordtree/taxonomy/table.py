"""A taxonomy table as columns: finding its row of headings, and reading its empty cells."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from yolo9000.csv_files import Rows, normalise_header, read_table, sniff_delimiter
from yolo9000.errors import InputError, format_list, warn_input
from yolo9000.files import read_text
from yolo9000.wordtree.nodes import normalise_label
from yolo9000.wordtree.taxonomy.headings import Heading, Role, count_headings, parse_heading

MAX_TITLE_ROWS = 5
NULL_MARKERS = frozenset(
    "- -- \u2013 \u2014 NA N/A n/a N.A. n.a. #N/A <NA> NULL null None NaN nan \\N".split()  # noqa: SIM905
)
_NUMBER = re.compile(r"[\d\W]+([eE][-+]?\d+)?")
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")
_METADATA_VALUE = re.compile(
    r"(?i)\w+://.*|#[\da-f]{3,8}|\d{1,4}([-/.])\d\d?\1\d{2,4}([ T].*)?|.*\.(jpe?g|png|ogg|wav|mp3)"
)


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a table.

    Attributes:
        title: The heading as written or, without one, the column's number from 1.
        raw_cells: The cells as written. In `cells`, the null markers are empty too.
    """

    index: int
    title: str
    heading: Heading
    raw_cells: Sequence[str]

    @cached_property
    def cells(self) -> list[str]:
        return ["" if cell in NULL_MARKERS else cell for cell in self.raw_cells]

    @cached_property
    def values(self) -> set[str]:
        return set(self.cells) - {""}

    @cached_property
    def is_numeric(self) -> bool:
        """Whether it holds numbers. Ranks never do, so under a rank's heading most is enough."""
        count = sum(bool(_NUMBER.fullmatch(value)) for value in self.values)
        return count >= len(self.values) * (0.5 if self.heading.role is Role.RANK else 1)

    @cached_property
    def role(self) -> Role:
        """The heading's role, unless the values contradict it or tell more."""
        role = self.heading.role
        if self.heading.word in ("code", "key") and len(self.values) < sum(map(bool, self.cells)):
            return Role.UNKNOWN  # an id would not repeat
        if role in (Role.PARENT, Role.CHILD, Role.ID, Role.CODE, Role.ALIAS):
            return role
        if any(self.cells == self._count_rows(start) for start in (0, 1)):
            return Role.ID
        if role is Role.METADATA or all(map(_METADATA_VALUE.fullmatch, self.values)):
            return Role.METADATA
        if role is not Role.RANK and "species" in map(str.lower, self.values):
            return Role.ROW_RANK  # as in eBird's `CATEGORY`
        return Role.UNKNOWN if self.is_numeric else role  # `order` may be a sort key

    def _count_rows(self, start: int) -> list[str]:
        return list(map(str, range(start, start + len(self.cells))))


@dataclass(frozen=True)
class Table:
    """The columns that have any value, and the line number of each row."""

    path: Path
    columns: list[Column]
    lines: list[int]
    has_headings: bool

    @classmethod
    def read(cls, path: Path, expected_headings: Sequence[str] = ()) -> "Table":
        """Read a file. A row with any of the `expected_headings` is taken for the headings."""
        rows = [
            (line, [" ".join(cell.split()) for cell in row])
            for line, row in _drop_comments(read_table(path))
        ]
        headings, rows = _split_headings(path, rows, expected_headings)
        rows = [(line, row) for line, row in rows if row != headings]
        if rows and _is_total_row(rows[-1][1]):
            warn_input(f"{path}, line {rows.pop()[0]} holds totals, and is not a label.")
        width = len(headings) or max((len(row) for _, row in rows), default=0)
        for line, row in rows:
            if any(row[width:]):
                raise InputError(
                    f"{path}, line {line} has more cells than there are headings. "
                    "Add a heading, or quote any cell with a comma."
                )
        cells = zip(*((row + [""] * width)[:width] for _, row in rows), strict=True)
        columns = [
            Column(index, title or str(index + 1), parse_heading(title), raw_cells)
            for index, (title, raw_cells) in enumerate(
                zip(headings or [""] * width, cells, strict=False)
            )
        ]
        if not any(column.values for column in columns):
            raise InputError(f"{path} has no labels. Write a row for each, below the headings.")
        return cls(path, columns, [line for line, _ in rows], bool(headings))

    def select(self, *roles: Role) -> list[Column]:
        """The columns that have one of these roles and any value."""
        return [column for column in self.columns if column.values and column.role in roles]

    def find_column(self, reference: str) -> Column:
        """The column with this heading, in any letter case, or with this number from 1."""
        (word,) = normalise_header([reference])
        for matches in (
            [column for column in self.columns if column.title == reference],
            [column for column in self.columns if normalise_header([column.title]) == [word]],
            [column for column in self.columns if str(column.index + 1) == reference],
        ):
            if len(matches) == 1:
                return matches[0]
        raise InputError(
            f"{reference!r} does not name one column. Give a column's number, or one of: "
            f"{self.list_titles()}."
        )

    def list_titles(self) -> str:
        return format_list((column.title for column in self.columns), limit=60)


def has_taxonomy_headings(path: Path) -> bool:
    """Whether a file starts with the usual headings of a taxonomy table, whatever its suffix."""
    separator, rows = sniff_delimiter(read_text(path), path)
    headed = any(count_headings(row) > 1 for _, row in _drop_comments(rows)[:MAX_TITLE_ROWS])
    return headed and separator != "|"  # which in a tree file comes before an alias


def _drop_comments(rows: Rows) -> Rows:
    return [(line, row) for line, row in rows if not row[0].startswith(("# ", "```"))]


def _is_total_row(row: list[str]) -> bool:
    first, *others = filter(None, row)
    return bool(_TOTAL.fullmatch(first) and others) and all(map(_NUMBER.fullmatch, others))


def _split_headings(path: Path, rows: Rows, expected: Sequence[str]) -> tuple[list[str], Rows]:
    """The headings, if any, and the rows below them. Title rows above them are dropped."""
    full = [n for n, (_, row) in enumerate(rows) if sum(map(bool, row)) > 1] or range(len(rows))
    if not full:
        return [], rows
    words = {word for word in normalise_header(list(expected)) if word and not word.isdigit()}

    def score_row(index: int) -> tuple[int, int]:
        """The numbers of expected and of recognised headings. One of the latter proves little."""
        row = rows[index][1]
        count = count_headings(row)
        is_doubtful = count == 1 and (index != full[0] or _has_common_cell(row, rows[index + 1 :]))
        return len(words.intersection(normalise_header(row))), 0 if is_doubtful else count

    if any(score_row(best := max(full[:MAX_TITLE_ROWS], key=score_row))):
        return rows[best][1], rows[best + 1 :]
    (line, first), *rest = rows[full[0] :]
    if sum(map(bool, first)) < 2 or _has_common_cell(first, rest):
        return [], rows
    # Unfamiliar headings show as the only row that is alone in its group of some column.
    for cells in zip(*(row for _, row in rest), strict=False):
        if all(cells) and min(Counter(map(normalise_label, cells)).values()) > 1:
            return first, rest
    raise InputError(
        f"{path}, line {line}: {format_list(first)} could be headings or labels. Start with "
        "the headings `level 1`, `level 2` and so on, or `child` and `parent`."
    )


def _has_common_cell(row: list[str], below: Rows) -> bool:
    cells = set(filter(None, row))
    return any(other_row != row and not cells.isdisjoint(other_row) for _, other_row in below)


def is_function_of(results: Sequence[str], arguments: Sequence[str]) -> bool:
    """Whether each of the arguments occurs with only one result, as a species does with a genus."""
    distinct = set(zip(arguments, results, strict=True))
    pairs = {
        (normalise_label(key), normalise_label(value)) for key, value in distinct if key and value
    }
    return len(pairs) == len(dict(pairs))


def expand_merged_cells(levels: Sequence[Sequence[str]]) -> list[list[str]]:
    """Copy each merged cell's value into the empty cells below it, in raw columns from the top.

    A merged cell is saved as a value above empty cells. So it is in a column where no value follows
    itself, and the cells of the higher levels beside it are empty too.
    """
    rows = [list(row) for row in zip(*levels, strict=True)]
    is_merged = [not any(a and a == b for a, b in pairwise(cells)) for cells in levels]
    for previous, row in pairwise(rows):
        for index, cell in enumerate(row if any(row) else ()):
            if cell or not is_merged[index]:
                break
            row[index] = previous[index]
    return [list(cells) for cells in zip(*rows, strict=True)]
