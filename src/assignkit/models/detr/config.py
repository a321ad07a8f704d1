"""The settings of the transformer models."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from assignkit.options import NonNegativeFloat, NonNegativeInt, PositiveInt

QueryCount = Annotated[int, Meta(ge=1, le=100_000)]
FixedLayout = Literal["grid", "center", "border"]


class DetrConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The layers and queries of a DETR. Its width is `NetworkConfig.channels`.

    Args:
        weights: A DETR checkpoint in transformers' format to initialize from: a hub name or a directory.
        top_down: Merge the backbone's maps in a feature pyramid. The papers only project each map.
        heads: The number of attention heads.
        points: The sampling points of deformable attention, for each head and level.
        feedforward: The hidden width of each layer's feed-forward block.
        queries: The number of queries. None: the larger of `min_queries` and the maximum object count per image.
        extra_queries: The number of additional dense-stage proposals at the start of training. It decays linearly to 0.
        query_source: A query's content: the feature of a token that the dense stage selected, a learned vector,
            or zeros. None: the model's default.
        reference_source: A query's initial reference: the dense stage's predicted box, a learned point,
            a fixed box, or none. None: the model's default.
        refine: Each decoder layer uses the previous layer's boxes as references.
        share_head: One head serves the dense stage and all decoder layers.
        class_agnostic: The dense stage predicts one score for each token, not one for each class.
        dense_method: The method that trains the dense stage, with options if any. None: the decoder's.
        reference_lr: The factor on `optim.lr` for the layer that gives a deformable model's learned reference points.
        offset_lr: The factor on `optim.lr` for deformable attention's sampling offsets. None: that of the backbone.
    """

    weights: str | None = None
    top_down: bool = True
    encoder_layers: Annotated[int, Meta(ge=0, le=64)] = 3
    decoder_layers: Annotated[int, Meta(ge=1, le=64)] = 1
    heads: PositiveInt = 4
    points: PositiveInt = 2
    feedforward: PositiveInt = 128
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    queries: QueryCount | None = None
    min_queries: QueryCount = 100
    extra_queries: NonNegativeInt = 200
    query_source: Literal["dense", "learned", "zero"] | None = None
    reference_source: Literal["dense", "learned", FixedLayout, "none"] | None = None
    refine: bool = True
    share_head: bool = True
    class_agnostic: bool = False
    dense_method: str | None = None
    reference_lr: NonNegativeFloat = 0.1
    offset_lr: NonNegativeFloat | None = None
