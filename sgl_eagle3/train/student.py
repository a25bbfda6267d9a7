"""The head in training: drafts from every answer token, scored against the target's own choice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.model import Head, UnrolledAttention
from sgl_eagle3.model.head import ALL
from sgl_eagle3.train.samples import Sample

_STATISTICS_SAMPLES = 256
_LATER_STEP_WEIGHT = 0.6  # a step counts only when those before it were accepted
# Acceptance needs the target's first choice; its other choices teach more from each token.
_SHARP_SHARE, _SHARP_POWER = 0.5, 4.0
_STATE_LOSS_WEIGHT = 6.0


@dataclass(frozen=True)
class _Step:
    output: Tensor  # [drafts, hidden]: the lm_head's input
    wanted: Tensor  # [drafts, hidden]: the target's, at the same place
    token: Tensor  # [drafts]: what the target wrote next
    real: Tensor  # [drafts] bool: false where the draft has run past the answer's end


class Student(nn.Module):
    def __init__(
        self, plan: Plan, embedding: Tensor, lm_head: Tensor, samples: Sequence[Sample]
    ) -> None:
        super().__init__()
        self.head = Head(plan)
        target_ids = frequent_tokens(samples, plan.vocab_size, plan.draft_vocab_size)
        # A text's first states are outliers, hundreds of times the size of the rest.
        states = torch.cat([s.states[s.prompt_length - 1 :] for s in samples[:_STATISTICS_SAMPLES]])
        sizes = states.float().square().mean(0).sqrt().clamp(min=1e-6)
        self.register_buffer("tap_sizes", sizes[: plan.fc_in])
        self.register_buffer("final_sizes", sizes[plan.fc_in :])
        self.register_buffer("target_ids", target_ids)
        self.register_buffer("embedding", embedding.detach(), persistent=False)
        self.register_buffer("lm_head", lm_head[target_ids].detach().float(), persistent=False)
        self.head.norm.weight.data.copy_(self.final_sizes)

    def loss(self, samples: Sequence[Sample], steps: int) -> Tensor:
        losses, weights = [], [_LATER_STEP_WEIGHT**step for step in range(steps)]
        drafts = list(self._draft(samples, steps))
        with torch.no_grad():
            logits = drafts[0].wanted @ self.lm_head.T
            choices = logits.softmax(-1).lerp_((logits * _SHARP_POWER).softmax(-1), _SHARP_SHARE)
            # Cross-entropy is logsumexp minus this row's product with the output.
            mean_rows = choices @ self.lm_head
        for index, step in enumerate(drafts):
            logits = step.output @ self.lm_head.T
            log_total = logits[:, 0] - logits.log_softmax(-1)[:, 0]
            surprise = log_total - (step.output * mean_rows.roll(-index, 0)).sum(-1)
            distance = ((step.output - step.wanted) / self.final_sizes).square().mean(-1)
            losses.append(((surprise + _STATE_LOSS_WEIGHT * distance) * step.real).mean())
        return sum(w * loss for w, loss in zip(weights, losses, strict=True)) / sum(weights)

    @torch.no_grad()
    def accepted(self, samples: Sequence[Sample], steps: int) -> Tensor:
        """[steps, 2]: how many chains were accepted up to each step, and how many reached it."""
        counts, right = [], True
        for step in self._draft(samples, steps):
            guess = self.target_ids[(step.output @ self.lm_head.T).argmax(-1)]
            reached = step.real & right
            right = reached & (guess == step.token)
            counts.append([int(right.sum()), int(reached.sum())])
        return torch.tensor(counts)

    def _draft(self, samples: Sequence[Sample], steps: int) -> Iterator[_Step]:
        """Position p pairs the target's states at p with token p + 1, to guess token p + 2."""
        plan, device = self.head.plan, self.lm_head.device

        def packed(parts: Iterator[Tensor]) -> Tensor:
            return torch.cat(list(parts)).to(device)

        lengths = [len(s.tokens) - 2 for s in samples]
        drafted = [len(s.answer) - 1 for s in samples]
        positions = packed(torch.arange(length) for length in lengths)
        remaining = packed(torch.arange(length, 0, -1) for length in lengths)
        rows = packed(torch.arange(n) >= n - d for n, d in zip(lengths, drafted, strict=True))
        tokens = packed(s.tokens[1:-1] for s in samples)
        following = packed(s.answer[1:] for s in samples)
        wanted = packed(s.states[s.prompt_length :, plan.fc_in :] for s in samples).float()
        taps = packed(s.states[:-1, : plan.fc_in] for s in samples).float()

        attend = UnrolledAttention(lengths, drafted, plan.sliding_window)
        state, remaining = self.head.project(taps / self.tap_sizes), remaining[rows]
        for step in range(steps):
            output, state = self.head(
                state, self.embedding[tokens].float(), positions, attend, rows
            )
            tokens = following.roll(-step)
            yield _Step(output, wanted.roll(-step, 0), tokens, remaining > step)
            positions, rows = positions[rows] + 1, ALL

    def export(self) -> dict[str, Tensor]:
        plan = self.head.plan
        tensors = self.head.state_dict() | {"lm_head.weight": self.lm_head}
        tensors["fc.weight"] = tensors["fc.weight"] / self.tap_sizes
        tensors = {name: t.to("cpu", getattr(torch, plan.dtype)) for name, t in tensors.items()}
        if plan.token_map != "none":
            ids = self.target_ids.cpu()
            tensors["d2t"] = ids - torch.arange(len(ids))
            tensors["t2d"] = torch.isin(torch.arange(plan.vocab_size), ids)
        return tensors


def frequent_tokens(samples: Sequence[Sample], vocab_size: int, count: int) -> Tensor:
    """The draft vocabulary, ascending."""
    uses = torch.zeros(vocab_size)
    for sample in samples:  # once a text, since small models repeat themselves
        uses[sample.tokens.unique()] += 1
    # Tokenizers number tokens roughly by frequency, which settles ties and pads short data.
    prior = 2 * count / (count + torch.arange(vocab_size))
    return (uses + prior).topk(count).indices.sort().values
