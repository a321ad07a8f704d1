"""The result of a method: (object, prior) pairs and their weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from assignkit.structures.compile_utils import run_eagerly
from assignkit.structures.scene import Scene

BACKGROUND = -1
IGNORED = -2
PADDING_SEGMENT_COUNT = 1024  # Padding is spread over these, so that its atomic operations do not contend.


class Pairs:
    """(object, prior) pairs, as four tensors of one shape: (P,), or (G, K) with one row for each object.

    Attributes:
        owner: The object's index.
        prior: The prior's index within its image.
        slot: image * N + prior, the prior's index in a flattened (B, N) tensor.
        mask: False at padding, where the indices are arbitrary but in range.
        is_padded: False if `mask` is known to be all True.
    """

    def __init__(self, owner: Tensor, prior: Tensor, slot: Tensor, mask: Tensor | None = None) -> None:
        shape = slot.shape
        self.owner = owner if owner.shape == shape else owner.expand(shape)
        self.prior = prior if prior.shape == shape else prior.expand(shape)
        self.slot, self.is_padded = slot, mask is not None
        self._mask = mask if mask is None or mask.shape == shape else mask.expand(shape)

    @classmethod
    def from_indices(cls, scene: Scene, owner: Tensor, prior: Tensor, mask: Tensor | None = None) -> Pairs:
        """Pair the objects `owner` with the priors `prior` of their own images. The arguments broadcast."""
        image = scene.objects.image.index_select(0, owner.flatten())
        image = image if owner.dim() == 1 else image.view_as(owner)
        return cls(owner, prior, prior.add(image, alpha=scene.shape[1]), mask)

    @classmethod
    def concatenate(cls, parts: Sequence[Pairs], dim: int = 0) -> Pairs:
        """Concatenate one or more `parts` along `dim`."""
        if len(parts) == 1:
            return parts[0]
        names = ["owner", "prior", "slot", "mask"][: 3 + any(part.is_padded for part in parts)]
        return cls(*(torch.cat([getattr(part, name) for part in parts], dim) for name in names))

    def __len__(self) -> int:
        return self.slot.numel()

    @property
    def mask(self) -> Tensor:
        return torch.ones_like(self.slot, dtype=torch.bool) if self._mask is None else self._mask

    @cached_property
    def segment(self) -> Tensor:
        """(P,) the group index for reductions by object: `owner` plus an offset, below which the padding is spread."""
        return (
            (self.owner + PADDING_SEGMENT_COUNT)
            .where(self.mask, self.prior % PADDING_SEGMENT_COUNT)
            .flatten()
        )

    def take(self, index: Tensor) -> Pairs:
        """Return the pairs at the (P,) flat `index`, which must not include padding."""
        if self.owner.dim() == 2 and self.owner.stride(1) == 0:  # Flattening would copy it.
            owner = self.owner[:, 0].index_select(0, index // self.owner.shape[1])
        else:
            owner = self.owner.flatten().index_select(0, index)
        return Pairs(owner, *(x.flatten().index_select(0, index) for x in (self.prior, self.slot)))

    def flatten(self) -> Pairs:
        """Return the same pairs in the shape (P,)."""
        if self.slot.dim() == 1:
            return self
        mask = None if self._mask is None else self._mask.flatten()
        return Pairs(self.owner.flatten(), self.prior.flatten(), self.slot.flatten(), mask)

    def restrict(self, keep: Tensor) -> Pairs:
        """Return the same pairs, marked as padding where `keep` is False."""
        return Pairs(self.owner, self.prior, self.slot, keep if self._mask is None else keep & self._mask)

    def fill_padding(self, values: Tensor, fill_value: float) -> Tensor:
        """Return `values`, in the pairs' shape or with one more axis, with `fill_value` and no gradient at padding."""
        if self._mask is None:
            return values
        return values.where(
            self._mask[..., None] if values.dim() > self._mask.dim() else self._mask, fill_value
        )


