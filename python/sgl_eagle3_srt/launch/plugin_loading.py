"""Takes the plugin into those processes of a launch in which SGLang loads none."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.plugins import load_plugins

from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat.hooks import Resolution


class _PluginLoader:
    """SGLang loads no plugin in Ray's actors or in tokenizer workers, but each unpickles this."""

    def __reduce__(self) -> tuple[Callable[[], "_PluginLoader"], tuple[()]]:
        return _arrive, ()


def _arrive() -> _PluginLoader:
    load_plugins()
    return _PluginLoader()


@Resolution("srt.arg_groups.speculative_hook.handle_speculative_decoding")
def send_the_plugin_along(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    args = resolving_view(server_args)
    if status_of(server_args) and (args.use_ray or args.tokenizer_worker_num > 1):
        server_args._eagle3_plugin_loader = _PluginLoader()
