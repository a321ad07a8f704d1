"""The encoder and decoder layers, which come from transformers. Only this module imports that library."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.deformable_detr import modeling_deformable_detr as deformable
from transformers.models.detr import modeling_detr as detr

from assignkit.models.config import NetworkConfig
from assignkit.models.detr.config import DetrConfig
from assignkit.models.detr.flatten import Tokens, compute_sine_encoding
from assignkit.models.detr.queries import Queries

_MASK_BIAS = -1e4  # masks an attention logit, and is finite in float16
_GAUSSIAN_OFFSET, _GAUSSIAN_STD = 0.3, 0.3  # relative to the size of the reference box


class Transformer(nn.Module, ABC):
    """An encoder and a decoder.

    Attributes:
        norm: Applied to each decoder layer's output before the head.
    """

    def __init__(self, encoder: Any, decoder: Any, network: NetworkConfig, *, embed_levels: bool) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder.layers, decoder.layers
        self.norm: nn.Module = nn.Identity()
        self._width, self._strides = network.channels, network.strides
        has_embedding = embed_levels and len(network.strides) > 1
        self.levels = nn.Embedding(len(network.strides), network.channels) if has_embedding else None

    @abstractmethod
    def encode_tokens(self, tokens: Tokens) -> Tokens:
        """Return `tokens` with their features passed through all encoder layers."""

    @abstractmethod
    def decode_queries(self, index: int, queries: Queries, tokens: Tokens) -> Tensor:
        """Return (B, Q, width) the content of `queries` after the decoder layer `index`."""

    def _embed_points(self, points: Tensor, tokens: Tokens) -> Tensor:
        positions = compute_sine_encoding(points.flip(2), self._width // 2)
        return positions if self.levels is None else positions + self.levels(tokens.level)

    def _run_encoder(self, tokens: Tokens, *, pass_values: bool = False, **arguments: Any) -> Tokens:
        # This equals the layers' forward without its check for non-finite values, which synchronizes.
        features = tokens.features
        for layer in self.encoder:
            values = {"encoder_hidden_states": features} if pass_values else {}
            attended, _ = layer.self_attn(features, **values, **arguments)
            features = layer.self_attn_layer_norm(
                features + F.dropout(attended, layer.dropout, self.training)
            )
            features = layer.final_layer_norm(features + layer.mlp(features))
        return tokens._replace(features=features)


class GlobalTransformer(Transformer):
    """DETR's transformer: every token and query attends to all tokens.

    A query that has a reference gets a Gaussian attention bias around it, with another offset for each head, as in
    SMCA (arXiv 2101.07448). That shortens DETR's slow convergence.
    """

    def __init__(self, network: NetworkConfig, config: DetrConfig) -> None:
        settings = detr.DetrConfig(**_create_layer_settings(network, config))
        super().__init__(detr.DetrEncoder(settings), detr.DetrDecoder(settings), network, embed_levels=True)
        self.norm = nn.LayerNorm(network.channels)
        self._heads = config.heads

    def encode_tokens(self, tokens: Tokens) -> Tokens:
        return self._run_encoder(
            tokens,
            attention_mask=_create_mask_bias(tokens.valid_mask),
            position_embeddings=self._embed_positions(tokens),
        )

    def decode_queries(self, index: int, queries: Queries, tokens: Tokens) -> Tensor:
        bias = _create_mask_bias(tokens.valid_mask)
        if queries.reference is not None:
            bias = bias + self._compute_gaussian_bias(queries.reference.detach().sigmoid(), tokens)
        return self.decoder[index](
            queries.content,
            spatial_position_embeddings=self._embed_positions(tokens),
            object_queries_position_embeddings=queries.position,
            encoder_hidden_states=tokens.features,
            encoder_attention_mask=bias,
        )

    def _embed_positions(self, tokens: Tokens) -> Tensor:
        """Return DETR's position embeddings, of indices from 1 divided by the size of the unpadded feature map."""
        map_size = (tokens.extent / tokens.stride).ceil()
        return self._embed_points((tokens.points / tokens.stride + 0.5) / map_size, tokens)

    def _compute_gaussian_bias(self, boxes: Tensor, tokens: Tokens) -> Tensor:
        """Return (B, heads, Q, N) log-Gaussians, whose standard deviation is at least half the finest stride."""
        angles = torch.arange(self._heads, device=boxes.device) * (2 * math.pi / self._heads)
        center, size = (boxes * tokens.extent.repeat(1, 1, 2))[:, None].chunk(2, 3)
        mean = center + _GAUSSIAN_OFFSET * size * torch.stack([angles.cos(), angles.sin()], 1)[:, None]
        std = (_GAUSSIAN_STD * size).clamp(min=self._strides[0] / 2)
        x, y = ((tokens.points[:, i] - mean[..., i, None]) / std[..., i, None] for i in (0, 1))
        return ((x * x + y * y) / -2).clamp(min=-30)


