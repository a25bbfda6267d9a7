"""What goes wrong only with a wide target, a long run or a second one."""

import shutil
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open

from sgl_eagle3.checkpoint import tensors
from sgl_eagle3.checkpoint.export import write_folder
from sgl_eagle3.checkpoint.tensors import TensorBytes
from sgl_eagle3.errors import UserError
from sgl_eagle3.model.drafter import TargetWeights
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import Sample
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from sgl_eagle3.train import corpus, fit, settings, storage, student, timetable
from sgl_eagle3.train.settings import Recipe
from sgl_eagle3.train.workspace import open_work_folder
from support import tiny


def answers(out):
    return corpus.read_usable(sorted(out.glob("work/*/features-*")))


@pytest.fixture
def clock(monkeypatch):
    """The time that `train` sees, which passes only when a test says so."""
    clock = SimpleNamespace(now=time.monotonic())
    clock.monotonic = lambda: clock.now
    for module in ("cli.train", "train.answering", "train.fit", "train.timetable"):
        monkeypatch.setattr(f"sgl_eagle3.{module}.time", clock)

    def charge(owner, name, seconds):
        original, calls = getattr(owner, name), []

        def slow(*args, **options):
            calls.append(clock.now)
            clock.now += seconds
            return original(*args, **options)

        monkeypatch.setattr(owner, name, slow)
        return calls

    clock.charge = charge
    return clock


