"""Makes prompts long, by putting a passage of natural text in an earlier turn of each chat."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.target import read_target
from sgl_eagle3.errors import UserError
from sgl_eagle3.launch.flags import parse_launch_flags
from sgl_eagle3.prompts import Conversation, Message
from sgl_eagle3.prompts.formats import read_text
from sgl_eagle3.servers.client import Client

_ACKNOWLEDGEMENT = Message(role="assistant", content="I have read it. What can I do for you?")
_PHRASE_WORDS = 8
_CHARACTERS_READ_PER_TOKEN = 32  # enough for several passages, without tokenizing a whole corpus
_SHORTEN = "lower --context-tokens or --max-new-tokens"


def read_context(path: Path) -> str:
    if not os.access(path, os.R_OK) or path.is_dir():
        raise UserError(f"cannot read the context from {path}", "give the path of a text file")
    return read_text(path)


def builtin_text() -> str:
    """The prose of the language reference that comes with Python, with no phrase in it twice."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UserError(
            "this Python lacks pydoc_data, the source of the built-in context",
            "give a text of your own with --context-file",
        ) from None
    paragraphs = (each.split() for topic in topics.values() for each in topic.split("\n\n"))
    return "\n\n".join(map(" ".join, _without_repeats(filter(_is_prose, paragraphs))))


def _is_prose(words: list[str]) -> bool:
    return len(words) > _PHRASE_WORDS and words[0].istitle() and words[-1].endswith(".")


def _without_repeats(paragraphs: Iterator[list[str]]) -> Iterator[list[str]]:
    seen: set[tuple[str, ...]] = set()
    for words in paragraphs:
        phrases = list(zip(*(words[start:] for start in range(_PHRASE_WORDS)), strict=False))
        if len(set(phrases) - seen) == len(phrases):
            seen.update(phrases)
            yield words


def with_context(
    server: Client, conversations: Sequence[Conversation], text: str, tokens: int
) -> list[Conversation]:
    """Each passage starts elsewhere in the text, so none is found in the prefix cache."""
    if any(conversation[-1].keys() & {"templated", "tokens"} for conversation in conversations):
        raise UserError(
            "a context cannot be put before a prompt that is templated already",
            "give the prompts as messages, or leave out --context-tokens",
        )
    needed = tokens + len(conversations) - 1
    ids = server.tokenize_text(text[: _CHARACTERS_READ_PER_TOKEN * needed])
    if len(ids) < needed:
        raise UserError(
            f"the text for the context has {len(ids)} tokens, and {needed} are needed; "
            "repeating it would flatter every drafter",
            "give a longer text with --context-file, or lower --context-tokens",
        )
    stride = (len(ids) - tokens) // max(1, len(conversations) - 1)
    starts = (stride * number for number in range(len(conversations)))
    passages = server.detokenize([ids[start : start + tokens] for start in starts])
    chats = []
    for passage, (*earlier, question) in zip(passages, conversations, strict=True):
        first = question.copy()  # the first message carries the tools and the settings
        first["content"] = passage
        first.pop("parts", None)
        chats.append([*earlier, first, _ACKNOWLEDGEMENT, question])
    return chats


def check_context_length(target: Path, launch_flags: Sequence[str], tokens: int) -> None:
    """What the config alone can tell, before minutes go into launches."""
    launch = parse_launch_flags(launch_flags)
    limit = launch.context_length
    if limit is None and launch.json_model_override_args == "{}":
        with contextlib.suppress(UserError):  # for a target that we cannot read, its server says
            limit = read_target(Folder(target)).context_length
    if limit and tokens >= limit:
        raise UserError(
            f"the context and the answer take {tokens} tokens, "
            f"which leaves no room for a prompt in the model's context length of {limit}",
            _SHORTEN,
        )


def check_room(server: Client, tokens: int) -> None:
    """SGLang would cut an answer short, without a word, where its KV cache is too small."""
    limit = server.info().get("max_req_input_len")
    if limit and tokens > limit:
        raise UserError(
            f"the longest prompt takes {tokens} tokens with its context and its answer, "
            f"and the {server.name} server has room for {limit}",
            f"{_SHORTEN}, or launch with a larger --context-length or --max-total-tokens",
        )
