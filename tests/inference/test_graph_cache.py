"""The key of a cached graph changes with every file that the graph depends on."""

import shutil
from pathlib import Path

from support.common import run_python, write_file

KEYS_AFTER_EDITS = """
import sys
from pathlib import Path
from yolo9000.inference.engines import graph_cache

for name in sys.argv[1:]:
    with open(name, "a") as file:
        file.write("#")
    graph_cache._hash_package.cache_clear()
    print(graph_cache.compute_cache_key(Path("model.keras"), {}))
"""


def test_key_changes_with_any_subpackage_or_shipped_label(pytestconfig):
    for directory in ("src", "data/wordtree"):
        shutil.copytree(pytestconfig.rootpath / directory, directory)
    write_file("model.keras", "weights")
    one_per_subpackage = {path.parent: path for path in Path("src").rglob("*.py")}
    assert Path("src/yolo9000/model/backbones") in one_per_subpackage
    edited = [*one_per_subpackage.values(), "data/wordtree/coco.tree", "data/wordtree/voc.names"]
    arguments = "unrelated.txt", "unrelated.txt", *edited
    first_key, *keys = run_python("-c", KEYS_AFTER_EDITS, *arguments, PYTHONPATH="src").split()
    assert keys[0] == first_key
    assert len(set(keys)) == len(keys) == 1 + len(edited)
