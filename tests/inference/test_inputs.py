"""In-memory images and videos as inputs of `predict`."""

import json
import sys

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import assignkit as ak
from assignkit.cli import main
from assignkit.data.images import read_image
from assignkit.data.pixel_format import PixelFormat
from assignkit.engine.predict import predict_each
from assignkit.inference.arrays import convert_image
from assignkit.inference.video import read_frames


@pytest.fixture(scope="module")
def run(trained):
    return ak.load(trained.run, "cpu")


@pytest.fixture(scope="module")
def frames(blocks):
    return np.stack([np.array(Image.open(path)) for path in sorted(blocks.glob("val/*.png"))])


def get_boxes(records):
    return [(record["image_id"], record["category_name"], record["bbox"]) for record in records]


def write_lossless_video(path, frames, rotation=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", 10)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
        stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    "convert",
    [
        lambda batch: list(map(Image.fromarray, batch)),
        lambda batch: batch,
        lambda batch: (image.astype(np.int64) for image in batch),
        lambda batch: [batch[0], batch[1:].transpose(0, 3, 1, 2).astype(np.float32)],
        lambda batch: torch.from_numpy(batch).permute(0, 3, 1, 2),
        lambda batch: list(torch.from_numpy(batch / 255).permute(0, 3, 1, 2).requires_grad_()),
    ],
    ids=["pil", "array", "generator", "float_255", "tensor", "float_1"],
)
def test_memory_images_match_files_and_write_nothing(run, blocks, frames, convert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = ak.predict(run, convert(frames))
    assert get_boxes(records) == get_boxes(ak.predict(run, blocks / "val")) != []
    assert {record["file_name"] for record in records} == {None} and not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_pil_image_is_rotated_like_its_file(run, frames, tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(frames[0])).save(path, exif=exif)
    assert np.array_equal(convert_image(Image.open(path), PixelFormat()), read_image(path))


@pytest.mark.parametrize(
    "pixel_format", [PixelFormat(), PixelFormat(integer_range=(0, 4095), float_range=(0, 9000))]
)
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_deep_array_is_scaled_like_its_file(frames, tmp_path, dtype, pixel_format):
    pixels = 400 + 12 * frames[0, ..., 0].astype(dtype)
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    assert np.array_equal(
        convert_image(pixels, pixel_format), read_image(tmp_path / "a.tif", pixel_format=pixel_format)
    )


def test_drawing_leaves_inputs_unchanged(run, blocks, frames, tmp_path):
    image, array = Image.fromarray(frames[0]), frames[0].copy()
    assert ak.predict(run, [image, blocks / "val" / "33.png", array], tmp_path)
    assert np.array_equal(image, frames[0]) and np.array_equal(array, frames[0])
    assert {path.name for path in tmp_path.iterdir()} == {"1.jpeg", "33.png.jpg", "3.jpeg", "detections.json"}


@pytest.mark.parametrize(
    ("images", "pattern"),
    [
        (object(), "must be paths, PIL images, arrays or tensors, got object"),
        ([], "No images"),
        (np.zeros((9, 9, 7)), r"shape \(9, 9, 7\)"),
        (np.zeros((0, 9, 3)), "non-empty"),
        (torch.zeros(5), r"shape \(5,\)"),
        (torch.full((3, 9, 9), -2.0), "Do not normalize"),
        (np.full((9, 9, 3), np.nan), "got nan"),
    ],
)
def test_invalid_memory_image_is_rejected(run, images, pattern):
    with pytest.raises(ak.InputError, match=pattern):
        ak.predict(run, images)


def test_command_detects_in_rotated_video_and_writes_annotated_copy(trained, run, frames, tmp_path, capsys):
    frames = frames[:, :95, :127]  # Odd sides need padding in H.264.
    video = write_lossless_video(tmp_path / "clip.mov", np.rot90(frames, -1, (1, 2)), rotation=90)
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(trained.run), str(video), "--out", str(tmp_path / "out"), "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (
        result["images"] == 8 and get_boxes(result["detections"]) == get_boxes(ak.predict(run, frames)) != []
    )
    for record in result["detections"]:
        assert (record["frame"], record["time"]) == (record["image_id"] - 1, (record["image_id"] - 1) / 10)
    with av.open(str(tmp_path / "out" / "clip.mov.mp4")) as container:
        assert container.streams.video[0].average_rate == 10
        assert [(frame.height, frame.width) for frame in container.decode()] == [(96, 128)] * 8


def test_video_is_streamed_and_interrupt_leaves_playable_output(run, frames, tmp_path, monkeypatch):
    def interrupt_at_third_frame(records):
        if records[0]["frame"] == 2:
            raise KeyboardInterrupt

    def record_frames(path):
        for decoded_counts[0], frame in enumerate(read_frames(path), 1):
            yield frame

    video, decoded_counts = write_lossless_video(tmp_path / "clip.mov", frames.repeat(5, 0)), [0]
    monkeypatch.setattr("assignkit.inference.inputs.read_frames", record_frames)
    with pytest.raises(KeyboardInterrupt):
        predict_each(run, video, tmp_path / "out", each=interrupt_at_third_frame, min_score=0)
    assert decoded_counts == [2 * run.config.batch_size]
    with av.open(str(tmp_path / "out" / "clip.mov.mp4")) as container:
        assert len(list(container.decode())) == 3


def test_corrupt_video_is_reported_and_skipped(run, frames, tmp_path):
    (tmp_path / "bad.mp4").write_text("not a video")
    result = predict_each(run, [tmp_path / "bad.mp4", frames[0]], quiet=True)
    assert result.images == 1 and "bad.mp4: cannot read this video" in result.unreadable[0]


def test_video_without_av_names_extra(run, tmp_path, monkeypatch):
    (tmp_path / "a.mp4").touch()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ak.InputError, match=r"pip install '\.\[video\]'"):
        ak.predict(run, tmp_path / "a.mp4")