def test_a_tensor_is_written_in_pieces(monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK_BYTES", 4)
    tensor = torch.arange(10, dtype=torch.uint8).view(2, 5).T
    assert list(TensorBytes.from_torch(tensor).chunks()) == [b"\0\5\1\6", b"\2\7\3\10", b"\4\11"]


@pytest.mark.slow
def test_an_lm_head_of_over_2_gib_is_written(tmp_path):
    lm_head = torch.empty(152_064, 8192, dtype=torch.bfloat16)
    lm_head[0], lm_head[-1] = 1, 2
    write_folder({}, {"lm_head.weight": TensorBytes.from_torch(lm_head)}, tmp_path / "head")
    with safe_open(tmp_path / "head/model.safetensors", "pt") as file:
        rows = file.get_slice("lm_head.weight")
        assert rows[0].eq(1).all() and rows[152_063].eq(2).all()
    shutil.rmtree(tmp_path / "head")


def test_a_second_run_into_a_folder_is_refused(train, tmp_path, capsys):
    with open_work_folder(tmp_path / "head", [], TrainGroup()) as work:
        assert train(tmp_path / "head") == 1
        assert [path.name for path in work.iterdir()] == [".lock"]
    assert "another `train` is using" in capsys.readouterr().err


def test_a_batch_is_read_and_written_a_few_texts_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "READ_TOKENS", 6000)
    path, written = tmp_path / "features.safetensors", []

    def read(texts):
        written.append(sum(file.stat().st_size for file in tmp_path.iterdir()) // 20_000)
        return [text[:, None].expand(-1, 2).bfloat16() for text in texts]

    samples = [Sample(torch.full((3000,), number), None, 5) for number in range(6)]
    storage.write_shard(path, samples, True, SimpleNamespace(read=read))
    assert written == [0, 8, 9]  # 144,000 bytes of tokens, and 24,000 for each pair of texts
    found = [sample.states.unique().tolist() for sample in storage.read_shard(path)]
    assert found == [[number] for number in range(6)]


def test_answers_outlive_a_failure_to_read_their_states(train, tmp_path, monkeypatch):
    answer = TransformersTeacher.answer

    def without_states(*args):  # as SGLang gives them
        return [Sample(each.tokens, None, each.prompt_length) for each in answer(*args)]

    def fail(*_):
        raise UserError("no room", "make some")

    monkeypatch.setattr(TransformersTeacher, "answer", without_states)
    monkeypatch.setattr(TransformersTeacher, "read", fail)
    assert train(tmp_path / "head") == 1
    assert [len(sample.answer) for sample in answers(tmp_path / "head")] == [16] * 40


def test_one_rank_solves_the_copying_start_with_the_nodes_threads(target, monkeypatch):
    weights, sizes, threads = TargetWeights.load(target.folder), torch.ones(4 * tiny.HIDDEN), []
    monkeypatch.setattr(
        student, "start_copying", lambda *_: threads.append(torch.get_num_threads())
    )
    for rank in range(2):
        student.new_drafter(
            tiny.PLAN, weights, [], sizes, Recipe(), TrainGroup(rank, on_this_node=2)
        )
    assert threads == [2] and torch.get_num_threads() == 1


def test_answers_are_cut_when_their_time_is_over(target):
    teacher = TransformersTeacher(target.folder, (2,), (), torch.device("cpu"))
    prompts, counts = tiny.prompts(3, 7), []
    whole = teacher.answer(prompts, 24)
    cut = teacher.answer(prompts, 99, lambda count: counts.append(count) or sum(counts) < 40)
    assert counts == [2] * 20
    for short, long in zip(cut, whole, strict=True):
        assert short.tokens.equal(long.tokens[:-4]) and len(short.states) == len(short.tokens) - 1


def test_a_slow_target_and_a_slow_disk_keep_the_time(train, tmp_path, clock, monkeypatch, capsys):
    monkeypatch.setitem(settings._BATCH_TOKENS, "transformers", 10_000)
    started = clock.now
    clock.charge(TransformersTeacher, "__init__", 20)
    clock.charge(TransformersTeacher, "_forward", 3)  # a whole batch would take 600 seconds
    updates = clock.charge(fit.Learner, "update", 5)
    saves = clock.charge(fit, "write_checkpoint", 15)
    assert train(tmp_path / "head", "--minutes=4", "--max-new-tokens=200", "--epochs=999") == 0
    assert updates[0] - started == pytest.approx(20 + 0.45 * 220, abs=3)
    assert 216 < clock.now - started <= 240
    assert len(saves) == 2
    assert {len(sample.answer) for sample in answers(tmp_path / "head")} <= {32, 33}
    assert "warning: a new head learns little" in capsys.readouterr().out.splitlines()[1]


def test_an_interruption_waits_until_it_is_a_small_share_of_the_time(clock):
    interruption = timetable.Interruption()
    assert interruption.stays_within(0.02)
    with interruption.timed():
        clock.now += 10
    clock.now += 480
    assert not interruption.stays_within(0.02)
    clock.now += 20
    assert interruption.stays_within(0.02)


def test_a_silent_run_says_what_it_is_doing(monkeypatch):
    monkeypatch.setattr(timetable, "_SILENT_SECONDS", 0.001)
    lines, heard = [], threading.Event()
    output = timetable.Heartbeat(
        lambda line: (lines.append(line), heard.set()), -3600 + time.monotonic()
    )
    with output.beating("loading the target"):
        assert heard.wait(60)
    assert lines[0].startswith("  1:00:") and lines[0].endswith("  loading the target")


@pytest.mark.slow
def test_held_out_prompts_are_answered_in_batches_that_fit(train, tmp_path, monkeypatch):
    monkeypatch.setitem(settings._BATCH_TOKENS, "transformers", 80)
    rows = (f'{{"question": "question {n}", "answer": "as ever"}}' for n in range(10, 50))
    (tmp_path / "prompts.txt").write_text("\n".join(rows))
    answer, sizes = TransformersTeacher.answer, []

    def count(teacher, prompts, *more):
        sizes.append(len(prompts))
        return answer(teacher, prompts, *more)

    monkeypatch.setattr(TransformersTeacher, "answer", count)
    assert train(tmp_path / "head", "--keep-answers", "--epochs=1") == 0
    assert sorted(sizes) == [1, 2, 2]
