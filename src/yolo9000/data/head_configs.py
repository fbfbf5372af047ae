"""The stored settings of a detector's proposal stage and of its ROI heads.

Every constant that affects a model's output is a field here, and all fields are written to the
model's file. Changing a default therefore changes only new models. `roi_heads/` has the code.
"""

from msgspec import Struct


class _Config(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """The tag, which is the class's name, is stored too."""


class BoxVoting(_Config, frozen=True):
    """Each box becomes a weighted mean of the most confident boxes that overlap it."""

    min_objectness: float = 0.1
    min_iou: float = 0.5
    max_voters: int = 400


class GridProposals(_Config, frozen=True):
    """Boxes from the anchors of the spec's grid.

    Attributes:
        pooled_maps: The network outputs that are averaged over each box for further class logits.
        max_count: If given, only this many boxes of the highest objectness are proposed.
    """

    pooled_maps: tuple[str, ...] = ()
    voting: BoxVoting | None = None
    max_count: int | None = None


class QueryProposals(_Config, frozen=True):
    """One box for each of a transformer's queries, from its outputs `boxes` and `query_logits`.

    Attributes:
        objectness_scale, objectness_bias: These calibrate the log odds of an object.
    """

    objectness_scale: float = 1.0
    objectness_bias: float = 0.0
    count: int = 100


class RoiHeadConfig(_Config, frozen=True):
    """The base of the ROI heads' settings."""

    @property
    def extra_outputs(self) -> tuple[str, ...]:
        """The network outputs that only this head reads."""
        return ()


class EdgeVoting(RoiHeadConfig, frozen=True):
    """Moves each edge of a box to the mean of the votes near it, in the output `edges`.

    Attributes:
        spread, min_spread: The standard deviation of the window around an edge is the first times
            the box's side, plus the second in cells.
        max_logit: The limit on the logarithm of a vote's weight.
        channels: The width of the hidden layer from which the votes are predicted.
    """

    spread: float = 0.05
    min_spread: float = 0.5
    max_logit: float = 5.0
    channels: int = 32

    @property
    def extra_outputs(self) -> tuple[str, ...]:
        return ("edges",)


class OutlineFitting(RoiHeadConfig, frozen=True):
    """Moves large boxes toward their objects' outlines in DINOv2's patch features.

    Attributes:
        feature_map, channels: The output that holds the patch features, and their range in it.
        min_objectness, max_boxes: Which boxes are moved.
        seed_spread, object_spread: The standard deviation of the weights in the object's first
            mean and in its later ones, in multiples of the box's sides.
        search_scale: The searched area, in multiples of the box's sides.
        unfamiliar_boundary, familiar_boundary: The position between the background's mean (0) and
            the object's (1) from which a patch belongs to the object. It is later for an unfamiliar
            object, whose predicted box is often too large.
        softness: The width of that boundary.
        full_line: The number of object patches from which a row or column is part of the object.
        edge_margin: How far an object's features reach beyond its edge, in patches.
        even_area: The box area at which an edge moves half way. Smaller boxes move less.
        leak_penalty: On the log odds of moving, for the fraction of the background that resembles
            the object.
        outward_factor: On the odds of moving outward, as the outline may be that of a part.
    """

    feature_map: str
    channels: tuple[int, int]
    min_objectness: float = 0.1
    max_boxes: int = 400
    seed_spread: float = 0.06
    object_spread: float = 0.8
    search_scale: float = 1.5
    iterations: int = 3
    unfamiliar_boundary: float = 0.79
    familiar_boundary: float = 0.54
    softness: float = 0.04
    full_line: float = 0.9
    edge_margin: float = 0.4
    even_area: float = 0.08
    leak_penalty: float = 24.0
    outward_factor: float = 5.0


class DuplicateSuppression(RoiHeadConfig, frozen=True):
    """Suppresses a proposal that has a higher IoU than this with a more confident one."""

    max_iou: float = 0.6
    iterations: int = 2


class CropRule(_Config, frozen=True):
    """The fitted parameters that join the crop classifier with the detector's classes.

    A box's side is the square root of the fraction of the image that it covers.

    Attributes:
        detector_exponent: The power on the detector's probabilities, which are overconfident.
        other_weight: The detector's support for a node outside its class, in a box of side 1.
        open_weights: Its further support for any node under each of the `open_nodes`, if its
            class lies there too.
        size_exponent: The power of the side on those two, as small crops are less reliable.
        doubt_exponent: The power of the detector's doubt about its class on those two.
        unlisted_weight, unlisted_exponent: The evidence for a kind of a coarse class that the
            classifier lacks or misses, and the negative power of the side on it.
        subject_gain: How strongly a recognised subject's objectness is raised.
    """

    detector_exponent: float
    other_weight: float
    open_weights: tuple[float, ...]
    size_exponent: float
    doubt_exponent: float
    unlisted_weight: float
    unlisted_exponent: float
    subject_gain: float


class CropClassification(RoiHeadConfig, frozen=True):
    """Runs the model's crop network on boxes, and expands `head_nodes` to the whole tree.

    Attributes:
        side, context: A crop's side in pixels, and as a multiple of its box's longer side.
        feature_widths: The width of each part of the network's features.
        row_nodes: The node of each of the network's logits, ascending; -1 for those of no object.
        open_nodes: Top-level classes, of which the detector gives every unknown kind a class that
            it knows.
        trusted_nodes, trust: Coarse classes with no subclasses to ask about. A box that the
            detector gives one of them with this confidence is cropped only if it is the subject.
        min_objectness, min_side, max_crops: Which other boxes of an image are cropped.
        min_subject_objectness: The lowest objectness of the subject.
        subject_exponent, subject_side: The subject has the highest side times this power of its
            objectness. Beyond that side the product falls again, as a box around everything is
            seldom an object.
        secondary_nodes, secondary_discount: Coarse classes that lose this part of that product, so
            that the subject is the violin and not its player.
    """

    side: int
    feature_widths: tuple[int, ...]
    row_nodes: tuple[int, ...]
    open_nodes: tuple[int, ...]
    trusted_nodes: tuple[int, ...]
    rule: CropRule
    context: float = 1.15
    trust: float = 0.5
    min_objectness: float = 0.25
    min_side: float = 0.06
    max_crops: int = 16
    min_subject_objectness: float = 0.002
    subject_exponent: float = 0.15
    subject_side: float = 0.8
    secondary_nodes: tuple[int, ...] = ()
    secondary_discount: float = 0.6


class TreeExpansion(RoiHeadConfig, frozen=True):
    """Turns probabilities of the spec's `head_nodes` into those of all nodes of its tree."""


class Format2ImageNet(RoiHeadConfig, frozen=True):
    """Format 2's rules for joining COCO's classes with a pooled ImageNet classifier's.

    Attributes:
        nodes: The node of each ImageNet class.
        rival_objectness: From which objectness a box competes for evidence at all, and in full.
        full_trust_side: The fraction of the image's side from which a box's evidence counts fully.
        context_weight: The whole image's fraction in a box's features.
        logit_scale, head_exponent: These sharpen the classifier, and flatten the heads.
        support: How strongly evidence for an ImageNet subclass raises its COCO ancestor.
        novelty, max_novel_odds: The factor from squared evidence to the odds of a class that COCO
            lacks, and the limit on those odds.
        unknown_weight: How strongly evidence outside such a class suggests one that both lack.
        unlisted_priors: The evidence for a subclass that ImageNet lacks, in a class of COCO and in
            any other.
    """

    nodes: tuple[int, ...]
    rival_objectness: tuple[float, float]
    full_trust_side: float
    context_weight: float
    logit_scale: float
    head_exponent: float
    support: float
    novelty: float
    max_novel_odds: float
    unknown_weight: float
    unlisted_priors: tuple[float, float]

    @property
    def extra_outputs(self) -> tuple[str, ...]:
        return ("imagenet",)


class PrototypeDiscriminant(_Config, frozen=True):
    """A linear discriminant and a similarity measure, both computed from the spec's `means`.

    Attributes:
        shrinkage: The fraction of the mean variance that is added to every variance.
        few_examples, min_uncertainty: With more examples than the first, the shrinkage is lowered
            by a factor, down to the second.
        temperature, temperature_range: The logits are divided by the first over the number of
            examples of a class, within the range, since noisy means make them overconfident.
        prior_similarity: The cosine similarity that is assumed of two examples of a class.
        known_threshold, known_softness: The similarity to a class's mean, relative to that of a
            typical example, from which an object belongs to it, and the width of that step.
    """

    shrinkage: float
    few_examples: float
    min_uncertainty: float
    temperature: float
    temperature_range: tuple[float, float]
    prior_similarity: float
    known_threshold: float
    known_softness: float


class PrototypeMatching(RoiHeadConfig, frozen=True):
    """Gives a box an added class as far as it resembles that class's examples.

    Attributes:
        relative_power: With pooled features, which see beyond a box, the power on its similarity
            relative to the highest among the image's boxes above `rival_objectness`.
        part_coverage, part_weight, max_part_weight: With pooled features, a box that lies this far
            inside a larger one of its class may be a part of it. Their scores compete, the larger
            one's with a weight of the second times the ratio of their areas, up to the third.
        centring_classes: Similarity is measured from the mean of the K classes, times K over K
            plus this number. That separates similar classes, but means nothing with few.
        parent_saturation: A class counts less if the one that its examples resembled is below this.
        prior_exponent, prior_offset: Classes that the crop classifier knows too are weighted by
            this power of its probability plus the offset.
        prior_floor: Before that, each of them gains this part of their sum, as a mean may fail.
        target_objectness, max_gain: Objectness is raised toward the first, by at most the second.
        full_contrast: With pooled features, a box of a class that resembles none of the model's
            has a lower objectness if its contrast is below this.
    """

    discriminant: PrototypeDiscriminant
    relative_power: int = 3
    rival_objectness: tuple[float, float] = (0.5, 0.8)
    part_coverage: float = 0.7
    part_weight: float = 0.3
    max_part_weight: float = 3.0
    centring_classes: float = 2.0
    parent_saturation: float = 0.1
    prior_exponent: float = 2.0
    prior_offset: float = 0.01
    prior_floor: float = 0.0
    target_objectness: float = 0.6
    max_gain: float = 4.0
    full_contrast: float = 0.4


class Format2Prototypes(RoiHeadConfig, frozen=True):
    """Format 2's rules for added classes, which measure a box against the image's best box.

    Attributes:
        rival_objectness: As in `Format2ImageNet`.
        similarity_power: On a box's similarity to a class's examples, relative to the best box's.

    The others are as in `PrototypeMatching`.
    """

    discriminant: PrototypeDiscriminant
    rival_objectness: tuple[float, float]
    parent_saturation: float
    similarity_power: int
    target_objectness: float
    max_gain: float
    full_contrast: float


class BurstLimits(_Config, frozen=True):
    """A burst has at most `max_length` photos, each at most `max_gap` seconds after the last."""

    max_gap: float = 5.0
    max_length: int = 10


class SortingRule(_Config, frozen=True):
    """How `inference/sorting/` labels photos. scripts/fit_sorting_rule.py fits the first three.

    Attributes:
        empty_score, empty_motion: A burst is empty only if no box and no motion is above these.
        still_factor: The factor on `empty_score` for a burst of several photos without motion.
        static_iou, static_correlation: From these, two boxes match in position and in pixels.
        static_bursts, static_seconds: A box is static if it recurs in this many bursts, and over
            this time.
        static_window: It must recur within this many bursts.
        resting_score: From this score, a static animal, person or vehicle prevents "empty".
        own_vote_weight: The weight of a photo's own box, against each of the burst's other photos.
        min_added_probability: From this, an added class replaces its ancestor as a box's label.
    """

    empty_score: float = 0.02
    empty_motion: float = 2.7
    still_factor: float = 4.5
    bursts: BurstLimits = BurstLimits()
    static_iou: float = 0.6
    static_correlation: float = 0.8
    static_bursts: int = 3
    static_seconds: float = 7200.0
    static_window: int = 50
    resting_score: float = 0.9
    own_vote_weight: float = 1.5
    min_added_probability: float = 0.3


ProposalConfig = GridProposals | QueryProposals
AnyRoiHead = (
    EdgeVoting
    | OutlineFitting
    | DuplicateSuppression
    | CropClassification
    | TreeExpansion
    | PrototypeMatching
    | Format2ImageNet
    | Format2Prototypes
)


def get_pooled_map_names(count: int) -> tuple[str, ...]:
    return tuple(f"map_{index}" for index in range(count))
