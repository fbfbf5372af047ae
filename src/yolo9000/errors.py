"""The errors and notes that commands show as one message."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from yolo9000.passwords import redact_addresses


class InputError(ValueError):
    """Invalid user input. The message names the input and says how to fix it.

    A message may quote any argument, so the password of every address in it is removed.
    """

    def __init__(self, message: str) -> None:
        super().__init__(redact_addresses(message))


class InputWarning(UserWarning):
    """A problem with the input that is not fatal. Commands print it once, as a note."""


class TrainingError(RuntimeError):
    """Training or an export failed although its input was valid."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, after its state was saved."""


def warn_input(message: str) -> None:
    warnings.warn(redact_addresses(message), InputWarning, stacklevel=2)


@contextmanager
def redirect_warnings(take: Callable[[str], object]) -> Iterator[None]:
    """Pass the text of each `InputWarning`, from any thread, to `take`.

    Other warnings are shown as usual.
    """
    show_other = warnings.showwarning

    def show(message: Any, category: Any, *location: Any, **more: Any) -> None:
        if category is InputWarning:
            take(str(message))
        else:
            show_other(message, category, *location, **more)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show
        yield


def format_list(items: Iterable[object], limit: int = 12) -> str:
    """Join items for a message, cutting a long list short."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def check_fractions(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"{name} is {value}. Give a number from 0 to 1.")


def check_counts(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < 1:
            raise InputError(f"{name} is {value}. Give a whole number above 0.")
