"""Answers to general prompts, which show what a head forgets as it fits narrow traffic."""

from sgl_eagle3.errors import UserError
from sgl_eagle3.learn.served import Served
from sgl_eagle3.learn.teacher import ServedTeacher
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.samples import Sample
from sgl_eagle3.teacher.chat import Chat, TemplateRefusal

_ANSWER_TOKENS = 96
_AT_ONCE = 8  # of the server's running requests


def general_texts(served: Served, teacher: ServedTeacher) -> list[Sample]:
    """Empty for a target without a chat template."""
    try:
        prompts = list(map(Chat(served.target).prompt, builtin_prompts()))
    except (UserError, TemplateRefusal):
        return []
    prompts = [each for each in prompts if len(each) + _ANSWER_TOKENS <= served.longest_text]
    groups = (prompts[at : at + _AT_ONCE] for at in range(0, len(prompts), _AT_ONCE))
    texts = [text for group in groups for text in teacher.answer(group, _ANSWER_TOKENS)]
    return [text for text in texts if len(text.answer) > 1]
