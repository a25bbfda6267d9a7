"""The server as `learn` uses it: its files on this machine, and its target as the teacher."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch

from sgl_eagle3.checkpoint import Plan, local_folder
from sgl_eagle3.checkpoint.values import HeadIdentity, identify
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import refusal
from sgl_eagle3.samples import Sample, TokenIds, passes, states_of
from sgl_eagle3.servers.connection import MOST_TEXTS, AdminClient, Overloaded
from sgl_eagle3.train.design import plan_fine_tuning
from sgl_eagle3.train.storage import read_shard, write_shard

_Text = TypeVar("_Text")
_Reply = TypeVar("_Reply")

_SAME_MACHINE = "run `learn` on the server's machine, as its user and with its paths"
_USUAL_STEPS = 3
_TOKENS_AT_ONCE = 1024  # users' steps wait for a prefill of this size
_SHARE_OF_A_BUSY_SERVER = 0.25
_SHARD_BYTES = 128 << 20
_RETRY_SECONDS, _RETRIES = 1, 60


@dataclass(frozen=True)
class Deployment:
    target: Path
    target_updates: int
    head: HeadIdentity
    head_folder: Path
    plan: Plan
    steps: int
    longest_text: int
    recording: Path
    recorded_target: str

    @classmethod
    def of(cls, report: dict[str, Any]) -> "Deployment":
        _require_learnable(report)
        head, recording = HeadIdentity(**report["head"]), report["recording"]
        folder, where = Path(str(head.path)), report["target"]
        if not folder.is_dir() or identify(folder).id != head.id:
            raise UserError(
                f"{sanitized(folder)} does not hold the head that is being served, "
                f"{sanitized(head.id)}",
                f"{_SAME_MACHINE}; if the files have changed, swap them in first",
            )
        target = local_folder(where["path"], where["revision"], where["download_dir"])
        tree = report["plan"]["tree"]
        # A swap cannot change the window, so the new head learns and is judged with the served one.
        window = report["plan"].get("draft_window")
        return cls(
            target=target,
            target_updates=where["updates"],
            head=head,
            head_folder=folder,
            plan=replace(plan_fine_tuning(target, folder), draft_window=window),
            steps=min(_USUAL_STEPS, tree and tree["steps"] or _USUAL_STEPS),
            longest_text=where["longest_prompt"],
            recording=Path(recording["folder"]),
            recorded_target=recording["target"],
        )


def _require_learnable(report: dict[str, Any]) -> None:
    plan = report["plan"]
    if not plan or plan["quantization"] or plan["mla"] or "previous_head" not in report:
        raise UserError(
            "this server has no head that can be fine-tuned and replaced in place",
            "serve an unquantized Llama head that passes `sgl-eagle3 check`",
        )
    if not report.get("recording"):
        raise UserError("this server records no traffic", "launch it with --eagle3-record DIR")
    if not report["target"]["is_on_disk"]:
        raise refusal(
            "the target's weights were updated, and its files no longer hold the served lm_head",
            "save the target, and load it with /update_weights_from_disk",
        )
    if not report["head"]["id"]:
        raise UserError(
            "no folder is known to hold the served head, which may have been sent as tensors",
            "save it, and serve it with `sgl-eagle3 swap URL HEAD`",
        )


class ServedTeacher:
    """One call is in flight at a time, and users come first."""

    def __init__(self, server: AdminClient, folder: Path) -> None:
        self._server, self._shard = server, folder / "states.safetensors"
        self._at_once = MOST_TEXTS

    def answer(self, prompts: list[TokenIds], max_new_tokens: int) -> list[Sample]:
        def ask(some: list[TokenIds]) -> list[TokenIds]:
            reply = self._server.act("answer", input_ids=some, max_new_tokens=max_new_tokens)
            return list(reply["output_ids"])

        return [
            Sample(torch.tensor(prompt + answer), None, len(prompt))
            for prompt, answer in zip(prompts, self._in_calls(ask, prompts), strict=True)
        ]

    def read(self, texts: Sequence[Sample], until: float, most_bytes: float) -> list[Sample]:
        """The first of `texts` with their states: as many as the time and the disk allow."""
        stored: list[Sample] = []
        waiting: list[Sample] = []
        for some in passes(texts, _TOKENS_AT_ONCE):
            waiting += self._in_calls(self._with_states, some)
            most_bytes -= size_of(waiting[-len(some) :])
            if size_of(waiting) > _SHARD_BYTES:
                stored, waiting = stored + self._on_disk(waiting), []
            if time.monotonic() > until or most_bytes <= 0:
                break
        return stored + waiting

    def _in_calls(
        self, call: Callable[[list[_Text]], list[_Reply]], texts: list[_Text]
    ) -> list[_Reply]:
        """Each text takes a place in the server's queue, so a full one gets smaller calls."""
        replies: list[_Reply] = []
        refusals = 0
        while some := texts[len(replies) :][: self._at_once]:
            try:
                replies, refusals = replies + call(some), 0
            except Overloaded:
                if (refusals := refusals + 1) > _RETRIES:
                    raise
                self._at_once = max(1, len(some) // 2)
                time.sleep(_RETRY_SECONDS)
        return replies

    def _with_states(self, texts: list[Sample]) -> list[Sample]:
        started = time.monotonic()
        stored, is_busy = self._server.hidden_states([text.tokens[:-1].tolist() for text in texts])
        if is_busy:
            time.sleep((time.monotonic() - started) * (1 / _SHARE_OF_A_BUSY_SERVER - 1))
        states = safetensors.torch.load(stored)
        return [replace(text, states=states[str(index)]) for index, text in enumerate(texts)]

    def _on_disk(self, samples: list[Sample]) -> list[Sample]:
        """Mapped and then unlinked, so that users' text does not outlive this process."""
        try:
            write_shard(self._shard, samples, keep_states=True)
            return read_shard(self._shard)
        finally:
            self._shard.unlink(missing_ok=True)


def size_of(samples: Sequence[Sample]) -> int:
    return sum(states_of(sample).nbytes for sample in samples)
