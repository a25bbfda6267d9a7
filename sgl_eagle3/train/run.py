"""One run from start to end: the target answers, the head learns, and the head is written."""

import contextlib
import functools
import gc
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from sgl_eagle3.checkpoint import Tree
from sgl_eagle3.checkpoint.export import stock_gaps
from sgl_eagle3.checkpoint.head import read_head
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.launch.flags import parse_launch_flags
from sgl_eagle3.model import acceptance
from sgl_eagle3.model.drafter import Drafter, TargetWeights, load_drafter
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.prompts.recorded import of_target, tokens_of
from sgl_eagle3.ranks import TrainGroup, join_ranks
from sgl_eagle3.samples import Sample, Teacher, passes, with_states
from sgl_eagle3.servers.flags import local_head, local_target
from sgl_eagle3.servers.server import Spawn, spawn_sglang
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.teacher.engines import TeacherSpec, open_teacher
from sgl_eagle3.teacher.in_sglang import require_recordable
from sgl_eagle3.train import corpus, design, estimate, migration
from sgl_eagle3.train.answering import Answering, Answers, too_few
from sgl_eagle3.train.budget import Budget, free_memory
from sgl_eagle3.train.corpus import in_turn
from sgl_eagle3.train.design import usual_window
from sgl_eagle3.train.fit import Learner, Progress, fit
from sgl_eagle3.train.settings import Recipe, Settings
from sgl_eagle3.train.storage import RUN_FILE, read_run, write_run
from sgl_eagle3.train.student import Student, channel_sizes, new_drafter
from sgl_eagle3.train.timetable import Heartbeat, Interruption, Say, Timetable
from sgl_eagle3.train.verdict import Verdict
from sgl_eagle3.train.workspace import (
    digest,
    disposable_folder,
    fingerprint,
    make_folder,
    open_work_folder,
    publish_head,
)

_MEASURING_SHARE = 0.1  # of the time
_SAMPLED_CHATS = 256  # for the estimate


def train(
    settings: Settings, say: Say, spawn: Spawn = spawn_sglang, started: float | None = None
) -> None:
    """--minutes count from `started`, a reading of time.monotonic."""
    started = started or time.monotonic()
    with join_ranks() as ranks, contextlib.ExitStack() as held:
        torch.set_flush_denormal(True)  # tiny probabilities otherwise slow a CPU down many times
        held.callback(torch.set_flush_denormal, False)
        output = Heartbeat(say if ranks.rank == 0 else lambda _: None, started)
        run = _Run(settings, ranks, output, Timetable(started, settings.minutes))
        inputs = [run.folder, run.first_head or run.folder]
        budget = run.prepare(held.enter_context(open_work_folder(settings.out, inputs, ranks)))
        with output.beating("looking for stored answers"), contextlib.ExitStack() as running_target:
            last_lines = run.start(budget, running_target, spawn)
        for line in last_lines:
            output.say(line)


