from sgl_eagle3_srt.base.seams import START_DISPATCHER
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires, SetUp, exists
from sgl_eagle3_srt.compat.tier import Tier

MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"
START_COMMUNICATORS = (
    "srt.managers.tokenizer_control_mixin.TokenizerControlMixin.init_communicators"
)

_REDACT = "srt.sampling.watermarking.core.redact_watermark"
_HIDE_KEYS = [
    Around(f"{_REDACT}_secrets", "control.keys.hide_in_arguments", "value"),
    Around(f"{_REDACT}_command_line", "control.keys.hide_in_command", "argv"),
    Around(f"{MANAGER}._server_args_for_dump", "control.keys.hide_in_dump"),
]
KEYS = Tier("keys", [] if exists("srt.server_args.redact_server_args_secrets") else _HIDE_KEYS)

CONTROL = Tier(
    "control",
    [
        SetUp("srt.managers.io_struct.hook_custom_types", "control.messages.register"),
        Around(START_DISPATCHER, "control.actions.install"),
        Around(START_COMMUNICATORS, "control.routes.install"),
        Requires(versions.AUTH_LEVELS),
        Attributes("srt.managers.scheduler.Scheduler", "_request_dispatcher max_req_input_len"),
        Attributes(MANAGER, "_dispatch_to_scheduler _result_dispatcher auto_create_handle_loop"),
        Requires("srt.distributed.parallel_state.GroupCoordinator.all_gather_object"),
        Requires("srt.managers.communicator.FanOutCommunicator.handle_recv"),
    ],
    needs=("launch",),
)
