"""Pictures and sounds as people save them, against the models' own processors; and samples that name them."""

import json

import numpy
import pytest
import soundfile
import torch
from PIL import ExifTags, Image

from project import Project
from pteline.data.samples import read_data
from pteline.errors import InputError
from pteline.media import pictures
from pteline.media.attachments import attach, encoder_inputs, normalized
from pteline.media.samples import media_source, with_files
from pteline.model.encoders.preprocessing import preprocessing_of
from pteline.model.reader import read_checkpoint
from tiny import edit_json, write_config
from tiny_media import (
    RATE,
    noisy_picture,
    noisy_sound,
    save_media,
    save_tiny_with_encoder,
    their_features,
    their_processor,
)

CPU = {"backend": "xnnpack"}


@pytest.fixture(scope="module")
def checkpoint_of(made_once):
    return lambda kind: read_checkpoint(made_once(f"saved-{kind}", lambda to: save_tiny_with_encoder(to, kind)))


def prepared(path, preprocessing, split=False):
    return normalized(encoder_inputs(attach(path, preprocessing, split), preprocessing), preprocessing)


def upright_on_its_side(picture, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    return picture


def half_transparent(picture, path):
    picture.putalpha(noisy_picture(*picture.size, 1).convert("L"))
    picture.save(path)
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def sixteen_bit(picture, path):
    Image.fromarray(numpy.asarray(picture.convert("L")).astype(numpy.uint16) * 257).save(path)
    return picture.convert("L")


def saved(change):
    return lambda picture, path: (changed := change(picture)).save(path) or changed


# Each saves a picture, and returns what a person sees in that file.
VARIANTS = {
    "plain": saved(lambda picture: picture),
    "grey": saved(lambda picture: picture.convert("L")),
    "palette": saved(lambda picture: picture.convert("P")),
    "one pixel": saved(lambda picture: picture.resize((1, 1))),
    "tall": saved(lambda picture: picture.resize((9, 400))),
    "very large": saved(lambda picture: picture.resize((6001, 4003), Image.Resampling.NEAREST)),
    "rotated": upright_on_its_side,
    "rgba": half_transparent,
    "16 bits": sixteen_bit,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_picture_gives_the_processors_result(variant, checkpoint_of, tmp_path):
    seen = VARIANTS[variant](noisy_picture(75, 41), path := tmp_path / "a picture.png")
    for kind, split in (("idefics3", False), ("idefics3", True), ("llava", False), ("llava-siglip", False)):
        options = {"do_image_splitting": split} if kind == "idefics3" else {}
        expected = their_processor(kind)[0].image_processor(seen, return_tensors="pt", **options).pixel_values
        actual = prepared(path, checkpoint_of(kind).preprocessing, split)
        torch.testing.assert_close(actual, expected.reshape(-1, *expected.shape[-3:]), atol=1e-5, rtol=0)


def test_a_crop_is_said_and_padding_follows_the_processor(checkpoint_of, tmp_path):
    from transformers import LlavaImageProcessorPil

    (picture := noisy_picture(75, 41)).save(path := tmp_path / "wide.png")
    assert "only the central square" in attach(path, checkpoint_of("llava").preprocessing).note
    theirs = LlavaImageProcessorPil(size={"shortest_edge": 32}, crop_size=32, do_pad=True)
    padding = preprocessing_of(json.loads(theirs.to_json_string()), path, checkpoint_of("llava").spec.encoder)
    assert attach(path, padding).note is None
    torch.testing.assert_close(prepared(path, padding), theirs(picture, return_tensors="pt").pixel_values)


def test_what_is_no_single_readable_picture_is_refused(checkpoint_of, tmp_path, monkeypatch):
    def refusal(name):
        with pytest.raises(InputError, match=name) as raised:
            prepared(tmp_path / name, checkpoint_of("llava").preprocessing)
        return str(raised.value)

    noisy_picture(90, 90).save(whole := tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:2000])
    (tmp_path / "text.png").write_text("a picture")
    noisy_picture(9, 9).save(tmp_path / "film.gif", save_all=True, append_images=[noisy_picture(9, 9, 1)])
    assert "cut short" in refusal("cut.jpg") and "no picture" in refusal("text.png")
    assert "2 frames" in refusal("film.gif")
    monkeypatch.setattr(pictures, "MOST_PIXELS", 8000)
    assert "90 by 90 pixels" in refusal("whole.jpg")


def test_a_long_sound_is_heard_whole_and_48_khz_stereo_as_its_mono_form(checkpoint_of, tmp_path):
    preprocessing, extractor = checkpoint_of("voxtral").preprocessing, their_processor("voxtral")[0]
    soundfile.write(tmp_path / "long.wav", long := noisy_sound(3.2), RATE, "FLOAT")
    expected = their_features(extractor, long)
    assert len(expected) == 4
    torch.testing.assert_close(prepared(tmp_path / "long.wav", preprocessing), expected, atol=1e-3, rtol=0)

    def chord(rate, *hertz):
        times = numpy.arange(rate) / rate
        return numpy.sin(numpy.pi * times) ** 2 * sum(0.2 * numpy.sin(2 * numpy.pi * each * times) for each in hertz)

    # 13 kHz would fold back to 3 kHz if it were not filtered out.
    soundfile.write(
        tmp_path / "stereo.flac", numpy.stack([chord(48_000, 440, 13_000), chord(48_000, 5_000)], 1), 48_000, "PCM_24"
    )
    expected = their_features(extractor, chord(RATE, 440, 5_000) / 2)
    torch.testing.assert_close(prepared(tmp_path / "stereo.flac", preprocessing), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(("samples", "message"), [([], "holds no sound"), ([numpy.nan], "NaN"), (None, "is no sound")])
def test_what_is_no_sound_is_refused(samples, message, checkpoint_of, tmp_path):
    path = tmp_path / "a.wav"
    path.write_text("a sound") if samples is None else soundfile.write(path, numpy.array(samples), RATE, "FLOAT")
    with pytest.raises(InputError, match=message):
        prepared(path, checkpoint_of("voxtral").preprocessing)


def test_rows_name_their_files_in_any_usual_form(tmp_path):
    parts = [{"type": "text", "text": "See "}, {"type": "image", "path": "c.png"}]
    rows = [
        {"messages": [{"role": "user", "content": "<image>What?"}], "files": ["a.png"]},
        {"question": "Why?", "answer": "So.", "image": "b.png"},
        {"messages": [{"role": "user", "content": parts}]},
        {"text": "No picture."},
    ]
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = read_data([str(path)], "calibration", medium="image")
    assert data.text.samples == ["No picture."]
    assert [(sample.messages[0]["content"], sample.files) for sample in data.media] == [
        (content, [str(tmp_path / name)])
        for content, name in (("<image>What?", "a.png"), ("Why?", "b.png"), ("See <image>", "c.png"))
    ]


@pytest.mark.parametrize("kind", ["llava", "voxtral"])
def test_built_in_media_repeat_and_those_for_validation_are_held_out(kind, checkpoint_of, tmp_path):
    def contents(purpose):
        preprocessing = checkpoint_of(kind).preprocessing
        samples = with_files(media_source([], preprocessing, purpose), preprocessing, tmp_path)
        return {(tmp_path / sample.files[0]).read_bytes() for sample in samples}

    assert contents("validation") == contents("validation")
    assert len(contents("calibration") | contents("validation")) == 16 + 8


@pytest.mark.parametrize(
    ("kind", "target", "row", "message"),
    [
        ("idefics3", CPU, {"prompt": "Hi", "files": ["gone.png"]}, "data.jsonl.*line 1.*gone.png"),
        ("idefics3", CPU, {"prompt": "Hi", "files": ["https://example.org/a.png"]}, "must be the path of a file"),
        ("voxtral", CPU | {"max_seq_len": 48}, {"prompt": "Hi", "files": ["1.wav"]}, r"max_seq_len.*50 for 1 sound"),
        ("llava", {"backend": "qnn", "soc": "SM8650"}, None, "Use xnnpack"),
        ("llava", CPU | {"encoder_quantization": "16a8w"}, None, "encoder_quantization"),
        ("llava", CPU | {"device": "host"}, None, "only the stock runners for text"),
    ],
)
def test_a_config_is_refused_before_the_long_work(kind, target, row, message, checkpoint_of, tmp_path):
    (tmp_path / "checkpoint").symlink_to(checkpoint_of(kind).folder)
    write_config(tmp_path, cpu=target)
    save_media(tmp_path, kind)
    (tmp_path / "data.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=message):
        Project(tmp_path).request(*["validation.data=data.jsonl"] * bool(row))


def test_a_processor_for_another_size_is_refused(tmp_path):
    save_tiny_with_encoder(tmp_path, "voxtral")
    edit_json(tmp_path / "preprocessor_config.json", feature_size=80)
    with pytest.raises(InputError, match=r"\(80, 100\), but the encoder takes \(16, 100\)"):
        read_checkpoint(tmp_path)
