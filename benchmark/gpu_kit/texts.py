"""The prompts: those of the user's files, or some that come with Python and this package."""

import calendar
import difflib
import heapq
import inspect
import ipaddress
import statistics
import string
import textwrap
from dataclasses import dataclass

from sgl_eagle3.bench.context import builtin_text
from sgl_eagle3.prompts import Conversation, builtin_prompts, read_prompts
from sgl_eagle3.servers.client import Client, TokenIds

LONGEST_PROMPT = 256  # tokens, so that hundreds of requests fit in a small pool
_MOST_PROMPTS = 128
_QUOTING = "Complete this function. Answer with the whole function, docstring included.\n\n{}"
_MODULES = (calendar, difflib, heapq, ipaddress, statistics, string, textwrap)


@dataclass(frozen=True)
class Texts:
    chat_file: str | None
    code_file: str | None

    def chat(self, server: Client) -> list[TokenIds]:
        rows = read_prompts(self.chat_file) if self.chat_file else builtin_prompts()
        return _short(server, rows)

    def quoting(self, server: Client) -> list[TokenIds]:
        if self.code_file:
            code = [row[-1]["content"] for row in read_prompts(self.code_file)]
        else:
            members = (m for each in _MODULES for m in inspect.getmembers(each, inspect.isfunction))
            code = [text for _, each in members if 300 < len(text := inspect.getsource(each)) < 800]
        return _short(server, [_asking(_QUOTING.format(each)) for each in code])

    def long(self, server: Client, tokens: int) -> TokenIds:
        [passage] = server.detokenize([server.tokenize_text(builtin_text()[: 8 * tokens])[:tokens]])
        return server.tokenize(_asking(f"{passage}\n\nSummarize this text."))

    def many(self, count: int, characters: int) -> list[Conversation]:
        """Different prompts, which `learn` and `train` need by the hundred."""
        rows = read_prompts(self.chat_file) if self.chat_file else []
        passages = dict.fromkeys(each[:characters] for each in builtin_text().split("\n\n"))
        return [*rows, *(_asking(f"Explain: {each}") for each in passages)][:count]


def _asking(text: str) -> Conversation:
    return [{"role": "user", "content": text}]


def _short(server: Client, rows: list[Conversation]) -> list[TokenIds]:
    prompts = [server.tokenize(row) for row in rows[:: 1 + len(rows) // _MOST_PROMPTS]]
    fitting = [prompt for prompt in prompts if len(prompt) <= LONGEST_PROMPT]
    return fitting or [prompt[-LONGEST_PROMPT:] for prompt in prompts]
