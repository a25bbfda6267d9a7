"""The command, from prompts to a head."""

import gc
import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from sgl_eagle3.check import Launch, check
from sgl_eagle3.cli.main import main
from sgl_eagle3.samples import Sample
from sgl_eagle3.teacher.engines import open_teacher
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from sgl_eagle3.train import budget, settings
from sgl_eagle3.train.corpus import hold_out, mix, read_usable
from sgl_eagle3.train.student import frequent_tokens
from support import tiny


def shards(out):
    return sorted(out.glob("work/*/features-*"))


def test_the_head_passes_the_check_without_a_finding(train, target, tmp_path, capsys):
    assert train(tmp_path / "head", "--draft-vocab-size=200", "--taps=8,1") == 0
    report = check(str(target.folder), str(tmp_path / "head"))
    assert report.findings == ()
    assert (report.plan.taps, report.plan.draft_vocab_size) == ((1, 8), 200)
    assert report.plan.recommended_window == 512 and report.plan.recommended.topk == 1
    for governor in ("off", "on"):
        hopper = Launch(gpus=("9.0",), eagle3_governor=governor)
        assert check(str(target.folder), str(tmp_path / "head"), hopper).passes_strictly
    assert re.match(r"expect up to .* of memory.* of disk and roughly", capsys.readouterr().out)


def test_states_beyond_the_disk_budget_are_streamed(train, tmp_path, monkeypatch):
    monkeypatch.setitem(settings._BATCH_TOKENS, "transformers", 400)
    assert train(tmp_path / "stored") == 0
    assert train(tmp_path / "mixed", f"--disk-gib={450_000 / 2**30}") == 0
    assert sum(shard.stat().st_size for shard in shards(tmp_path / "mixed")) < 450_000
    assert {s.states is None for s in read_usable(shards(tmp_path / "mixed"))} == {True, False}
    heads = (load_file(tmp_path / run / "model.safetensors") for run in ("stored", "mixed"))
    assert_close(*heads, atol=2e-2, rtol=0)

    monkeypatch.setattr(TransformersTeacher, "answer", lambda *_: pytest.fail("it answered again"))
    assert train(tmp_path / "mixed") == 0
    assert all(sample.states is not None for sample in read_usable(shards(tmp_path / "mixed")))


def test_the_target_is_unloaded_before_the_head_learns(train, tmp_path, monkeypatch):
    alive = []

    def count_targets(*_, **__):
        alive.append(sum(type(each) is TransformersTeacher for each in gc.get_objects()))

    gc.collect()
    monkeypatch.setattr("sgl_eagle3.train.run.fit", count_targets)
    assert train(tmp_path / "head", "--keep-answers") == 0
    assert alive == [0]


def test_a_run_that_stops_early_has_long_prompts_too(train, tmp_path, monkeypatch):
    monkeypatch.setitem(settings._BATCH_TOKENS, "transformers", 200)
    (tmp_path / "prompts.txt").write_text("\n".join("x" * n for n in range(1, 100)))
    assert train(tmp_path / "head", "--answer-tokens=150", "--epochs=1") == 0
    lengths = [sample.prompt_length for sample in read_usable(shards(tmp_path / "head"))]
    assert len(lengths) < 20 and max(lengths) > 60


def test_skipped_chats_are_counted_with_their_reason(train, target, tmp_path, capsys):
    model = shutil.copytree(target.folder, tmp_path / "model")
    strict = "{% if '3' in messages[0].content %}{{ raise_exception('no threes') }}{% endif %}"
    (model / "chat_template.jinja").write_text(strict + "{{ messages[0].content }}")
    assert train(tmp_path / "head", "--max-prompt-tokens=10", "--epochs=1", model=model) == 0
    said = capsys.readouterr().out
    assert re.search("skipped 13, such as 'question .*': the chat template says: no threes", said)
    assert re.search("skipped 18, .*longer than --max-prompt-tokens 10", said)


