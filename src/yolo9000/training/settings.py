"""What a user can set for a run, in groups by concern.

Each field is a keyword of `yolo9000.fit` and an option of `yolo9000 train`, and docs/training.md
describes it. None leaves the choice to the recipe or to the data.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo9000.data.formats import READABLE_LAYOUTS
from yolo9000.data.options import BOX_FRAMES
from yolo9000.errors import InputError, format_list
from yolo9000.files import PathLike
from yolo9000.presets import PRESETS, validate_input_size

if TYPE_CHECKING:
    from yolo9000.data.dataset import Dataset
    from yolo9000.wordtree import WordTree

CHOICES = {
    "layout": READABLE_LAYOUTS,
    "box_frame": BOX_FRAMES,
    "layers": ("all", "head", "last"),
    "recipe": ("fast", "paper"),
    "optimizer": ("muon", "adamw", "sgd"),
    "label_rule": ("ancestor", "paper", "objectness"),
    "box_loss": ("iou", "darknet", "sqrt"),
    "flips": ("none", "mirror", "all"),
    "precision": ("float32", "bfloat16"),
    "log": ("tensorboard",),
}
LOSS_WEIGHTS = ("box", "object", "background", "class", "image_label")
MAX_SEED = 2**32 - 1
MAX_WORKERS = 16  # each prefetches two batches, which must be fewer than `PREFETCH_STEPS` in all

_COUNTS = ("epochs", "patience", "batch", "anchors", "top", "cap", "accumulate")
_AMOUNTS = ("minutes", "width", "learning_rate", "label_ratio", "image_memory", "feature_memory")
# The names of some settings, a test of their values, and what to give if it fails.
_RULES: list[tuple[Sequence[str], Callable[[Any], bool], str]] = [
    *(
        ([name], choices.__contains__, f"one of {format_list(choices)}")
        for name, choices in CHOICES.items()
    ),
    (_COUNTS, lambda count: isinstance(count, int) and count > 0, "a whole number above 0"),
    (_AMOUNTS, lambda amount: 0 < amount < math.inf, "a number above 0"),
    (
        ["ignore_iou", "nms", "oversample"],
        lambda fraction: 0 <= fraction <= 1,
        "a number from 0 to 1",
    ),
    (["seed", "warm_up_images"], lambda n: 0 <= n <= MAX_SEED, f"a number from 0 to {MAX_SEED}"),
    (["workers"], range(MAX_WORKERS + 1).__contains__, f"a whole number from 0 to {MAX_WORKERS}"),
    (
        ["loss_weights", "class_weights"],
        lambda weights: all(0 <= weight < math.inf for weight in weights.values()),
        "0 or more",
    ),
    (["loss_weights"], set(LOSS_WEIGHTS).issuperset, f"only {format_list(LOSS_WEIGHTS)}"),
]


class _Group:
    """A group of settings, which checks its values when it is made."""

    def __post_init__(self) -> None:
        for names, is_valid, requirement in _RULES:
            for name in names:
                value = vars(self).get(name)
                if value is not None and not is_valid(value):
                    raise InputError(f"{name} is {value!r}. Give {requirement}.")


@dataclass(frozen=True)
class SourceSettings(_Group):
    """Which datasets to read, how to read them, and which of their classes to keep."""

    data: "PathLike | Dataset | Sequence[PathLike | Dataset] | None" = None
    classify: "PathLike | Dataset | Sequence[PathLike | Dataset] | None" = None
    val: "PathLike | Dataset | None" = None
    tree: "PathLike | WordTree | None" = None
    layout: str | None = None
    box_frame: str = "upright"
    classes: Sequence[str] | None = None
    under: Sequence[str] | None = None
    top: int | None = None
    cap: int | None = None
    background: str | Sequence[str] | None = None


@dataclass(frozen=True)
class SamplingSettings(_Group):
    """Which images each batch draws."""

    data_weights: Sequence[float] | None = None
    classify_weights: Sequence[float] | None = None
    oversample: float | None = None
    batch: int | None = None
    accumulate: int = 1
    seed: int = 0


@dataclass(frozen=True)
class NetworkSettings(_Group):
    """The network, the weights that it starts from, and which of its layers are trained."""

    model: PathLike | None = None
    weights: PathLike | None = None
    names: PathLike | None = None
    backbone: Any = None
    layers: str = "all"
    width: float | None = None
    size: int | tuple[int, int] | None = None
    anchors: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None:
            validate_input_size(self.size)
        if self.cfg and not self.cfg.is_file():
            raise InputError(
                f"model is {self.model!r}. Give a .cfg file or one of {format_list(PRESETS)}."
            )
        if self.backbone is not None and (self.model or self.weights or self.width):
            raise InputError(
                "A backbone takes the place of model, width and weights. Leave those out."
            )
        if self.names is not None and self.weights is None:
            raise InputError(
                "--names is only for Darknet's --weights. "
                "Put a dataset's names file in its directory."
            )
        if self.width and self.cfg:
            raise InputError("A cfg sets its own channels. Leave out the width.")
        pretrained = self.preset and PRESETS[self.preset].pretrained
        if pretrained and self.width:
            raise InputError(f"{self.preset} is pretrained at one width. Leave out the width.")
        if self.layers != "all" and not (self.weights or self.backbone is not None or pretrained):
            raise InputError(
                "Only pretrained layers can be frozen. Add --weights, --backbone or --model dinov2."
            )

    @property
    def input_size(self) -> tuple[int, int] | None:
        return None if self.size is None else validate_input_size(self.size)

    @property
    def preset(self) -> str | None:
        return name if (name := str(self.model).lower()) in PRESETS else None

    @property
    def cfg(self) -> Path | None:
        return None if self.model is None or self.preset else Path(self.model).expanduser()


@dataclass(frozen=True)
class LearningSettings(_Group):
    """The recipe's name, and the choices that override it."""

    recipe: str = "fast"
    optimizer: str | None = None
    learning_rate: float | None = None
    precision: str | None = None
    flips: str | None = None
    label_ratio: float | None = None
    label_rule: str | None = None
    box_loss: str | None = None
    ignore_iou: float | None = None
    warm_up_images: int | None = None
    loss_weights: Mapping[str, float] = field(default_factory=dict)
    class_weights: Mapping[str, float] = field(default_factory=dict)
    nms: float | None = None