class _Run:
    def __init__(
        self, settings: Settings, ranks: TrainGroup, output: Heartbeat, timetable: Timetable
    ) -> None:
        self.ranks, self.output, self.say, self.timetable = ranks, output, output.say, timetable
        files = [read_prompts(name, whole=settings.keep_answers) for name in settings.prompts]
        flags = settings.launch_flags
        require_recordable(flags)
        self.folder = local_target(settings.target, flags)
        self.first_head = local_head(settings.start_from, flags) if settings.start_from else None
        if self.first_head:
            self.plan = design.plan_fine_tuning(self.folder, self.first_head)
            if self.plan.blank:  # it gives the sizes, and nothing to start from
                self.first_head = None
        else:
            self.plan = design.plan_new_head(self.folder, settings.draft_vocab_size, settings.taps)
        self.target, _ = design.read_text_target(self.folder)
        shape = self.target.layers, self.target.hidden_size, self.target.vocab_size
        self.conversations = corpus.mix([of_target(chats, *shape) for chats in files], seed=0)
        if any(map(tokens_of, self.conversations)):  # it may have grown between two ranks' reads
            self.conversations = ranks.broadcast([] if ranks.rank else self.conversations)
        if self.target.quantization and settings.engine == "transformers":
            raise UserError(
                f"the target is quantized ({sanitized(self.target.quantization)})",
                "add --engine sglang, which runs it as it will be served",
            )
        self.context = parse_launch_flags(flags).context_length or self.target.context_length
        self.settings = _within_context(settings, self.context)
        self.unfinished_mark: Path | None = None  # on rank 0, of a run on a recording
        self.chat = Chat(self.folder, flags)
        recipe = Recipe(settings.steps, settings.epochs).for_head(self.plan, bool(self.first_head))
        self.recipe = replace(recipe, learning_rate=settings.learning_rate or recipe.learning_rate)

    def prepare(self, runs: Path) -> Budget:
        """Finds this run's folder in `runs`, says what to expect, and refuses what cannot fit."""
        asked = self.settings
        self.work, self.settings = self.ranks.broadcast(
            self._open_run(runs) if self.ranks.rank == 0 else (runs, asked)
        )
        budget = self._budget()
        for line in budget.describe():
            self.say(line)
        if (limit := self.settings.max_prompt_tokens) != asked.max_prompt_tokens:
            self.say(
                f"resuming with --max-prompt-tokens {limit}, as this run began; "
                f"give --max-prompt-tokens {asked.max_prompt_tokens} to start afresh"
            )
        if asked.keep_answers and not self.settings.holds_out_chats:
            self.say(
                "warning: this run began by holding out single turns, which flatters the head; "
                "train into another folder to hold out whole chats"
            )
        budget.require_room(self.work)
        return budget

    def start(
        self, budget: Budget, running_target: contextlib.ExitStack, spawn: Spawn
    ) -> list[str]:
        """Returns the last lines to say."""
        settings, ranks = self.settings, self.ranks
        engine = (settings.engine, settings.launch_flags, self.work / "target.log", spawn)
        spec = TeacherSpec(self.folder, self.plan.taps, self.chat.stops, *engine)

        @functools.cache
        def teacher() -> Teacher:
            self.output.doing = "loading the target"
            started = running_target.enter_context(open_teacher(spec, ranks))
            if budget.streams:  # only now is it known how much a server takes
                budget.require_memory(free_memory(ranks))
            self.timetable.start_answering()
            self.output.doing = "the target is reading"
            return started

        texts = corpus.UsableTexts(self.conversations, self.chat, settings)
        answering = Answering(settings, ranks, self.timetable, self.output)
        answers = answering.collect(texts, self.work, teacher, estimate.state_bytes(self.plan))
        if any(sample.states is None for sample in answers.to_learn + answers.held_out):
            self._require_one_node_for_streaming()
            streamed_from = teacher()
        else:
            streamed_from = None
            teacher.cache_clear()
            running_target.close()  # its memory is now the head's
            gc.collect()
        budget.require_memory(free_memory(ranks))
        window, checkpoint = self._window_and_checkpoint(answers.to_learn)
        self.plan = replace(self.plan, recommended_window=window, draft_window=window)
        if self.unfinished_mark:
            self.unfinished_mark.touch()
        last_lines = self._export(*self._learn(answers, streamed_from, checkpoint))
        if self.unfinished_mark:
            self.unfinished_mark.unlink()
        return last_lines

    def _open_run(self, runs: Path) -> tuple[Path, Settings]:
        """A folder is named by the command, and not by defaults that a release may change."""
        asked, target, taps = self.settings, fingerprint(self.folder), self.plan.taps
        limit = asked.max_prompt_tokens if asked.is_prompt_limit_given else None
        limits = (limit, self.context, asked.max_new_tokens, asked.batch_tokens)
        texts = (self.conversations, self.chat.overrides)
        work = runs / digest(target, taps, limits, texts, asked.numeric_flags)
        if any(map(tokens_of, self.conversations)):  # whose server goes on changing them
            name = f"unfinished-{digest(target, asked)}"
            if marks := list(runs.glob(f"*/{name}")):
                self.say("resuming with the requests that were recorded when this run began")
                work = marks[0].parent
            self.unfinished_mark = work / name
        if not work.exists() and not self.chat.overrides:
            migration.adopt_run(work, asked, target, taps, self.conversations)
        if not (make_folder(work) / RUN_FILE).exists():
            write_run(work, asked)
        return work, read_run(work, asked)

    def _budget(self) -> Budget:
        sampled = self.conversations[:_SAMPLED_CHATS]
        found = corpus.UsableTexts(sampled, self.chat, self.settings)
        if not (first := list(found)):
            raise too_few(0, found)
        texts = len(first) * len(self.conversations) / len(sampled)
        workload = estimate.Workload.of(first, texts, self.settings)
        cost = estimate.TargetCost.of(self.folder, self.plan, self.target.dtype)
        budget = Budget(self.settings, self.plan, self.recipe, cost, workload, self.ranks)
        if budget.streams:
            self._require_one_node_for_streaming()
        return budget

    def _window_and_checkpoint(self, samples: list[Sample]) -> tuple[int | None, Path]:
        """A window names the checkpoint only if it hides something in these texts."""
        settings, plan = self.settings, self.plan
        lengths = [len(sample.tokens) for sample in samples]
        if settings.window is not None:
            window = settings.window or None
        elif settings.start_from:
            window = plan.recommended_window
        else:
            window = usual_window(lengths, settings.share_within_window)
        start = self.first_head and fingerprint(self.first_head)
        run: tuple[object, ...] = (self.recipe, start, settings.minutes, len(samples))
        if window and (window < max(lengths) or plan.sliding_window):
            run += (window,)
        # All else in the Plan follows from the run's folder, or from the head that it starts from.
        checkpoint = self.work / f"fit-{digest(plan.draft_vocab_size, *run)}.pt"
        if self.ranks.rank == 0:
            migration.adopt_checkpoint(checkpoint, plan, run)
        return window, checkpoint

    def _learn(
        self, answers: Answers, teacher: Teacher | None, saved: Path
    ) -> tuple[Drafter, Verdict]:
        samples, held_out, ranks = answers.to_learn, answers.held_out, self.ranks
        self.say(f"learning from {len(samples):,} answers; {len(held_out)} are held out")
        self.output.doing = "setting up the head"
        student = self._student(samples, teacher, is_resumed=ranks.broadcast(saved.exists()))
        drafter, measuring = student.drafter, Interruption()
        at_the_start = at_the_end = None
        if self.first_head:
            at_the_start = self._measure(drafter, held_out, teacher)
            self.say(f"at the start      {self._figures(at_the_start)}")

        def report(progress: Progress) -> None:
            nonlocal at_the_end
            line = f"{progress.done:4.0%}  loss {progress.loss:.3f}"
            if progress.done == 1:
                at_the_end = self._measure(drafter, held_out, teacher)
            elif ranks.broadcast(measuring.stays_within(_MEASURING_SHARE)):
                with measuring.timed():
                    line += f"  {self._figures(self._measure(drafter, held_out, teacher))}"
            self.say(line)

        def on_update(done: float) -> None:
            self.output.doing = f"learning: {done:.1%}"

        fit(
            Learner(student, ranks, teacher),
            samples,
            seconds=max(1, self.timetable.seconds_left),
            checkpoint=saved,
            report=report,
            on_update=on_update,
        )
        at_the_end = at_the_end or self._measure(drafter, held_out, teacher)
        self.say(f"at the end        {self._figures(at_the_end)}")
        as_run = replace(self.settings, learning_rate=self.recipe.learning_rate)
        verdict = Verdict(as_run, at_the_end, answers.chats, at_the_start, answers.limit)
        return student.finished(), verdict

    def _student(self, samples: list[Sample], teacher: Teacher | None, is_resumed: bool) -> Student:
        torch.manual_seed(0)
        plan, recipe, weights = self.plan, self.recipe, TargetWeights.load(self.folder)
        sizes = channel_sizes(samples, teacher)
        if self.first_head:
            drafter = load_drafter(plan, read_head(Folder(self.first_head)), weights)
        else:
            start = replace(recipe, copying_start=False) if is_resumed else recipe
            drafter = new_drafter(plan, weights, samples, sizes, start, self.ranks)
        return Student(drafter, weights, sizes, recipe, self.ranks.device)

    def _measure(
        self, drafter: Drafter, held_out: Sequence[Sample], teacher: Teacher | None
    ) -> acceptance.Rounds:
        """Each text's rounds, in the order of `held_out`."""
        self.output.doing = "measuring on the held-out answers"
        mine = [
            text
            for some in passes(held_out[self.ranks.rank :: self.ranks.count])
            for text in acceptance.rounds(drafter, with_states(some, teacher), self.recipe.steps)
        ]
        return in_turn(self.ranks.all_gather(mine))

    def _figures(self, texts: acceptance.Rounds) -> str:
        rates = " ".join(f"{rate:.3f}" for rate in acceptance.by_position(texts, self.recipe.steps))
        return f"acceptance {rates}  accept length {acceptance.accept_length(texts):.3f}"

    def _export(self, drafter: Drafter, verdict: Verdict) -> list[str]:
        self.output.doing = "writing the head"
        earlier = self.plan.recommended_largest or self.plan.recommended
        trees = self.target.family.verifies_trees
        size = verdict.draft_size(trees, earlier if self.first_head else None)
        # A tree pays only where a governor can shrink it.
        chain, largest = Tree.chain(size.steps), size if size.topk > 1 else None
        plan = replace(self.plan, recommended=chain, recommended_largest=largest)
        out = self.settings.out
        if self.ranks.rank == 0:
            drafter.write(plan, self.work / "head")
            if kept := publish_head(self.work / "head", out):
                self.say(f"the head that was there before is now in {sanitized(kept)}")
            spare = disposable_folder(self.work)
            self.say(
                f"the head is in {sanitized(out)}; serving it does not need {sanitized(spare)}"
            )
        if window := plan.recommended_window:
            self.say(f"it recommends a window of {window:,} tokens, for long prompts")
        if gaps := stock_gaps(plan):
            self.say(f"serving it needs this plugin, since it has {'; '.join(gaps)}")
        return verdict.lines(chain, largest)

    def _require_one_node_for_streaming(self) -> None:
        if self.settings.engine == "sglang" and self.ranks.count > self.ranks.on_this_node:
            raise UserError(
                "other nodes cannot stream states from the SGLang server on the first",
                "raise --disk-gib until all states are stored, or use --engine transformers",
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
