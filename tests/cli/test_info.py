"""`info` describes a run, a bare model file and an export."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import yolo9000
from support.common import write_file
from yolo9000.cli import info, main

STORED = Path(__file__).parents[1]


def read_lines(capsys, *arguments):
    assert main(["info", *map(str, arguments)]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.fixture
def run_directory():
    """A model of the current format, on a network with a preset's name."""
    model = yolo9000.load(STORED / "format1" / "model.keras", engine="keras").model
    model.network.name, model.spec = "mobilenetv4", replace(model.spec, thresholds=(0.25, 0.5))
    shutil.copytree(STORED / "format2" / "run", "run")
    model.save("run/model.keras")
    metrics = {"data": "squares", "steps": 24, "images": 8, "map50": 0.75, "map50_95": 0.5}
    details = {"round": {"ap50": 0.875, "ap50_95": 0.625}}
    write_file("run/metrics.json", json.dumps(metrics | {"details": details}))
    return Path("run")


def test_info_describes_a_run_without_loading_its_network(run_directory, capsys, monkeypatch):
    monkeypatch.setattr("yolo9000.inference.model_info.load", None)
    assert {
        "Input: 64 x 64, letterbox",
        "Origin: network mobilenetv4; trained on squares for 24 steps; by yolo9000 0.3.0",
        "Metrics: mAP50 0.750, mAP50-95 0.500 on 8 validation images",
        "Licences: timm/mobilenetv4_conv_small.e2400_r224_in1k: Apache-2.0; ImageNet's images are "
        "for research",
        "shape 0 0.25",
        "round 1 shape 0.5 0.875 0.625",
    } <= set(read_lines(capsys, run_directory))
    for content in ("{", "[1]", '{"map50": "high", "details": [1]}'):
        write_file("run/metrics.json", content)
        assert "round 1 shape 0.5" in read_lines(capsys, run_directory)
    other = shutil.copy("run/model.keras", "run/other.keras")
    assert "Origin: network mobilenetv4" in read_lines(capsys, other)


@pytest.mark.parametrize("name", ["model.onnx", "model.keras"])
def test_info_lists_all_classes_only_on_request(name, capsys, monkeypatch):
    monkeypatch.setattr(info, "MAX_CLASS_ROWS", 1)
    labels = yolo9000.load(STORED / "format2" / "model.onnx").tree.labels
    path = STORED / "format2" / name
    assert read_lines(capsys, path)[-1] == f"And {len(labels) - 1} more classes. --all lists them."
    assert read_lines(capsys, path, "--all")[-2].startswith(f"{labels[-1]} {len(labels) - 1} ")


def test_info_rejects_a_file_that_is_no_model(capsys):
    assert main(["info", str(write_file("model.keras", "text"))]) == 2
    assert "not a whole .keras file" in capsys.readouterr().err
