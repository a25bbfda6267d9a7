"""Whether a trained head is any good, which draft size suits it, and what to do next."""

import math
import shlex
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain

from sgl_eagle3.checkpoint import Tree
from sgl_eagle3.errors import printable, sanitized
from sgl_eagle3.intervals import CONFIDENCE
from sgl_eagle3.launch.options import options_of, without_secrets
from sgl_eagle3.model.acceptance import (
    FEWEST_CHATS,
    Comparison,
    Rounds,
    accept_interval,
    accept_length,
    counted,
)
from sgl_eagle3.servers.flags import tree_flags
from sgl_eagle3.train.answering import Limit
from sgl_eagle3.train.settings import Settings

# Two rules of thumb, since only `bench` can tell what drafts cost on the serving hardware.
_BREAK_EVEN = 1.3  # accept length
_WORTHWHILE_SHARE = 0.05  # of the rounds, in which a step's draft is accepted
_TOPK = 4
_MORE = 10  # times the data, for the next attempt


@dataclass(frozen=True)
class Verdict:
    settings: Settings
    texts: Rounds  # the rounds of each held-out text
    chats: Sequence[Hashable]  # and the chat that it is a turn of
    at_the_start: Rounds | None  # those of the head that was fine-tuned
    limit: Limit

    def draft_size(self, verifies_trees: bool, earlier: Tree | None) -> Tree:
        """The largest worth drafting. `earlier` is that of the head that was fine-tuned."""
        rounds, steps = list(chain(*self.texts)), self.settings.steps
        shares = (sum(r.accepted > at for r in rounds) / len(rounds) for at in range(steps))
        depth = max(1, sum(share >= _WORTHWHILE_SHARE for share in shares))
        if earlier and depth == steps < earlier.steps:  # nothing measured speaks against it
            return earlier
        if verifies_trees and depth > 1:
            return Tree(depth, _TOPK, 2 * (depth + 1))
        return Tree.chain(depth)

    def lines(self, size: Tree, largest: Tree | None) -> list[str]:
        lines = [self._headline()]
        if self._comparison:
            lines.append(self._against_the_start(self._comparison))
        lines.append(f"its config recommends {' '.join(tree_flags(size))}")
        if largest:
            lines[-1] += f", and up to {largest} with the governor"
        if not self._pays:
            lines.append(
                "warning: expect no speed-up from this head; "
                f"drafts rarely pay below {_BREAK_EVEN} tokens a step"
            )
        return [*lines, f"next: {self._next()}"]

    @property
    def _pays(self) -> bool:
        return accept_length(self.texts) >= _BREAK_EVEN

    @property
    def _comparison(self) -> Comparison | None:
        start = self.at_the_start
        return Comparison.of(start, self.texts, self.chats) if start else None

    def _headline(self) -> str:
        count, steps = len(set(self.chats)), self.settings.steps
        figure = f"accept length {accept_length(self.texts):.3f} with chains of {steps}"
        if count == 1:
            return f"{figure}, on 1 held-out chat, which gives no interval"
        low, high = accept_interval(self.texts, self.chats)
        doubt = ", too few to trust the interval" * (count < FEWEST_CHATS)
        interval = f"{low:.2f} to {high:.2f} at {CONFIDENCE:.0%}"
        return f"{figure} ({interval}, on {counted(len(self.texts), count)}{doubt})"

    def _against_the_start(self, comparison: Comparison) -> str:
        low, high = comparison.interval
        if comparison.chats < FEWEST_CHATS:
            word = "too few chats to tell it from"
        elif comparison.is_a_clear_gain:
            word = "better than"
        elif comparison.is_a_clear_loss:
            word = "warning: worse than"
        else:
            word = "not clearly better or worse than"
        interval = f" ({low:+.1%} to {high:+.1%})" * (comparison.chats > 1)
        return (
            f"{word} the --from head, which reaches {comparison.old:.3f}: "
            f"{comparison.gain:+.1%}{interval}"
        )

    def _next(self) -> str:
        settings, comparison = self.settings, self._comparison
        if comparison and comparison.chats >= FEWEST_CHATS and comparison.is_a_clear_loss:
            keep = f"keep serving {sanitized(settings.start_from)}"
            rate = settings.learning_rate
            lower = f"--learning-rate {rate / 3:.1g}" if rate else "a lower --learning-rate"
            return f"{keep}, or run the same command with {lower}"
        if not self._pays:
            return f"run the same command with {self._more_data()}"
        words = ["sgl-eagle3", "bench", settings.target, str(settings.out), *settings.launch_flags]
        return printable(without_secrets(shlex.join(words), options_of(settings.launch_flags)))

    def _more_data(self) -> str:
        settings = self.settings
        if self.limit == "minutes" and settings.minutes:
            return f"--minutes {math.ceil(_MORE * settings.minutes)}"
        if self.limit == "answer-tokens":
            return f"--answer-tokens {_MORE * settings.answer_tokens}"
        return "more --prompts"