class DeformableTransformer(Transformer):
    """Deformable DETR's transformer: a token or query samples a few points around its reference, on every level."""

    def __init__(self, network: NetworkConfig, config: DetrConfig) -> None:
        settings = deformable.DeformableDetrConfig(
            **_create_layer_settings(network, config),
            num_feature_levels=len(network.strides),
            encoder_n_points=config.points,
            decoder_n_points=config.points,
        )
        super().__init__(
            deformable.DeformableDetrEncoder(settings),
            deformable.DeformableDetrDecoder(settings),
            network,
            embed_levels=config.encoder_layers > 0,
        )

    def encode_tokens(self, tokens: Tokens) -> Tokens:
        return self._run_encoder(
            tokens,
            pass_values=True,
            attention_mask=tokens.valid_mask,
            position_embeddings=self._embed_points(tokens.normalized_points, tokens),
            **self._create_sampling_arguments(tokens.points[None], tokens),
        )

    def decode_queries(self, index: int, queries: Queries, tokens: Tokens) -> Tensor:
        assert queries.reference is not None
        boxes = queries.reference.sigmoid() * tokens.extent.repeat(1, 1, 2)
        return self.decoder[index](
            queries.content,
            object_queries_position_embeddings=queries.position,
            encoder_hidden_states=tokens.features,
            encoder_attention_mask=tokens.valid_mask,
            attention_mask=None if queries.valid is None else _create_mask_bias(queries.valid),
            **self._create_sampling_arguments(boxes if queries.has_size else boxes[..., :2], tokens),
        )

    def _create_sampling_arguments(self, references: Tensor, tokens: Tokens) -> dict[str, Any]:
        """Return the arguments of deformable attention for (B, Q, 2) points or (B, Q, 4) boxes in pixels."""
        table = tokens.level_table
        shapes, sizes = table[:, :2].contiguous(), table[:, 0] * table[:, 1]
        padded_size = (shapes.flip(1) * table[:, 2:]).repeat(1, references.shape[2] // 2)
        return {
            "reference_points": references[:, :, None] / padded_size,
            "spatial_shapes": shapes,
            "spatial_shapes_list": tokens.shapes,
            "level_start_index": sizes.cumsum(0) - sizes,
        }


def _create_mask_bias(valid_mask: Tensor) -> Tensor:
    """Return a (B, 1, 1, N) attention bias that masks the keys where the (B, N) `valid_mask` is False."""
    return (~valid_mask)[:, None, None] * _MASK_BIAS


def _create_layer_settings(network: NetworkConfig, config: DetrConfig) -> dict[str, Any]:
    return {
        "d_model": network.channels,
        "encoder_layers": config.encoder_layers,
        "decoder_layers": config.decoder_layers,
        "encoder_attention_heads": config.heads,
        "decoder_attention_heads": config.heads,
        "encoder_ffn_dim": config.feedforward,
        "decoder_ffn_dim": config.feedforward,
        "dropout": config.dropout,
        "attn_implementation": "sdpa",
    }
