import json

import pytest
import torch
from tokenizers import AddedToken
from torch.testing import assert_close
from transformers import AutoTokenizer

from sgl_eagle3.teacher import in_transformers
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from support import tiny

# As in GPT-OSS's template: a final answer ends with <|return|>, and in the history with <|end|>.
HARMONY = (
    "{% for turn in messages %}<|start|>{{ turn.role }}"
    "{% if turn.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ turn.content }}"
    "{{ '<|return|>' if loop.last and turn.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
SLOW_FAMILIES = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("llama4_text", "deepseek_v3")
]


def chat_with(template, folder, target):
    tokenizer = AutoTokenizer.from_pretrained(target.folder)
    tokenizer.add_special_tokens({"eos_token": AddedToken("<|return|>")})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return Chat(folder), tokenizer


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma3", "qwen3_5", *SLOW_FAMILIES])
def test_batched_answers_and_states_are_those_of_each_prompt_alone(tmp_path, family, monkeypatch):
    monkeypatch.setattr(in_transformers, "_PREFILL_TOKENS", 12)
    target, taps = tiny.Target(tmp_path, family), (0, 3, tiny.LAYERS)
    stops = list(range(0, tiny.VOCAB, 12))
    prompts = [[7, 8, 9, *rest] for rest in tiny.prompts(1, 14, 5, 5, 9, 2)]
    teacher = TransformersTeacher(tmp_path, taps, stops, torch.device("cpu"))
    samples = teacher.answer(prompts, 16)

    assert len({len(sample.answer) for sample in samples}) > 1
    for prompt, sample in zip(prompts, samples, strict=True):
        alone = target.model.generate(
            torch.tensor([prompt]), max_new_tokens=16, do_sample=False, eos_token_id=stops
        )
        assert sample.tokens.tolist() == alone[0].tolist()
        states = [target.states(alone[:, :-1], layers)[0][0] for layers in (taps, ())]
        for found in (sample.states, *teacher.read([sample.tokens[:-1]])):
            assert_close(found.float(), torch.cat(states, -1), atol=1e-2, rtol=1e-2)


def test_each_given_answer_follows_the_history_as_harmony_writes_it(tmp_path, target):
    chat, tokenizer = chat_with(HARMONY, tmp_path, target)
    turns = [
        {"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, "abcd", strict=True)
    ]
    first, second = chat.given_answers(turns)
    assert first.prompt == chat.prompt(turns)
    assert tokenizer.decode(first.answer) == "<|channel|>final<|message|>b<|return|>"
    assert tokenizer.decode(second.prompt).endswith(
        "<|message|>b<|end|><|start|>user<|message|>c<|end|><|start|>assistant"
    )
    assert tokenizer.decode(second.answer) == "<|channel|>final<|message|>d<|return|>"


def test_answers_stop_at_the_tokens_of_both_configs(tmp_path, target):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    chat, tokenizer = chat_with(HARMONY, tmp_path, target)
    assert chat.stops == {3, 4, tokenizer.eos_token_id}
