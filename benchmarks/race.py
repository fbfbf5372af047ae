"""How much sooner we reach YOLO11n's best test mAP on BCCD: `race.py PEER_PYTHON [PEER_RUN]`.

PEER_PYTHON is the interpreter of an environment with `ultralytics` installed. The peer trains for
about 25 minutes, unless PEER_RUN names the `peer` directory of an earlier race on this machine.
Both sides are scored 20 times along the way, by our scorer. Scoring the test split is not timed.
"""

import json
import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import yolo9000
from common import SEEDS, Targets, make_work_directory
from yolo9000.cli.runtime import prepare_backend

BCCD = yolo9000.Dataset.load("bccd")


Curve = list[tuple[float, float, float]]
"""The seconds of training, and the test mAP50 and mAP50-95 at that time."""


def score_peer(directory: Path) -> Curve:
    curve = []
    for point in json.loads((directory / "curve.json").read_text()):
        records = [
            {"image": image, "box": box, "score": score, "label": BCCD.classes[int(label)]}
            for image, rows in point["detections"].items()
            for *box, score, label in rows
        ]
        (saved := directory / "detections.json").write_text(json.dumps(records))
        evaluation = yolo9000.score_detections(saved, BCCD, "test")
        curve.append((point["seconds"], evaluation.map50, evaluation.map50_95))
    return curve


def train_and_score(out: Path, seed: int, **options: object) -> Curve:
    """Scores each model that the run saves, which it chooses by validation alone."""
    prepare_backend()
    import keras

    saved: list[tuple[float, bytes]] = []

    class Snapshots(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.started, self.version = time.perf_counter(), None

        def on_train_batch_end(self, batch, logs=None):
            model = out / "model.keras"
            if model.exists() and model.stat().st_mtime_ns != self.version:
                self.version = model.stat().st_mtime_ns
                saved.append((time.perf_counter() - self.started, model.read_bytes()))

    yolo9000.fit(BCCD, out=out, seed=seed, quiet=True, callbacks=[Snapshots()], **options)
    curve = []
    for seconds, content in saved:
        (out / "snapshot.keras").write_bytes(content)
        evaluation = yolo9000.load(out / "snapshot.keras").evaluate(BCCD)
        curve.append((seconds, evaluation.map50, evaluation.map50_95))
    return curve


def print_curve(name: str, curve: Curve) -> None:
    points = (f"{seconds:.0f} s {map50:.3f}/{map95:.3f}" for seconds, map50, map95 in curve)
    print(f"{name}, mAP50/mAP50-95:", ", ".join(points), flush=True)


def run_race(
    peer_python: str, peer_run: Path, device: str, speedup: float, seeds: range, targets: Targets
) -> Path:
    """Returns our last run. Its schedule is given the time that the target `speedup` allows."""
    work = make_work_directory("race")
    if not peer_run.exists():
        script = Path(__file__).parent / "peers" / "yolo11n.py"
        BCCD.save(work / "data", "yolo")
        command = [peer_python, script, work / "data" / "data.yaml", peer_run, device]
        with (work / "peer.log").open("w") as log:
            subprocess.run(command, check=True, stdout=log, stderr=log)
    print_curve("YOLO11n", peer := score_peer(peer_run))
    peer_seconds, best, _ = max(peer, key=lambda point: point[1])
    times = []
    for seed in seeds:
        curve = train_and_score(work / str(seed), seed, minutes=peer_seconds / speedup / 60)
        print_curve(f"seed {seed}", curve)
        times.append(next((seconds for seconds, map50, _ in curve if map50 >= best), math.inf))
    targets.check_at_least(
        f"times sooner to mAP50 {best:.3f}", peer_seconds / median(times), speedup
    )
    return work / str(seeds[-1])


if __name__ == "__main__":
    earlier_run = Path(sys.argv[2]) if len(sys.argv) > 2 else make_work_directory("peer") / "peer"
    run_race(sys.argv[1], earlier_run, "cpu", 10, SEEDS, all_targets := Targets())
    all_targets.exit()
