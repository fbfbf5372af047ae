"""Tracking objects through a video, and labelling each from all of its frames so far."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from yolo9000.boxes import EPSILON, iou, nms
from yolo9000.errors import InputError
from yolo9000.inference.detections import NO_TRACK, Counts, Detections, Lineage
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.nodes import TOP

CONFIRMING_FRAMES = 3  # an object that is seen in fewer frames gets no id, and is not counted
LOST_SECONDS, MIN_LOST_FRAMES = 1.0, 10  # how long a hidden object keeps its id
MIN_IOU = 0.1  # between a box and its track's predicted position
SAME_OBJECT_IOU = 0.5  # at 0.7, a duplicate with another label often starts a second track
FRAME_CORRELATION = 0.5  # frames repeat the same mistakes, so many count as two independent ones
HYSTERESIS = 1.1  # the factor by which another label must beat a track's current label


@dataclass
class _Track:
    """One object's history.

    Attributes:
        weight: The sum of its scores over its frames.
        sums: For each likely node, the sum over its frames of P(node) times the frame's score.
        paths: When frames vote, the latest path of each label.
        node: Its current label.
        counted_as: Its entry in the video's counts, once it is confirmed.
    """

    id: int = NO_TRACK
    frames: int = 0
    weight: float = 0.0
    sums: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    paths: dict[int, list[tuple[str, float]]] = field(default_factory=dict)
    node: int = TOP
    counted_as: Lineage | None = None

    def add(self, probabilities: dict[int, float], score: float) -> None:
        self.frames += 1
        self.weight += score
        for node, probability in probabilities.items():
            self.sums[node] += score * probability

    def pool_probabilities(self, tree: WordTree) -> dict[int, float]:
        """P(node): the mean over the frames, sharpened among siblings as frames accumulate."""
        power = self.frames / (1 + (self.frames - 1) * FRAME_CORRELATION)
        families = defaultdict(list)
        for node in sorted(self.sums):  # parents first
            families[int(tree.parents[node])].append(node)
        pooled = {node: self.sums[node] / self.weight for node in families.pop(TOP)}
        for parent, children in families.items():
            if parent not in pooled:  # by rounding, it fell just below `MIN_PROBABILITY`
                continue
            fractions = [self.sums[child] / self.sums[parent] for child in children]
            others = max(0.0, 1 - sum(fractions))
            scale = pooled[parent] / sum(fraction**power for fraction in (*fractions, others))
            pooled |= {
                c: scale * fraction**power for c, fraction in zip(children, fractions, strict=True)
            }
        return pooled


class Tracker:
    """Matches the boxes of successive frames with ByteTrack, regardless of their classes.

    Args:
        descent: The threshold and depth for `tree.descend`. With None, a track's label is chosen
            by a vote among its frames' labels.
    """

    def __init__(self, tree: WordTree, descent: tuple[float, int | None] | None) -> None:
        try:
            from edgefirst.tracker import ByteTrack
        except ImportError:
            raise InputError("Tracking needs an extra: pip install 'yolo9000[track]'.") from None
        self._byte_track, self._tree, self._descent = ByteTrack, tree, descent

    def start(self, frame_rate: float) -> None:
        """Begin a video. Its ids start at 1."""
        self._track_timeout_frames = max(round(LOST_SECONDS * frame_rate), MIN_LOST_FRAMES)
        # ByteTrack's clock counts frames. Every box has passed the confidence threshold already.
        self._matcher = self._byte_track(
            0.0, MIN_IOU, update=1.0, lifespan_ns=self._track_timeout_frames
        )
        self._tracks: dict[str, _Track] = {}
        self._lineages = Counter[Lineage]()
        self._frame, self._clock, self._per_class = -1, 0, False

    def count_objects(self) -> Counts:
        """The confirmed objects of this video so far, each under its latest label."""
        return Counts.from_lineages(self._lineages, None if self._per_class else self._tree)

    def update(self, detections: Detections, frame: int | None = None) -> Detections:
        """The next frame's detections, one for each object, with ids and pooled labels."""
        detections = _suppress_cross_class_duplicates(detections)
        tracks = self._match(detections.xyxy, self._frame + 1 if frame is None else frame)
        detections = self._relabel_detections(detections, tracks)
        self._per_class = detections.per_class
        for track, lineage in zip(tracks, detections.counted_as(), strict=True):
            if track.frames < CONFIRMING_FRAMES:
                continue
            if track.counted_as:
                self._lineages[track.counted_as] -= 1
            else:
                track.id = self._lineages.total() + 1
            self._lineages[lineage] += 1
            track.counted_as = lineage
        detections = replace(
            detections, track_ids=np.array([track.id for track in tracks], np.intp)
        )
        return detections[np.argsort(-detections.scores, kind="stable")]

    def _match(self, boxes: np.ndarray, frame: int) -> list[_Track]:
        """Each box's track, old or new."""
        gap, self._frame = frame - self._frame, frame
        for _ in range(
            min(gap - 1, self._track_timeout_frames)
        ):  # objects move on in dropped frames
            self._update_matcher(boxes[:0])
        self._clock += min(
            gap, self._track_timeout_frames // 5
        )  # so a slow model gets 5 frames to find one
        keys = [match and match.uuid for match in self._update_matcher(boxes)]
        alive = {active.info.uuid for active in self._matcher.get_active_tracks()}
        self._tracks = {key: self._tracks.get(key) or _Track() for key in alive}
        return [self._tracks.get(key) or _Track() for key in keys]

    def _update_matcher(self, boxes: np.ndarray) -> Any:
        scores, classes = np.ones(len(boxes), np.float32), np.zeros(len(boxes), np.uintp)
        corners = np.ascontiguousarray(boxes, np.float32)
        return self._matcher.update(corners, scores, classes, self._clock)

    def _relabel_detections(self, detections: Detections, tracks: list[_Track]) -> Detections:
        if self._descent and detections.probabilities is not None:
            paths, pooled = self._pool_track_probabilities(detections, tracks, *self._descent)
        else:
            paths, pooled = self._vote_track_labels(detections, tracks), None
        step = -1 if detections.per_class else 0  # the step of the path that the score is of
        pairs = zip(paths, detections.paths, strict=True)
        changes = [new[step][1] / max(old[step][1], EPSILON) for new, old in pairs]
        return replace(
            detections,
            scores=np.minimum(detections.scores * np.array(changes, np.float32), 1),
            labels=[self._tree.labels[track.node] for track in tracks],
            paths=paths,
            class_ids=np.array([track.node for track in tracks], np.intp),
            probabilities=pooled,
        )

    def _pool_track_probabilities(
        self, detections: Detections, tracks: list[_Track], threshold: float, depth: int | None
    ) -> tuple[list[list[tuple[str, float]]], list[dict[int, float]]]:
        """Add this frame's probabilities to each track's, and choose its label from the total."""
        assert detections.probabilities is not None and detections.class_ids is not None
        tree, pooled = self._tree, []
        table = np.zeros((len(tracks), len(tree)), np.float32)
        for row, track in enumerate(tracks):
            path = zip(
                tree.get_root_path(detections.class_ids[row]), detections.paths[row], strict=True
            )
            path_probabilities = {
                node: max(probability, EPSILON) for node, (_, probability) in path
            }
            track.add(
                detections.probabilities[row] | path_probabilities, float(detections.scores[row])
            )
            pooled.append(track.pool_probabilities(tree))
            table[row, list(pooled[-1])] = list(pooled[-1].values())
            table[row, list(tree.get_root_path(track.node))] *= HYSTERESIS
        paths = []
        for track, node, probabilities in zip(
            tracks, tree.descend(table, threshold, depth).tolist(), pooled, strict=True
        ):
            track.node = node
            paths.append(
                [
                    (tree.labels[step], probabilities.get(step, 0.0))
                    for step in tree.get_root_path(node)
                ]
            )
        return paths, pooled

    def _vote_track_labels(
        self, detections: Detections, tracks: list[_Track]
    ) -> list[list[tuple[str, float]]]:
        """Give each track the label with the highest sum of scores, and that label's last path."""
        for track, label, score, path in zip(
            tracks, detections.labels, detections.scores.tolist(), detections.paths, strict=True
        ):
            track.add({(node := self._tree.index(label)): 1.0}, score)
            track.paths[node] = path
            if track.sums[node] > HYSTERESIS * track.sums.get(track.node, -1):
                track.node = node
        return [track.paths[track.node] for track in tracks]


def _suppress_cross_class_duplicates(detections: Detections) -> Detections:
    """Drop each box that shows the same object as a better box with another label.

    Overlapping boxes of one label stay, since they have passed NMS at the user's threshold.
    """
    kept = np.zeros(len(detections), bool)
    kept[nms(detections.xyxy, detections.scores, np.zeros(len(detections)), SAME_OBJECT_IOU)] = True
    if kept.all():
        return detections
    labels = np.array(detections.labels)
    close = iou(detections.xyxy[~kept, None], detections.xyxy[kept]) > SAME_OBJECT_IOU
    kept[~kept] = ~(close & (labels[~kept, None] != labels[kept])).any(axis=1)
    return detections[kept]
