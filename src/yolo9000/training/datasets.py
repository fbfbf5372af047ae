"""The data of a run: its sources are read, split, and labelled with the nodes of one tree."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from yolo9000.arrays import subsample_evenly
from yolo9000.data import known
from yolo9000.data.background_names import is_background_name
from yolo9000.data.checking import check_before_training
from yolo9000.data.dataset import Dataset
from yolo9000.data.formats.collector import MAX_OPENED_IMAGES
from yolo9000.data.known import fetch, get_builtin_dataset_name
from yolo9000.data.sample import Sample, Samples
from yolo9000.data.selection import add_missing_classes, choose_classes
from yolo9000.data.splits import SPLITS, choose_validation
from yolo9000.errors import InputError, format_list
from yolo9000.training.background import (
    find_named_classes,
    move_background_images,
)
from yolo9000.training.settings import SourceSettings, as_list
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.nodes import canonicalise_labels

Sources = list[Samples]

MAX_VALIDATION_IMAGES = 2000  # images; only `evaluate` takes a whole split
MAX_STATISTICS_IMAGES = 2000  # images that defaults are measured on
LARGE_SET_CHECKED_IMAGES = 500  # images of each split


@dataclass(frozen=True)
class TrainingData:
    """The samples of each source, with boxes or with image-level labels, and for validation.

    Attributes:
        boxed_labels: The nodes that the datasets' ground-truth boxes are labelled with.
        notes: What to tell the user about the data.
        missing: The validation images that were deleted since the run began.
        background_labels: In a run without boxes, the nodes that `--background` names.
    """

    name: str
    tree: WordTree
    boxed_sources: Sources
    image_labelled_sources: Sources
    boxed_val: Samples
    image_labelled_val: Samples
    boxed_labels: tuple[int, ...]
    notes: list[str]
    missing: Sequence[str] = ()
    background_labels: tuple[int, ...] = ()

    @cached_property
    def boxed(self) -> Samples:
        return Samples.concatenate(self.boxed_sources)

    @cached_property
    def image_labelled(self) -> Samples:
        return Samples.concatenate(self.image_labelled_sources)

    @cached_property
    def boxed_for_statistics(self) -> list[Sample]:
        """The images with boxes on which defaults are measured, spread over all sources."""
        return self.boxed[
            subsample_evenly(self.boxed.count_boxes().nonzero()[0], MAX_STATISTICS_IMAGES)
        ].load_readable_samples()


def sample_for_statistics(samples: Samples) -> list[Sample]:
    """The images on which defaults are measured."""
    return list(subsample_evenly(samples, MAX_STATISTICS_IMAGES).load_readable_samples())


def resolve_builtin_datasets(
    settings: SourceSettings, names_classes: bool = False
) -> tuple[SourceSettings, str | None]:
    """Fill in the default dataset, and `demo`'s own tree and image-level labels.

    If BCCD cannot be downloaded, this takes `demo` and also returns the reason. That is an error
    if another option depends on BCCD's classes, which `names_classes` says.
    """
    problem = None
    if not settings.data and not settings.classify:
        try:
            settings = replace(settings, data=fetch("bccd"))
        except InputError as error:
            if settings.tree is not None or settings.val is not None or names_classes:
                raise
            problem = str(error)
            settings = replace(settings, data="demo")
    if list(map(get_builtin_dataset_name, as_list(settings.data))) == ["demo"]:
        directory = fetch("demo")
        settings = replace(
            settings,
            classify=settings.classify or directory / known.IMAGE_LABELS_DIRECTORY,
            tree=settings.tree or directory / known.TREE_FILE,
        )
    return settings, problem


def read_training_data(
    settings: SourceSettings,
    *,
    implicit_other: bool = True,
    validation_optional: bool = False,
    earlier_validation: Sequence[str] = (),
    choose: Callable[[Samples], np.ndarray] = choose_validation,
    detects_background: bool = True,
) -> TrainingData:
    """Read and check the sources, and make sure that no validation image is trained on.

    Args:
        implicit_other: As in `WordTree`.
        validation_optional: Accept image-level labels that are too few for a validation split.
        earlier_validation: The validation files of a run that is being resumed.
        choose: Selects the validation images of a dataset that has no validation split.
        detects_background: Beside boxes, take a class such as "empty" for images without objects.
    """
    # If a file's directory is missing too, the set has only moved.
    missing = [
        str(f) for f in map(Path, earlier_validation) if not f.exists() and f.parent.is_dir()
    ]
    earlier = set(earlier_validation if missing else ())
    notes = [f"validation: now missing, and left out: {format_list(missing)}"] if missing else []
    boxed_sets, label_sets, val_set = _read_sets(settings, notes)
    background = find_named_classes(as_list(settings.background), label_sets)
    if boxed_sets and detects_background:
        background |= _find_background_classes(settings, boxed_sets, label_sets)
    if boxed_sets and background:
        boxed_sets[0], label_sets = move_background_images(background, boxed_sets[0], label_sets)
        notes.append(f"{format_list(sorted(background))}: taken as images without objects")
        background = set()
    tree = _build_tree(settings, boxed_sets + label_sets).replace_fields(
        implicit_other=implicit_other
    )

    if validation_optional and not boxed_sets:  # a run that adds classes decides on these later
        named = {name for d in label_sets for name in d.classes if is_background_name(name)}
        tree = add_missing_classes(tree, sorted(background | named))

    given_val = Samples.from_samples()
    if val_set:
        split = next(name for name in ("val", "train", "test") if name in val_set.splits)
        given_val = val_set.in_tree(split, tree)
    else:
        boxed_sets = [
            _ensure_validation_split(dataset, notes, earlier, choose) for dataset in boxed_sets
        ]
    label_sets = [_align_splits(dataset, boxed_sets) for dataset in label_sets]
    if boxed_sets or not val_set:
        label_sets = [
            _ensure_validation_split(d, notes, earlier, choose, validation_optional)
            for d in label_sets
        ]

    def get_tree_samples(datasets: list[Dataset], split: str) -> Sources:
        return [dataset.in_tree(split, tree) for dataset in datasets]

    boxed, labelled = get_tree_samples(boxed_sets, "train"), get_tree_samples(label_sets, "train")
    boxed_val = [] if val_set else get_tree_samples(boxed_sets, "val")
    boxed_labels = tuple(sorted({label for source in boxed for label in source.find_used_labels()}))
    if len(boxed) > 1:
        boxed, boxed_val = _mark_partial_labels(boxed, boxed_val, tree)
    if boxed:
        val = given_val or Samples.concatenate(boxed_val)
        labelled_val = Samples.concatenate(get_tree_samples(label_sets, "val"))
        _check_boxes(boxed, val)
        notes += _describe_unboxed_branches(tree, boxed_labels, Samples.concatenate(labelled))
    else:
        val, labelled_val = (
            Samples.from_samples(),
            given_val or Samples.concatenate(get_tree_samples(label_sets, "val")),
        )
    validation = Samples.concatenate([val, labelled_val])
    boxed, labelled = (
        _remove_validation_images(group, validation, notes) for group in (boxed, labelled)
    )
    boxed = [_refine_boxes(source, Samples.concatenate(labelled), tree) for source in boxed]
    if (most := max(len(val), len(labelled_val))) > MAX_VALIDATION_IMAGES:
        notes.append(f"validation: at most {MAX_VALIDATION_IMAGES} of the {most} images are used")
    val, labelled_val = (
        subsample_evenly(samples, MAX_VALIDATION_IMAGES) for samples in (val, labelled_val)
    )
    name = "+".join(dataset.name for dataset in (boxed_sets or label_sets)[:3])
    background_labels = tuple(map(tree.index, sorted(background)))
    return TrainingData(
        name,
        tree,
        boxed,
        labelled,
        val,
        labelled_val,
        boxed_labels,
        notes,
        missing,
        background_labels,
    )


def _find_background_classes(
    settings: SourceSettings, boxed_sets: list[Dataset], label_sets: list[Dataset]
) -> set[str]:
    """The classes that are named like a background, unless the boxes or the tree have them too."""
    names = {name for dataset in label_sets for name in dataset.classes if is_background_name(name)}
    if not names:
        return names
    tree = _load_whole_tree(settings, boxed_sets)
    return {name for name in names if name not in tree}


def _read_sets(
    settings: SourceSettings, notes: list[str]
) -> tuple[list[Dataset], list[Dataset], Dataset | None]:
    """The datasets with boxes, those with image-level labels, and the one given as `val`."""
    reading = {"layout": settings.layout, "box_frame": settings.box_frame}
    boxed_sets = [Dataset.load(source, **reading) for source in as_list(settings.data)]
    images = [samples.images.paths for dataset in boxed_sets for samples in dataset.splits.values()]
    label_sets = [Dataset.load_image_labels(s, chain(*images)) for s in as_list(settings.classify)]
    boxed_sets, label_sets = (
        [_ensure_training_split(d, notes) for d in sets] for sets in (boxed_sets, label_sets)
    )
    val_sets = [
        Dataset.load(source, **reading) if boxed_sets else Dataset.load_image_labels(source)
        for source in as_list(settings.val)
    ]
    boxed_sets, label_sets, val_sets = _select_classes(settings, boxed_sets, label_sets, val_sets)
    for dataset in (*boxed_sets, *label_sets, *val_sets):
        is_large = sum(map(len, dataset.splits.values())) > MAX_OPENED_IMAGES
        limit = LARGE_SET_CHECKED_IMAGES if is_large else MAX_OPENED_IMAGES
        findings = check_before_training(dataset.classes, dataset.splits, limit)
        notes += [f"{dataset.name}: {defect}" for defect in (*dataset.defects, *findings)]
        if is_large:
            notes.append(
                f"{dataset.name}: only some images were checked; `yolo9000 check` reads all"
            )
    for dataset in boxed_sets:
        if not dataset.split("train").find_used_labels():
            raise InputError(f"The training images of {dataset.name} have no boxes. Label some.")
    return boxed_sets, label_sets, next(iter(val_sets), None)


def _select_classes(settings: SourceSettings, *groups: list[Dataset]) -> list[list[Dataset]]:
    """The classes are chosen over all training sets together, and then kept in each."""
    if not (settings.classes or settings.under or settings.top or settings.cap):
        return list(groups)
    training = [*groups[0], *groups[1]]
    tree = _load_whole_tree(settings, training)
    counts, spelled = (
        Counter[str](),
        canonicalise_labels(*(dataset.classes for dataset in training)),
    )
    for dataset in training:
        labels = np.bincount(dataset.split("train").get_image_label_pairs()[1])
        names = [spelled[name] for name in dataset.classes]
        counts.update(dict(zip(names, labels.tolist(), strict=False)))
    chosen = choose_classes(counts, tree, settings.classes, settings.under, settings.top)
    return [[d.select(chosen, cap=settings.cap, tree=tree) for d in group] for group in groups]


def _build_tree(settings: SourceSettings, datasets: list[Dataset]) -> WordTree:
    tree = _load_whole_tree(settings, datasets)
    if settings.tree is not None:
        return tree
    # A dataset's own hierarchy has classes that this run never sees.
    return tree.restrict_to_nodes(
        tree.index(name) for dataset in datasets for name in dataset.get_known_classes()
    )


def _load_whole_tree(settings: SourceSettings, datasets: list[Dataset]) -> WordTree:
    if isinstance(settings.tree, WordTree):
        return settings.tree
    if settings.tree is not None and str(settings.tree).lower() != "wordnet":
        return WordTree.load(settings.tree)
    spelled = canonicalise_labels(*(dataset.get_known_classes() for dataset in datasets))
    names = list(dict.fromkeys(spelled.values()))
    if settings.tree is None:
        return add_missing_classes(
            next(filter(None, (dataset.tree for dataset in datasets)), None), names
        )
    try:
        return WordTree.from_wordnet(labels=names)
    except InputError as error:
        raise InputError(
            f"{error}\nList your choices in a file, run `yolo9000 tree build --from FILE --out "
            "my.tree` with this --data and --classify, and train with `--tree my.tree`."
        ) from None


def _ensure_training_split(dataset: Dataset, notes: list[str]) -> Dataset:
    """A dataset that has only a "val" split, such as COCO's `val2017`, can still be trained on."""
    if list(dataset.splits) != ["val"]:
        return dataset
    notes.append(f"{dataset.name}: it has only val images, so those are trained on")
    return replace(dataset, splits={"train": dataset.splits["val"]})


