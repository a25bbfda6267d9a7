"""Who may send how much to our routes, and the keys that SGLang 0.5.23 would show to anyone."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import HTTPException
from fastapi.datastructures import Headers
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.runtime_context import get_serving
from starlette.types import Message, Receive, Scope, Send

from sgl_eagle3.errors import HIDDEN
from sgl_eagle3.findings import Refusal, refusal
from sgl_eagle3.launch.options import redacted
from sgl_eagle3.servers.connection import ADMIN_KEY_VARIABLE
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around

MOST_BODY_BYTES = 16 << 20
BODY_LIMIT = "x-most-bytes"  # a route's own, as /openapi.json states it

_MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"
_WATERMARKS = "srt.sampling.watermarking.core"
_SECRET_ARGUMENTS = (
    *("api_key", "admin_api_key", "ssl_keyfile_password"),
    *("hicache_storage_backend_extra_config", "unified_cache_external_linker_config"),
)
_WRONG_KEY = refusal(
    "the server wants a key, or another than was given",
    "give its --admin-api-key, if it has one, with --api-key or SGL_EAGLE3_API_KEY",
)
_NO_KEY = refusal(
    "this route is closed, since the server has no admin key",
    "launch the server with --admin-api-key KEY, and give that key here",
)


class GuardedRoute(APIRoute):
    """SGLang 0.5.23 checks no key in a HEAD request, nor with several tokenizer workers."""

    needs_admin_key = False

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Before the method is looked at, and before the body is read."""
        headers, limit = Headers(scope=scope), (self.openapi_extra or {}).get(BODY_LIMIT, 0)
        denial = _denial(headers, self.methods == {"GET"}, self.needs_admin_key)
        if not denial and int(headers.get("content-length", 0)) > limit:
            denial = refusing(_too_large(limit), 413)
        await (denial or super().handle)(scope, _at_most(limit, receive), send)


class PrivateRoute(GuardedRoute):
    """It gives out users' text, or traces of it, so neither a client's key nor loopback will do."""

    needs_admin_key = True


@Around("srt.arg_groups.pipeline.run_resolution_pipeline", "server_args")
def take_admin_key(original: Callable[[Any], None], server_args: Any) -> None:
    """From its variable, for SGLang's routes as for ours. 0.5.23 knows only the flag."""
    key = os.environ.get(ADMIN_KEY_VARIABLE)
    if key and resolving_view(server_args).admin_api_key is None:
        declare_resolution(server_args, "sgl_eagle3", admin_api_key=key)
    original(server_args)


def refusing(refused: Refusal, status: int) -> JSONResponse:
    findings = [each.to_json() for each in refused.findings]
    return JSONResponse({"success": False, "findings": findings}, status)


def _denial(headers: Headers, only_reports: bool, needs_admin_key: bool) -> JSONResponse | None:
    serving = get_serving()
    if needs_admin_key and not serving.admin_api_key:
        return refusing(_NO_KEY, 403)
    if key := serving.admin_api_key or serving.api_key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.encode("latin-1"), os.fsencode(key))
        return None if is_right and scheme.lower() == "bearer" else refusing(_WRONG_KEY, 401)
    # A browser reaches loopback for any page, and SGLang allows every origin.
    is_local = "origin" not in headers and _is_loopback(serving.host)
    return None if only_reports or is_local else refusing(_NO_KEY, 403)


def _at_most(limit: int, receive: Receive) -> Receive:
    """For a body in chunks, whose length no header states."""
    length = 0

    async def counting() -> Message:
        nonlocal length
        message = await receive()
        length += len(message.get("body", b""))
        if length > limit:
            raise HTTPException(413, str(_too_large(limit)))
        return message

    return counting


def _too_large(limit: int) -> Refusal:
    message = f"the body is too large, since this route takes {limit:,} bytes"
    return refusal(message, "send less, or a head of the served one's sizes")


def _is_loopback(host: str) -> bool:
    try:
        addresses = [address[0] for *_, address in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)


@Around(f"{_WATERMARKS}.redact_watermark_secrets", "value", when=versions.SHOWS_KEYS)
def hide_in_arguments(original: Callable[..., Any], value: Any, **options: Any) -> Any:
    """SGLang passes all that it shows of its arguments through here, level by level."""
    value = original(value, **options)
    if isinstance(value, dict):
        return value | {name: HIDDEN for name in _SECRET_ARGUMENTS if value.get(name)}
    return value


@Around(f"{_WATERMARKS}.redact_watermark_command_line", "argv", when=versions.SHOWS_KEYS)
def hide_in_command(original: Callable[..., str], argv: Sequence[str], *more: Any) -> str:
    first_flag = next((at for at, word in enumerate(argv) if word.startswith("-")), len(argv))
    return original([*argv[:first_flag], *redacted(argv[first_flag:])], *more)


@Around(f"{_MANAGER}._server_args_for_dump", when=versions.SHOWS_KEYS)
def hide_in_dump(original: Callable[[Any], Any], manager: Any) -> Any:
    """Dumps of requests would pickle the arguments as they are."""
    from sglang.srt.sampling.watermarking.core import redact_watermark_secrets

    if any(getattr(manager.server_args, name, None) for name in _SECRET_ARGUMENTS):
        return redact_watermark_secrets(manager.server_args.resolved_dict())
    return original(manager)
