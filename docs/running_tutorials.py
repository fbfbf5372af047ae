"""A Sphinx extension: a tutorial runs if the data in its `needs` is at hand, and says so if not.

With `-t quick`, every training in a tutorial is cut to seconds. With CI set, all must run.
"""

import os
import re
from pathlib import Path

from nbclient import NotebookClient
from sphinx.application import Sphinx
from sphinx.errors import SphinxError

from yolo9000 import InputError
from yolo9000.data.known import fetch
from yolo9000.downloads import BASE_SOURCES
from yolo9000.wordtree.wordnet import load_wordnet

QUICK_MINUTES = 0.05
_FETCHED = {"bccd": lambda: fetch("bccd"), "WordNet": load_wordnet}
_FETCHED["hub"] = lambda: [source.fetch() for source in BASE_SOURCES]


def is_at_hand(need: str) -> bool:
    if need not in _FETCHED:
        return Path(os.environ.get("YOLO9000_DATA") or os.devnull, need).exists()
    try:
        _FETCHED[need]()
    except InputError:
        return False
    return True


def with_note(page: str, note: str) -> str:
    return re.sub(r"(?m)^# .*", f"\\g<0>\n\n```{{note}}\n{note}\n```", page, count=1)


def prepare(app: Sphinx, name: str, source: list[str]) -> None:
    if not (needs := re.search(r"(?m)^needs: \[(.*)\]$", page := source[0])):
        return
    missing = ", ".join(f"`{n}`" for n in re.findall(r"[^, ]+", needs[1]) if not is_at_hand(n))
    if missing and os.environ.get("CI"):
        raise SphinxError(f"{name} needs {missing}.")
    if missing:
        note = f"This page was built without running, for lack of {missing}. "
        note += "[Tutorials](index.md) says where its data comes from."
        source[0] = with_note(page.replace(needs[0], "mystnb: {execution_mode: 'off'}"), note)
    elif app.tags.has("quick"):
        page = re.sub(r"(minutes[= ])\d[\d.]*", rf"\g<1>{QUICK_MINUTES}", page)
        source[0] = with_note(page, "This is a quick build: any model here trained for seconds.")


def setup(app: Sphinx) -> None:
    os.environ |= {"TTY_COMPATIBLE": "0", "COLUMNS": "100"}  # Jupyter passes for a terminal
    NotebookClient.coalesce_streams = True  # MyST-NB's own merging breaks lines where chunks end
    app.connect("source-read", prepare)