def _compute_path_mask(samples: Samples, files: Set[str]) -> np.ndarray:
    """(images,) true for the images with one of these absolute paths."""
    if not files:
        return np.zeros(len(samples), bool)
    return np.array([str(Path(path).absolute()) in files for path in samples.images.paths], bool)


def _ensure_validation_split(
    dataset: Dataset,
    notes: list[str],
    earlier: Set[str],
    choose: Callable[[Samples], np.ndarray],
    optional: bool = False,
) -> Dataset:
    """Make a validation split if the dataset has none.

    `earlier` is the split from before a file was deleted. Splitting again would give another.
    """
    if optional and "val" not in dataset.splits and not choose(dataset.split("train")).any():
        return replace(dataset, splits=dataset.splits | {"val": Samples.from_samples()})
    split = dataset.add_validation_split(choose)
    if (
        split is not dataset
        and (rows := _compute_path_mask(train := dataset.split("train"), earlier)).any()
    ):
        split = replace(dataset, splits=split.splits | {"train": train[~rows], "val": train[rows]})
    if split is not dataset:
        notes.append(
            f"{dataset.name}: images taken for a validation split: {len(split.split('val'))}"
        )
        absent = set(split.split("train").find_used_labels()) - set(
            split.split("val").find_used_labels()
        )
        if names := format_list(dataset.classes[label] for label in sorted(absent)):
            notes.append(f"{dataset.name}: classes with too few images to be validated: {names}")
    return split


