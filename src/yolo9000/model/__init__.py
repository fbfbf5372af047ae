"""The Keras parts: layers, networks, heads and losses, and the types that describe their data.

Importing this module chooses a backend, and registers the classes with Keras.
"""

# ruff: noqa: E402
from yolo9000.backend_choice import choose_backend

choose_backend()

from yolo9000.data.augment import View
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.spec import ModelSpec
from yolo9000.data.targets import TargetEncoder
from yolo9000.model.attention import Attention, FlattenCells, LearnedTokens, SinePositions
from yolo9000.model.backbones.dinov2 import TunedBlocks, VisionTransformer
from yolo9000.model.backend import as_training_data
from yolo9000.model.head import BoxMeanHead, DetectionHead, TreeSoftmax
from yolo9000.model.layers import ConvBlock, Reorg
from yolo9000.model.loss import DetectionLoss, TreeLoss
from yolo9000.model.models import ClassificationModel, DetectionModel, QueryModel
from yolo9000.model.networks import build_network, darknet19

__all__ = [
    "Attention",
    "BoxMeanHead",
    "ClassificationModel",
    "ConvBlock",
    "DetectionHead",
    "DetectionLoss",
    "DetectionModel",
    "FlattenCells",
    "Grid",
    "LearnedTokens",
    "ModelSpec",
    "QueryModel",
    "Reorg",
    "Scale",
    "SinePositions",
    "TargetEncoder",
    "TreeLoss",
    "TreeSoftmax",
    "TunedBlocks",
    "View",
    "VisionTransformer",
    "as_training_data",
    "build_network",
    "darknet19",
]
