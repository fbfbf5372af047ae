"""Timing programs in alternating rounds, each in its own process."""

import subprocess
import sys
from pathlib import Path
from statistics import median

ROUNDS = 5
LOG = Path("runs", "benchmarks", "contestants.log")
TIMING = Path(__file__).parent / "peers" / "timing.py"


def compare_speeds(
    title: str, programs: dict, size: int, score: float, images: list, peers: str = ""
) -> dict:
    """Milliseconds for each name, given its kind and its model. `peers` is their interpreter."""
    workers = {}

    def time_round(worker: subprocess.Popen) -> float:
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    for name, (kind, model) in programs.items():
        interpreter = sys.executable if kind in ("yolo9000", "opencv") else peers
        command = map(str, [interpreter, TIMING, kind, model, size, score, *images])
        LOG.parent.mkdir(parents=True, exist_ok=True)
        with LOG.open("a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            workers[name] = subprocess.Popen(command, text=True, **pipes)
        time_round(workers[name])
    rounds = [{name: time_round(worker) for name, worker in workers.items()} for _ in range(ROUNDS)]
    for worker in workers.values():
        worker.communicate()
    times = {name: median(round_times[name] for round_times in rounds) for name in workers}
    print(f"{title}:", ", ".join(f"{name} {ms:.2f} ms" for name, ms in times.items()), flush=True)
    return times
