import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from assignkit.data.images import read_header, read_image, read_resized
from assignkit.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat, choose_pixel_format
from assignkit.errors import InputError

LEGACY = PixelFormat(legacy=True)
INSIDE, OUTSIDE = (12, 12), (25, 35)


def create_samples(background, foreground, dtype):
    samples = np.full((30, 40, *np.shape(background)), background, dtype)
    samples[10:20, 10:20] = foreground
    return samples


def save(path, samples, **options):
    Image.fromarray(samples).save(path, **options)
    return path


def read_pair(path, **options):
    """Return the red values of the background and of the foreground."""
    pixels = np.asarray(read_image(path, **options))
    return int(pixels[OUTSIDE][0]), int(pixels[INSIDE][0])


def encode_png_chunk(chunk_type, data):
    return (
        struct.pack(">I4s", len(data), chunk_type) + data + struct.pack(">I", zlib.crc32(chunk_type + data))
    )


def save_16_bit_png(path, samples):
    """Pillow cannot write these. The rows use the Up filter, so decoding has to combine bytes."""
    height, width, band_count = samples.shape
    rows = samples.astype(">u2").reshape(height, -1).view(np.uint8)
    filtered = np.insert(rows - np.pad(rows[:-1], ((1, 0), (0, 0))), 0, 2, axis=1)
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[band_count], 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(filtered.tobytes())), (b"IEND", b"")]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encode_png_chunk(*chunk) for chunk in chunks))
    return path


def save_16_bit_rgb_tiff(path, samples, byte_order, compress):
    data = samples.astype(f"{byte_order}u2").tobytes()
    data = zlib.compress(data) if compress else data
    height, width, _ = samples.shape
    tags = {
        256: width,
        257: height,
        258: 16,
        259: 8 if compress else 1,
        262: 2,
        273: 122,
        277: 3,
        278: height,
    }
    entries = [
        struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0)
        for tag, value in (tags | {279: len(data)}).items()
    ]
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(f"{byte_order}HIH", 42, 8, len(entries))
    path.write_bytes(header + b"".join(entries) + bytes(4) + data)
    return path


@pytest.mark.parametrize(
    ("background", "foreground", "dtype"),
    [
        (400, 3900, np.uint16),
        (29_000, 29_300, np.uint16),
        (0, 3, np.uint16),
        (-1000, 400, np.int32),
        (100_000, 900_000, np.int32),
        (288, 310, np.float32),
        (-25, -5, np.float32),
        (1e-6, 4e-6, np.float32),
    ],
)
def test_narrow_range_is_stretched(tmp_path, background, foreground, dtype):
    path = save(tmp_path / "a.tif", create_samples(background, foreground, dtype))
    assert read_pair(path) == read_pair(path, pixel_format=choose_pixel_format([path])) == (0, 255)


@pytest.mark.parametrize(
    ("maximum", "dtype"), [(65535, np.uint16), (255, np.uint16), (1, np.float32), (255, np.float32)]
)
def test_data_that_fills_a_nominal_range_keeps_it(tmp_path, maximum, dtype):
    assert read_pair(save(tmp_path / "a.tif", create_samples(0.2 * maximum, 0.8 * maximum, dtype))) == (
        51,
        204,
    )


@pytest.mark.parametrize("band_count", [2, 3, 4])
def test_16_bit_color_png_keeps_low_bytes(tmp_path, band_count):
    samples = create_samples([1000] * band_count, 1255, np.uint16)
    samples[0, :4] = 1100
    if band_count != 3:
        samples[..., -1] = 65535
    path = save_16_bit_png(tmp_path / "a.png", samples)
    assert read_pair(path) == (0, 255) and read_image(path).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("byte_order", "<>")
def test_16_bit_color_tiff_keeps_low_bytes(tmp_path, byte_order, compress):
    samples = create_samples([1000] * 3, [1255, 1100, 1000], np.uint16)
    path = save_16_bit_rgb_tiff(tmp_path / "a.tif", samples, byte_order, compress)
    assert read_image(path).getpixel(INSIDE) == (255, 100, 0)


def test_one_range_covers_the_dataset(tmp_path):
    paths = [save(tmp_path / f"{high}.png", create_samples(1000, high, np.uint16)) for high in (1200, 2000)]
    others = [save(tmp_path / "8-bit.png", create_samples(0, 9, np.uint8)), tmp_path / "missing.png"]
    pixel_format = choose_pixel_format(paths + others)
    assert pixel_format == PixelFormat(integer_range=(1000, 2000))
    assert [read_pair(path, pixel_format=pixel_format) for path in (*paths, others[0])] == [
        (0, 51),
        (0, 255),
        (0, 9),
    ]
    outside_path = save(tmp_path / "outside.png", create_samples(5000, 6000, np.uint16))
    assert read_pair(outside_path, pixel_format=pixel_format) == (0, 255)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -9999, -3.4e38, 0])
def test_missing_data_does_not_compress_the_range(tmp_path, value):
    samples = create_samples(288, 310, np.float32)
    samples[:5] = value
    assert read_pair(save(tmp_path / "a.tif", samples, tiffinfo={42113: "0"} if value == 0 else {})) == (
        0,
        255,
    )


@pytest.mark.parametrize(
    ("low", "high", "fill", "dtype"),
    [
        (400, 3900, 65535, np.uint16),
        (29_000, 29_400, 0, np.uint16),
        (288, 310, 0, np.float32),
        (288, 310, -999, np.float32),
        (288, 310, -99999, np.float32),
        (1e10, 5e10, 1e20, np.float32),
    ],
)
def test_padding_or_saturation_does_not_compress_the_range(tmp_path, low, high, fill, dtype):
    samples = create_samples(low, high, dtype)
    samples[:5] = fill
    path = save(tmp_path / "a.tif", samples)
    background, foreground = read_pair(path, pixel_format=choose_pixel_format([path]))
    assert foreground - background >= 200


