"""A tiny target with random weights, saved for a server and kept in transformers as a reference."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
    def __init__(self, folder: Path, config: Mapping[str, Any], seed: int = 0) -> None:
        torch.manual_seed(seed)
        built = AutoConfig.for_model(**config)
        self.model = AutoModelForCausalLM.from_config(built, attn_implementation="eager").eval()
        _randomize(self.model.requires_grad_(False))
        self.folder = Path(folder)
        self.model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)

    def states(self, tokens: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """What a head with these taps is given, for [sequences, length] tokens; and the logits."""
        decoder = self.model.model
        taken: list[Tensor] = []
        hooks = [
            [*decoder.layers, decoder.norm][tap].register_forward_pre_hook(
                lambda _, inputs: taken.append(inputs[0])
            )
            for tap in taps
        ]
        final = decoder(tokens).last_hidden_state
        for hook in hooks:
            hook.remove()
        return torch.cat(taken or [final], -1), self.model.lm_head(final)

    @functools.cached_property
    def training_text(self) -> Tensor:
        start = torch.tensor(prompts(*[4] * 192, seed=99))
        mask = torch.ones_like(start)
        return self.model.generate(start, attention_mask=mask, max_new_tokens=20, do_sample=False)


def _randomize(model: Any) -> None:
    """Mostly the last token decides the next, so a head can learn it; but context counts too."""
    shallow = min(1, 8 / model.config.num_hidden_layers) ** 0.5  # all layers add up to as much
    gains = {"o_proj": 0.1 * shallow, "down_proj": 0.06 * shallow, "lm_head": 3, "q_proj": 2}
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if "norm" in name:
            values = 1 + 0.1 * noise
        elif "embed" in name or "sinks" in name:
            values = noise + 2 * ("sinks" in name)
        elif "bias" in name:
            values = 0.05 * noise
        else:
            gain = next((gain for part, gain in gains.items() if part in name), 1)
            values = gain * noise / HIDDEN**0.5
        # Half of the layers can be packed in 16 bits, and half cannot.
        weight.data = values.bfloat16().float() if "attn" in name else values
    model.lm_head.weight[VOCAB:] = 0  # the tokenizer has no text for these
