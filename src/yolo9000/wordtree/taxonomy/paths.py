"""The nodes of a table that has a path in each row, with a column for each level."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from yolo9000.errors import InputError, format_list, warn_input
from yolo9000.wordtree.nodes import (
    Node,
    find_case_sensitive_labels,
    get_class_key,
    normalise_label,
    parse_node,
)
from yolo9000.wordtree.taxonomy.columns import RankColumns
from yolo9000.wordtree.taxonomy.headings import GENUS, RANKS, SPECIES, Role
from yolo9000.wordtree.taxonomy.table import NULL_MARKERS, Column, Table, expand_merged_cells

LabelPath = list[tuple[Column, str]]
"""A row's labels from the top down, each with its column."""


def link_paths(
    table: Table, columns: RankColumns
) -> tuple[dict[str, Node], dict[str, str | None], list[str]]:
    """The nodes by key, the key of each one's parent, and the key of each row's node or ""."""
    paths = _read_paths(table, columns)
    exact = find_case_sensitive_labels(path[-1][1] for path in paths if path)
    nodes: dict[str, Node] = {}
    parents: dict[str, str | None] = {}
    row_keys = []
    for path in paths:
        key = ""
        for _, label in path:
            parent, key = key or None, f"{key}\n{get_class_key(label, exact)}"
            if key not in nodes:
                nodes[key], parents[key] = parse_node(label), parent
        row_keys.append(key)
    return nodes, parents, row_keys


def _read_paths(table: Table, columns: RankColumns) -> list[LabelPath]:
    names = _select_first_values(table, columns.names)
    # The scientific name identifies a taxon: a lynx's common name is that of its genus.
    scientific = [column for column in columns.names if column.role is Role.SCIENTIFIC_NAME]
    identities = _select_first_values(table, scientific + columns.names)
    rows = _fill_empty_cells(table, columns.levels, names)
    epithets = set(filter(_contains_epithets, columns.levels))
    paths = [_build_path(columns.levels, row, epithets) for row in rows]
    names_by_path = defaultdict(set)
    for path, identity in zip(paths, identities, strict=True):
        names_by_path[(*path,)].update([normalise_label(identity)] if identity else [])
    stated_ranks = table.select(Role.ROW_RANK)

    def has_leaf_names(row: int) -> bool:
        """Whether a row's names are those of the end of its path, and not of a label below it."""
        column, label = paths[row][-1]
        rank = column.heading.rank
        return (
            label == identities[row]
            or (rank >= SPECIES and len(names_by_path[(*paths[row],)]) == 1)
            or (rank >= 0 and any(c.cells[row].lower() == RANKS[rank] for c in stated_ranks))
        )

    return [
        [*path, (columns.names[0], names[row])]
        if names[row] and not (path and has_leaf_names(row))
        else path
        for row, path in enumerate(paths)
    ]


def _select_first_values(table: Table, columns: list[Column]) -> list[str]:
    """Each row's first value in these columns, or ""."""
    rows = range(len(table.lines))
    return [next(filter(None, (column.cells[row] for column in columns)), "") for row in rows]


def _contains_epithets(column: Column) -> bool:
    """Whether a column of species or subspecies has single words, all capitalised alike."""
    is_uniform = len({value[0].islower() for value in column.values}) == 1
    return column.heading.rank >= SPECIES and is_uniform and " " not in "".join(column.values)


def _build_path(levels: list[Column], row: Sequence[str], epithets: set[Column]) -> LabelPath:
    """A label that repeats the one above only pads the row, unless it is a tautonym's epithet."""
    path: LabelPath = []
    for column, label in zip(levels, row, strict=True):
        is_repeat = path and label == path[-1][1]
        if label and (not is_repeat or (column in epithets and path[-1][0].heading.rank >= GENUS)):
            path.append((column, label))
    return path


def _fill_empty_cells(table: Table, levels: list[Column], names: list[str]) -> list[list[str]]:
    """The rows of these levels, with the cells that are empty because another row has the value."""
    raw = [*(column.raw_cells for column in levels), names]
    expanded = expand_merged_cells(raw)
    if merged := [row for row, cell in enumerate(raw[0]) if cell != expanded[0][row]]:
        _check_merged_cells(table, levels[0], merged)
    rows = [
        ["" if cell in NULL_MARKERS else cell for cell in row]
        for row in zip(*expanded, strict=True)
    ]
    parents = defaultdict(set)
    for row in rows:
        for index, (parent, cell) in enumerate(pairwise(row), start=1):
            parents[index, cell].update([parent] if parent else [])
    # The last labels are no evidence, as one such as "other" may repeat anywhere.
    inner_count = len(levels) - (not any(names))
    for row in rows:
        for index in reversed(range(1, inner_count)):
            if row[index] and not row[index - 1] and len(parents[index, row[index]]) == 1:
                (row[index - 1],) = parents[index, row[index]]
    return [row[:-1] for row in rows]


def _check_merged_cells(table: Table, top: Column, merged_rows: list[int]) -> None:
    """Report the rows that take the top level's value from above, or reject if that is doubtful."""
    written = [row for row, cell in enumerate(top.cells) if cell]
    only_at_end = len(written) > 1 and merged_rows[0] > written[-1]
    lines = format_list((table.lines[row] for row in merged_rows), limit=5)
    if only_at_end or len(top.values) < len(written):
        raise InputError(
            f"column {top.title} is empty on line {lines}, which may be a merged cell or a label "
            "without a parent. Fill in the parent, or write NA."
        )
    warn_input(
        f"{table.path}: column {top.title} is empty on line {lines}, so it takes the value above, "
        "as a merged cell does. For a label without a parent, write NA."
    )
