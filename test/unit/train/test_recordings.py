"""`train` and `probe` on what --eagle3-record has kept."""

import random

import pytest

from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.target import read_target
from sgl_eagle3.errors import UserError
from sgl_eagle3.probe.texts import usable_prompts
from sgl_eagle3.prompts import read_prompts, reader, recorded
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.traffic.segments import Exchange, exchange_line, header_line, segment_name
from sgl_eagle3.train import answering, fit


@pytest.fixture
def name(target):
    spec = read_target(Folder(target.folder))
    return f"{spec.layers}x{spec.hidden_size}, {spec.vocab_size} tokens"


@pytest.fixture
def record(tmp_path, name):
    def write(texts, target=name, tail=b""):
        (folder := tmp_path / "traffic").mkdir(exist_ok=True)
        path = folder / segment_name(1 + len(list(folder.iterdir())), 1)
        lines = [exchange_line(Exchange(1.0, *text)) for text in texts]
        path.write_bytes(b"".join([header_line(target), *lines, tail]))
        return path

    return write


def chats(count, turns):
    rng = random.Random(0)
    for number in range(count):
        history = [5, 6, 10 + number]
        for _ in range(turns):
            prompt, answer = history + rng.choices(range(99), k=4), rng.choices(range(99), k=8)
            yield prompt, answer
            history = prompt + answer


def tokens(conversations):
    return [tuple(map(list, recorded.tokens_of(chat)[:2])) for chat in conversations]


def test_recorded_answers_are_learned_as_they_are_and_chats_are_held_out_whole(
    record, train, tmp_path, monkeypatch
):
    texts, collect, found = list(chats(20, 3)), answering.Answering.collect, []
    record(texts[:31])
    record(chats(30, 1), target="80x8192, 128256 tokens")
    folder = record(texts[31:]).parent

    def watched(*arguments):
        found.append(collect(*arguments))
        return found[-1]

    monkeypatch.setattr(answering.Answering, "collect", watched)
    assert train(tmp_path / "head", "--prompts", folder, "--epochs=1") == 0
    learned, held_out = (
        sorted((text.prompt, text.answer.tolist()) for text in side)
        for side in (found[0].to_learn, found[0].held_out)
    )
    apart = {prompt[2] for prompt, _ in held_out}  # the chat's number
    assert apart and all(text in texts for text in held_out)
    assert learned == sorted(text for text in texts if text[0][2] not in apart)


def test_an_interrupted_run_resumes_though_the_recording_grows_and_the_next_is_new(
    record, train, tmp_path, monkeypatch
):
    texts, save = list(chats(60, 1)), fit.write_checkpoint
    words = ("--prompts", record(texts[:30]).parent, "--epochs=1")
    whole, head = (tmp_path / name / "model.safetensors" for name in ("whole", "head"))
    assert train(whole.parent, *words) == 0

    def save_then_interrupt(path, values):
        save(path, values)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(fit, "write_checkpoint", save_then_interrupt)
        assert train(head.parent, *words) == 130
    record(texts[30:])
    assert train(head.parent, *words) == 0 and head.read_bytes() == whole.read_bytes()
    assert train(head.parent, *words) == 0 and head.read_bytes() != whole.read_bytes()


def test_a_recording_of_another_target_is_refused(record, train, name, tmp_path, capsys):
    path = record(chats(20, 1), target="80x8192, 128256 tokens")
    assert train(tmp_path / "head", "--prompts", path) == 1
    assert f"another target (80x8192, 128256 tokens; this is {name})" in capsys.readouterr().err


def test_a_folder_is_read_while_its_server_writes_and_prunes(record, monkeypatch):
    texts = list(chats(4, 1))
    pruned = record(texts[:1])
    record(texts[1:3], tail=b'{"time":2.0,"prompt":[1,')
    record([], tail=b'{"ti')
    record([]).write_bytes(b"")
    record(texts[3:])
    listed = recorded.segment_files(pruned.parent)
    pruned.unlink()
    monkeypatch.setattr(reader, "segment_files", lambda _: listed)
    assert tokens(read_prompts(pruned.parent)) == texts[1:]


def test_what_no_model_could_read_is_skipped(record, caplog):
    bad = [([], [1]), ([-1], [1]), (["a"], [1]), ([1], [0.5]), ([2**40], [1]), ([1], [300])]
    found = read_prompts(record([*bad, ([1], [299])], target="2x8, 300 tokens"))
    assert tokens(recorded.of_target(found, 2, 8, 300)) == [([1], [299])]
    assert "skipped 5 of 7 rows" in caplog.text and "beyond the target's 300" in caplog.text


def test_a_later_format_an_empty_folder_and_too_large_a_one_are_refused(record, monkeypatch):
    folder = (path := record([])).parent
    with pytest.raises(UserError, match="holds no recorded request"):
        read_prompts(folder)
    path.write_bytes(path.read_bytes().replace(b'"1"', b'"2"'))
    with pytest.raises(UserError, match="version 2 of its format"):
        read_prompts(folder)
    monkeypatch.setattr(recorded, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="the limit for a recording"):
        read_prompts(folder)


def test_probe_asks_the_recorded_prompts(record, target):
    texts = list(chats(2, 2))
    asked = usable_prompts(Chat(target.folder), read_prompts(record(texts)), longest=100)
    assert asked == [prompt for prompt, _ in texts]
