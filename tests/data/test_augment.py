import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from assignkit.data.augment import (
    PADDING,
    AugmentConfig,
    Sizing,
    SourceImage,
    sample_mosaic,
    sample_single,
)
from assignkit.data.render import crop_pixels, render_images
from assignkit.data.targets import Targets

IDENTITY = {"scale": (1, 1), "flip": 0, "color": 0}
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
)
RED_ON_BLUE = torch.tensor([0, 0, 255], dtype=torch.uint8).repeat(100, 200, 1)
RED_ON_BLUE[20:70, 40:120] = torch.tensor([255, 0, 0])
NOISE = torch.randint(256, (100, 200, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def create_source(size, box=(0.2, 0.2, 0.6, 0.7), ignore=False, focus_row=None):
    """Return a 200x100 image whose default box is the red one of RED_ON_BLUE."""
    targets = Targets(np.array([box]), np.array([3]), np.array([ignore]))
    return SourceImage(0, (100, 200), Sizing(size).compute_size(100, 200), targets, focus_row)


def create_layouts(seed, config):
    """Return a mosaic, and a single image that needs padding beside it."""
    rng = np.random.default_rng(seed)
    mosaic, _ = sample_mosaic([create_source(96)] * 4, (64, 96), config, rng)
    return [mosaic, sample_single(create_source(50), config, rng)[0]]


def render_layouts(layouts, pixels, device="cpu"):
    crops = [crop_pixels(pixels, tile.crop) for layout in layouts for tile in layout.tiles]
    return render_images(layouts, crops, torch.device(device)).permute(0, 2, 3, 1)


def render_with_pillow(layout, pixels):
    canvas = Image.new("RGB", layout.size[::-1])
    for tile in layout.tiles:
        left, top, right, bottom = tile.destination
        crop = Image.fromarray(pixels.numpy()).crop(tile.crop)
        resized = crop.resize((right - left, bottom - top), Image.Resampling.BILINEAR)
        canvas.paste(ImageOps.mirror(resized) if tile.flip else resized, (left, top))
    return np.asarray(canvas.convert("RGB", tuple(layout.color_matrix.flat)))


def test_sizing_preserves_aspect_ratio():
    assert Sizing(320).compute_size(480, 640) == (240, 320)
    assert Sizing(800, 1333).compute_size(640, 480) == (1067, 800)
    assert Sizing(800, 1333).compute_size(100, 1000) == (133, 1333)
    assert Sizing(64).compute_size(1, 1000) == (1, 64)


@pytest.mark.parametrize(("flip", "box"), [(0, [0.2, 0.2, 0.6, 0.7]), (1, [0.4, 0.2, 0.8, 0.7])])
def test_single_image_at_scale_one_is_only_resized(flip, box):
    config = AugmentConfig(**IDENTITY | {"flip": flip})
    layout, targets = sample_single(create_source(100), config, np.random.default_rng(0))
    assert layout.size == (50, 100)
    assert targets.boxes.tolist() == [pytest.approx(box)] and targets.labels.tolist() == [3]


def test_identity_augmentation_preserves_every_pixel():
    layout, _ = sample_single(create_source(200), AugmentConfig(**IDENTITY), np.random.default_rng(0))
    assert torch.equal(render_layouts([layout], NOISE)[0, :100, :200], NOISE)


@pytest.mark.parametrize("seed", range(12))
def test_boxes_follow_pixels_and_mosaic_has_no_gaps(seed):
    rng, config = np.random.default_rng(seed), AugmentConfig(scale=(0.4, 2), color=0)
    source = create_source(128, ignore=True)  # An ignore region is kept however little of it is visible.
    for layout, targets in (
        sample_mosaic([source, source._replace(focus_row=0)] * 2, (96, 128), config, rng),
        sample_single(source, config, rng),
    ):
        height, width = layout.size
        pixels = render_layouts([layout], RED_ON_BLUE)[0, :height, :width].int().numpy()
        assert (pixels[..., 0] + pixels[..., 2] > 250).all()
        y, x = np.indices(layout.size) + 0.5
        depth = np.full(x.shape, -np.inf)
        for x1, y1, x2, y2 in targets.boxes * ((width, height) * 2):
            depth = np.maximum(depth, np.minimum.reduce([x - x1, y - y1, x2 - x, y2 - y]))
        is_red = pixels[..., 0] > 127
        assert is_red[depth > 0.5].all() and not is_red[depth < -0.5].any()
        assert targets.ignore.all()


def test_mostly_cropped_object_is_dropped():
    sources, config = [create_source(200)] * 4, AugmentConfig(**IDENTITY)
    samples = [sample_mosaic(sources, (96, 96), config, np.random.default_rng(seed)) for seed in range(20)]
    boxes = np.concatenate([targets.boxes for _, targets in samples]) * 96
    assert 0 < len(boxes) < 80
    assert (boxes[:, 2:] - boxes[:, :2]).prod(1).min() >= 0.25 * 80 * 50 - 1e-6


def test_color_augmentation_keeps_gray_neutral():
    config = AugmentConfig(**IDENTITY | {"color": 0.4})
    layouts = [sample_single(create_source(32), config, np.random.default_rng(seed))[0] for seed in range(8)]
    colors = list(map(tuple, render_layouts(layouts, torch.full_like(NOISE, 90))[:, 0, 0].tolist()))
    assert all(max(color) - min(color) <= 1 for color in colors) and len(set(colors)) > 4


@pytest.mark.parametrize("seed", range(5))
def test_tile_contains_its_focus_object(seed):
    sources = [create_source(200, (0.9, 0.1, 0.95, 0.2), focus_row=0)] * 4
    _, targets = sample_mosaic(sources, (96, 96), AugmentConfig(**IDENTITY), np.random.default_rng(seed))
    assert (targets.boxes[:, 2:] - targets.boxes[:, :2]) * 96 == pytest.approx(np.full((4, 2), 10))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("seed", range(8))
def test_rendering_matches_pillow_with_antialiasing(seed, device):
    layouts = create_layouts(seed, AugmentConfig(scale=(0.3, 4)))
    for layout, actual in zip(
        layouts, render_layouts(layouts, NOISE, device).cpu().int().numpy(), strict=True
    ):
        height, width = layout.size
        assert np.abs(actual[:height, :width] - render_with_pillow(layout, NOISE)).max() <= 2
        assert (actual[height:] == PADDING).all() and (actual[:, width:] == PADDING).all()


@pytest.mark.parametrize("cache_device", ["meta", "cpu"])
def test_rendering_has_no_synchronization(cache_device):
    """On `meta` tensors, reading a value or producing a data-dependent shape raises."""
    images = render_layouts(create_layouts(0, AugmentConfig()), NOISE.to(cache_device), "meta")
    assert images.is_meta and not images.is_inference() and images.is_contiguous()
    assert (images.shape, images.dtype) == ((2, 64, 96, 3), torch.uint8)
