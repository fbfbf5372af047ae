"""Kill training at random moments, and resume it: `kills.py [COUNT]`, by default 50.

Half of the kills wait for a file that is being written. After each, every file in the run's
directory must be whole. Each run must end with the weights of one that was never stopped.
"""

import io
import json
import os
import random
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import h5py
import numpy as np

from common import Targets, make_work_directory, run_python

KILLS = int(sys.argv[1]) if sys.argv[1:] else 50
BACKEND = os.environ.get("KERAS_BACKEND", "torch")
LAYER = (
    "[convolutional]\nbatch_normalize=1\nfilters=16\nsize=3\nstride=2\npad=1\nactivation=leaky\n"
)
HEAD = "[convolutional]\nfilters=6\nsize=1\nactivation=linear\n[region]\nanchors=2,2\nclasses=1\n"

work, rng = make_work_directory("kills"), random.Random(0)
(cfg := work / "small.cfg").write_text(f"[net]\nwidth=64\nheight=64\n{LAYER * 3}{HEAD}")
OPTIONS = "--data", "demo", "--model", cfg, "--size", 64, "--epochs", 4 + KILLS, "--quiet"


def build_command(out: Path) -> list[str]:
    return list(map(str, ["-m", "yolo9000.train", *OPTIONS, "--out", out, "--resume"]))


def load_weights(run: Path) -> np.ndarray:
    arrays = []
    with zipfile.ZipFile(run / "model.keras") as archive:
        file = h5py.File(io.BytesIO(archive.read("model.weights.h5")))
    file.visititems(
        lambda _, x: arrays.append(np.ravel(x)) if isinstance(x, h5py.Dataset) else None
    )
    return np.concatenate(arrays)


def is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_text())
        return path.suffix not in (".keras", ".npz") or zipfile.ZipFile(path).testzip() is None
    except (ValueError, zipfile.BadZipFile):
        return False


def kill_once(out: Path, in_a_save: bool) -> bool:
    """False if the run ended first."""
    process = subprocess.Popen(
        [sys.executable, *build_command(out)],
        env=os.environ | {"KERAS_BACKEND": BACKEND},
        stdout=subprocess.DEVNULL,
    )

    def wait_for(pattern: str) -> None:
        while process.poll() is None and not any(out.glob(f".{process.pid}.{pattern}")):
            time.sleep(0.0005)

    if rng.random() < 0.85:  # the others fall in the start-up
        wait_for("*.[kn][ep][rz]*")
    time.sleep(rng.uniform(0, 1.5 if KILLS > 5 else 0.2))
    if in_a_save:
        wait_for("*")
    process.kill()
    if process.wait() > 0:
        sys.exit(f"Resuming in {out} failed.")
    return process.returncode < 0


run_python(*build_command(reference := work / "reference"), backend=BACKEND)
runs, kills, cut_saves, corrupt = [work / "run-0"], 0, 0, 0
while kills < KILLS:
    if (runs[-1] / "metrics.json").exists():
        runs.append(work / f"run-{len(runs)}")
    if kill_once(runs[-1], in_a_save=kills % 2 == 0):
        kills += 1
        cut_saves += any(runs[-1].glob(".[0-9]*"))
        corrupt += sum(not is_whole(path) for path in runs[-1].glob("[!.]*"))
run_python(*build_command(runs[-1]), backend=BACKEND)
print(f"{kills} kills in {len(runs)} runs; {cut_saves} left a half-written scratch file")
targets = Targets()
targets.check_at_most("corrupt files", corrupt, 0)
differing = sum(not np.array_equal(load_weights(run), load_weights(reference)) for run in runs)
targets.check_at_most("runs that end with other weights", differing, 0)
targets.exit()
