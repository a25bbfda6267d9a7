from sgl_eagle3_srt.compat.hooks import Around, Attributes
from sgl_eagle3_srt.compat.tier import Tier
from sgl_eagle3_srt.speculative.seams import WORKER

_MANAGER = "srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_MESSAGES = "srt.managers.io_struct"
_PARTS = "srt.model_executor.model_runner_components"
_UPDATER = f"{_PARTS}.weight_updater.WeightUpdater"

WEIGHT_SYNC = Tier(
    "weight_sync",
    [
        Around(
            "srt.managers.scheduler.Scheduler.init_model_worker", "weight_sync.head_updater.install"
        ),
        Around(f"{_MANAGER}._select_runners", "weight_sync.routing.select_runners", "selector"),
        Around(f"{_MANAGER}.end_weight_update", "weight_sync.routing.end_update"),
        Around(f"{_MANAGER}.check_weights", "weight_sync.routing.check_weights"),
        Around(f"{_MANAGER}.update_weights_from_disk", "weight_sync.routing.from_disk"),
        *(
            Around(f"{_UPDATER}.{load}", "weight_sync.routing.from_tensors", "named_tensors")
            for load in ("update_weights_from_tensor", "load_weights_from_distributed")
        ),
        Around(
            f"{_PARTS}.load_model_utils.load_model_with_memory_saver",
            "weight_sync.routing.back_up_the_head",
            "model_config is_draft_worker",
        ),
        Around(f"{_MANAGER}.update_weights_from_ipc", "weight_sync.routing.from_ipc"),
        Around(f"{_UPDATER}.end_weight_update", "weight_sync.routing.end_session", "run_post_load"),
        Attributes(_UPDATER, "begin_weight_update get_model_runner"),
        Attributes(_MANAGER, "draft_worker offload_tags"),
        Attributes(f"{_MESSAGES}.CheckWeightsReqInput", "action"),
        Attributes(f"{_MESSAGES}.UpdateWeightFromDiskReqInput", "model_path"),
        Attributes(f"{_MESSAGES}.UpdateWeightFromDiskReqOutput", "success message"),
        Attributes("srt.model_executor.model_runner.ModelRunner", "weight_updater is_draft_worker"),
        Attributes(f"{WORKER}.EagleDraftWorker", "draft_runner hot_token_id"),
        Attributes(
            "srt.arg_groups.fields.exec_.ExecFeatures",
            "enable_memory_saver enable_draft_weights_cpu_backup",
        ),
    ],
    needs=("speculative",),
)
