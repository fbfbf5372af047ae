"""What the benchmarks share. Each runs the real command, in a process of its own."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

SEEDS = range(int(os.environ.get("SEEDS", "3")))
RELEASE_COMMIT = "e3447e8"


def get_data_directory() -> Path:
    if "YOLO9000_DATA" not in os.environ:
        sys.exit("Set YOLO9000_DATA to the directory of test data; see docs/benchmarks.md.")
    return Path(os.environ["YOLO9000_DATA"]).resolve()


def make_work_directory(name: str) -> Path:
    parent = Path("runs", "benchmarks")
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent)).resolve()


def check_out_release() -> dict[str, str]:
    """Extract release 0.3.0 from git. Returns the environment in which Python imports it."""
    directory = Path("runs", "benchmarks", "release").resolve()
    command = ["git", "-C", Path(__file__).parents[1], "archive", "--format=zip", RELEASE_COMMIT]
    zipfile.ZipFile(io.BytesIO(subprocess.check_output(command))).extractall(directory)
    paths = {"PYTHONPATH": directory / "src", "YOLO9000_CACHE": directory / "cache"}
    return os.environ | {name: str(path) for name, path in paths.items()}


def run_python(*arguments: object, backend: str = "torch", environment: dict | None = None) -> dict:
    """Run Python. Returns what it printed, its wall time and its peak memory."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=(environment or os.environ) | {"KERAS_BACKEND": backend},
        stdout=subprocess.PIPE,
        text=True,
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{process.args} failed:\n{output}")
    wall = time.perf_counter() - started
    return {"output": output, "wall": wall, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def train(out: Path, *options: object, **process_options: Any) -> dict:
    """Run `yolo9000 train`. Returns its metrics, wall time and peak memory."""
    cost = run_python("-m", "yolo9000.train", "--out", out, *options, **process_options)
    return json.loads((out / "metrics.json").read_text()) | cost


def evaluate(run: Path, data: object, split: str, backend: str = "torch") -> dict:
    """`run` is a run's directory, or a file of detections."""
    scores = (run if run.is_dir() else run.parent) / "scores.json"
    arguments = "evaluate", run, "--data", data, "--split", split, "--json", scores
    run_python("-m", "yolo9000", *arguments, backend=backend)
    return json.loads(scores.read_text())


def format_maps(metrics: Any) -> str:
    """Both mAPs of an `Evaluation`, or of its JSON form."""
    get_metric = metrics.get if isinstance(metrics, dict) else partial(getattr, metrics)
    return f"mAP50 {get_metric('map50'):.3f}, mAP50-95 {get_metric('map50_95'):.3f}"


class Targets:
    """Prints each figure beside its target, and exits with 1 if any is missed."""

    def __init__(self) -> None:
        self.missed = False

    def check_at_least(self, what: str, value: float, target: float) -> None:
        self._report(f"{what}: {value:.3f} (at least {target:g})", value >= target)

    def check_at_most(self, what: str, value: float, target: float) -> None:
        self._report(f"{what}: {value:.3f} (at most {target:g})", value <= target)

    def _report(self, text: str, met: bool) -> None:
        print("met   " if met else "MISSED", text, flush=True)
        self.missed |= not met

    def exit(self) -> None:
        sys.exit(int(self.missed))
