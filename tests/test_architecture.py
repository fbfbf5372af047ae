"""Packages import only those below them in the architecture page's table."""

import ast
import graphlib
import re
from importlib import import_module

import pytest

import yolo9000

FRAMEWORKS = {"keras", "torch", "tensorflow"}
KERAS_USERS = ("model/", "export/", "training/", "inference/engines/keras_engine.py")
BACKEND_USERS = ("model/backend.py", "model/cuda.py", "model/distributed.py")


@pytest.fixture(scope="module")
def imports(pytestconfig):
    """The modules that each source file imports, anywhere in it."""
    source, by_file = pytestconfig.rootpath / "src" / "yolo9000", {}
    for path in source.rglob("*.py"):
        names = by_file[path.relative_to(source).as_posix()] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names.update(start + alias.name for alias in node.names)
    return by_file


def test_packages_import_only_lower_layers(imports, pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "architecture.md").read_text(encoding="utf-8")
    layers = re.findall(r"(?m)^\| `(\w+)/`", page)
    assert set(layers) == {path.split("/")[0] for path in imports if "/" in path}
    for path in imports.keys() - {"__init__.py", "__main__.py", "train.py"}:
        above = layers[: layers.index(path.split("/")[0])] if "/" in path else layers
        packages = {name.split(".")[1] for name in imports[path] if name.startswith("yolo9000.")}
        assert packages.isdisjoint([*above, *yolo9000.__all__]), path


def test_only_listed_files_import_a_framework(imports):
    for path, names in imports.items():
        frameworks = {name.split(".")[0] for name in names} & FRAMEWORKS
        assert not frameworks or path.startswith(KERAS_USERS), path
        assert frameworks <= {"keras"} or path in BACKEND_USERS, path


def test_imports_have_no_cycle(imports):
    """Imports inside functions, and those for type checking only, count too."""
    modules = {
        f"yolo9000.{path[:-3]}".replace("/", ".").removesuffix(".__init__"): names
        for path, names in imports.items()
        if path != "__init__.py"
    }
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in names}
        for module, names in modules.items()
    }
    assert "yolo9000.training.trainer" in graph["yolo9000.training.run"]  # imported in a function
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_cli_changes_process_wide_settings(imports):
    assert [path for path, names in imports.items() if "ctypes" in names] == ["cli/runtime.py"]


@pytest.mark.parametrize(
    "path",
    [
        "data.augment.View",
        "data.checking.Findings",
        "data.grid.Grid",
        "data.grid.Scale",
        "data.known.fetch",
        "data.options.ReadOptions",
        "data.sample.Sample",
        "data.spec.ModelSpec",
        "data.targets.TargetEncoder",
        "errors.InputError",
        "inference.classifier.Prediction",
        "inference.detector.DetectOptions",
        "inference.exporting.ExportReport",
        "inference.streaming.Result",
        "scoring.operating_point.OperatingPoint",
        "scoring.results.Evaluation",
        "training.run.Run",
    ],
)
def test_public_names_are_defined_in_their_documented_modules(path):
    module, _, name = f"yolo9000.{path}".rpartition(".")
    assert getattr(import_module(module), name).__module__ == module
