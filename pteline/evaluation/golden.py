"""The prompts and answers that an app's own tests check."""

from collections.abc import Sequence

from pteline.checkpoint.chat import TEMPLATE_DATE
from pteline.data.sampling import spread
from pteline.evaluation.answers import Question
from pteline.evaluation.measurements import Answer
from pteline.store.app_folder import Golden, GoldenPrompt

_MOST_PROMPTS = 8


def golden_of(asked: Sequence[tuple[Question, Answer | None]]) -> Golden:
    prompts = [
        GoldenPrompt(
            **question.model_dump(),
            ids=question.tokens,
            expected=answer.text if answer else None,
            expected_ids=answer.tokens if answer else None,
            is_whole=bool(answer and answer.is_whole),
        )
        for question, answer in spread(list(asked), _MOST_PROMPTS)
    ]
    return Golden(date=f"{TEMPLATE_DATE:%Y-%m-%d}", prompts=prompts)
