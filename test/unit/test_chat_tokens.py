"""Tool calls, reasoning and templated text, through templates of each kind."""

import json
from importlib import metadata

import pytest

from sgl_eagle3.probe.texts import usable_prompts
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.teacher.chat import Chat, TemplateRefusal
from sgl_eagle3.testing.models import byte_tokenizer
from support import tiny
from support.agent_chats import CHANNELS, OPEN_THINK, TEXT_ONLY, THINK_TAGS, TOOLS, call, messages

ASK, CALLING, RESULT, ANSWER = messages()
LOOKED_UP = '<|analysis|>Look it up.<|end|><|start|>assistant to=clock<|message|>{"city": "Oslo"}'
ASKED = "<|start|>user<|message|>Time in Oslo?<|end|><|start|>assistant"


class Target:
    def __init__(self, folder, template):
        self.folder, self.tokenizer = folder, byte_tokenizer()
        self.tokenizer.add_tokens(["<|call|>", "<|return|>"], special_tokens=True)
        self.tokenizer.chat_template = template
        self.tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, 257]}))
        self.chat = Chat(folder)

    def read(self, row, whole=True):
        (self.folder / "rows.jsonl").write_text(json.dumps(row))
        return read_prompts(self.folder / "rows.jsonl", whole)[0]

    def texts(self, row, whole=True):
        samples, decode = self.chat.given_answers(self.read(row, whole)), self.tokenizer.decode
        return [(decode(sample.prompt), decode(sample.answer)) for sample in samples]

    def omitted(self):
        return [line.partition("leaves out ")[2] for line in self.chat.omissions()]


def test_reasoning_is_learned_although_a_server_leaves_it_out_of_the_history(tmp_path):
    target = Target(tmp_path, CHANNELS)
    asked = f"<|start|>tools clock<|end|>{ASKED}"
    called = ' to=clock<|message|>{"city": "Oslo"}<|call|><|start|>tool<|message|>0930<|end|>'
    assert target.texts({"messages": messages(), "tools": TOOLS}) == [
        (asked, f"{LOOKED_UP}<|call|>"),
        (
            f"{asked}{called}<|start|>assistant",
            "<|analysis|>Say it.<|end|><|start|>assistant<|final|>Half past nine.<|return|>",
        ),
    ]
    assert target.omitted() == []


def test_an_answer_that_rewrites_its_history_still_follows_the_served_prompt(tmp_path):
    calling = {"role": "assistant", "content": "Look it up.", "tool_calls": [call("Oslo")]}
    said = {"role": "assistant", "content": "Ten."}
    _, (prompt, answer) = Target(tmp_path, CHANNELS).texts([ASK, calling, RESULT, said])
    assert prompt.startswith(ASKED + LOOKED_UP) and prompt.endswith("0930<|end|><|start|>assistant")
    assert answer == "<|final|>Ten.<|return|>"


def test_a_last_result_is_left_for_the_target_to_answer(tmp_path):
    _, (prompt, answer) = Target(tmp_path, CHANNELS).texts([ASK, CALLING, RESULT])
    assert prompt.endswith("0930<|end|><|start|>assistant") and answer == ""


@pytest.mark.parametrize(
    "answer", [ANSWER, {"role": "assistant", "content": "<think>Say it.</think>Half past nine."}]
)
def test_reasoning_that_only_the_prompt_opens_is_written_and_closed(tmp_path, answer):
    assert Target(tmp_path, OPEN_THINK).texts([ASK, answer]) == [
        (
            "<user>Time in Oslo?<|end|><assistant><think>",
            "Say it.\n</think>\n\nHalf past nine.<|end|>",
        )
    ]


def test_what_a_template_leaves_out_is_counted_once_and_is_no_empty_answer(tmp_path):
    target = Target(tmp_path, TEXT_ONLY)
    for _ in range(2):
        [(_, answer)] = target.texts({"messages": messages(), "tools": TOOLS})
    assert answer == "Half past nine.<|end|>"
    assert target.chat.omissions()[0].startswith("in 1 of the chats, such as 'Time in Oslo?'")
    assert target.omitted() == [
        "the definitions of tools",
        "tool calls, so their turns are not learned",
        "messages of the role 'tool'",
        "the reasoning",
    ]


def test_a_second_call_that_a_template_drops_is_named(tmp_path):
    target = Target(tmp_path, CHANNELS)
    target.texts([ASK, CALLING | {"tool_calls": [call("Oslo"), call("Rome")]}])
    assert target.omitted() == ["all but one of a turn's tool calls"]


def test_a_refused_turn_costs_only_the_rest_of_its_chat(tmp_path):
    target = Target(tmp_path, CHANNELS + "{{ 1 + messages[2] if messages[2] }}")
    assert target.texts(messages()) == [(ASKED, f"{LOOKED_UP}<|call|>")]
    assert target.omitted()[0].startswith("later turns, of which it says: unsupported operand")


@pytest.mark.parametrize(
    ("version", "end"), [("0.5.23", ', "defer_loading": null}'), ("1.0.1", "}")]
)
def test_tools_are_spelt_as_the_installed_sglang_spells_them(tmp_path, monkeypatch, version, end):
    target = Target(tmp_path, THINK_TAGS)
    monkeypatch.setattr(metadata, "version", lambda _: version)
    row = {"prompt": "Hi", "tools": [{"parameters": {"type": "dict"}, "name": "f"}]}
    function = '{"parameters": {"type": "object"}, "name": "f", "description": null}'
    assert target.tokenizer.decode(Chat(tmp_path).prompt(target.read(row))) == (
        f'<tools>[{{"type": "function", "function": {function}{end}]<user>Hi<|end|><assistant>'
    )


def test_templated_text_is_cut_at_its_answers_and_never_templated_again(tmp_path):
    target = Target(tmp_path, CHANNELS)
    result = "<|start|>tool<|message|>0930<|end|><|start|>assistant"
    pieces = [ASKED, f"{LOOKED_UP}<|call|>", result, "<|final|>Ten.", f"<|end|>{ASKED}"]
    row = {"text": "".join(pieces)}
    assert target.texts(row) == [
        (ASKED, pieces[1]),
        ("".join(pieces[:3]), pieces[3]),
        (row["text"], ""),
    ]
    assert target.texts(row, whole=False) == []
    assert target.tokenizer.decode(target.chat.prompt(target.read(row, whole=False))) == ASKED


def test_launch_flags_choose_the_tokenizer_and_among_its_templates(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = {"default": "usual", "brief": "{{ a }}{{ b }}"}
    tokenizer.save_pretrained(tmp_path / "other")
    (tmp_path / "launch.yaml").write_text("default-chat-template-kwargs: {a: 1, b: 2}")
    flags = [f"--tokenizer-path={tmp_path / 'other'}", "--hf-chat-template-name=brief"]
    chat = Chat(tmp_path, [*flags, "--config", str(tmp_path / "launch.yaml")])
    asked = {"role": "user", "content": "Hi", "request": {"chat_template_kwargs": {"b": 3}}}
    assert tokenizer.decode(chat.prompt([asked])) == "13"


def test_text_from_another_template_is_refused_and_counted(tmp_path, caplog):
    target = Target(tmp_path, CHANNELS)
    chat = target.read({"text": "[INST] Hi [/INST] Hello."})
    with pytest.raises(TemplateRefusal, match="give the chat as messages"):
        list(target.chat.given_answers(chat))
    assert usable_prompts(target.chat, [chat, chat], 100) == []
    assert caplog.messages[-1].startswith("skipped 2, such as '[INST] Hi")
    assert "the chat template says: it starts an answer" in caplog.messages[-1]
