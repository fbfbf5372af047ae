"""NumPy helpers: tables of equal-length columns, ragged indexing, and arrays in JSON."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Table:
    """Each field of a subclass is an array with one entry for each row."""

    def _get_columns(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(column[rows] for column in self._get_columns()))

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        if len(tables) == 1:
            return tables[0]
        return cls(*map(np.concatenate, zip(*(t._get_columns() for t in tables), strict=True)))


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Some rows of an array of `length` rows. Index it with their indices in that array.

    Attributes:
        indices, values: The (n,) ascending indices of the rows, and their (n, C) values.
    """

    indices: np.ndarray
    values: np.ndarray
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.indices, indices)]


def to_object_array(items: Iterable[Any]) -> np.ndarray:
    """A column of Python objects, even if those are arrays."""
    return np.fromiter(items, object)


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The numbers of each `range(start, start + count)`, end to end."""
    numbers = np.repeat(starts - np.cumsum(counts) + counts, counts)
    numbers += np.arange(len(numbers))
    return numbers


def repeat_indices(counts: Any) -> np.ndarray:
    """`counts[0]` zeros, then `counts[1]` ones, and so on."""
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def explode_rows(keys: np.ndarray, lists: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Row `i` once for each item of `lists[keys[i]]`: the rows, and those items."""
    lengths = np.array([len(items) for items in lists], np.intp)
    items = np.fromiter(chain.from_iterable(lists), np.int32)
    starts, counts = (np.cumsum(lengths) - lengths)[keys], lengths[keys]
    return repeat_indices(counts), items[concatenate_ranges(starts, counts)]


def encode_array(array: np.ndarray) -> dict[str, Any]:
    """An array of floats as a JSON object. `decode_array` is the inverse."""
    content = base64.b64encode(array.astype("<f4").tobytes()).decode()
    return {"shape": list(array.shape), "float32": content}


def decode_array(entry: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(entry["float32"]), "<f4").reshape(entry["shape"])


def subsample_evenly(items: Any, limit: int) -> Any:
    """At most `limit` items, evenly spaced over a sequence."""
    return items[:: max(1, -(-len(items) // limit))]
