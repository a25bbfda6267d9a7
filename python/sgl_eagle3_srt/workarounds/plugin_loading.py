"""Loads the plugin in Ray's actors and in tokenizer workers, where SGLang does not.

Nothing of ours runs there to be hooked, but each of them unpickles the server's arguments first.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.plugins import load_plugins

from sgl_eagle3_srt.base.status import status_of


class _PluginLoader:
    def __reduce__(self) -> tuple[Callable[[], "_PluginLoader"], tuple[()]]:
        return _arrive, ()


def _arrive() -> _PluginLoader:
    load_plugins()
    return _PluginLoader()


def follow_the_arguments(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    args = resolving_view(server_args)
    if status_of(server_args) and (args.use_ray or args.tokenizer_worker_num > 1):
        server_args._eagle3_plugin_loader = _PluginLoader()
