"""Small scenes for property tests. Coordinates are often integers, which causes ties and points on box edges."""

import math

import torch
from hypothesis import HealthCheck, Phase, settings, strategies as st

import assignkit as ak

quick_settings = settings(
    report_multiple_bugs=False,
    phases=[Phase.generate],
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def scenes(draw, anchors=None):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10_000)))
    height, width = draw(st.integers(8, 130)), draw(st.integers(8, 130))
    strides = draw(st.sampled_from([[(8, 8)], [(8, 8), (16, 16), (32, 32)], [(7, 9), (15, 18), (61, 64)]]))
    shapes = [(math.ceil(height / y), math.ceil(width / x)) for y, x in strides]
    anchors = draw(st.booleans()) if anchors is None else anchors
    boxes = ak.Anchors(scale=3, ratios=(0.5, 1, 2)).boxes([x for _, x in strides]) if anchors else None
    grid = ak.Grid(shapes, strides, draw(st.sampled_from([0, 0.5])), boxes)

    count, batch_size = draw(st.integers(1, 9)), 3
    corner = torch.rand(count, 2, generator=generator) * torch.tensor([width + 20, height + 20]) - 20
    size = 1 + 90 * torch.rand(count, 2, generator=generator) ** 2
    boxes = torch.cat([corner, corner + size], 1)
    boxes = (boxes / 4).floor() * 4 + torch.tensor([0, 0, 4, 4]) if draw(st.booleans()) else boxes
    image = torch.randint(batch_size, (count,), generator=generator).sort().values
    objects = ak.Objects(boxes, torch.randint(4, (count,), generator=generator), image, batch_size)

    distances = 2 + 30 * torch.rand(batch_size, len(grid), 4, generator=generator)
    predicted = grid.points.repeat(1, 2) + distances * torch.tensor([-1, -1, 1, 1])
    if draw(st.booleans()):
        predicted = predicted[:, torch.randperm(len(grid), generator=generator)]
    logits = torch.randn(batch_size, len(grid), 4, generator=generator)
    valid = torch.rand(batch_size, len(grid), generator=generator) > 0.3 if draw(st.booleans()) else None
    return ak.Scene(objects, grid, ak.Predictions(logits, predicted), valid=valid)


def get_valid_mask(scene):
    """Return (G, N) True at the valid priors of each object's image."""
    valid = torch.ones(scene.shape, dtype=torch.bool) if scene.valid is None else scene.valid
    return valid[scene.objects.image]


def to_pair_mask(scene, *parts):
    """Return (G, N) True at the pairs, and assert that none is repeated."""
    counts = torch.zeros(len(scene.objects), scene.shape[1], dtype=torch.int64)
    for pairs in parts:
        owner, prior = pairs.owner.expand_as(pairs.prior)[pairs.mask], pairs.prior[pairs.mask]
        assert torch.equal(pairs.slot[pairs.mask], scene.objects.image[owner] * scene.shape[1] + prior)
        counts.index_put_((owner, prior), torch.tensor(1), accumulate=True)
    assert counts.max() <= 1
    return counts.bool()


def select_lowest(values, allowed, k):
    """Return (G, N) True at each row's k lowest allowed values; ties go to the lower index."""
    rank = values.masked_fill(~allowed, torch.inf).argsort(dim=1, stable=True).argsort(dim=1)
    return (rank < k) & allowed