class Negatives(NamedTuple):
    """The weights of (prior, class) entries as negatives. Entries that are not listed have weight 1.

    Attributes:
        entry: (E,) indices into the flattened (B, N, C) logits. Of a repeated entry, the lowest weight applies.
        weight: (E,); or (B, N, C) where `entry` is None, which only the Triton backend's `collect_negatives` returns.
    """

    entry: Tensor | None
    weight: Tensor


class Assignment:
    """The priors that are assigned to each object, and their weights.

    The pairs may be padded, with a mask. The attributes `pairs`, `weight`, `rescued`, `terms`, `ignored` and
    `negatives` are compacted when they are first read, which synchronizes with the device. No other attribute does.

    Args:
        scene: The scene that was assigned.
        pairs: The P positives. (G, K) pairs are flattened, with `weight`.
        weight: Each pair's soft target or weight. None means 1.
        soft: A prior may occur in several pairs. The dense views then show the pair of highest weight.
        ignored: The priors that are not background, as pairs, a (B, N) mask, or flat indices into (B, N).
            A positive among them stays positive.
        find_negatives: Computes `negatives` on demand.
        rescued: (P,) True for the fallback pairs that `min_positives` added. None means no fallback pairs.
        terms: (P,) factors of the weights, by name, for visualization. NaN on fallback pairs.
        candidates: The pairs that the method selected from, for visualization.
        overlaps: (B, N) each valid prior's highest IoU with an object, if the method computes it.
    """

    def __init__(
        self,
        scene: Scene,
        pairs: Pairs,
        weight: Tensor | None = None,
        soft: bool = False,
        ignored: Tensor | Pairs | None = None,
        find_negatives: Callable[[], Negatives] | None = None,
        rescued: Tensor | None = None,
        terms: dict[str, Tensor] | None = None,
        candidates: Pairs | None = None,
        overlaps: Tensor | None = None,
    ) -> None:
        self.scene = scene
        self.padded_pairs = pairs.flatten()
        self.padded_weight = (
            pairs.slot.new_ones(len(pairs), dtype=torch.float32) if weight is None else weight.flatten()
        )
        self.padded_rescued = rescued
        self.padded_terms = terms or {}
        self.soft = soft
        self.find_negatives = find_negatives
        self.candidates = candidates
        self.overlaps = overlaps
        is_index = isinstance(ignored, Tensor) and ignored.dtype != torch.bool
        self._ignored = Pairs(*[cast(Tensor, ignored)] * 3) if is_index else ignored  # Only `slot` is read.

    def replace(self, **arguments: Any) -> Assignment:
        """Return a copy with the given constructor `arguments` replaced. The other fields keep their padding."""
        current = {name: getattr(self, f"padded_{name}") for name in ("pairs", "weight", "rescued", "terms")}
        for name in ("scene", "soft", "find_negatives", "candidates", "overlaps"):
            current[name] = getattr(self, name)
        current["ignored"] = self._ignored
        return Assignment(**current | arguments)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"negatives": self.negatives, "find_negatives": None}

    def __repr__(self) -> str:
        return f"Assignment({len(self.pairs)} positives for {len(self.scene.objects)} objects)"

    @cached_property
    @run_eagerly
    def _valid_index(self) -> Tensor | None:
        return self.padded_pairs.mask.nonzero().squeeze(1) if self.padded_pairs.is_padded else None

    def _remove_padding(self, values: Tensor) -> Tensor:
        return values if self._valid_index is None else values.index_select(0, self._valid_index)

    @cached_property
    def pairs(self) -> Pairs:
        """The P positives, without padding."""
        return self.padded_pairs if self._valid_index is None else self.padded_pairs.take(self._valid_index)

    @cached_property
    def weight(self) -> Tensor:
        """(P,) the soft target or weight of each of `pairs`."""
        return self._remove_padding(self.padded_weight)

    @cached_property
    def rescued(self) -> Tensor | None:
        """(P,) True for the `pairs` that `min_positives` added, or None."""
        return None if self.padded_rescued is None else self._remove_padding(self.padded_rescued)

    @cached_property
    def terms(self) -> dict[str, Tensor]:
        """(P,) factors of the weights, by name."""
        return {name: self._remove_padding(values) for name, values in self.padded_terms.items()}

    @cached_property
    def ignored(self) -> Tensor | None:
        """The flat indices into (B, N) of the ignored priors, or None."""
        return None if self.ignored_mask is None else self.ignored_mask.flatten().nonzero().squeeze(1)

    @cached_property
    def ignored_mask(self) -> Tensor | None:
        """(B, N) True for the ignored priors, or None."""
        if not isinstance(ignored := self._ignored, Pairs):
            return ignored
        slot = ignored.fill_padding(ignored.slot, self.scene.slot_count).flatten()
        mask = slot.new_zeros(self.scene.slot_count + 1, dtype=torch.bool).index_fill_(0, slot, True)
        return mask[:-1].view(self.scene.shape)

    def _create_dense(self, fill_value: float, dtype: torch.dtype) -> Tensor:
        return torch.full((self.scene.slot_count,), fill_value, dtype=dtype, device=self.scene.device)

    @cached_property
    @run_eagerly
    def matched(self) -> Tensor:
        """(B, N) int64: the object's row, -1 for background, -2 for ignored and invalid priors."""
        matched, pairs = self._create_dense(BACKGROUND, torch.int64), self.padded_pairs
        if isinstance(self._ignored, Pairs) and not self._ignored.is_padded:
            matched.index_fill_(0, self._ignored.slot.flatten(), IGNORED)
        elif self.ignored_mask is not None:
            matched.masked_fill_(self.ignored_mask.flatten(), IGNORED)
        if self.scene.valid is not None:
            matched.masked_fill_(~self.scene.valid.flatten(), IGNORED)
        if self.soft:  # the lowest row among the pairs of highest weight
            object_count = len(self.scene.objects)
            owner = pairs.owner.masked_fill(
                self.padded_weight < self.quality.flatten()[pairs.slot], object_count
            )
            lowest = self._create_dense(object_count, torch.int64)
            lowest.scatter_reduce_(0, pairs.slot, pairs.fill_padding(owner, object_count), "amin")
            matched = lowest.where(lowest < object_count, matched)
        elif pairs.is_padded:
            matched.scatter_reduce_(0, pairs.slot, pairs.fill_padding(pairs.owner, IGNORED), "amax")
        elif len(pairs):
            matched.scatter_(0, pairs.slot, pairs.owner)
        return matched.view(self.scene.shape)

    @cached_property
    @run_eagerly
    def quality(self) -> Tensor:
        """(B, N) float32: the pair's weight, 0 for all other priors."""
        pairs, quality = self.padded_pairs, self._create_dense(0, torch.float32)
        quality.scatter_reduce_(0, pairs.slot, pairs.fill_padding(self.padded_weight.float(), 0), "amax")
        return quality.view(self.scene.shape)

    @cached_property
    @run_eagerly
    def negatives(self) -> Negatives | None:
        """The background weights that may differ from 1, if the method has any."""
        with torch.no_grad():
            negatives = None if self.find_negatives is None else self.find_negatives()
        if negatives is None or negatives.entry is not None:
            return negatives
        entry = (negatives.weight.flatten() < 1).nonzero().squeeze(1)
        return Negatives(entry, negatives.weight.flatten()[entry])

    @cached_property
    @run_eagerly
    def positives(self) -> Tensor:
        """(G,) int64: the number of priors assigned to each object."""
        pairs = self.padded_pairs
        return pairs.owner.new_zeros(len(self.scene.objects)).index_add_(0, pairs.owner, pairs.mask.long())

    @cached_property
    @run_eagerly
    def unassigned(self) -> Tensor:
        """(G,) bool: objects without a positive, including boxes without an area. False for ignore regions."""
        objects, unassigned = self.scene.objects, self.positives == 0
        if objects.ignore is not None:
            unassigned &= ~objects.ignore
        return unassigned if objects.valid_mask is None else unassigned & objects.valid_mask
