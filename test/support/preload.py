"""Imported once by the tests' fork server: what every launch would import or wait for again."""

import time
from types import SimpleNamespace

import sglang.srt.constrained.xgrammar_backend
import sglang.srt.dllm.algorithm
import sglang.srt.entrypoints.openai.serving_responses
import sglang.srt.layers.attention.deepseek_v4_backend  # noqa: F401
import torch
from sglang.srt.entrypoints import http_server

from sgl_eagle3_srt import plugin

for tier in plugin.TIERS:
    tier.misfit()  # imports our modules, and changes nothing
torch._dynamo.trace_rules.get_torch_obj_rule_map()
# The warm-up sleeps for a second before it first looks for the server.
http_server.time = SimpleNamespace(**vars(time) | {"sleep": lambda wait: time.sleep(wait / 10)})
