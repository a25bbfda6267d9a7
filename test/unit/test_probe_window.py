"""How `probe` makes its long chat, and when it changes a head's window."""

import random

import pytest
import torch

from sgl_eagle3.probe.search import choose_window
from sgl_eagle3.probe.texts import NoLongChat, read_long_chat
from sgl_eagle3.samples import Sample
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from support import tiny


def turns(rate, confirming=None, count=24):
    """One draft is right at this rate, and on the same tokens as at any lower one."""
    rng, rates = random.Random(0), (rate, confirming or rate)
    return [[int(rng.random() < rates[at % 2]) for _ in range(128)] for at in range(count)]


@pytest.mark.parametrize(
    ("late", "early", "declared", "expected"),
    [
        pytest.param({512: turns(0.6), 1024: turns(0.5)}, {}, None, 512, id="a clear gain"),
        pytest.param({512: turns(0.6), 1024: turns(0.595)}, {}, None, 1024, id="the widest"),
        pytest.param({512: turns(0.415)}, {}, None, None, id="a small gain"),
        pytest.param({512: turns(0.7, confirming=0.4)}, {}, None, None, id="unconfirmed"),
        pytest.param({512: turns(0.6), 1024: turns(0.5)}, {512: 1.99}, None, 1024, id="a cost"),
        pytest.param({512: turns(0.6), 1024: turns(0.61)}, {}, 512, 512, id="declared"),
        pytest.param({512: turns(0.2)}, {}, 512, None, id="declared, and worse"),
        pytest.param({64: turns(0.6)}, {64: 1.8}, 64, None, id="declared, at a cost"),
    ],
)
def test_the_choice(late, early, declared, expected):
    late = {None: turns(0.4)} | late
    assert choose_window(late, lambda window: early.get(window, 2.0), declared) == expected


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tiny.Target(tmp_path_factory.mktemp("target"), num_hidden_layers=1).folder
    chat, teacher = Chat(folder), TransformersTeacher(folder, (0,), (), torch.device("cpu"))

    def read(questions, length):
        conversations = [[{"role": "user", "content": each}] for each in questions]
        prompts = map(chat.prompt, conversations)
        texts = [Sample(torch.tensor([*prompt, 1, 2, 3]), None, len(prompt)) for prompt in prompts]
        return read_long_chat(teacher, chat, conversations, texts, length)

    return read


def test_only_answers_are_scored_and_all_come_late(read):
    chat = read(["a", "bb", "c" * 300, "dd", "e"], 400)
    sample = chat.sample
    assert len(sample.tokens) == len(sample.states) + 1 == 400 and sample.prompt_length >= 200
    guessed = sample.answer[1:]
    assert [guessed[turn].tolist() for turn in chat.answers] == [[2, 3]] * 4
    assert tiny.byte_tokenizer().decode(sample.answer).startswith("<user>a>")


@pytest.mark.slow
def test_built_in_prompts_stand_in_for_long_ones(read):
    questions = [letter * 2000 for letter in "abcdef"]
    assert len(read(questions, 2048).answers) >= 4
    with pytest.raises(NoLongChat, match="fewer than 4"):
        read(questions, 400)
