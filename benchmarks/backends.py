"""TensorFlow against PyTorch at equal steps on BCCD: `backends.py [EPOCHS]`."""

import sys
from statistics import median

from common import SEEDS, Targets, evaluate, format_maps, make_work_directory, train

epochs = sys.argv[1] if len(sys.argv) > 1 else 25
work = make_work_directory("backends")
scores, seconds = {"torch": [], "tensorflow": []}, {"torch": [], "tensorflow": []}
for seed in SEEDS:
    for backend in scores:
        out = work / f"{backend}-{seed}"
        run = train(out, "--data", "bccd", "--epochs", epochs, "--seed", seed, backend=backend)
        test = evaluate(out, "bccd", "test", backend)
        scores[backend].append(test["map50"])
        seconds[backend].append(run["seconds"])
        print(
            f"seed {seed}, {backend}: test {format_maps(test)}, {run['steps']} steps in "
            f"{run['seconds']:.0f} s, {run['peak_gb']:.2f} GB",
            flush=True,
        )

targets = Targets()
targets.check_at_most(
    "mAP50 difference", abs(median(scores["torch"]) - median(scores["tensorflow"])), 0.02
)
speed = median(seconds["torch"]) / median(seconds["tensorflow"])
targets.check_at_least("TensorFlow's speed over torch's", speed, 0.6)
targets.exit()
