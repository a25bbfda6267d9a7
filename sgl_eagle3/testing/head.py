"""A head of any Plan for a tiny target, trained in seconds so that some drafts are accepted."""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.export import write_head
from sgl_eagle3.model import Head, UnrolledAttention
from sgl_eagle3.testing.target import HIDDEN, VOCAB, TinyTarget


class TinyHead:
    def __init__(self, folder: Path, target: TinyTarget, plan: Plan, updates: int = 100) -> None:
        torch.manual_seed(1)
        plan = replace(plan, id_rule=target.family.ids)
        self.folder, self.target, self.plan = Path(folder), target, plan
        self.head = Head(plan)
        for name, weight in self.head.named_parameters():
            if "norm" in name:  # far from one, so that a skipped norm shows
                weight.data.uniform_(0.5, 2)
        self.ids = torch.randperm(VOCAB)[: plan.draft_vocab_size].sort().values
        # Its own tensors are the target's, rotated: as useful, and wrong to swap for the target's.
        turn = torch.linalg.qr(torch.randn(HIDDEN, HIDDEN)).Q[:, : plan.hidden_size]
        self.embedding = target.model.get_input_embeddings().weight
        self.lm_head = target.model.get_output_embeddings().weight[self.ids]
        own = {}
        if plan.embedding == "head":
            own["embed_tokens.weight"] = self.embedding = self.embedding @ turn
        if plan.lm_head == "head":
            own["lm_head.weight"] = self.lm_head = self.lm_head @ turn
        if plan.token_map != "none":
            own["d2t"] = self.ids - torch.arange(len(self.ids))
            own["t2d"] = torch.isin(torch.arange(plan.vocab_size), self.ids)
        if updates:
            self._fit(updates)
        write_head(plan, self.head.state_dict() | own, self.folder)

    def unroll(self, states: Tensor, tokens: Tensor, steps: int) -> Tensor:
        """Logits [steps, sequences, length, draft vocabulary], each step fed the true token."""
        sequences, length = tokens.shape
        lengths = [length] * sequences
        attend = UnrolledAttention(lengths, lengths, self.plan.window)
        state, logits = self.head.project(states.flatten(0, 1)), []
        for step in range(steps):
            embedded = self.embedding[tokens.roll(-1 - step, 1).flatten()]
            positions = torch.arange(length).repeat(sequences) + step
            output, state = self.head(state, embedded, positions, attend)
            logits.append((output @ self.lm_head.T).unflatten(0, (sequences, length)))
        return torch.stack(logits)

    def _fit(self, updates: int) -> None:
        text = self.target.training_text
        states, logits = self.target.states(text, self.plan.taps)
        wanted = logits[..., self.ids].argmax(-1)
        optimizer = torch.optim.Adam(self.head.parameters(), 5e-3)
        for _ in range(updates):
            rows = torch.randint(len(text), (8,))
            guesses = self.unroll(states[rows], text[rows], 2)[:, :, :-2]
            labels = torch.stack([wanted[rows, 1:-1], wanted[rows, 2:]])
            F.cross_entropy(guesses.flatten(0, 2), labels.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
