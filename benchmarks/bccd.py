"""The bare command on BCCD: test mAP and counts, wall time and peak memory. About 15 minutes."""

from statistics import median

from common import SEEDS, Targets, evaluate, format_maps, make_work_directory, train

work, runs = make_work_directory("bccd"), []
for seed in SEEDS:
    run = train(work / str(seed), "--seed", seed)
    test = evaluate(work / str(seed), "bccd", "test")
    counts = test["at_threshold"]["per_class"]
    boxes = {name: class_ap["boxes"] for name, class_ap in test["details"].items()}
    errors = {name: counts[name]["detections"] / boxes[name] - 1 for name in counts}
    runs.append(run | {"test": test, "errors": errors})
    per_class = {name: round(ap, 3) for name, ap in test["per_class"].items()}
    print(
        f"seed {seed}: {run['steps']} steps, {run['wall']:.0f} s, val {format_maps(run)}; "
        f"test {format_maps(test)} {per_class}",
        flush=True,
    )
    for name, class_counts in counts.items():
        print(
            f"  {name} at {class_counts['score']}: {class_counts['detections']} detected, "
            f"{boxes[name]} labelled "
            f"({errors[name]:+.1%}); off by {class_counts['count_error']:.2f} in an image",
            flush=True,
        )

targets = Targets()
medians = {key: median(run["test"][key] for run in runs) for key in ("map50", "map50_95")}
print(f"median test {format_maps(medians)}")
targets.check_at_least("test mAP50", medians["map50"], 0.90)
for name in ("RBC", "WBC"):
    worst = max(abs(run["errors"][name]) for run in runs)
    targets.check_at_most(f"largest error of the test total of {name}", worst, 0.08)
targets.check_at_most("longest run, minutes", max(run["wall"] for run in runs) / 60, 5)
targets.check_at_most("peak memory, GB", max(run["peak_gb"] for run in runs), 2)
targets.exit()
