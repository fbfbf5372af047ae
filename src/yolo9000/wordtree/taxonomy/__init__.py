"""Reading a taxonomy table: a column for each rank, or a column of children and one of parents.

`table` reads the cells, `headings` classifies the headings, and `columns` chooses the columns.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from yolo9000.errors import InputError, format_list, warn_input
from yolo9000.wordtree.nodes import (
    Node,
    find_case_sensitive_labels,
    get_class_key,
    normalise_label,
    parse_node,
    sort_preorder,
)
from yolo9000.wordtree.taxonomy.columns import (
    ParentColumns,
    RankColumns,
    infer_columns,
    normalise_id,
    resolve_columns,
)
from yolo9000.wordtree.taxonomy.paths import link_paths
from yolo9000.wordtree.taxonomy.table import NULL_MARKERS, Column, Table

_ROOT_IDS = ("", "0", "-1")


def read_taxonomy(path: Path, references: Sequence[str] = ()) -> list[Node]:
    """The nodes of a table, from the columns that `references` names or else from inferred ones."""
    table = Table.read(path, [name for reference in references for name in reference.split("|")])
    try:
        columns = resolve_columns(table, references) if references else infer_columns(table)
        if isinstance(columns, RankColumns):
            nodes, parents, row_keys = link_paths(table, columns)
            alias_columns = columns.names + columns.aliases
        else:
            nodes, parents, row_keys = _link_parents(table, columns)
            alias_columns = columns.aliases
        ordered = sort_preorder(_add_aliases(table, nodes, row_keys, alias_columns), parents)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    warn_input(f"{path}: {_describe_columns(table, columns)}")
    return ordered


def _link_parents(
    table: Table, columns: ParentColumns
) -> tuple[dict[str, Node], dict[str, str | None], list[str]]:
    """What `link_paths` returns, for a table with a label and its parent in each row."""
    children, above = columns.child.cells, columns.parent.cells
    if columns.ids:
        row_keys, parent_keys = _resolve_ids(table, columns.ids, columns)
        nodes = {}
    else:
        # A parent is typed many times, so its case may vary, but `pica` under `Pica` is a child.
        exact = find_case_sensitive_labels(children)
        exact.update(*map(find_case_sensitive_labels, zip(children, above, strict=True)))
        row_keys = [get_class_key(child, exact) for child in children]
        parent_keys = [get_class_key(parent, exact) for parent in above]
        nodes = {key: parse_node(name) for key, name in zip(parent_keys, above, strict=True) if key}
    nodes |= {key: parse_node(name) for key, name in zip(row_keys, children, strict=True) if key}
    parents: dict[str, str | None] = {}
    for line, key, parent in zip(table.lines, row_keys, parent_keys, strict=True):
        if key and parent not in ("", key) and parents.setdefault(key, parent) != parent:
            raise InputError(
                f"line {line} puts {nodes[key].name!r} under {nodes[parent].name!r}, and an "
                f"earlier line under {nodes[str(parents[key])].name!r}. Keep one."
            )
    return nodes, dict.fromkeys(nodes) | parents, row_keys


def _resolve_ids(table: Table, ids: Column, columns: ParentColumns) -> tuple[list[str], list[str]]:
    """The key of each row's node and of its parent. A row without an id is keyed by its line."""
    names: dict[str, str] = {}
    row_keys = []
    for line, cell, name in zip(table.lines, ids.cells, columns.child.cells, strict=True):
        row_keys.append(key := (normalise_id(cell) or f"line {line}") if name else "")
        if names.setdefault(key, name) != name:
            raise InputError(f"line {line} repeats the id {key} of {names[key]!r}. Change one.")
    parent_keys = list(map(normalise_id, columns.parent.cells))
    for line, parent in zip(table.lines, parent_keys, strict=True):
        if parent not in names and parent not in _ROOT_IDS:
            raise InputError(f"no row has the id {parent}, the parent on line {line}. Add one.")
    return row_keys, [parent if parent in names else "" for parent in parent_keys]


def _add_aliases(
    table: Table, nodes: dict[str, Node], row_keys: list[str], columns: list[Column]
) -> dict[str, Node]:
    """Add each row's cells in these columns to its node, unless another node has the same."""
    aliases: dict[str, dict[str, str]] = defaultdict(dict)
    for column in columns:
        for key, cell in dict.fromkeys(zip(row_keys, column.cells, strict=True)):
            for alias in filter(None, map(str.strip, cell.split("|"))):
                if key and alias != nodes[key].name and parse_node(alias).name != nodes[key].name:
                    aliases[key].setdefault(normalise_label(alias), alias)
    counts = Counter(spelling for spellings in aliases.values() for spelling in spellings)
    shared = {
        name
        for spellings in aliases.values()
        for spelling, name in spellings.items()
        if counts[spelling] > 1
    }
    if shared:
        warn_input(
            f"{table.path}: names of several labels are not aliases: {format_list(sorted(shared))}."
        )
    for key, spellings in aliases.items():
        unique = (name for name in spellings.values() if name not in shared)
        nodes[key] = nodes[key]._replace(aliases=(*dict.fromkeys([*nodes[key].aliases, *unique]),))
    return nodes


def _describe_columns(table: Table, columns: RankColumns | ParentColumns) -> str:
    """The columns that were used and those that were not, for a note."""
    if isinstance(columns, RankColumns):
        uses = {"levels": columns.levels, "names": columns.names}
    else:
        ids = [columns.ids] if columns.ids else []
        uses = {"labels": [columns.child], "parents": [columns.parent], "ids": ids}
    uses["aliases"] = columns.aliases
    used = [column for use_columns in uses.values() for column in use_columns]
    parts = [
        f"{use} from {(' > ' if use == 'levels' else ', ').join(c.title for c in use_columns)}"
        for use, use_columns in uses.items()
        if use_columns
    ]
    text = f"columns used: {'; '.join(parts)}."
    if unused := [column.title for column in table.columns if column.values and column not in used]:
        text += (
            f" Not used: {format_list(unused)}; `yolo9000 tree convert --columns` selects others."
        )
    if markers := {cell for column in used for cell in NULL_MARKERS.intersection(column.raw_cells)}:
        text += f" Read as empty: {format_list(sorted(markers))}."
    return text
