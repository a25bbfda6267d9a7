"""From a log to the requests that `bench` sends, and the order in which it sends them."""

import json
import threading
import time
from types import SimpleNamespace

import pytest

from sgl_eagle3.bench.replay import each_turn, requests_of
from sgl_eagle3.bench.turns import Load, Request, alternate
from sgl_eagle3.prompts import scan_prompts
from sgl_eagle3.prompts.logged import to_request
from sgl_eagle3.servers.client import GREEDY, Answer
from support.agent_chats import TOOLS

CHAT = "/v1/chat/completions"


def said(text):
    """A message for each letter. The assistant's are capitals."""
    return [{"role": "assistant" if c.isupper() else "user", "content": c} for c in text]


@pytest.fixture
def scan(tmp_path):
    def scan(*rows):
        (tmp_path / "log.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return scan_prompts(tmp_path / "log.jsonl", True, to_request)

    return scan


def requests(found, **given):
    def tokenize(chat):
        if "tokens" in chat[0]:
            return list(chat[0]["tokens"].prompt)
        return "".join(message["content"] for message in chat)

    server = SimpleNamespace(tokenize=tokenize)
    return list(requests_of(server, each_turn(found.conversations), Request([]), given, []))


def sent(request):
    return request.sampling.route, request.sampling.params(request.max_new_tokens)


def test_a_request_goes_to_its_route_with_its_own_fields(scan):
    settings = {"stop": "\n", "top_p": 0.5, "a_field_of_tomorrow": 1, "tool_choice": "required"}
    chat = {"messages": said("a"), "tools": TOOLS, "response_format": {"type": "json_object"}}
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "null"}}}
    found = scan(
        {"at": 1, "request": chat | settings | {"max_completion_tokens": 7}, "response": "A"},
        {"body": json.dumps({"model": "m", "prompt": "b", "extra_body": {"ebnf": "root ::= x"}})},
        {"input_ids": [1, 2], "sampling_params": {"regex": "c+", "max_new_tokens": 9}},
        {"prompt": "d", "json_schema": '{"type": "null"}', "temperature": "0"},
    )
    assert list(map(sent, asked := requests(found))) == [
        (CHAT, chat | settings | {"max_tokens": 7}),
        ("/v1/completions", {"ebnf": "root ::= x", "max_tokens": 128}),
        ("/generate", {"regex": "c+", "max_new_tokens": 9}),
        (
            CHAT,
            {"messages": said("d"), "response_format": schema, "temperature": 0, "max_tokens": 128},
        ),
    ]
    assert [each.sampling.is_greedy for each in asked] == [False, False, False, True]


def test_flags_win_over_the_log(scan):
    row = {"messages": said("a"), "temperature": 0.7, "max_tokens": 900, "min_tokens": 50}
    [request] = requests(scan(row), temperature=0, max_new_tokens=5)
    assert request.sampling.is_greedy
    assert sent(request)[1] == row | {"temperature": 0, "max_tokens": 5, "min_tokens": 5}


def test_a_data_sets_columns_are_no_settings(scan):
    rows = {"turns": ["a", "b"], "task": "writing"}, {"prompt": "c", "model": "m", "seed": "d"}
    assert requests(scan(*rows)) == [Request("a", 128, GREEDY), Request("c", 128, GREEDY, chat=1)]


WITHHELD = """
    lora_path custom_logit_processor custom_params image_data audio_data video_data images_config
    mm_processor_kwargs bootstrap_host session_params watermark api_key Authorization headers
    access_token chat_template model rid user n cache_salt routed_dp_rank return_hidden_states
"""


@pytest.mark.parametrize(
    "row",
    [
        lambda fields: {"messages": said("a"), **fields},
        lambda fields: {"messages": said("a"), "stop": "b", "extra_body": fields},
        lambda fields: {"prompt": "a", "stop": "b", **fields},
        lambda fields: {"text": "a", "sampling_params": fields},
    ],
    ids=["chat", "extra_body", "completion", "generate"],
)
def test_no_address_file_code_or_key_is_passed_on(scan, row):
    fields = dict.fromkeys(WITHHELD.split(), "private")
    found = scan({"request": row(fields), "cookie_jar": "private", "peer": "private"})
    [request] = requests(found)
    assert "private" not in repr(request)
    assert found.left_out[0].reason.startswith("what is not sent again: access_token, api_key, ")


def test_rows_that_would_have_a_server_fetch_something_are_skipped(scan):
    outside, inside = {"$ref": "file:///schema.json"}, {"$ref": "#/$defs/a"}
    picture = [{"type": "image_url", "image_url": {"url": "file:///a.png"}}]
    found = scan(
        {"model": "m", "messages": [{"role": "user", "content": picture}]},
        {"model": "m", "messages": said("a"), "tools": [{"name": "f", "parameters": outside}]},
        {"text": "a", "sampling_params": {"json_schema": json.dumps(outside)}},
        {"text": "a", "sampling_params": {"json_schema": json.dumps(inside)}},
        {"prompt": "a", "temperature": [1]},
    )
    assert [row.line for row in found.bad_rows] == [1, 2, 3, 5]


def test_each_turn_is_sent_once_with_its_logged_history(scan):
    rows = [{"messages": said(text)} for text in ("a", "xXyYzZ", "aAb", "aAbBcCd", "a")]
    rows += [{"messages": said("pPqQ"), "model": "m", "continue_final_message": True}]
    rows += [{"input_ids": ids} for ids in ([1, 2], [1, 3], [1, 2, 9, 4])]
    assert [(each.prompt, each.chat, each.turn) for each in requests(scan(*rows))] == [
        *[("a", 0, 0), ("x", 1, 0), ("xXy", 1, 1), ("xXyYz", 1, 2)],
        *[("aAb", 0, 1), ("aAbBc", 0, 2), ("aAbBcCd", 0, 3), ("a", 7, 0)],
        *[("p", 8, 0), ("pPqQ", 8, 1), ([1, 2], 10, 0), ([1, 3], 11, 0), ([1, 2, 9, 4], 10, 1)],
    ]


def test_a_turn_waits_for_the_one_before_while_other_chats_go_on():
    running, overlaps, both = [], [], threading.Barrier(2, timeout=30)

    def answer(prompt, tokens, *_):
        if tokens == 128:  # not the warm-up
            overlaps.extend(other for other in running if other[0] == prompt[0])
            running.append(prompt)
            if prompt[1] == 0:
                both.wait()
            time.sleep(0.1 if prompt == [0, 0] else 0)
            running.remove(prompt)
        return Answer(prompt, 0, [], 0, 0)

    chats = [Request([chat, turn], chat=chat, turn=turn) for chat in (0, 1) for turn in range(3)]
    [turn] = alternate([SimpleNamespace(name="", answer=answer)], Load(chats, concurrency=2))
    assert not overlaps and len(turn.answers) == 6