def test_reasons_that_are_not_named_are_counted(train, target, tmp_path, capsys):
    model = shutil.copytree(target.folder, tmp_path / "model")
    text = "messages[0].content"
    strict = f"{{{{ raise_exception({text}) if '3' in {text} else {text} }}}}"
    (model / "chat_template.jinja").write_text(strict)
    assert train(tmp_path / "head", "--epochs=1", model=model) == 0
    assert "skipped 8 more, for other reasons" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "texts", "lines"),
    [
        (["--keep-answers"], 15, ["skipped 15, .*the same turn", "answers end at --max-new"]),
        ([], 5, ["skipped 10, .*later turns count only with --keep-answers"]),
    ],
)
def test_a_log_that_repeats_each_history_gives_each_turn_once(
    train, target, tmp_path, capsys, options, texts, lines
):
    rows = []
    for chat in range(5):
        history = []
        for turn in range(3):
            answer = "long " * 9 if (chat, turn) == (0, 0) else "short"
            history += [{"role": "user", "content": f"q{chat}.{turn}"}]
            history += [{"role": "assistant", "content": answer}]
            rows.append(json.dumps({"messages": history}))
    (tmp_path / "prompts.txt").write_text("\n".join(rows))
    template = "{% for t in messages %}{{ t.content }}{{ '>' * (t.role == 'user') }}{% endfor %}"
    model = shutil.copytree(target.folder, tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    assert train(tmp_path / "head", "--epochs=1", *options, model=model) == 0
    assert len(read_usable(shards(tmp_path / "head"))) == texts
    said = capsys.readouterr().out
    assert all(re.search(line, said) for line in lines)


def test_only_flags_that_change_the_states_have_the_target_asked_again(
    train, tmp_path, monkeypatch
):
    def in_transformers(spec, ranks):
        return open_teacher(replace(spec, engine="transformers"), ranks)

    monkeypatch.setattr("sgl_eagle3.train.run.open_teacher", in_transformers)
    for flag, runs in (("--tp-size=2", 1), ("--tp-size=4", 1), ("--quantization=fp8", 2)):
        assert train(tmp_path / "head", "--epochs=1", "--engine=sglang", flag) == 0
        assert len(shards(tmp_path / "head")) == runs


def test_a_target_replaced_in_its_folder_is_asked_again(train, tmp_path):
    for seed in (1, 2):
        model = tiny.Target(tmp_path / "model", seed=seed).folder
        assert train(tmp_path / "head", "--epochs=1", "--draft-vocab-size=1", model=model) == 0
    assert len(shards(tmp_path / "head")) == 2


def test_a_quantized_target_is_sent_to_sglang(train, target, tmp_path, capsys):
    def quantized(config):
        return config | {"quantization_config": {"quant_method": "mxfp4"}}

    model = tiny.edited_copy(target.folder, tmp_path / "model", config=quantized)
    assert train(tmp_path / "head", model=model) == 1
    assert "add --engine sglang" in capsys.readouterr().err


def test_given_answers_are_learned_but_the_targets_own_are_measured(train, target, tmp_path):
    rows = [{"question": f"q{n}", "answer": "forty-two, as ever"} for n in range(12)]
    (tmp_path / "prompts.txt").write_text("\n".join(map(json.dumps, [*rows, {"question": "open"}])))
    template = "{% for t in messages %}{{ t.content }}{{ '>' * (t.role == 'user') }}{% endfor %}"
    model = shutil.copytree(target.folder, tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    assert train(tmp_path / "head", "--keep-answers", model=model) == 0

    decode = tiny.byte_tokenizer().decode
    answers = [decode(sample.answer) for sample in read_usable(shards(tmp_path / "head"))]
    assert len(answers) == 13 and answers.count("forty-two, as ev") == 12
    for sample in read_usable((tmp_path / "head").glob("work/*/held-out-*")):
        choices = target.logprobs(sample.tokens.tolist()).argmax(-1)
        assert choices[sample.prompt_length - 1 : -1].tolist() == sample.answer.tolist()


@pytest.mark.parametrize(
    ("changes", "dialect"),
    [
        ({"switches": ("norm_before_residual",), "embedding": "head"}, "speculators"),
        ({"hidden_size": 32, "embedding": "head", "switches": ("fc_norm",)}, None),
        ({"taps": ()}, None),
    ],
)
def test_fine_tuning_starts_at_the_given_head_and_improves_on_it(
    train, target, tmp_path, capsys, changes, dialect
):
    first = str(tiny.TrainedHead(tmp_path / "first", target, updates=15, **changes).folder)
    if dialect:
        assert (
            main(["convert", str(target.folder), first, "--out", first + "2", "--to", dialect]) == 0
        )
        first += "2"
    assert train(tmp_path / "same", "--from", first, "--learning-rate=1e-12") == 0
    saved = (load_file(tmp_path / run / "model.safetensors") for run in ("first", "same"))
    assert_close(*saved)

    capsys.readouterr()
    assert train(tmp_path / "head", "--from", first, "--epochs=4", "--learning-rate=5e-3") == 0
    before, *_, after = map(float, re.findall(r"accept length (\S+)", capsys.readouterr().out))
    assert after > before + 0.1
    old, new = (check(str(target.folder), head) for head in (first, str(tmp_path / "head")))
    assert new.findings == ()
    assert (new.plan.switches, new.plan.taps) == (old.plan.switches, old.plan.taps)


def test_a_time_limit_ends_the_run_and_still_writes_a_head(train, target, tmp_path):
    assert train(tmp_path / "head", "--minutes=0.03", "--epochs=1000000") == 0
    assert check(str(target.folder), str(tmp_path / "head")).verdict == "ok"


def test_a_run_that_cannot_fit_is_refused_with_flags_that_do(
    train, target, tmp_path, capsys, monkeypatch
):
    model = shutil.copytree(target.folder, tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 20_000}
    (model / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(budget, "free_memory", lambda _: 500 * 2**20)
    monkeypatch.setattr("sgl_eagle3.train.run.free_memory", budget.free_memory)
    too_large = ("--max-prompt-tokens=16000", "--steps=7")
    assert train(tmp_path / "head", *too_large, model=model) == 1
    assert not shards(tmp_path / "head")
    ways = re.findall(r"use (--[^;\n]+)", capsys.readouterr().err)
    assert len(ways) == 2
    for way in ways:
        assert train(tmp_path / "head", *too_large, *way.split(), "--epochs=1", model=model) == 0


def test_a_head_that_another_run_replaces_is_kept(train, tmp_path, capsys):
    out = tmp_path / "head"
    assert train(out, "--epochs=1") == train(out, "--epochs=1") == 0
    assert not list(out.glob("earlier-head-*"))
    first = {name: (out / name).read_bytes() for name in ("config.json", "model.safetensors")}
    assert train(out, "--epochs=2") == 0
    [kept] = out.glob("earlier-head-*")
    assert {file.name: file.read_bytes() for file in kept.iterdir()} == first
    assert (out / "model.safetensors").read_bytes() != first["model.safetensors"]
    said = capsys.readouterr().out
    assert kept.name in said and f"does not need {out / 'work'}\n" in said


def test_no_folder_with_the_users_files_is_called_disposable(train, tmp_path, capsys):
    notes = tmp_path / "head/work/earlier-head-0a1b2c3d/config.json"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    assert train(tmp_path / "head", "--epochs=1") == 0
    [spare] = re.findall("does not need (.*)", capsys.readouterr().out)
    shutil.rmtree(spare)
    assert notes.read_text() == "mine" and not shards(tmp_path / "head")


def test_what_was_learned_from_the_prompts_is_for_its_owner_only(train, target, tmp_path):
    out, copy = tmp_path / "head", tmp_path / "copy"
    assert train(out, "--epochs=1") == 0
    assert main(["convert", str(target.folder), str(out), "--out", str(copy)]) == 0
    found = [*out.glob("*.*"), *out.glob("work/[!.]*"), *out.glob("work/*/*"), *copy.iterdir()]
    assert len(found) == 9 and {path.stat().st_mode & 0o077 for path in found} == {0}


def test_the_servers_chat_template_and_its_variables_are_applied(train, tmp_path):
    template, decode = tmp_path / "other.jinja", tiny.byte_tokenizer().decode
    flags = ["--chat-template", template, "--default-chat-template-kwargs", '{"mood": "calm"}']
    for opening in ("A", "B"):  # the file's text counts, and not its name
        template.write_text(opening + "{{ mood }}:{{ messages[0].content }}\n")
        assert train(tmp_path / "head", "--epochs=1", *flags) == 0
    openings = {decode(sample.prompt)[:9] for sample in read_usable(shards(tmp_path / "head"))}
    assert openings == {"Acalm:que", "Bcalm:que"}


def test_no_chat_is_both_learned_and_held_out(train, target, tmp_path, capsys, monkeypatch):
    def chat(name):
        roles = ("user", "assistant") * 6
        return [{"role": role, "content": f"{name}{at}"} for at, role in enumerate(roles)]

    rows = (json.dumps({"messages": chat(name)}) for name in "ABCDEFGHIJKL")
    (tmp_path / "prompts.txt").write_text("\n".join(rows))
    # As Mistral's does with a system prompt, it leaves the turns no prefix in common.
    template = tmp_path / "last.jinja"
    template.write_text(
        "{{ messages | selectattr('role', 'eq', 'user') | list | length }}"
        "{% for t in messages %}{{ t.content }}{{ '>' * (t.role == 'user') }}{% endfor %}"
    )
    learned = []
    monkeypatch.setattr("sgl_eagle3.train.run.fit", lambda _, texts, **__: learned.extend(texts))
    assert train(tmp_path / "head", "--keep-answers", "--chat-template", template) == 0
    held_out = read_usable((tmp_path / "head").glob("work/*/held-out-*"))
    to_learn, apart = ({text.prompt[1] for text in side} for side in (learned, held_out))
    assert (len(to_learn), len(apart)) == (10, 2) and not to_learn & apart
    assert "on 8 held-out texts of 2 chats, too few" in capsys.readouterr().out


def test_a_model_is_never_overwritten(train, target, tmp_path, capsys):
    copy = shutil.copytree(target.folder, tmp_path / "copy")
    assert train(copy, model=copy) == 1
    (copy / "work").mkdir()  # the user's own
    assert train(copy) == 1
    (copy / "work").rmdir()
    assert capsys.readouterr().err.count("already holds a model") == 2
    assert {f.name for f in copy.iterdir()} == {f.name for f in target.folder.iterdir()}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-prompt-tokens=3"], "longer than --max-prompt-tokens 3"),
        (["--max-new-tokens=1"], "or --max-new-tokens"),
        (["--engine=sglang", "--pp-size=2"], "recorded with --pp-size"),
        (["--engine=sglang", "--attention-data-parallel-size=2"], "recorded with --attn-dp-size"),
        (["--max-new-tokens=600"], "context of 512"),
        (["--taps=2,9"], "layers from 1 to 8"),
        (["--tp-size", "2"], "add --engine sglang"),
        (["--chat-template=chatml"], "ends in .jinja"),
        (["--chat-template=absent.jinja"], "cannot read --chat-template"),
        (["--default-chat-template-kwargs=[]"], "not a JSON object"),
        (["--engine=sglang", "--lora-paths=a"], "merge the adapter"),
        (["--engine=sglang", "--context-length=16"], "context of 16"),
        (["--from", "a", "--taps=1,2"], "leave out --taps"),
    ],
)
def test_wrong_options_are_explained(train, tmp_path, capsys, options, cause):
    assert train(tmp_path / "head", *options) == 1
    assert cause in capsys.readouterr().err


def test_files_take_turns_until_they_run_out():
    mixed = mix([["a1", "a2", "a3"], ["b1"]], seed=0)
    assert [row[0] for row in mixed] == list("abaa") and len(set(mixed)) == 4


def test_a_repeated_prompt_is_never_both_learned_and_held_out():
    samples = [Sample(torch.tensor([number % 20, 1, 2]), None, 1) for number in range(100)]
    learned, held = ({sample.prompt[0] for sample in part} for part in hold_out(samples))
    assert len(held) == 3 and learned == set(range(20)) - held


def test_enough_long_texts_are_held_out_for_an_interval():
    samples = [Sample(torch.full([8000], number), None, 7990) for number in range(200)]
    assert len(hold_out(samples)[1]) == 10


def test_the_draft_vocabulary_takes_used_tokens_and_pads_with_the_lowest_ids():
    samples = [Sample(torch.tensor([90, 70, 70]), None, 1)] * 2
    assert frequent_tokens(samples, 100, 5).tolist() == [0, 1, 2, 70, 90]
