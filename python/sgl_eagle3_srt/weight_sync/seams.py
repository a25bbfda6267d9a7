from sgl_eagle3_srt.compat.hooks import Around, Requires
from sgl_eagle3_srt.compat.tier import Tier
from sgl_eagle3_srt.speculative.seams import WORKER

_UPDATER = "srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

WEIGHT_SYNC = Tier(
    "weight_sync",
    [
        Around(
            f"{_UPDATER}.update_weights_from_disk", "weight_sync.updates.update_only_the_target"
        ),
        Requires(f"{WORKER}.EAGLEWorkerV2.weight_update_runners"),
    ],
    needs=("speculative",),
)
