"""Greedy answers to many questions after one history, which is read and cached only once.

All rows lie in one sequence. A mask shows each token the history and its own row.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from machine import DEVICE
from torch import Tensor
from transformers import AutoModelForCausalLM

from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.target import read_target
from sgl_eagle3.devices import matmul_dtype
from sgl_eagle3.model.target import collect_taps, decoder_of
from sgl_eagle3.samples import Sample, TokenIds
from sgl_eagle3.teacher.in_transformers import reserved_cache, use_grouped_attention

HISTORY, CHUNK = -1, 512


class SharedHistory:
    def __init__(self, folder: Path, taps: Sequence[int], stops: Collection[int]) -> None:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=matmul_dtype(DEVICE))
        self.model, self.stops = model.to(DEVICE).eval(), stops
        self.tapped: list[Tensor] = []
        use_grouped_attention(model)
        collect_taps(model, read_target(Folder(folder)).family, taps, self.tapped)

    @torch.no_grad()
    def answer(self, history: TokenIds, questions: list[TokenIds], new_tokens: int) -> list[Sample]:
        capacity = len(history) + sum(len(question) + new_tokens for question in questions)
        cache, states = reserved_cache(self.model, capacity), []
        owners: list[int] = []  # the row of each cached token
        texts = [history + question for question in questions]

        def read(entries: list[tuple[int, int, int]]) -> Tensor:
            """From (row, position, token) to the final states."""
            rows, positions, tokens = torch.tensor(entries, device=DEVICE).T
            owners.extend(rows.tolist())
            keys = torch.tensor(owners, device=DEVICE)
            mask = ((keys == HISTORY) | (keys == rows[:, None])).tril(len(keys) - len(rows))
            self.tapped.clear()
            final = decoder_of(self.model)(
                tokens[None], mask[None, None], positions[None], cache
            ).last_hidden_state
            states.append(torch.cat([*self.tapped, final], -1)[0].bfloat16().cpu())
            return final[0]

        prompts = [(HISTORY, at, token) for at, token in enumerate(history)]
        for row, text in enumerate(texts):
            prompts += [(row, at, text[at]) for at in range(len(history), len(text) - 1)]
        for start in range(0, len(prompts), CHUNK):
            read(prompts[start : start + CHUNK])
        going = list(range(len(texts)))
        for _ in range(new_tokens):
            final = read([(row, len(texts[row]) - 1, texts[row][-1]) for row in going])
            for row, token in zip(going, self.model.lm_head(final).argmax(-1), strict=True):
                texts[row].append(int(token))
            if not (going := [row for row in going if texts[row][-1] not in self.stops]):
                break
        every, keys = torch.cat(states), torch.tensor(owners)
        return [
            Sample(torch.tensor(text), every[(keys == HISTORY) | (keys == row)], len(history + own))
            for row, (text, own) in enumerate(zip(texts, questions, strict=True))
        ]
