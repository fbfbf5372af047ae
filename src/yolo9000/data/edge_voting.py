"""Edge voting: moving each edge of a box to where the cells along it say that it is.

A box is regressed from its centre, where little shows how far its edges are. So a dense map gives,
in each cell and for each of the four sides, the offset to such an edge and a confidence. An edge
becomes the weighted mean of the votes near it. Training and decoding both use this function.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from yolo9000.boxes import Array
from yolo9000.data.grid import compute_roi_pooling_weights
from yolo9000.data.head_configs import EdgeVoting

SIDE_COUNT = 4  # left, top, right and bottom; the map has their offsets, and then their logits
# A more distant vote's weight would give subnormal gradients, which are ten times slower.
MAX_SQUARED_DISTANCE = 50.0


def vote_on_edges(
    maps: Array,
    boxes: Array,
    cells: tuple[Array, Array],
    config: EdgeVoting,
    sum_rows: Callable[[Array, Array], Array] = np.matmul,
    xp: Any = np,
) -> Array:
    """The refined form of (n, 4) boxes, from 0 to 1 across (..., H, W, 8) maps.

    Args:
        cells: The maps' (W,) column indices and (H,) row indices, as floats.
        sum_rows: From (n, H) weights and (..., H, W) values, each box's (n, W) weighted sums.
    """
    edges = [boxes[:, side : side + 1] for side in range(SIDE_COUNT)]
    spans = [compute_roi_pooling_weights(boxes[:, axis::2], cells[axis], xp) for axis in (0, 1)]
    refined = []
    for side, edge in enumerate(edges):
        axis = side % 2
        cell_size = 1 / (cells[axis][-1] + 1)
        centres = (cells[axis] + 0.5) * cell_size
        spread = abs(edges[axis + 2] - edges[axis]) * config.spread + config.min_spread * cell_size
        window = xp.exp(
            -0.5 * xp.minimum(xp.square((centres - edge) / spread), MAX_SQUARED_DISTANCE)
        )
        across, down = (spans[0], window) if axis else (window, spans[1])
        confidence = xp.exp(config.max_logit * xp.tanh(maps[..., SIDE_COUNT + side]))
        votes = maps[..., side] * cell_size + (centres[:, None] if axis else centres)
        total, moment = (
            xp.sum(sum_rows(down, values) * across, axis=1, keepdims=True)
            for values in (confidence, confidence * votes)
        )
        refined.append((moment + edge) / (total + 1))  # the edge itself has one vote
    return xp.concatenate(refined, axis=1)
