"""The shape of a new head: one layer like the target's own."""

from pathlib import Path

from sgl_eagle3.check.taps import default_taps
from sgl_eagle3.checkpoint import Plan, Tree
from sgl_eagle3.checkpoint.faults import NotUnderstood
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.rope import read_rope
from sgl_eagle3.checkpoint.source import CONFIG, read_json
from sgl_eagle3.checkpoint.target import read_target
from sgl_eagle3.errors import UserError

_MIN_LAYERS = 7  # below this the default taps fall together
_RECOMMENDED = Tree(steps=3, topk=4, draft_tokens=8)


def plan_head(folder: Path, draft_vocab_size: int) -> Plan:
    source = open_source(str(folder), None, None)
    try:
        target, config = read_target(source), read_json(source, CONFIG)
    except NotUnderstood as error:
        raise UserError(error.message, "train for a Llama, Qwen or GPT-OSS target") from error
    if target.layers < _MIN_LAYERS or target.vision:
        raise UserError(
            f"the target has {target.layers} layers{' and reads images' * target.vision}",
            f"train for a text model with at least {_MIN_LAYERS} layers",
        )
    heads = config.count("num_attention_heads") or 1
    return Plan(
        hidden_size=target.hidden_size,
        intermediate_size=config.count("intermediate_size") or 4 * target.hidden_size,
        heads=heads,
        kv_heads=config.count("num_key_value_heads") or heads,
        head_dim=config.count("head_dim") or target.hidden_size // heads,
        vocab_size=target.vocab_size,
        draft_vocab_size=min(draft_vocab_size, target.vocab_size),
        token_map="d2t" if draft_vocab_size < target.vocab_size else "none",
        target_hidden_size=target.hidden_size,
        target_layers=target.layers,
        taps=default_taps(target.layers),
        rms_norm_eps=1e-5,
        rope_theta=read_rope(config).theta,
        max_positions=target.context_length,
        dtype=target.dtype if target.dtype in ("float16", "float32") else "bfloat16",
        recommended=_RECOMMENDED,
    )
