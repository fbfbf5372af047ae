"""ROI heads: what is computed for each proposed box, in the order of the spec's `roi_heads`.

Exports trace this code, so it may call only what `export/tracing.py` supports.
"""

from yolo9000.data import head_configs as configs
from yolo9000.data.spec import ModelSpec
from yolo9000.roi_heads.base import RoiHead, TreeExpansionHead
from yolo9000.roi_heads.crop_classifier import CropHead
from yolo9000.roi_heads.edges import EdgeHead
from yolo9000.roi_heads.format2 import ImageNetHead, RelativePrototypeHead
from yolo9000.roi_heads.outlines import OutlineHead
from yolo9000.roi_heads.prototypes import PrototypeHead
from yolo9000.roi_heads.suppression import SuppressionHead

_HEAD_CLASSES: dict[type, type[RoiHead]] = {
    configs.EdgeVoting: EdgeHead,
    configs.OutlineFitting: OutlineHead,
    configs.DuplicateSuppression: SuppressionHead,
    configs.CropClassification: CropHead,
    configs.TreeExpansion: TreeExpansionHead,
    configs.PrototypeMatching: PrototypeHead,
    configs.Format2ImageNet: ImageNetHead,
    configs.Format2Prototypes: RelativePrototypeHead,
}


def build_roi_heads(spec: ModelSpec) -> list[RoiHead]:
    return [_HEAD_CLASSES[type(config)](config, spec) for config in spec.roi_heads]
