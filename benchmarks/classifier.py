"""The classifier on imagenet23, with the tree and flat, at equal steps. About 6 minutes."""

import numpy as np

import yolo9000
from common import Targets, get_data_directory, make_work_directory

EPOCHS = 30
work = make_work_directory("classifier")
data = yolo9000.Dataset.load_image_labels(get_data_directory() / "imagenet23")
tree = yolo9000.WordTree.from_wordnet(data.classes)
# Its "val" images are the test here, so the best model is chosen on a fraction of "train".
train = yolo9000.Dataset(data.name, data.classes, {"train": data.split("train")})
test = data.split("val")
ground_truth = [tree.labels[tree.index(data.classes[sample.image_labels[0]])] for sample in test]

top1, severity = {}, {}
for name, head in {"flat": None, "tree": tree}.items():
    run = yolo9000.fit(
        classify=train, tree=head, model="nano", epochs=EPOCHS, out=work / name, quiet=True
    )
    answers = [best.label for (best,) in run.model.classify_each((s.path for s in test), top=1)]
    forks = [tree.lowest_common_ancestor(*pair) for pair in zip(answers, ground_truth, strict=True)]
    heights = np.array([tree.heights[tree.index(fork)] for fork in forks])
    top1[name], severity[name] = 100 * np.mean(heights == 0), heights[heights > 0].mean()
    print(f"{name}: top-1 {top1[name]:.1f}%, mistake severity {severity[name]:.3f}", flush=True)
targets = Targets()
targets.check_at_most("top-1 points lost to the tree", top1["flat"] - top1["tree"], 1)
targets.check_at_most("severity, tree over flat", severity["tree"] / severity["flat"], 1)
targets.exit()
