"""Dropping duplicate proposals of any class, so that a later head runs once for each object."""

import numpy as np

from yolo9000.boxes import iou
from yolo9000.data.head_configs import DuplicateSuppression
from yolo9000.roi_heads.base import ImageContext, Proposals, RoiHead


class SuppressionHead(RoiHead):
    """Sets a box's objectness to 0 if an earlier box overlaps it. They must come best first.

    Each iteration frees the boxes that only suppressed ones overlap, which converges to greedy NMS.
    With a fixed number of them, a graph needs no loop.
    """

    config: DuplicateSuppression

    def refine(self, proposals: Proposals, context: ImageContext) -> Proposals:
        if not (count := len(proposals)):
            return proposals
        boxes, is_earlier = proposals.boxes, np.tri(count, k=-1, dtype=np.float32)
        overlaps = iou(boxes[:, None], boxes) * is_earlier
        is_kept = np.ones(count, np.float32)
        for _ in range(self.config.iterations):
            is_kept = (overlaps * is_kept).max(axis=1) < self.config.max_iou
        return Proposals(boxes, proposals.objectness * is_kept, proposals.probabilities)
