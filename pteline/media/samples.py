"""The samples with media that a run calibrates or validates on: some of the user's, or the built-in ones."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pteline.checkpoint.chat import TEMPLATE_DATE, Conversation, mark_of
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.data.rows import MediaSample
from pteline.data.samples import Purpose
from pteline.data.sampling import spread
from pteline.errors import InputError
from pteline.files import Watch, file_digest, value_digest
from pteline.media.attachments import Attachment, attach
from pteline.media.drawing import drawn_picture
from pteline.media.pictures import open_picture
from pteline.media.prompts import Prompt, Prompter, check_fits, marked
from pteline.media.sounds import open_sound
from pteline.media.synthesis import synthesized_sound
from pteline.model.encoders.preprocessing import Preprocessing
from pteline.records import Record

# Each costs a pass through the float encoder, and then its tokens in every pass through the decoder.
_FEWEST, _MOST, _MOST_TOKENS = 4, {"calibration": 32, "validation": 16}, 4096
_BUILT_IN = {"calibration": 16, "validation": 8}
_SEEDS = {"calibration": 1, "validation": 2}
# Model-written.
_QUESTIONS = {
    ("image", "calibration"): (
        "Describe this image in detail.",
        "What does this show? Explain it to me.",
        "Write a long caption for the picture.",
        "List the colours and objects that you see.",
        "Tell me about this picture, and read any text in it.",
    ),
    ("image", "validation"): ("Can you describe this image?", "Give a full account of what is in the picture."),
    ("audio", "calibration"): ("Describe this recording.", "What can be heard here?", "Summarise the clip."),
    ("audio", "validation"): ("What kind of sound is this?", "Tell me what happens in this audio."),
}


class MediaSource(Record):
    purpose: Purpose
    samples: list[MediaSample]  # the built-in ones have no files until a job makes them
    files: dict[str, str]  # digests, by path
    digest: str  # of the conversations and the files' contents

    @property
    def is_built_in(self) -> bool:
        return not self.files

    @cached_property
    def watch(self) -> Watch:
        return Watch({Path(path): digest for path, digest in self.files.items()})


def media_source(given: list[MediaSample], preprocessing: Preprocessing, purpose: Purpose) -> MediaSource:
    """Each file that is taken is read here, so that a bad one stops the run before the long work."""
    most, medium = max(_FEWEST, min(_MOST[purpose], _MOST_TOKENS // preprocessing.tokens)), preprocessing.medium
    samples, files = spread(given, most), {}
    for sample in samples:
        try:
            for path in map(Path, sample.files):
                attach(path, preprocessing)
                open_sound(path, preprocessing.sound) if preprocessing.sound else open_picture(path)
                files[str(path)] = file_digest(path)
        except InputError as error:
            raise InputError(f"{sample.place}: {error}") from None
    questions = _QUESTIONS[medium, purpose]
    for number in range(0 if given else min(most, _BUILT_IN[purpose])):
        asked = [{"role": "user", "content": mark_of(medium) + questions[number % len(questions)]}]
        samples = [*samples, MediaSample(messages=asked, files=[], place=f"the built-in {purpose} sample {number + 1}")]
    digest = value_digest([[sample.messages, [files[path] for path in sample.files]] for sample in samples])
    return MediaSource(purpose=purpose, samples=samples, files=files, digest=digest)


def with_files(source: MediaSource, preprocessing: Preprocessing, folder: Path) -> list[MediaSample]:
    """Built-in media are written to `folder`."""
    if not source.is_built_in:
        return source.samples
    samples, seed = [], _SEEDS[source.purpose]
    for number, sample in enumerate(source.samples):
        if sound := preprocessing.sound:
            import soundfile

            made = synthesized_sound(number, seed, sound.sampling_rate, sound.chunk_samples)
            soundfile.write(path := folder / f"built-in-{number + 1}.wav", made, sound.sampling_rate)
        else:
            drawn_picture(number, seed).save(path := folder / f"built-in-{number + 1}.png")
        samples.append(sample.model_copy(update={"files": [str(path)]}))
    return samples


def question_and_answer(
    sample: MediaSample, tokenizer: Tokenizer, preprocessing: Preprocessing, context: int
) -> tuple[Prompt, list[int]]:
    """The answer is the sample's last turn, if that is the model's."""
    prompter, medium = Prompter(tokenizer, preprocessing, raw=False, now=TEMPLATE_DATE), preprocessing.medium
    try:
        attachments = [attach(Path(path), preprocessing) for path in sample.files]
        attachments = attachments or [Attachment(Path(), [preprocessing.before, preprocessing.after])]
        first = next((n for n, message in enumerate(sample.messages) if message["role"] == "user"), 0)
        texts = marked([message["content"] for message in sample.messages[first:]], len(attachments), medium)
        turns: Conversation = [m | {"content": t} for m, t in zip(sample.messages[first:], texts, strict=True)]
        has_answer, turns = turns[-1]["role"] == "assistant" and len(turns) > 1, sample.messages[:first] + turns
        prompt = prompter.opening(turns[:-1] if has_answer else turns, attachments)
        check_fits([prompt], context, medium)
    except InputError as error:
        raise InputError(f"{sample.place}: {error}") from None
    if not has_answer:
        return prompt, []
    whole, asked = prompter.opening(turns, attachments, ask_reply=False).tokens, len(prompt.tokens)
    return prompt, whole[asked:] if whole[:asked] == prompt.tokens else tokenizer.encode(turns[-1]["content"])


def renumbered(prompt: Prompt, first_row: int) -> Prompt:
    return replace(prompt, tokens=[token - first_row if token < 0 else token for token in prompt.tokens])
