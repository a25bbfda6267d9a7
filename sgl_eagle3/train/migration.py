"""Takes over the runs and checkpoints that earlier releases stored under other names."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.prompts import Conversation
from sgl_eagle3.train.settings import Settings
from sgl_eagle3.train.storage import write_run
from sgl_eagle3.train.workspace import digest

_FIRST_PROMPT_LIMIT = 512
# The first checkpoints were named by the repr of their Plan, which had these fields.
_PLAN_FIELDS = """
    hidden_size intermediate_size heads kv_heads head_dim layers vocab_size draft_vocab_size
    target_hidden_size target_layers taps taps_from rms_norm_eps rope_theta rope_scaling
    sliding_window max_positions switches fc_bias qkv_bias o_bias mlp_bias embedding lm_head
    token_map unused_tensors dtype quantization quantization_config algorithm dialect recommended
    tree attention_backend prefill_attention_backend decode_attention_backend
    draft_attention_backend memory
"""


def adopt_run(
    work: Path, asked: Settings, target: str, taps: tuple[int, ...], chats: list[Conversation]
) -> None:
    """Makes `work` of the folder that the same command wrote before there was a run.json."""
    limit = asked.max_prompt_tokens
    first = replace(
        asked,
        max_prompt_tokens=limit if asked.is_prompt_limit_given else min(limit, _FIRST_PROMPT_LIMIT),
        skips_repeats=False,
        fewest_held_out=1,
        share_within_window=1,
    )
    for began, flags in ((asked, [asked.numeric_flags]), (first, [])):
        limits = (began.max_prompt_tokens, began.max_new_tokens, began.batch_tokens)
        folder = work.with_name(digest(target, taps, limits, chats, *flags))
        if any(folder.glob("features-*")):
            is_split = any(folder.glob("fit-*")) or any(folder.glob("held-out-*"))
            write_run(folder, replace(began, holds_out_chats=not is_split))
            folder.rename(work)
            return


def adopt_checkpoint(path: Path, plan: Plan, run: tuple[Any, ...]) -> None:
    """`run` is what names a checkpoint beside its Plan: a Recipe, which had two more fields."""
    recipe, *rest = run
    longer = repr(recipe).replace("copying_start=", "muon=True, silent_start=True, copying_start=")
    fields = ", ".join(f"{name}={getattr(plan, name)!r}" for name in _PLAN_FIELDS.split())
    for head in (_Verbatim(f"Plan({fields})"), plan.draft_vocab_size):
        earlier = path.with_name(f"fit-{digest(head, _Verbatim(longer), *rest)}.pt")
        if earlier.exists():
            earlier.rename(path)


class _Verbatim(str):
    __repr__ = str.__str__
