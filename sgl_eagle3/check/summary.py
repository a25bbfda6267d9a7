"""A report in words, for a terminal or a log."""

from sgl_eagle3.check.findings import Report
from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import printable, sanitized

_VERDICTS = {
    "ok": "ok: this head fits this target",
    "repaired": "repaired: this head fits this target, with the repairs above",
    "unusable": "unusable: this head cannot serve this launch",
}
_NOT_JUDGED = "unchecked: nothing found here stands in the way; SGLang decides the rest"


def render_report(report: Report) -> str:
    parts = [finding.render() for finding in report.findings]
    if report.plan:
        parts.append(render_plan(report.plan))
    if report.skipped:
        lines = (f"not checked ({each.part}): {each.reason}" for each in report.skipped)
        parts.append(printable("\n".join(lines)))
    left_alone = report.verdict == "ok" and report.plan is None
    return "\n\n".join([*parts, _NOT_JUDGED if left_alone else _VERDICTS[report.verdict]])


def render_plan(plan: Plan) -> str:
    origin = "from the config" if plan.taps_from == "config" else "the default, by guess"
    taps = f"inputs of layers {list(plan.taps)} of {plan.target_layers} ({origin})"
    layers = f"{plan.layers} layer{'s' if plan.layers > 1 else ''}"
    cache = f"{plan.kv_heads} KV heads of {plan.head_dim}"
    if plan.mla:
        cache = f"a latent cache (MLA) of {plan.mla.cached_width}"
    rows = {
        "head": f"{plan.dialect}, {layers}, {plan.hidden_size} wide, "
        f"{plan.heads} heads and {cache}",
        "taps": f"{taps}, {plan.fc_in} wide" if plan.taps else "none; the target's final state",
        "vocabulary": f"{plan.draft_vocab_size} of {plan.vocab_size} tokens; "
        f"the {plan.embedding}'s embedding, the {plan.lm_head}'s lm_head",
        "numbers": f"{plan.dtype}, {plan.quantization or 'unquantized'}",
        "positions": f"{plan.max_positions}, RoPE base {plan.rope_theta:.0f}"
        + (f", window {plan.window}" if plan.window else ""),
        "switches": ", ".join(plan.switches),
        "drafts": plan.tree and f"{plan.tree} (steps/topk/tokens)",
        "attention": _attention(plan),
        "memory": _memory(plan),
    }
    return "\n".join(f"{label:<11}{sanitized(text)}" for label, text in rows.items() if text)


def _attention(plan: Plan) -> str:
    backends = {
        "target": plan.attention_backend,
        "prefill": plan.prefill_attention_backend,
        "decode": plan.decode_attention_backend,
        "draft": plan.draft_attention_backend,
    }
    return ", ".join(f"{role} {name}" for role, name in backends.items() if name)


def _memory(plan: Plan) -> str | None:
    if plan.memory is None:
        return None
    return (
        f"per rank, about {plan.memory.weights / 2**20:,.0f} MiB of weights, "
        f"{plan.memory.graph_buffers / 2**20:,.0f} MiB of graph buffers, "
        f"{plan.memory.kv_per_token:,} bytes of KV a token"
    )
