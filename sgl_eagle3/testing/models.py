"""A tiny target with random weights, and a head for it that is trained in seconds."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerFast

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.export import write_head
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.target import read_target
from sgl_eagle3.model import Head, UnrolledAttention
from sgl_eagle3.model.target import auto_class, collect_taps, decoder_of

VOCAB, HIDDEN = 256, 64
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def prompts(*lengths: int, seed: int = 0) -> list[list[int]]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(VOCAB, (length,), generator=generator).tolist() for length in lengths]


def byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{% endfor %}>"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


class TinyTarget:
    """Saved for a server, and kept in transformers as a reference."""

    def __init__(self, folder: Path, config: Mapping[str, Any], seed: int = 0) -> None:
        torch.manual_seed(seed)
        auto = auto_class(config["model_type"], remedy="no miniature can be made of this target")
        self.model = auto.from_config(
            AutoConfig.for_model(**config), attn_implementation="eager"
        ).eval()
        _randomize(self.model.requires_grad_(False))
        self.folder = Path(folder)
        self.model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        self.family = read_target(Folder(self.folder)).family

    def states(self, tokens: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """What a head with these taps is given, for [sequences, length] tokens; and the logits."""
        taken: list[Tensor] = []
        hooks = collect_taps(self.model, self.family, taps, taken)
        final = decoder_of(self.model)(tokens).last_hidden_state
        for hook in hooks:
            hook.remove()
        return torch.cat(taken or [final], -1), self.model.get_output_embeddings()(final)

    @functools.cached_property
    def training_text(self) -> Tensor:
        start = torch.tensor(prompts(*[4] * 192, seed=99))
        mask = torch.ones_like(start)
        return self.model.generate(start, attention_mask=mask, max_new_tokens=20, do_sample=False)


def _randomize(model: Any) -> None:
    """Mostly the last token decides the next, so a head can learn it; but context counts too."""
    shallow = (
        min(1, 8 / model.config.get_text_config().num_hidden_layers) ** 0.5
    )  # all layers add up to as much
    gains = {"o_proj": 0.1 * shallow, "down_proj": 0.06 * shallow, "lm_head": 3, "q_proj": 2}
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if is_tied and weight is decoder_of(model).norm.weight:
            values = weight - 1 + 0.4 * noise  # of either sign, or each token would predict itself
        elif "norm" in name:
            values = weight + 0.1 * noise  # some start at one, and others add it
        elif "embed" in name or "sinks" in name:
            values = noise + 2 * ("sinks" in name)
        elif "bias" in name:
            values = 0.05 * noise
        else:
            gain = next((gain for part, gain in gains.items() if part in name), 1)
            values = gain * noise / HIDDEN**0.5
        # Half of the layers can be packed in 16 bits, and half cannot.
        weight.data = values.bfloat16().float() if "attn" in name else values
    model.get_output_embeddings().weight[VOCAB:] = 0  # the tokenizer has no text for these


class TinyHead:
    """Of any Plan, and good enough that some drafts are accepted."""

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