@dataclass(frozen=True)
class LengthSettings(_Group):
    """When training stops."""

    minutes: float | None = None
    epochs: int | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minutes and self.epochs:
            raise InputError("Both minutes and epochs are set. Give one of them.")


@dataclass(frozen=True)
class MemorySettings(_Group):
    """The sizes of the two caches, in MB, and the number of processes that load batches."""

    image_memory: float | None = None
    feature_memory: float | None = None
    workers: int | None = None


@dataclass(frozen=True)
class OutputSettings(_Group):
    """Where the run writes, whether it prints its progress, and where it logs it."""

    out: PathLike | None = None
    resume: bool = False
    quiet: bool = False
    log: str | None = None

    @property
    def directory(self) -> Path | None:
        return None if self.out is None else Path(self.out).expanduser()


@dataclass(frozen=True)
class Settings:
    """All groups. Users and run.json see flat options: see `from_options` and `to_dict`."""

    sources: SourceSettings = field(default_factory=SourceSettings)
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    learning: LearningSettings = field(default_factory=LearningSettings)
    length: LengthSettings = field(default_factory=LengthSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    output: OutputSettings = field(default_factory=OutputSettings)

    def __post_init__(self) -> None:
        for name, weights, sources in (
            ("data_weights", self.sampling.data_weights, self.sources.data or "bccd"),
            ("classify_weights", self.sampling.classify_weights, self.sources.classify),
        ):
            count = len(as_list(sources))
            if weights is not None and (
                len(weights) != count or not all(0 < weight < math.inf for weight in weights)
            ):
                raise InputError(
                    f"{name} is {weights}. Give a number above 0 for each of {count} sets."
                )

    @classmethod
    def from_options(cls, **options: Any) -> "Settings":
        """Sort flat options into their groups."""
        groups = {}
        for name, group in vars(cls()).items():
            group_options = {
                option.name: options.pop(option.name)
                for option in fields(group)
                if option.name in options
            }
            groups[name] = type(group)(**group_options)
        if options:
            raise TypeError(f"fit() got an unexpected keyword argument {next(iter(options))!r}")
        return cls(**groups)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for group in vars(self).values() for name, value in vars(group).items()}

    def replace_options(self, **options: Any) -> "Settings":
        return Settings.from_options(**self.to_dict() | options)


def as_list(sources: Any) -> list[Any]:
    """None, one source or several, as a list."""
    return list(sources) if isinstance(sources, list | tuple) else [sources] if sources else []
