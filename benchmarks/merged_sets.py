"""Two halves of a set that label different classes, against the whole. About 5 minutes."""

from dataclasses import replace

import numpy as np

import yolo9000
from common import Targets, format_maps, get_data_directory, make_work_directory

EPOCHS = 25
work, full = (
    make_work_directory("merged"),
    yolo9000.Dataset.load(get_data_directory() / "smears" / "boxes"),
)


def keep_labels(names: list[str], half: int) -> list:
    kept = [full.classes.index(name) for name in names]
    return [
        replace(s, boxes=s.boxes[rows], labels=s.labels[rows], difficult=s.difficult[rows])
        for s in full.split("train")[half::2]
        for rows in [np.isin(s.labels, kept)]
    ]


halves = keep_labels(["WBC"], 0), keep_labels(["RBC", "Platelets"], 1)
sets = {
    "fully labelled": full,
    "merged": [replace(full, splits={"train": half}) for half in halves],
    "naive merge": replace(full, splits={"train": halves[0] + halves[1]}),
}
scores = {}
for name, data in sets.items():
    run = yolo9000.fit(data, val=full, epochs=EPOCHS, out=work / name, quiet=True)
    scores[name] = run.metrics["map50"]
    per_class = {label: round(ap, 3) for label, ap in run.metrics["per_class"].items()}
    print(f"{name}: {format_maps(run.metrics)} {per_class}", flush=True)
targets = Targets()
targets.check_at_most(
    "mAP50 lost to partial labels", scores["fully labelled"] - scores["merged"], 0.02
)
targets.exit()
