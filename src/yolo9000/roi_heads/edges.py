"""The ROI head that tightens boxes by `data/edge_voting.py`."""

from dataclasses import replace

import numpy as np

from yolo9000.data.edge_voting import vote_on_edges
from yolo9000.data.head_configs import EdgeVoting
from yolo9000.roi_heads.base import ImageContext, Proposals, RoiHead


class EdgeHead(RoiHead):
    config: EdgeVoting

    def refine(self, proposals: Proposals, context: ImageContext) -> Proposals:
        if not len(proposals):
            return proposals
        maps = context.outputs["edges"]
        rows, columns = (np.arange(count, dtype=np.float32) for count in maps.shape[:2])
        boxes = vote_on_edges(maps, proposals.boxes, (columns, rows), self.config)
        return replace(proposals, boxes=boxes)
