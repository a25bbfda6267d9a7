"""Shows an answer as it arrives, with the accepted draft tokens marked."""

import os

from rich.console import Console
from rich.text import Text

from sgl_eagle3.errors import printable
from sgl_eagle3.servers.client import Client

_DRAFTED_STYLE = "bold green"
_BRACKETS = "«{}»"


def show_answer(server: Client, question: str, max_new_tokens: int, console: Console) -> None:
    def write(text: str | Text) -> None:
        console.print(_inert(text) if isinstance(text, str) else text, end="", soft_wrap=True)

    def drafted(text: str) -> Text:
        # A pipe or a log has no colour, and must still show what was drafted.
        if text and (console.color_system is None or console.no_color):
            text = _BRACKETS.format(text)
        return _inert(text, _DRAFTED_STYLE)

    write(Text.assemble("\n", drafted("Marked text"), " was drafted and accepted.\n"))
    write(f"\n> {question}\n\n")
    prompt = server.tokenize([{"role": "user", "content": question}])
    shown, updates = "", 0
    for answer in server.stream(prompt, max_new_tokens):
        # Each step adds the drafts that the target accepted, then one token of the target's own.
        with_drafts, whole = server.detokenize([answer.token_ids[:-1], answer.token_ids])
        whole = whole.rstrip("\ufffd")  # a character that the next token completes
        drafts = os.path.commonprefix([with_drafts, whole])[len(shown) :]
        write(drafted(drafts))
        write(whole[len(shown) + len(drafts) :])
        shown, updates = whole, updates + 1
    if updates:
        steps = answer.verify_steps + 1  # prefill gives the first token
        write(f"\n\n{len(answer.token_ids)} tokens in {steps} passes of the target.\n")
        if updates < steps:
            write(
                f"Up to {steps - updates} marked tokens are the target's: steps arrived merged.\n"
            )


def _inert(text: str, style: str = "") -> Text:
    return Text(printable(text.expandtabs(4)), style)
