"""SGLang from a request's steps to its client, in one process. Only the model is a script.

The request, the scheduler's output streamer, the detokenizer, the tokenizer manager and the routes
are SGLang's own, with the plugin's hooks. Those stay, so it needs a process of its own.
"""

import asyncio
import contextlib
import inspect
import itertools
import json
import re
import time
from types import SimpleNamespace

from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.entrypoints.engine import init_tokenizer_manager
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, ResponsesRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.managers.detokenizer_manager import DetokenizerManager
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.plugins import hook_registry, load_plugins
from sglang.srt.runtime_context import get_context, get_parallel, get_server_args, publish
from sglang.srt.server_args import PortArgs, ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from starlette.requests import Request

from sgl_eagle3_srt.base.status import Status, attach
from sgl_eagle3_srt.compat import hooks, versions

# What differs between any two replies.
_UNIQUE = re.compile(r'"(id|item_id|call_id|created|created_at|completed_at)": ?("[^"]*"|[\d.]+)')


class _Manager(TokenizerManager):
    def auto_create_handle_loop(self):
        """`ScriptedServer` hands the outputs over."""

    def _dispatch_to_scheduler(self, message):
        self.received.append(message)

    async def _send_one_request(self, request):
        self.rid_to_state[request.rid].dispatched = True
        self.scheduler.create_task(self.answer(request))


class ScriptedServer:
    def __init__(self, folder):
        hook_registry._propagate_patch = lambda *_: 0  # slow, and nothing here needs it
        load_plugins()
        args = ServerArgs(model_path=str(folder), device="cpu", log_level="error")
        publish(args, role="tokenizer")
        ports = PortArgs.init_new(args)
        self.manager, self._templates = init_tokenizer_manager(args, ports, _Manager)
        self.manager.answer, self.manager.received = self._answer, []
        room = self.manager.model_config.context_len  # as a scheduler would report it
        self.manager.max_req_len = self.manager.max_req_input_len = room
        self.tokenizer = self.manager.tokenizer
        self._args, self._outputs = args, []
        parts = {
            "send_to_detokenizer": SimpleNamespace(send_output=self._outputs.append),
            "tree_cache": None,
            "server_args": args,
            "is_generation": True,
            "spec_algorithm": SpeculativeAlgorithm.NONE,
            "disaggregation_mode": DisaggregationMode.NULL,
            "skip_tokenizer_init": False,
            "enable_hicache_storage": lambda: False,
        }
        names = parts.keys() & inspect.signature(SchedulerOutputStreamer).parameters
        self._streamer = SchedulerOutputStreamer(**{name: parts[name] for name in names})
        self.seconds_upstream = 0.0  # of the work that a server does in other processes
        self._loop = asyncio.new_event_loop()

    def configure(self, tools=None, reasoning=None, incremental=False, interval=1):
        """As a launch with these flags."""
        flags = {"tool_call_parser": tools, "reasoning_parser": reasoning}
        flags |= {"incremental_streaming_output": incremental, "stream_interval": interval}
        get_context().override("test", **flags)
        self.manager.incremental_streaming_output = incremental
        self._detokenizer = DetokenizerManager.__new__(DetokenizerManager)  # with no sockets
        self._detokenizer.tokenizer = self.tokenizer
        self._detokenizer.vocab_size = len(self.tokenizer)
        self._detokenizer.init_running_status(self._args)
        self.chat = OpenAIServingChat(self.manager, self._templates)
        self.responses = OpenAIServingResponses(self.manager, self._templates)

    def script(self, tokens, steps=(1,), backlog=1, is_ours=False):
        """The model writes `tokens`, so many in each of `steps`, the last of which repeats.

        The routes get their turn after every `backlog` steps.
        """
        attach(get_server_args(), Status(None, [], False, plain=not is_ours))
        self._script = tokens, steps, backlog

    def stream(self, route, body, leaves_after=None):
        async def read():
            async with asyncio.timeout(60), asyncio.TaskGroup() as self.manager.scheduler:
                chunks = []
                async with contextlib.aclosing(await self._open(route, body)) as reply:
                    async for chunk in reply:
                        chunks.append(chunk)
                        if len(chunks) == leaves_after:
                            break
                return chunks

        return self._loop.run_until_complete(read())

    def events(self, route, body):
        text = _UNIQUE.sub(r'"\1":0', "".join(self.stream(route, body)))
        events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
        if body.get("n", 1) > 1:  # the choices take turns by chance
            events.sort(key=lambda event: [choice["index"] for choice in event["choices"]])
        return events

    async def _open(self, route, body):
        async def stay_connected():
            await asyncio.Event().wait()

        raw = Request({"type": "http", "headers": [], "method": "POST"}, stay_connected)
        body = {"model": self.manager.served_model_name, "stream": True} | body
        if route == "chat":
            body = {"messages": [{"role": "user", "content": "Hi"}]} | body
            reply = await self.chat.handle_request(ChatCompletionRequest(**body), raw)
        else:
            request = ResponsesRequest(input="Hi", store=False, **body)
            reply = await self.responses.create_responses(request, raw)
        assert not hasattr(reply, "body"), reply.body
        return getattr(reply, "body_iterator", reply)

    async def _answer(self, asked):
        tokens, steps, backlog = self._script
        if asked.sampling_params.max_new_tokens is None:
            asked.sampling_params.max_new_tokens = 2 * len(tokens)
        request = hooks.theirs(versions.REQUEST)(
            *(asked.rid, "", asked.input_ids, asked.sampling_params),
            return_logprob=asked.return_logprob,
            top_logprobs_num=asked.top_logprobs_num,
            stream=asked.stream,
            eos_token_ids={self.tokenizer.eos_token_id},
            vocab_size=self.manager.model_config.vocab_size,
        )
        request.tokenizer, state = self.tokenizer, self.manager.rid_to_state[asked.rid]
        script = itertools.chain(tokens, itertools.cycle(tokens))  # a step can run past the end
        for number, size in enumerate(itertools.chain(steps, itertools.repeat(steps[-1]))):
            for output in self._step(request, list(itertools.islice(script, size))):
                await self.manager._handle_batch_output(output)
            if request.finished() or state.abort_sent:
                return
            while state.out_list and number % backlog == 0 and not state.abort_sent:
                await asyncio.sleep(0)

    def _step(self, request, tokens):
        """What the scheduler and the detokenizer make of them."""
        start = time.process_time()
        for token in tokens:
            request.output_ids.append(token)
            if request.return_logprob:
                _score(request.logprob, token, -len(request.output_ids) / 8)
        request.update_finish_state(len(tokens))
        with get_parallel().override(dp_rank=None, attn_tp_rank=0):
            self._streamer.stream_output([request], request.return_logprob)
        outputs = [self._detokenizer.handle_batch_token_id_out(each) for each in self._outputs]
        self._outputs.clear()
        self.seconds_upstream += time.process_time() - start
        return outputs


def _score(scores, token, logprob):
    scores.output_token_logprobs_val.append(logprob)
    scores.output_token_logprobs_idx.append(token)
    scores.output_top_logprobs_val.append([logprob])
    scores.output_top_logprobs_idx.append([token])
