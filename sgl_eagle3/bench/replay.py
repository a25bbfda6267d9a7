"""From chats to the requests that their users sent: one for each turn, with its settings."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from sgl_eagle3.bench.turns import Request
from sgl_eagle3.prompts import Conversation, as_request
from sgl_eagle3.prompts.logged import CHAT
from sgl_eagle3.prompts.messages import Json, first_question
from sgl_eagle3.servers.client import Client, Rejected, Replayed

_LIMITS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens")


def requests_of(
    server: Client,
    histories: Iterable[Conversation],
    usual: Request,
    given: Json,
    rejections: list[Rejected],
) -> Iterator[Request]:
    """`given` has the user's flags, which win over a log. `usual` has what neither says."""
    places: dict[int, tuple[int, int]] = {}  # of the requests so far, by the hash of each prompt
    for number, history in enumerate(histories):
        try:
            prompt = server.tokenize(history)
        except Rejected as rejection:
            rejections.append(rejection)
            continue
        # Messages tell more than tokens, since a template may rewrite a turn once it is history.
        is_text = first_question(history).keys() & {"tokens", "templated"}
        *starts, whole = _hashes_of_prefixes(prompt if is_text else _spoken(history))
        chat, turn = next((places[at] for at in reversed(starts) if at in places), (number, 0))
        places[whole] = chat, turn + 1
        yield _as_logged(replace(usual, prompt=prompt, chat=chat, turn=turn), history, given)


def each_turn(conversations: Sequence[Conversation]) -> Iterator[Conversation]:
    """In a log, each row holds the earlier turns of its chat again. Those are sent once."""
    sent: set[int] = set()
    for chat in conversations:
        question, hashes = first_question(chat), _hashes_of_prefixes(_spoken(chat))
        later = range(chat.index(question) + 1, len(chat))
        ends = [at for at in later if chat[at]["role"] == "assistant" != chat[at - 1]["role"]]
        if "logged" in question and question["logged"].fields.get("continue_final_message"):
            ends = [*(at for at in ends if at < len(chat) - 1), len(chat)]
        elif chat[-1]["role"] != "assistant":
            ends.append(len(chat))
        yield from (chat[:at] for at in ends if at == ends[-1] or hashes[at] not in sent)
        sent.update(hashes[at] for at in ends)


def _spoken(chat: Conversation) -> list[str]:
    return [repr((each["role"], each["content"], each.get("tool_calls"))) for each in chat]


def _hashes_of_prefixes(items: Sequence[Hashable]) -> list[int]:
    return list(accumulate(items, lambda before, item: hash((before, item)), initial=0))


def _as_logged(request: Request, history: Conversation, given: Json) -> Request:
    question = first_question(history)
    route, fields = question.get("logged", (None, {}))
    fields = fields | given
    recorded = len(question["tokens"].answer) if "tokens" in question else 0
    logged = [fields.pop(name, None) for name in _LIMITS]
    limits = (given.get("max_new_tokens"), *logged, recorded, request.max_new_tokens)
    request = replace(request, max_new_tokens=next(filter(None, limits)))
    if route is None:
        return request
    body = fields | as_request(history) if route == CHAT else fields
    # Without a temperature, a server samples.
    temperature = 0 if fields.get("top_k") == 1 else fields.get("temperature", 1)
    return replace(request, sampling=Replayed(temperature, route=route, body=body))
