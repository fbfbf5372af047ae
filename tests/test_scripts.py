"""The scripts' helper that runs commands concurrently, and the scripts that fit `base`'s rules."""

import json
import runpy
import subprocess
import sys

import msgspec
import pytest

from yolo9000.data.head_configs import CropRule, PrototypeMatching
from yolo9000.presets import CROP_RULE_FILE, PROTOTYPE_RULE_FILE


@pytest.mark.parametrize(("first", "second", "status"), [(0, 0, 0), (3, 0, 3), (0, 4, 4)])
def test_background_and_foreground_output_is_ordered_and_either_failure_exits(
    pytestconfig, first, second, status
):
    code = f"""
from runner import run, run_in_background
say = {sys.executable!r}, "-c", "import os, sys; print(os.environ['WORD']); exit(int(sys.argv[1]))"
with run_in_background(*say, {second}, WORD="second"):
    run(*say, {first}, WORD="first")
"""
    scripts = pytestconfig.rootpath / "scripts"
    ended = subprocess.run([sys.executable, "-c", code], cwd=scripts, capture_output=True)
    assert (ended.stdout.split(), ended.returncode) == ([b"first", b"second"], status)


@pytest.mark.parametrize("statuses", [(0, 0, 0), (0, 3, 0), (0, 0, 4)])
def test_all_parallel_jobs_run_and_any_failure_exits(pytestconfig, statuses):
    code = f"""
from runner import run_in_parallel
say = {sys.executable!r}, "-c", "import os, sys; print(os.environ['WORD']); exit(int(sys.argv[1]))"
run_in_parallel(*(((*say, status), dict(WORD=word)) for status, word in zip({statuses}, "abc")))
"""
    scripts = pytestconfig.rootpath / "scripts"
    ended = subprocess.run([sys.executable, "-c", code], cwd=scripts, capture_output=True)
    assert (sorted(ended.stdout.split()), ended.returncode) == ([b"a", b"b", b"c"], max(statuses))


@pytest.mark.parametrize(
    "name", ["fit_crop_rule.py", "fit_prototype_rule.py", "fit_sorting_rule.py"]
)
def test_fitting_script_imports(pytestconfig, real_data, monkeypatch, name):
    monkeypatch.setenv("YOLO9000_DATA", str(real_data))
    assert callable(runpy.run_path(str(pytestconfig.rootpath / "scripts" / name))["main"])


def test_fitted_files_parse_as_their_configs():
    crop_rule = json.loads(CROP_RULE_FILE.read_text())["rule"]
    prototype_rules = json.loads(PROTOTYPE_RULE_FILE.read_text())
    pairs = [(prototype_rules[name], PrototypeMatching) for name in ("crops", "pooled")]
    for stored, kind in [(crop_rule, CropRule), *pairs]:
        encoded = json.loads(msgspec.json.encode(msgspec.convert(stored, kind)))
        assert stored == {name: encoded[name] for name in stored}
