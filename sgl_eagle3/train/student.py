"""The head in training: drafts from every answer token, scored against the target's own choice."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.devices import matmul_dtype, mixed_precision
from sgl_eagle3.model import Head
from sgl_eagle3.model.drafter import Drafter, TargetWeights
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import Sample, Teacher, passes, states_of, with_states
from sgl_eagle3.train.loss import Objective, fused_loss, pointing_loss, teacher_rows
from sgl_eagle3.train.settings import Recipe

_ALONE = TrainGroup()
_SAMPLED_TOKENS = 16_000  # for the sizes of the states
_COPIED_LOGIT = 8.0
_RIDGE = 1e-2  # of the mean variance; real embeddings have directions with almost none


class _PerChannel(nn.Module):
    """Lets `fc` learn as if each of its inputs had size one. Taps differ a thousandfold."""

    def __init__(self, sizes: Tensor) -> None:
        super().__init__()
        self.register_buffer("sizes", sizes)

    def forward(self, learned: Tensor) -> Tensor:
        return learned / self.sizes

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight * self.sizes


class Student(nn.Module):
    def __init__(
        self,
        drafter: Drafter,
        target: TargetWeights,
        sizes: Tensor,
        recipe: Recipe,
        device: torch.device,
    ) -> None:
        super().__init__()
        plan, dtype = drafter.head.plan, matmul_dtype(device)
        if plan.taps and not {"fc_norm", "norm_before_fc"} & set(plan.switches):
            scale = _PerChannel(sizes[: plan.fc_in])
            parametrize.register_parametrization(drafter.head.fc, "weight", scale)
        state_weights = recipe.state_loss / plan.hidden_size / sizes[plan.fc_in :].square()
        self.objective = Objective(
            lm_head=drafter.lm_head.to(device, dtype),
            target_rows=target.lm_head[drafter.target_ids].to(device, dtype),
            sharp_share=recipe.sharp_share,
            state_weights=state_weights.to(device) if recipe.state_loss else None,
        )
        self.drafter, self.recipe, self.device = drafter.to(device), recipe, device

    def forward(self, samples: Sequence[Sample], steps: int) -> Tensor:
        """The loss, summed over the answers' tokens. Prompts only give keys and values."""
        plan = self.drafter.head.plan
        final = torch.cat([states_of(s)[s.prompt_length :, plan.fc_in :] for s in samples])
        final = final.to(self.device)
        rows = teacher_rows(final, self.objective)
        weights = [self.recipe.later_step_weight**step for step in range(steps)]
        loss = final.new_zeros((), dtype=torch.float32)
        with mixed_precision(self.device):
            for index, step in enumerate(self.drafter.unroll(samples, steps)):
                count = max(0, len(final) - index)
                counted = step.real[:count] * (weights[index] / sum(weights))
                wanted = final[index:], rows[index:]
                loss = loss + fused_loss(step.output[:count], *wanted, counted, self.objective)
            if self.recipe.pointing_loss:
                queries, keys = step.attention.first
                pointing = pointing_loss(samples, queries, keys, plan.window)
                loss = loss + self.recipe.pointing_loss * pointing
        return loss

    def finished(self) -> Drafter:
        head = self.drafter.head
        if head.plan.taps and parametrize.is_parametrized(head.fc):
            parametrize.remove_parametrizations(head.fc, "weight")
        return self.drafter


def channel_sizes(samples: Sequence[Sample], teacher: Teacher | None = None) -> Tensor:
    """The root mean square of each channel of the states, in the first texts."""
    samples = with_states(next(passes(samples, _SAMPLED_TOKENS)), teacher)
    # A text's first states are outliers, hundreds of times the size of the rest.
    answers = [states_of(sample)[sample.prompt_length - 1 :] for sample in samples]
    squares = torch.stack([states.float().square().sum(0) for states in answers]).sum(0)
    return (squares / sum(map(len, answers))).sqrt().clamp(min=1e-6)


def new_drafter(
    plan: Plan,
    target: TargetWeights,
    samples: Sequence[Sample],
    sizes: Tensor,
    recipe: Recipe,
    ranks: TrainGroup = _ALONE,
) -> Drafter:
    """Only rank 0's starts out copying. DDP hands its weights to the others."""
    head = Head(plan)
    head.fc.weight.data /= sizes[: plan.fc_in]
    head.norm.weight.data.copy_(sizes[plan.fc_in :])
    for layer in head.layers:  # each starts out adding no noise to the residual stream
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    ids = frequent_tokens(samples, plan.vocab_size, plan.draft_vocab_size)
    if recipe.copying_start and ranks.rank == 0:
        rows = (each[ids].to(ranks.device).float() for each in (target.embedding, target.lm_head))
        threads = torch.get_num_threads()
        torch.set_num_threads(threads * ranks.on_this_node)  # those of the waiting ranks too
        try:
            start_copying(head, *rows)
        finally:
            torch.set_num_threads(threads)
    ranks.wait_for_all()  # here, since a wait inside DDP's set-up would spin on the GPUs
    return Drafter(head, target.embedding, target.lm_head[ids], ids)


def frequent_tokens(samples: Sequence[Sample], vocab_size: int, count: int) -> Tensor:
    """The draft vocabulary, ascending."""
    uses = torch.zeros(vocab_size)
    for sample in samples:  # once a text, since small models repeat themselves
        uses[sample.tokens.unique()] += 1
    # Tokenizers number tokens roughly by frequency, which settles ties and pads short data.
    prior = 2 * count / (count + torch.arange(vocab_size))
    return (uses + prior).topk(count).indices.sort().values


@torch.no_grad()
def start_copying(head: Head, embedding: Tensor, lm_head: Tensor) -> None:
    """Makes attending to a token raise that token's logit.

    Queries and keys then have a gradient towards repeating the text from the first update on.
    It is solved on the device that holds the two matrices.
    """
    plan, attention = head.plan, head.layers[0].self_attn
    embedded = F.rms_norm(embedding, embedding.shape[1:])
    embedded, lm_head = embedded - embedded.mean(0), lm_head - lm_head.mean(0)
    variances, axes = torch.linalg.eigh(embedded.T @ embedded / len(embedded))
    values = min(plan.kv_heads * plan.head_dim, plan.hidden_size)
    # The values are the embedding's main axes, whitened; o_proj turns them back into logits.
    encode = axes[:, -values:] * variances[-values:].clamp(min=_RIDGE).rsqrt()
    gram = lm_head.T @ lm_head
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean().clamp(min=1e-12))
    decode = torch.linalg.solve(gram, lm_head.T @ (embedded @ encode))
    decode *= _COPIED_LOGIT / values / head.norm.weight[:, None].clamp(min=_RIDGE).to(decode.device)
    attention.v_proj.weight[:values, : plan.hidden_size] = encode.T
    decode = F.pad(decode, (0, plan.kv_heads * plan.head_dim - values))
    by_group = attention.o_proj.weight.view(plan.hidden_size, plan.kv_heads, -1, plan.head_dim)
    by_group[:, :, 0] = decode.unflatten(1, (plan.kv_heads, -1))