def _align_splits(labelled: Dataset, boxed_sets: list[Dataset]) -> Dataset:
    """An image that also has boxes keeps its split there, so that no test image is trained on."""
    parts: dict[str, list[Samples]] = {split: [] for split in SPLITS}
    for source_split, samples in labelled.splits.items():
        row_splits = np.full(len(samples), source_split, object)
        for split in SPLITS:
            for dataset in filter(lambda dataset: split in dataset.splits, boxed_sets):
                row_splits[samples.find_matching_rows(dataset.splits[split]) >= 0] = split
        for split in SPLITS:
            parts[split].append(samples[row_splits == split])
    splits = {
        split: Samples.concatenate(split_parts)
        for split, split_parts in parts.items()
        if any(split_parts)
    }
    return replace(labelled, splits=splits)


def _remove_validation_images(sources: Sources, validation: Samples, notes: list[str]) -> Sources:
    """A file may be a training image of one source and a validation image of another."""
    shared = [source.find_matching_rows(validation) >= 0 for source in sources]
    if any(rows.all() for rows in shared):
        raise InputError(
            "All images of a training set are also validation images. Give --val different "
            "images, or leave it out so that a validation split is made."
        )
    if dropped := sum(rows.sum() for rows in shared):
        notes.append(f"the sources: validation images left out of training: {dropped}")
    return [s[~rows] if rows.any() else s for s, rows in zip(sources, shared, strict=True)]


