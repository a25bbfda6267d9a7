"""One run from start to end: the target answers, the head learns, and the head is written."""

import contextlib
import functools
import gc
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from sgl_eagle3.checkpoint.export import stock_gaps, write_head
from sgl_eagle3.checkpoint.head import read_head
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.model import acceptance
from sgl_eagle3.model.drafter import Drafter
from sgl_eagle3.model.loading import TargetWeights, load_drafter
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.ranks import TrainGroup, join_ranks
from sgl_eagle3.samples import Sample, Teacher, answer_tokens, passes, with_states
from sgl_eagle3.servers.flags import local_head, local_target
from sgl_eagle3.servers.server import Spawn, spawn_sglang
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.teacher.engines import TeacherSpec, open_teacher
from sgl_eagle3.teacher.in_sglang import require_recordable
from sgl_eagle3.train import corpus, design, estimate
from sgl_eagle3.train.budget import Budget, Workload, free_memory
from sgl_eagle3.train.fit import Learner, Progress, fit
from sgl_eagle3.train.recipe import Recipe
from sgl_eagle3.train.settings import Settings
from sgl_eagle3.train.storage import read_manifest, write_manifest
from sgl_eagle3.train.student import Student, channel_sizes, new_drafter
from sgl_eagle3.train.window import covering_window, usual_window
from sgl_eagle3.train.workspace import digest, fingerprint, open_work_folder, publish_head

Say = Callable[[str], None]

_ANSWERING_SHARE = 0.45  # of --minutes
_SAMPLED_CHATS = 256  # for the estimate
_SAMPLED_TOKENS = 16_000  # for the sizes of the states


def train(settings: Settings, say: Say, spawn: Spawn = spawn_sglang) -> None:
    with join_ranks() as ranks, contextlib.ExitStack() as running_target:
        torch.set_flush_denormal(True)  # tiny probabilities otherwise slow a CPU down many times
        running_target.callback(torch.set_flush_denormal, False)
        run = _Run(settings, ranks, say if ranks.rank == 0 else lambda _: None)
        run.start(running_target.enter_context(contextlib.ExitStack()), spawn)


