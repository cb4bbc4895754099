"""calibrate: what transformers makes of the samples with media, and the float model's answers to them."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from pteline.evaluation.answers import answer_tokens
from pteline.evaluation.reference import REFERENCE_FILE
from pteline.media.attachments import Attachment, encoder_inputs
from pteline.media.pictures import open_picture
from pteline.media.prompts import Prompt
from pteline.media.samples import MediaSource, question_and_answer, renumbered, with_files
from pteline.media.sounds import open_sound
from pteline.model.encoders.preprocessing import Preprocessing
from pteline.model.encoders.reference import reference_rows
from pteline.model.graphs import parameter_count
from pteline.model.reader import Checkpoint
from pteline.model.reference import reference_of
from pteline.process.progress import report_progress
from pteline.quant.media_tensors import FIRST_SOUND, INPUTS, MEDIA_FILE, ROWS
from pteline.quant.windows import MEDIA_WINDOWS_FILE, MediaWindow, MediaWindows

_FEWEST_ANSWER_TOKENS, _MOST_ANSWER_TOKENS = 24, 256


def gather_media(out: Path, checkpoint: Checkpoint, media: MediaSource) -> None:
    preprocessing, tokenizer, context = (
        checkpoint.preprocessing,
        checkpoint.tokenizer(),
        checkpoint.spec.longest_context,
    )
    samples, prompts, answers = with_files(media, preprocessing, out), list[Prompt](), []
    for sample in samples:
        prompt, answer = question_and_answer(sample, tokenizer, preprocessing, context)
        prompts.append(renumbered(prompt, sum(token < 0 for earlier in prompts for token in earlier.tokens)))
        answers.append(answer[:_MOST_ANSWER_TOKENS])
    attachments = [attachment for prompt in prompts for attachment in prompt.attachments]
    reference = reference_of(checkpoint, rows := reference_rows(checkpoint, _opened(attachments, preprocessing)))
    tensors = {ROWS: rows, INPUTS: torch.cat([encoder_inputs(each, preprocessing) for each in attachments])}
    if preprocessing.sound:
        tensors[FIRST_SOUND] = torch.from_numpy(open_sound(attachments[0].path, preprocessing.sound))
    save_file(tensors, out / MEDIA_FILE)

    count = max(_FEWEST_ANSWER_TOKENS, answer_tokens(parameter_count(checkpoint.spec)))
    greedy, windows = reference.answers([prompt.tokens for prompt in prompts], [count] * len(prompts)), []
    for sample, prompt, given, own in zip(samples, prompts, answers, greedy, strict=True):
        question = next((m["content"] for m in reversed(sample.messages) if m["role"] == "user"), "")
        answer = given or own + tokenizer.settings.stop_ids[: len(own) < count]
        windows.append(
            MediaWindow(
                label=f"{question} ({', '.join(Path(file).name for file in sample.files)})",
                prompt=prompt.tokens,
                answer=answer[: context - len(prompt.tokens)],
                float_answer=own,
            )
        )
    MediaWindows(windows=windows, most_tokens=count, is_built_in=media.is_built_in).write(out / MEDIA_WINDOWS_FILE)
    if media.purpose == "validation":
        states = reference.states([window.prompt + window.answer for window in windows])
        save_file({str(index): state for index, state in enumerate(states)}, out / REFERENCE_FILE)


def _opened(attachments: list[Attachment], preprocessing: Preprocessing) -> Iterator[object]:
    for number, each in enumerate(attachments):
        report_progress(3 * number, 4 * len(attachments))
        yield open_sound(each.path, preprocessing.sound) if preprocessing.sound else open_picture(each.path)
