"""Logged chats train a head on the very tokens that a server builds for the same requests."""

import json
import re
import shutil
from importlib.metadata import distribution

import httpx
import pytest
from huggingface_hub import hf_hub_download

from sgl_eagle3.cli.main import parse_arguments
from sgl_eagle3.cli.train import settings_from
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.train.corpus import read_usable
from sgl_eagle3.train.run import train
from support import agent_chats, eagle, tiny

pytestmark = [pytest.mark.slow, pytest.mark.both_versions]

PYTHON_TYPES = {"type": "dict", "properties": {"at": {"type": "list", "items": {"type": "int"}}}}
ALARM = {"type": "function", "function": {"name": "alarm", "parameters": PYTHON_TYPES}}
OPTIONS = [
    {"tools": agent_chats.TOOLS},
    {"tools": agent_chats.TOOLS, "reasoning_effort": "high"},
    {"tools": agent_chats.TOOLS, "reasoning_effort": "none"},
    {"tools": agent_chats.TOOLS, "chat_template_kwargs": {"enable_thinking": False}},
    {"tools": agent_chats.TOOLS, "tool_choice": "none"},
    {"tools": [*agent_chats.TOOLS, ALARM]},
]


def logged_requests():
    rows = [{"messages": agent_chats.messages(f"Tromsø {n}"), **o} for n, o in enumerate(OPTIONS)]
    parts = [{"type": "text", "text": "And"}, {"type": "text", "text": "now?"}]
    later = [{"role": "user", "content": parts}, {"role": "assistant", "content": "Ten."}]
    rows[0]["messages"] += later
    rows[1]["messages"][1]["content"] = None
    rows[1]["messages"][2]["content"] = parts
    return rows


def served_prompts(server, row):
    """Of the request behind each answer. The row goes as it was logged, not through our reader."""
    for index, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            body = row | {"messages": row["messages"][:index], "max_tokens": 1}
            reply = httpx.post(
                f"{server.url}/v1/chat/completions",
                json=body | {"return_prompt_token_ids": True},
                timeout=60,
                trust_env=False,
            )
            assert reply.is_success, reply.text
            yield reply.json()["choices"][0]["prompt_token_ids"]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_a_head_learns_tool_calls_and_reasoning_after_the_servers_own_prompts(launch, tmp_path):
    target, out = tiny.Target(tmp_path / "target", max_position_embeddings=2048), tmp_path / "head"
    (target.folder / "chat_template.jinja").write_text(agent_chats.THINK_TAGS)
    rows = logged_requests()
    log = write(tmp_path / "log.jsonl", rows)
    files = [str(target.folder), "--prompts", str(log), "--out", str(out), "--keep-answers"]
    options = ["--max-prompt-tokens=1024", "--max-new-tokens=200", "--draft-vocab-size=224"]
    train(settings_from(parse_arguments(["train", *files, *options, "--epochs=1"])), print)
    samples = read_usable(sorted(out.glob("work/*/features-*")))

    with launch(*eagle.flags(target, out, graphs=eagle.EAGER)) as server:
        served = [list(served_prompts(server, row)) for row in rows]
        assert sorted(sample.prompt for sample in samples) == sorted(sum(served, []))
        assert eagle.status(server)["mode"] == "eager"
        assert [server.tokenize(chat) for chat in read_prompts(log)] == [s[0] for s in served]

        # What the head learned after one request is what the server finds in the next.
        answers = {tuple(sample.prompt): sample.answer.tolist() for sample in samples}
        calling, answering, _ = served[0]
        learned = calling + answers[tuple(calling)]
        assert answering[: len(learned)] == learned
        call, answer = server.detokenize([answers[tuple(p)] for p in (calling, answering)])
        assert call.startswith("<think>Look it up.</think>") and '{"city": "Tromsø 0"}' in call
        assert answer == "<think>Say it.</think>Half past nine.<|end|>"

        text = write(tmp_path / "text.jsonl", [{"text": server.detokenize([answering])[0]}])
        [templated] = read_prompts(text)
        assert server.tokenize(templated) == Chat(target.folder).prompt(templated) == calling


def test_a_launchs_own_template_gives_the_servers_prompts(launch, tmp_path):
    target = tiny.Target(tmp_path / "target", max_position_embeddings=2048)
    (tmp_path / "other.jinja").write_text("\n{{ mood }}\\n" + agent_chats.THINK_TAGS + "\n\n")
    own = ["--chat-template", str(tmp_path / "other.jinja"), "--default-chat-template-kwargs"]
    own += ['{"mood": "calm", "enable_thinking": false}']
    rows, chat = logged_requests(), Chat(target.folder, own)
    chats = read_prompts(write(tmp_path / "log.jsonl", rows), whole=True)
    with launch(*eagle.flags(target, graphs=eagle.EAGER), *own) as server:
        for row, turns in zip(rows, chats, strict=True):
            ours = [sample.prompt for sample in chat.given_answers(turns)]
            assert ours == list(served_prompts(server, row))


def test_smollm3s_own_template_and_tokenizer_give_the_servers_prompts(launch, tmp_path):
    target = tiny.Target(tmp_path / "target", vocab_size=128256, max_position_embeddings=2048)
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM3-3B", file), target.folder / file)
    rows, chat = logged_requests(), Chat(target.folder)
    chats = read_prompts(write(tmp_path / "log.jsonl", rows), whole=True)
    with launch(*eagle.flags(target, graphs=eagle.EAGER)) as server:
        for row, turns in zip(rows, chats, strict=True):
            ours = [chat.prompt(turns), *(sample.prompt for sample in chat.given_answers(turns))]
            assert ours == list(served_prompts(server, row))
    [omission] = [line for line in chat.omissions() if "tool calls" in line]
    assert omission.startswith("in 6 of the chats")


@pytest.mark.parametrize(
    ("template", "family"),
    [("gptoss", "gpt_oss"), ("qwen3", "qwen3"), ("qwen3_5_think", "qwen3"), ("glm4moe", "llama")],
)
def test_published_templates_give_the_servers_prompts_and_whole_answers(
    launch, tmp_path, template, family
):
    """The models' own templates, of which Hugging Face's TRL ships copies."""
    target = tiny.Target(tmp_path / "target", family, max_position_embeddings=4096)
    published = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    shutil.copyfile(published, target.folder / "chat_template.jinja")
    rows = [{"messages": agent_chats.messages(), **options} for options in OPTIONS[:2]]
    chats, chat = read_prompts(write(tmp_path / "log.jsonl", rows), whole=True), Chat(target.folder)
    with launch(*eagle.flags(target, graphs=eagle.EAGER)) as server:
        for row, turns in zip(rows, chats, strict=True):
            samples = list(chat.given_answers(turns))
            assert [sample.prompt for sample in samples] == list(served_prompts(server, row))
            call, answer = server.detokenize([sample.answer.tolist() for sample in samples])
            assert re.search(r"Look it up\..*clock.*Oslo", call, re.DOTALL)
            assert re.search(r"Say it\..*Half past nine\.", answer, re.DOTALL)
    assert chat.omissions() == []