def _mark_partial_labels(train: Sources, val: Sources, tree: WordTree) -> tuple[Sources, Sources]:
    """Mark the samples of each source that leaves some other source's classes unlabelled."""
    labels = [source.find_used_labels() for source in train]
    everything = {label for source_labels in labels for label in source_labels}

    def mark_coverage(source: Samples, source_labels: list[int]) -> Samples:
        if source.partly_labelled or everything <= tree.add_descendants(source_labels):
            return source
        covers = np.full(len(source), frozenset(tree.remove_descendants(source_labels)))
        return replace(source, images=replace(source.images, covers=covers))

    return list(map(mark_coverage, train, labels)), list(map(mark_coverage, val, labels))


def _refine_boxes(boxed: Samples, labelled: Samples, tree: WordTree) -> Samples:
    """Give a coarse box its image's finer image-level label, if no other box or label matches."""
    positions = boxed.find_matching_rows(labelled)
    if not (positions >= 0).any():
        return boxed
    refined = replace(boxed, boxes=replace(boxed.boxes, labels=boxed.boxes.labels.copy()))
    for row in np.flatnonzero(positions >= 0).tolist():
        fine, labels = labelled[positions[row]].image_labels, refined.get_boxes(row).labels
        fits = np.array([np.isin(labels, tree.get_root_path(label)) for label in fine], bool)
        for label, boxes in zip(fine, fits, strict=True):
            if boxes.sum() == 1 and fits[:, boxes].sum() == 1:
                labels[boxes] = label  # a view of the refined column
    return refined


def _check_boxes(train: list[Samples], val: Samples) -> None:
    for name, sources in (("training", train), ("validation", [val])):
        if not any(samples.has_scorable_boxes() for samples in sources):
            raise InputError(
                f"The {name} images have no ground-truth boxes, apart from crowds and difficult "
                "boxes, which are ignored. Label some of them."
            )


def _describe_unboxed_branches(
    tree: WordTree, boxed_labels: Sequence[int], labelled: Samples
) -> list[str]:
    boxed = tree.add_ancestors(boxed_labels)
    names = [
        tree.labels[n]
        for n in labelled.find_used_labels()
        if boxed.isdisjoint(tree.get_root_path(n))
    ]
    note = (
        f"{format_list(names)}: neither these classes nor their ancestors have boxes, so their "
        "objects "
        "are located by objectness alone. If they are subtypes of a class with boxes, give a "
        "--tree that says so."
    )
    return [note] if names else []
