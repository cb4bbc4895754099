"""How a model's own processor prepares a medium, as a record that travels in the bundle."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PositiveInt

from pteline.checkpoint.medium import NOUNS, Medium
from pteline.documents import read_json
from pteline.errors import InputError
from pteline.model.encoders.spec import EncoderSpec
from pteline.model.their_config import quiet_imports
from pteline.records import Record, Stored, UnlessNone

PREPROCESSING_FILE = "preprocessing.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
IDEFICS_BORDER = "<fake_token_around_image>"

_AROUND = {
    "idefics3": (f"{IDEFICS_BORDER}<global-img>", IDEFICS_BORDER),
    "llava": ("", ""),
    "voxtral": ("[BEGIN_AUDIO]", ""),
}
_PICTURE_PROCESSORS = ("CLIPImageProcessor", "Idefics3ImageProcessor", "LlavaImageProcessor", "SiglipImageProcessor")
_SOUND_PROCESSOR = "WhisperFeatureExtractor"
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")


class PictureSettings(Record):
    """The steps in their order. The encoder of an XNNPACK file applies the last three fields itself."""

    pad_to_square: bool = False  # with the mean colour
    longest_edge: PositiveInt | None = None
    shortest_edge: PositiveInt | None = None
    fit: Literal["stretch", "crop"]
    side: PositiveInt
    resample: int  # Pillow's number for the filter
    rescale_factor: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class SoundSettings(Record):
    """Whisper's log-mel features, of a sound that is padded with silence to whole chunks."""

    sampling_rate: PositiveInt
    n_fft: PositiveInt
    hop_length: PositiveInt
    feature_size: PositiveInt
    chunk_frames: PositiveInt

    @property
    def chunk_samples(self) -> int:
        return self.chunk_frames * self.hop_length


class Preprocessing(Stored):
    medium: Medium
    tokens: PositiveInt  # for each tile or chunk
    before: str  # the text on either side of a medium's embeddings
    after: str
    picture: Annotated[PictureSettings | None, UnlessNone] = None
    sound: Annotated[SoundSettings | None, UnlessNone] = None


def processor_settings(folders: list[Path], spec: EncoderSpec) -> tuple[dict[str, Any], Path]:
    """As transformers saved them: in a file of their own, or in a section of the processor's."""
    section = "image_processor" if spec.medium == "image" else "feature_extractor"
    for folder in folders:
        whole, own = (folder / name for name in PROCESSOR_FILES)
        if isinstance(settings := read_json(whole, required=False).get(section), dict):
            return settings, whole
        if own.exists():
            return read_json(own), own
    raise InputError(
        f"{folders[-1] / PROCESSOR_FILES[1]} is missing, so nothing says how to prepare a {NOUNS[spec.medium]}. "
        "Save the model's processor there with save_pretrained()."
    )


def their_processor(settings: dict[str, Any], origin: object = "the processor") -> Any:
    """Transformers' own, by Pillow and never by the checkpoint's code."""
    import transformers

    transformers.logging.set_verbosity_error()
    name = str(next(filter(None, map(settings.get, _TYPE_KEYS)), None))
    name = name.removesuffix("Fast").removesuffix("Pil").replace("CLIPFeatureExtractor", "CLIPImageProcessor")
    if name not in (known := (*_PICTURE_PROCESSORS, _SOUND_PROCESSOR)):
        raise InputError(f"{origin} is for the processor {name}. pteline follows these: {', '.join(known)}.")
    given = {key: value for key, value in settings.items() if key not in (*_TYPE_KEYS, "auto_map", "processor_class")}
    with quiet_imports():
        return getattr(transformers, name if name == _SOUND_PROCESSOR else f"{name}Pil")(**given)


def preprocessing_of(settings: dict[str, Any], path: Path, spec: EncoderSpec) -> Preprocessing:
    try:
        theirs = their_processor(settings, path)
        sound = _sound(theirs) if spec.medium == "audio" else None
        picture = _picture(theirs) if spec.medium == "image" else None
    except (ValueError, TypeError, AttributeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{path}: pteline cannot follow these settings ({reason}). Restore the file.") from None
    shape = (sound.feature_size, sound.chunk_frames) if sound else picture and (3, picture.side, picture.side)
    if shape != spec.input_shape:
        raise InputError(
            f"{path} gives inputs of shape {shape}, but the encoder takes {spec.input_shape}. "
            "Use the processor that was saved with this model."
        )
    before, after = _AROUND[spec.family]
    return Preprocessing(
        medium=spec.medium, tokens=spec.tokens, before=before, after=after, picture=picture, sound=sound
    )


def _sound(theirs: Any) -> SoundSettings:
    if theirs.dither or theirs.padding_value:
        raise ValueError("dither and padding_value must be 0")
    names = ("sampling_rate", "n_fft", "hop_length", "feature_size")
    return SoundSettings(chunk_frames=theirs.nb_max_frames, **{name: getattr(theirs, name) for name in names})


def _picture(theirs: Any) -> PictureSettings:
    size, crop = theirs.size, theirs.crop_size if theirs.do_center_crop else None
    steps: dict[str, Any]
    if tile := getattr(theirs, "max_image_size", None):
        longest = size.longest_edge if theirs.do_resize else None
        steps = {"fit": "stretch", "side": tile["longest_edge"], "longest_edge": longest}
    elif not theirs.do_resize:
        raise ValueError("do_resize is off")
    elif size.height and size.height == size.width and (not crop or crop.height == crop.width == size.height):
        steps = {"fit": "stretch", "side": size.height}
    elif size.shortest_edge and not size.longest_edge and crop and crop.height == crop.width <= size.shortest_edge:
        steps = {"fit": "crop", "side": crop.height, "shortest_edge": size.shortest_edge}
    else:
        raise ValueError("size and crop_size give no square")
    mean, std = (theirs.image_mean, theirs.image_std) if theirs.do_normalize else (0.0, 1.0)
    return PictureSettings(
        pad_to_square=bool(theirs.do_pad) and type(theirs).__name__.startswith("Llava"),
        resample=int(theirs.resample),
        rescale_factor=theirs.rescale_factor if theirs.do_rescale else 1.0,
        mean=(mean,) * 3 if isinstance(mean, float | int) else mean,
        std=(std,) * 3 if isinstance(std, float | int) else std,
        **steps,
    )