class _Run:
    def __init__(self, settings: Settings, ranks: TrainGroup, say: Say) -> None:
        self.started, self.ranks, self.say = time.monotonic(), ranks, say
        self.seconds = 60 * (settings.minutes or math.inf)
        files = [read_prompts(name, whole=settings.keep_answers) for name in settings.prompts]
        self.conversations = corpus.mix(files, seed=0)
        flags = settings.launch_flags
        require_recordable(flags)
        self.folder = local_target(settings.target, flags)
        self.first_head = local_head(settings.start_from, flags) if settings.start_from else None
        if self.first_head:
            self.plan = design.plan_fine_tuning(self.folder, self.first_head)
        else:
            self.plan = design.plan_new_head(self.folder, settings.draft_vocab_size, settings.taps)
        self.target, _ = design.read_text_target(self.folder)
        if self.target.quantization and settings.engine == "transformers":
            raise UserError(
                f"the target is quantized ({shown(self.target.quantization)})",
                "add --engine sglang, which runs it as it will be served",
            )
        self.settings = settings = _within_context(settings, self.target.context_length)
        self.chat = Chat(self.folder)
        recipe = Recipe(settings.steps, settings.epochs).for_head(self.plan, bool(self.first_head))
        self.recipe = replace(recipe, learning_rate=settings.learning_rate or recipe.learning_rate)
        limits = (settings.max_prompt_tokens, settings.max_new_tokens, settings.batch_tokens)
        name = digest(fingerprint(self.folder), self.plan.taps, limits, self.conversations)
        inputs = [self.folder, self.first_head or self.folder]
        self.work = open_work_folder(settings.out, name, inputs, ranks)

    def start(self, running_target: contextlib.ExitStack, spawn: Spawn) -> None:
        settings, ranks = self.settings, self.ranks
        budget = self._budget()
        self.say(budget.describe())
        budget.require_room(self.work)

        engine = (settings.engine, settings.launch_flags, self.work / "target.log", spawn)
        spec = TeacherSpec(self.folder, self.plan.taps, self.chat.stops, *engine)

        @functools.cache
        def teacher() -> Teacher:
            started = running_target.enter_context(open_teacher(spec, ranks))
            if budget.streams:  # only now is it known how much a server takes
                budget.require_memory(free_memory(ranks))
            return started

        store = corpus.Corpus(self.work, settings, ranks, teacher, estimate.state_bytes(self.plan))
        samples, held_out = self._answers(store)
        if any(sample.states is None for sample in samples + held_out):
            self._require_one_node_for_streaming()
            streamed_from = teacher()
        else:
            streamed_from = None
            teacher.cache_clear()
            running_target.close()  # its memory is now the head's
            gc.collect()
        budget.require_memory(free_memory(ranks))
        window, checkpoint = self._window_and_checkpoint(samples)
        self.plan = replace(self.plan, recommended_window=window, draft_window=window)
        self._export(self._learn(samples, held_out, streamed_from, checkpoint))

    def _budget(self) -> Budget:
        sampled = self.conversations[:_SAMPLED_CHATS]
        found = corpus.Texts(sampled, self.chat, self.settings)
        if not (first := list(found)):
            raise self._too_few(0, found)
        texts = len(first) * len(self.conversations) / len(sampled)
        workload = Workload.of(first, texts, self.settings)
        cost = estimate.TargetCost.of(self.folder, self.plan, self.target.dtype)
        budget = Budget(self.settings, self.plan, self.recipe, cost, workload, self.ranks)
        if budget.streams:
            self._require_one_node_for_streaming()
        return budget

    def _answers(self, store: corpus.Corpus) -> tuple[list[Sample], list[Sample]]:
        settings, ranks = self.settings, self.ranks
        manifest = self.work / f"answers-{digest(settings.answer_tokens, settings.minutes)}.json"
        wanted = read_manifest(manifest) if ranks.broadcast(manifest.exists()) else None
        samples: list[Sample] = []
        count = 0
        texts = corpus.Texts(self.conversations, self.chat, settings)
        for shards in store.grow(iter(texts)):
            samples += corpus.read_usable(shards[count:wanted])
            count, tokens = len(shards[:wanted]), answer_tokens(samples)
            self.say(f"{len(samples):,} answers so far, {tokens:,} tokens")
            is_late = time.monotonic() - self.started > _ANSWERING_SHARE * self.seconds
            is_enough = tokens >= settings.answer_tokens or (is_late and len(samples) > 1)
            if count == wanted or (wanted is None and ranks.broadcast(is_enough)):
                break
        if ranks.rank == 0:
            write_manifest(manifest, count)
        samples, held_out = corpus.hold_out(samples)
        if samples and settings.keep_answers:  # a server accepts only what the target would say
            held_out = store.answered_by_target(held_out, count)
        if not samples or not held_out:
            raise self._too_few(len(held_out), texts)
        for line in texts.skipped():
            self.say(line)
        return samples, held_out

    def _window_and_checkpoint(self, samples: list[Sample]) -> tuple[int | None, Path]:
        """A window names the checkpoint only if it hides something in these texts."""
        start = self.first_head and fingerprint(self.first_head)
        run = (self.plan, self.recipe, start, self.settings.minutes, len(samples))
        unwindowed = self.work / f"fit-{digest(*run)}.pt"
        lengths = [len(sample.tokens) for sample in samples]
        if self.settings.window is not None:
            window = self.settings.window or None
        elif self.first_head:
            window = self.plan.recommended_window
        elif self.ranks.broadcast(unwindowed.exists()):  # a run ends as it began
            window = covering_window(max(lengths))
        else:
            window = usual_window(lengths)
        if window is None or (window >= max(lengths) and not self.plan.sliding_window):
            return window, unwindowed
        return window, self.work / f"fit-{digest(*run, window)}.pt"

    def _learn(
        self, samples: list[Sample], held_out: list[Sample], teacher: Teacher | None, saved: Path
    ) -> Drafter:
        torch.manual_seed(0)
        plan, recipe, weights = self.plan, self.recipe, TargetWeights.load(self.folder)
        sizes = channel_sizes(with_states(next(passes(samples, _SAMPLED_TOKENS)), teacher))
        if self.first_head:
            drafter = load_drafter(plan, read_head(Folder(self.first_head)), weights)
        else:
            drafter = new_drafter(plan, weights, samples, sizes, recipe)
        student = Student(drafter, weights, sizes, recipe, self.ranks.device)
        del weights

        def report(progress: Progress) -> None:
            measured = self._measure(drafter, held_out, teacher)
            self.say(f"{progress.done:4.0%}  loss {progress.loss:.3f}  {measured}")

        self.say(f"learning from {len(samples):,} answers; {len(held_out)} are held out")
        if self.first_head:
            self.say(f"at the start      {self._measure(drafter, held_out, teacher)}")
        fit(
            Learner(student, self.ranks, teacher),
            samples,
            seconds=max(1, self.started + self.seconds - time.monotonic()),
            checkpoint=saved,
            report=report,
        )
        self.say(f"at the end        {self._measure(drafter, held_out, teacher)}")
        return student.finished()

    def _measure(
        self, drafter: Drafter, held_out: Sequence[Sample], teacher: Teacher | None
    ) -> str:
        steps, ranks = self.recipe.steps, self.ranks
        mine = [
            each
            for some in passes(held_out[ranks.rank :: ranks.count])
            for text in acceptance.rounds(drafter, with_states(some, teacher), steps)
            for each in text
        ]
        rounds = list(itertools.chain(*ranks.all_gather(mine)))
        rates = " ".join(f"{rate:.3f}" for rate in acceptance.by_position(rounds, steps))
        return f"acceptance {rates}  accept length {acceptance.accept_length(rounds):.3f}"

    def _export(self, drafter: Drafter) -> None:
        plan, out = self.plan, self.settings.out
        if self.ranks.rank == 0:
            mapped = plan if plan.token_map == "none" else replace(plan, token_map="d2t")
            write_head(mapped, drafter.tensors(), self.work / "head")
            if kept := publish_head(self.work / "head", out):
                self.say(f"the head that was there before is now in {shown(kept)}")
        self.say(f"the head is in {shown(out)}; serving it does not need {shown(self.work.parent)}")
        if window := plan.recommended_window:
            self.say(f"it recommends a window of {window:,} tokens, for long prompts")
        if gaps := stock_gaps(plan):
            self.say(f"serving it needs this plugin, since it has {'; '.join(gaps)}")

    def _require_one_node_for_streaming(self) -> None:
        if self.settings.engine == "sglang" and self.ranks.count > self.ranks.on_this_node:
            raise UserError(
                "other nodes cannot stream states from the SGLang server on the first",
                "raise --disk-gib until all states are stored, or use --engine transformers",
            )

    def _too_few(self, count: int, texts: corpus.Texts) -> UserError:
        cause = f"{count} different prompts gave an answer of 2 tokens or more, and 2 are needed"
        return UserError(
            "\n  ".join([cause, *texts.skipped()]),
            "add prompts, or raise --max-prompt-tokens or --max-new-tokens",
        )


def _within_context(settings: Settings, context: int) -> Settings:
    room = context - settings.max_new_tokens - 2  # SGLang keeps the last two positions free
    if room < 1:
        raise UserError(
            f"--max-new-tokens {settings.max_new_tokens} leaves no room for a prompt "
            f"in the target's context of {context}",
            "lower it",
        )
    return replace(settings, max_prompt_tokens=min(settings.max_prompt_tokens, room))
