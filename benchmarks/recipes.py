"""What the default's departures from the paper gain, at equal time. About 8 minutes."""

from common import evaluate, format_maps, get_data_directory, make_work_directory, train

work, smears = make_work_directory("recipes"), get_data_directory() / "smears"
for recipe in ("fast", "paper"):
    run = train(work / recipe, "--data", "bccd", "--recipe", recipe, "--minutes", 1.5)
    print(f"recipe {recipe}: BCCD validation {format_maps(run)}", flush=True)

joint = "--data", smears / "boxes", "--classify", smears / "subtypes", "--tree", "blood"
for rule in ("ancestor", "paper"):
    train(run := work / f"rule-{rule}", *joint, "--label-rule", rule, "--minutes", 2)
    test = evaluate(run, smears / "test", "test")
    print(f"label rule {rule}: subtypes {format_maps(test)}", flush=True)
