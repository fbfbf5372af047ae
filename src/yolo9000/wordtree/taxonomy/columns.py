"""Choosing the columns of a taxonomy table that make its tree.

A column with an unknown heading is a level only in a table that is nothing but a hierarchy.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cmp_to_key
from itertools import pairwise

from yolo9000.errors import InputError, format_list
from yolo9000.wordtree.taxonomy.headings import ICONIC_TAXON, RANKS, SPECIES, Role
from yolo9000.wordtree.taxonomy.table import Column, Table, expand_merged_cells, is_function_of

_TAXON_NAME_ROLES = Role.SCIENTIFIC_NAME, Role.COMMON_NAME
_NAME_ROLES = *_TAXON_NAME_ROLES, Role.NAME, Role.CHILD
_LEVEL_ROLES = Role.RANK, Role.LEVEL, Role.PARENT  # as in `grandparent, parent, child`


@dataclass(frozen=True)
class RankColumns:
    """A table with a path in each row.

    Attributes:
        levels: The columns of the path, from the top down.
        names: A row's first name is either a label below its path, or an alias of its last label.
        aliases: Other names of a row's last label.
    """

    levels: list[Column]
    names: list[Column] = field(default_factory=list)
    aliases: list[Column] = field(default_factory=list)


@dataclass(frozen=True)
class ParentColumns:
    """A table with a label and its parent in each row. With `ids`, `parent` refers to those."""

    child: Column
    parent: Column
    ids: Column | None
    aliases: list[Column]


def resolve_columns(table: Table, references: Sequence[str]) -> RankColumns | ParentColumns:
    """The columns that the user named from the top down. `|` adds aliases to the last."""
    *upper, last = references
    leaf, *aliases = (table.find_column(reference.strip()) for reference in last.split("|"))
    levels = [*map(table.find_column, upper), leaf]
    if len(set(levels)) < len(levels) or not any(column.values for column in levels):
        raise InputError(
            f"columns is {format_list(references)}. Name each once, and one with labels."
        )
    if len(levels) == 2:
        parent, child = sorted(levels, key=lambda column: column.role is not Role.PARENT)
        if parent.role is Role.PARENT or _find_chained_labels(parent, child):
            return ParentColumns(child, parent, _find_id_column(table, parent, child), aliases)
    return RankColumns(levels, aliases=aliases)


def infer_columns(table: Table) -> RankColumns | ParentColumns:
    if len(filled := table.select(*Role)) == 1:
        return RankColumns(filled)
    if chosen := _infer_parent_columns(table) or _infer_rank_columns(table):
        return chosen
    path = shlex.quote(str(table.path))
    raise InputError(
        f"it is unclear which of its columns are levels: {table.list_titles()}. Name them from the "
        f"top down with `yolo9000 tree convert {path} my.tree --columns TOP,...,LEAF`, and use "
        "my.tree in place of the table. In Python, give `WordTree.load` the argument `columns`."
    )


def _infer_parent_columns(table: Table) -> ParentColumns | None:
    parents = [column for column in table.columns if column.role is Role.PARENT]
    others = table.select(*_NAME_ROLES, Role.RANK, Role.LEVEL, Role.UNKNOWN)
    if len(others) == 2 and others[0].values & others[1].values:
        # `superclass` heads the parents if a label is in both columns, and otherwise a level.
        parents += [c for c in others if c.heading.word in ("superclass", "supercategory")]
        others = [column for column in others if column not in parents]
    levels = [column for column in others if column.role in _LEVEL_ROLES]
    if not parents or len(levels) > 1 or any(c.heading.word == "grandparent" for c in levels):
        return None
    parent = min(parents, key=lambda column: column.is_numeric or _has_id_heading(column))
    names = table.select(Role.CHILD) + table.select(*_TAXON_NAME_ROLES, Role.NAME)
    candidates = names or levels or others or table.select(Role.ID)
    referenced = [column for column in candidates if column.values & parent.values]
    if not (referenced or names or len(candidates) == 1):
        return None
    child = (referenced or candidates)[0]
    aliases = [
        column for column in (*names, *table.select(Role.ALIAS, Role.CODE)) if column is not child
    ]
    return ParentColumns(child, parent, _find_id_column(table, parent, child), aliases)


def _has_id_heading(column: Column) -> bool:
    return column.heading.word.endswith(("id", "key", "code"))


def normalise_id(cell: str) -> str:
    return cell.removesuffix(".0")  # pandas adds it in a column with gaps


def _find_id_column(table: Table, parent: Column, child: Column) -> Column | None:
    """The column that holds most of the parents, unless they are given by name."""
    expected = set(map(normalise_id, parent.values))
    ids = [column for column in table.select(Role.ID, Role.CODE) if column is not parent]
    candidates = [child, *ids]
    if _has_id_heading(parent):
        candidates = [*ids, child, *table.select(Role.METADATA, Role.UNKNOWN)]
    best = max(candidates, key=lambda c: len(expected.intersection(map(normalise_id, c.values))))
    return None if best is child else best


def _infer_rank_columns(table: Table) -> RankColumns | None:
    names = sorted(table.select(*_NAME_ROLES), key=lambda column: -len(column.values))
    names += table.select(Role.CODE)
    ranks, aliases = _choose_ranks(table), table.select(Role.ALIAS)
    generic, unknown = table.select(Role.LEVEL, Role.PARENT), table.select(Role.UNKNOWN)
    has_species = any(column.heading.rank >= SPECIES for column in ranks)
    if has_species or table.select(*_TAXON_NAME_ROLES):
        taxa = ranks if has_species else [*ranks, names[0]]
        nested = [column for column in generic if _is_nested_with(column, taxa)]
        if len(taxa) > 1:
            # An export has further columns, in which a constant `type` is not a root.
            nested = [column for column in nested if len(column.values) > 1 or not unknown]
            return RankColumns(_sort_levels(ranks + nested), names, aliases)
        if nested != generic:
            return None
    levels = ranks + generic + unknown
    if unknown:
        ordered = _sort_plain_hierarchy(table, levels + ([] if has_species else names[:1]))
        if ordered is None or not set(names).isdisjoint(ordered[:-1]):
            return None
        levels = [column for column in ordered if column in levels]
    else:
        levels = _sort_levels(levels)
    if len(leaves := levels + names[:1]) == 2 and not has_species:
        _reject_chained_labels(*leaves)
    # If only other columns tell two rows apart, one of those may be the lowest level.
    if _count_distinct_rows(leaves + names + aliases) < _count_distinct_rows(table.columns):
        return None
    return RankColumns(levels, names, aliases)


def _count_distinct_rows(columns: list[Column]) -> int:
    return len(set(zip(*(column.cells for column in columns), strict=True)))


def _choose_ranks(table: Table) -> list[Column]:
    """One column for each biological rank that the table has."""
    columns = table.select(Role.RANK)
    if any(column.heading.rank < RANKS.index("class") for column in columns):
        columns = [column for column in columns if column.heading.word != ICONIC_TAXON]
    by_rank: dict[int, Column] = {}
    for column in sorted(columns, key=lambda column: column.heading.is_substitute):
        by_rank.setdefault(column.heading.rank, column)
    return list(by_rank.values())


def _is_nested_with(column: Column, others: list[Column]) -> bool:
    """Whether a column is above or below each of the others, and above the lowest of them."""
    lowest = max(others, key=lambda other: len(other.values))
    return is_function_of(column.cells, lowest.cells) and all(
        is_function_of(column.cells, other.cells) or is_function_of(other.cells, column.cells)
        for other in others
    )


def _sort_levels(levels: list[Column]) -> list[Column]:
    return sorted(levels, key=cmp_to_key(_compare_levels))


def _compare_levels(first: Column, second: Column) -> int:
    """Negative if the first is the higher level: by the headings, the values, or the position."""
    a, b = (column.heading.word.removesuffix("name") for column in (first, second))
    for upper, lower, sign in ((a, b, -1), (b, a, 1)):
        if upper == f"super{lower}" or lower == f"sub{upper}":
            return sign
    if numbered := re.fullmatch(r"(\D+)(\d+) \1(\d+)", f"{a} {b}"):
        return int(numbered[2]) - int(numbered[3])
    are_ranks = first.role is second.role is Role.RANK
    by_heading = first.heading.rank - second.heading.rank if are_ranks else 0
    if by_heading and "class" not in (a, b):  # which in a dataset is the lowest level
        return by_heading
    first_is_lower = is_function_of(second.cells, first.cells)
    by_values = first_is_lower - is_function_of(first.cells, second.cells)
    return by_values or by_heading or first.index - second.index


def _sort_plain_hierarchy(table: Table, columns: list[Column]) -> list[Column] | None:
    """The columns from the top down, if each subdivides the one beside it; otherwise None.

    Beside a recognised heading, they must run from left to right: what follows a label is usually
    an attribute of it.
    """
    columns = sorted(columns, key=lambda column: column.index)
    if any(column.is_numeric for column in columns):
        return None

    def is_subdivision(lower: list[str], upper: list[str]) -> bool:
        """A column that matches another one to one holds codes, unless it only extends paths."""
        extends_paths = not table.has_headings and "" in lower
        return is_function_of(upper, lower) and (extends_paths or not is_function_of(lower, upper))

    is_reversible = all(column.role is Role.UNKNOWN for column in columns)
    for order in (columns, columns[::-1])[: 1 + is_reversible]:
        if len(order) == 2:
            _reject_chained_labels(*order)
        levels = expand_merged_cells([column.cells for column in order])
        if all(is_subdivision(lower, upper) for upper, lower in pairwise(levels)):
            return order
    return None


def _find_chained_labels(upper: Column, lower: Column) -> set[str]:
    """The labels that are a parent in one row and a child in another."""
    pairs = [(a, b) for a, b in zip(upper.cells, lower.cells, strict=True) if a and b and a != b]
    return {a for a, _ in pairs} & {b for _, b in pairs}


def _reject_chained_labels(upper: Column, lower: Column) -> None:
    """Reject children and parents under other headings: read as ranks, each parent would repeat."""
    if chained := _find_chained_labels(upper, lower):
        raise InputError(
            f"{min(chained)!r} is in both columns. If they are children and their parents, "
            "give them the headings `child` and `parent`."
        )
