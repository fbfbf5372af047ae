"""The named presets and their costs. `model/networks.py` and `model/backbones/` build them."""

from dataclasses import dataclass
from pathlib import Path

from yolo9000.downloads import DINOV2, MOBILENET, HubModel
from yolo9000.errors import InputError


@dataclass(frozen=True)
class Cost:
    """The seconds that one AVX2 core needs for an image.

    Runs are planned from these fixed figures and not from timings, so that a seed repeats a run.

    Attributes:
        linear, square: Seconds for each megapixel of input, and for its square (attention).
    """

    linear: float
    square: float = 0.0

    def estimate_seconds(self, size: tuple[int, int]) -> float:
        megapixels = size[0] * size[1] / 1e6
        return self.linear * megapixels + self.square * megapixels**2


@dataclass(frozen=True)
class Pretrained:
    """The costs and training defaults of a pretrained backbone.

    Attributes:
        sources: The hub repositories that hold its weights.
        view, training: The cost of a cached view, and of training all layers on an image.
        tuning_rate: The learning rate once it is unfrozen.
        tuning_images: The fewest images, counting every epoch, for which it is unfrozen.
        usual_side: The smallest input side that is chosen, unless time is too short for it.
        small_object: The input pixels that a small object should span.
    """

    sources: tuple[HubModel, ...]
    view: Cost
    training: Cost
    tuning_rate: float
    tuning_images: int = 12_000
    usual_side: int = 288
    small_object: int = 48


@dataclass(frozen=True)
class Preset:
    """A network's defaults.

    Attributes:
        width: The factor on Darknet-19's channel counts.
        strides: The strides of the feature maps that can carry a head.
        anchors: How many anchors to fit; None takes as many as the data needs.
        long_side: The range, in pixels, in which the input's longer side is chosen.
        classifier_side: The largest input side that is chosen for a classifier.
        detecting: The cost of detection on the fastest engine, where it is known.
    """

    width: float
    strides: tuple[int, ...]
    anchors: int | None
    long_side: tuple[int, int]
    classifier_side: int = 224
    detecting: Cost | None = None
    pretrained: Pretrained | None = None

    def fetch_weights(self) -> None:
        """Download the pretrained weights, if there are any and they are not cached."""
        for source in self.pretrained.sources if self.pretrained else ():
            source.fetch()


INPUT_MULTIPLE = 32  # Darknet-19's deepest stride
PRESETS = {
    "nano": Preset(0.125, (8, 16, 32), None, (160, 640), classifier_side=160, detecting=Cost(0.06)),
    "mobilenet": Preset(
        1.0,
        (8, 16),
        None,
        (288, 1024),
        detecting=Cost(0.18),
        pretrained=Pretrained(
            (MOBILENET,), Cost(0.2), Cost(0.75), 3e-4, tuning_images=4000, small_object=18
        ),
    ),
    "dinov2": Preset(
        1.0,
        (8, 16),
        None,
        (256, 768),
        detecting=Cost(2.5, 4.8),
        pretrained=Pretrained(
            (DINOV2, MOBILENET), Cost(1.4, 4.8), Cost(10, 16), 3e-5, usual_side=384
        ),
    ),
    "yolov2": Preset(width=1.0, strides=(32,), anchors=5, long_side=(320, 608)),
    "darknet19": Preset(width=1.0, strides=(32,), anchors=5, long_side=(320, 608)),
    "yolo9000": Preset(width=1.0, strides=(32,), anchors=3, long_side=(320, 608)),
}
ANY_BACKBONE = Preset(
    1.0, (8, 16), None, (256, 1024), pretrained=Pretrained((), Cost(1.0), Cost(4.0), 3e-4)
)
"""For backbones that are no preset's, with ResNet-18's costs."""
PRESET_BACKBONES: dict[str | None, str] = {"mobilenet": "mobilenetv4", "dinov2": "dinov2"}
BASE = "base"
"""The name of the ready-made model."""
_IN_WHEEL = Path(__file__).parent / "model" / BASE
SHIPPED_WEIGHTS = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "data" / BASE
CROP_RULE_FILE = SHIPPED_WEIGHTS / "crop_rule.json"
PROTOTYPE_RULE_FILE = SHIPPED_WEIGHTS / "prototype_rule.json"
NECK_TRAINING_COST = Cost(0.11)

MIN_INPUT_SIDE, MAX_INPUT_SIDE = 64, 4096


def round_to_stride(side: float) -> int:
    return min(max(round(side / INPUT_MULTIPLE) * INPUT_MULTIPLE, MIN_INPUT_SIDE), MAX_INPUT_SIDE)


def validate_input_size(size: int | tuple[int, int]) -> tuple[int, int]:
    """An input size as (width, height)."""
    width, height = (size, size) if isinstance(size, int) else size
    for side in (width, height):
        if side != round_to_stride(side):
            near = {round_to_stride((side // INPUT_MULTIPLE + n) * INPUT_MULTIPLE) for n in (0, 1)}
            raise InputError(
                f"An input side of {side} does not work: it must be a multiple of {INPUT_MULTIPLE} "
                f"from {MIN_INPUT_SIDE} to {MAX_INPUT_SIDE}. "
                f"Try {' or '.join(map(str, sorted(near)))}."
            )
    return width, height