def test_saturated_object_stays_brighter_than_its_background(tmp_path):
    samples = create_samples(500, 65535, np.uint16)
    samples[:5] = 400
    assert read_pair(save(tmp_path / "a.png", samples)) == (204, 255)


def test_hot_pixel_does_not_compress_the_range_but_small_object_extends_it(tmp_path):
    samples = create_samples(400, 800, np.uint16)
    samples[0, 0] = 65535
    assert read_pair(save(tmp_path / "a.png", samples)) == (0, 204)
    samples[3:5, 3:5] = 2000
    assert choose_pixel_format([save(tmp_path / "a.png", samples)]).integer_range == (400, 2400)


@pytest.mark.parametrize("value", [0, -5, 1e6, np.nan])
def test_constant_image_is_read(tmp_path, value):
    path = save(tmp_path / "a.tif", create_samples(value, value, np.float32))
    assert len(set(read_pair(path, pixel_format=choose_pixel_format([path])))) == 1


@pytest.mark.parametrize("gray", [0, 60, 114, 128, 200, 255])
@pytest.mark.parametrize("name", ["RGBA.png", "LA.png", "RGBA.tif", "RGBA.webp", "RGBA.gif"])
def test_shape_on_transparent_background_stays_visible(tmp_path, name, gray):
    image = Image.fromarray(create_samples([gray, gray, gray, 0], [gray, gray, gray, 255], np.uint8))
    image.convert(name.partition(".")[0]).save(tmp_path / name, lossless=True)
    background, foreground = read_pair(tmp_path / name)
    assert foreground == gray and abs(background - foreground) >= 40


@pytest.mark.parametrize("alpha", [0, 1, 255])
def test_constant_alpha_is_ignored(tmp_path, alpha):
    samples = create_samples([10, 10, 10, alpha], [200, 200, 200, alpha], np.uint8)
    assert read_pair(save(tmp_path / "a.png", samples)) == (10, 200)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_further_pages_raise_except_by_legacy_runs(tmp_path, suffix):
    pages = [Image.fromarray(create_samples(20, value, np.uint8)) for value in (20, 240)]
    pages[0].save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=pages[1:], lossless=True)
    with pytest.raises(InputError, match=rf"a\.{suffix}: has 2 pages"):
        read_image(path)
    assert read_pair(path, pixel_format=LEGACY) == (20, 20)


@pytest.mark.parametrize("file_format", ["TIFF", "MPO"])
def test_preview_is_not_a_page(tmp_path, file_format):
    image = Image.fromarray(create_samples(20, 240, np.uint8))
    image.save(tmp_path / "a", file_format, save_all=True, append_images=[image.reduce(2)])
    assert read_pair(tmp_path / "a") == pytest.approx((20, 240), abs=12)


def test_legacy_format_keeps_the_conversion_of_format_1(tmp_path):
    samples = [
        create_samples(400, 3900, np.uint16),
        create_samples(0.25, 0.5, np.float32),
        create_samples(100, 310, np.float32),
        create_samples([0, 0, 0, 0], [9, 9, 9, 255], np.uint8),
    ]
    pairs = [read_pair(save(tmp_path / "a.tif", each), pixel_format=LEGACY) for each in samples]
    assert pairs == [(1, 15), (63, 127), (100, 255), (0, 9)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_corrupt_exif_never_makes_pixels_unreadable(tmp_path, suffix):
    exif, rng = Image.Exif(), np.random.default_rng(0)
    exif.update({274: 6, 271: "maker", 282: 72.0, 296: 2})
    for _ in range(60):
        corrupt = np.frombuffer(exif.tobytes(), np.uint8)[: rng.integers(8, 90)].copy()
        corrupt[rng.integers(6, len(corrupt), 3)] = rng.integers(256, size=3)
        path = save(tmp_path / f"a.{suffix}", create_samples(20, 240, np.uint8), exif=corrupt.tobytes())
        assert read_image(path).size[::-1] == read_header(path)[:2]


def test_png_exif_with_wrong_crc_is_read(tmp_path):
    exif = Image.Exif()
    exif.update({274: 6, 305: "software"})
    path = save(tmp_path / "a.png", create_samples(20, 240, np.uint8), exif=exif)
    expected = read_image(path)
    path.write_bytes(path.read_bytes().replace(b"software", b"modified"))
    assert read_header(path) == (40, 30, 6) and np.array_equal(read_image(path), expected)


def test_png_exif_after_pixel_data_is_applied(tmp_path):
    exif, path = Image.Exif(), save(tmp_path / "a.png", create_samples(20, 240, np.uint8))
    exif[274] = 6
    content, expected = path.read_bytes(), np.rot90(read_image(path), -1)
    path.write_bytes(content[:-12] + encode_png_chunk(b"eXIf", exif.tobytes()[6:]) + content[-12:])
    assert read_header(path) == (40, 30, 6) and np.array_equal(read_image(path), expected)


def test_size_check_accepts_only_scaled_copies(tmp_path):
    path = save(tmp_path / "a.png", create_samples(20, 240, np.uint8))
    assert read_resized(path, (60, 80), DEFAULT_PIXEL_FORMAT, (300, 400)).size == (80, 60)
    with pytest.raises(InputError, match="is 40x30, but its annotations state 30x40"):
        read_resized(path, (40, 30), DEFAULT_PIXEL_FORMAT, (40, 30))
