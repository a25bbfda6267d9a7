"""Tiny targets with random weights, heads trained for them in seconds, and reference answers."""

import dataclasses
import functools
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.export import write_head
from sgl_eagle3.model import Head, UnrolledAttention

# At these sizes threads only wait for each other, and on a busy machine they wait for minutes.
torch.set_num_threads(1)

VOCAB, HIDDEN, LAYERS, CONTEXT = 256, 64, 8, 512
GPT_OSS_WINDOW = 8

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_FAMILIES = {
    "llama": {},
    "qwen2": {"head_dim": 16},  # hidden / heads, which SGLang assumes for this family on a CPU
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "experts_per_token": 2,
        "swiglu_limit": 7.0,
        "sliding_window": GPT_OSS_WINDOW,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": CONTEXT // 4,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
    },
}
PLAN = Plan(
    hidden_size=HIDDEN,
    intermediate_size=96,
    heads=4,
    kv_heads=2,
    head_dim=32,
    vocab_size=VOCAB,
    draft_vocab_size=224,
    token_map="d2t",
    target_hidden_size=HIDDEN,
    target_layers=LAYERS,
    taps=(2, 4, 5),
    max_positions=CONTEXT,
    dtype="float32",
)


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(VOCAB, (length,), generator=generator).tolist() for length in lengths]


def _randomize(model):
    """Mostly the last token decides the next, so a head can learn it; but context counts too."""
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if "norm" in name:
            values = 1 + 0.1 * noise
        elif "embed" in name or "sinks" in name:
            values = noise + 2 * ("sinks" in name)
        elif "bias" in name:
            values = 0.05 * noise
        else:
            gains = {"o_proj": 0.1, "down_proj": 0.06, "lm_head": 3, "q_proj": 2}
            gain = next((gain for part, gain in gains.items() if part in name), 1)
            values = gain * noise / HIDDEN**0.5
        # Half of the layers can be packed in 16 bits, and half cannot.
        weight.data = values.bfloat16().float() if "attn" in name else values


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{% endfor %}>"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


class Target:
    """A saved model, and the same model in transformers as the reference."""

    def __init__(self, folder, family="llama", seed=0):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(family, **_SIZES | _FAMILIES[family])
        self.model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        _randomize(self.model.requires_grad_(False))
        self.folder = Path(folder)
        self.model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)

    def logprobs(self, tokens):
        """[tokens, vocabulary]: of what follows each token."""
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    def states(self, tokens, taps):
        """What a head with these taps is given, for [sequences, length] tokens; and the logits."""
        decoder, taken = self.model.model, []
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
    def training_text(self):
        start = torch.tensor(prompts(*[4] * 192, seed=99))
        mask = torch.ones_like(start)
        return self.model.generate(start, attention_mask=mask, max_new_tokens=20, do_sample=False)


class TrainedHead:
    """A saved head of any Plan, and the same head in plain PyTorch as the oracle."""

    def __init__(self, folder, target, updates=100, **changes):
        torch.manual_seed(1)
        self.folder, self.target = Path(folder), target
        plan = self.plan = dataclasses.replace(PLAN, **changes)
        self.head = Head(plan)
        for name, weight in self.head.named_parameters():
            if "norm" in name:  # far from one, so that a skipped norm shows
                weight.data.uniform_(0.5, 2)
        self.ids = torch.randperm(VOCAB)[: plan.draft_vocab_size].sort().values
        # Its own tensors are the target's, rotated: as useful, and wrong to swap for the target's.
        turn = torch.linalg.qr(torch.randn(HIDDEN, HIDDEN)).Q[:, : plan.hidden_size]
        self.embedding = target.model.model.embed_tokens.weight
        self.lm_head = target.model.lm_head.weight[self.ids]
        own = {}
        if plan.embedding == "head":
            own["embed_tokens.weight"] = self.embedding = self.embedding @ turn
        if plan.lm_head == "head":
            own["lm_head.weight"] = self.lm_head = self.lm_head @ turn
        if plan.token_map != "none":
            own["d2t"] = self.ids - torch.arange(len(self.ids))
            own["t2d"] = torch.isin(torch.arange(VOCAB), self.ids)
        self._fit(updates)
        write_head(plan, self.head.state_dict() | own, self.folder)

    def unroll(self, states, tokens, steps):
        """Logits [steps, sequences, length, draft vocabulary], each step fed the true token."""
        sequences, length = tokens.shape
        attend = UnrolledAttention(*[[length] * sequences] * 2, self.plan.sliding_window)
        state, logits = self.head.project(states.flatten(0, 1)), []
        for step in range(steps):
            embedded = self.embedding[tokens.roll(-1 - step, 1).flatten()]
            positions = torch.arange(length).repeat(sequences) + step
            output, state = self.head(state, embedded, positions, attend)
            logits.append((output @ self.lm_head.T).unflatten(0, (sequences, length)))
        return torch.stack(logits)

    def _fit(self, updates):
        if not updates:
            return
        text = self.target.training_text
        states, logits = self.target.states(text, self.plan.taps)
        wanted = logits[..., self.ids].argmax(-1)
        optimizer = torch.optim.Adam(self.head.parameters(), 5e-3)
        for _ in range(updates):
            rows = torch.randint(len(text), (8,))
            guesses = self.unroll(states[rows], text[rows], 2)[:, :, :-2]
            labels = torch.stack([wanted[rows, 1:-1], wanted[rows, 2:]])
            torch.nn.functional.cross_entropy(guesses.flatten(0, 2), labels.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def chain_rounds(self, prompt, answer, steps):
        """Drafts accepted in each round, for the rounds that end well within `answer`."""
        text = torch.tensor([prompt + answer])
        states, _ = self.target.states(text, self.plan.taps)
        guesses = self.ids[self.unroll(states, text, steps)[:, 0].argmax(-1)].tolist()
        tokens, at, rounds = prompt + answer, len(prompt) - 1, []
        while at + 2 + steps <= len(tokens):
            right = [guesses[step][at] == tokens[at + 2 + step] for step in range(steps)]
            rounds.append([*right, False].index(False))
            at += rounds[-1] + 1
        return rounds


def edited_copy(source, folder, config=lambda values: values, tensors=lambda values: values):
    """A copy of a head with its config and its tensors passed through the two functions."""
    folder.mkdir(parents=True)
    values = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config(values)))
    weights = tensors(load_file(source / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def without(values, *keys):
    return {key: value for key, value in values.items() if key not in keys}
