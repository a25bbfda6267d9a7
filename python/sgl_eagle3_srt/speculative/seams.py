from sgl_eagle3_srt.base.seams import TRACE
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Attributes, Requires
from sgl_eagle3_srt.compat.tier import Tier
from sgl_eagle3_srt.models.seams import MODELS

_SCHEDULER = "srt.managers.scheduler.Scheduler"
_DRAFT = "srt.speculative.eagle_draft_cuda_graph_runner"
_EXTEND = "srt.speculative.eagle_draft_extend_cuda_graph_runner"
_GRAPH_SETUP = "srt.model_executor.model_runner_components.cuda_graph_setup"

WORKER = "srt.speculative.eagle_worker_v2"
CREATE_WORKER = "srt.speculative.spec_info.SpeculativeAlgorithm.create_worker"

SPECULATIVE = Tier(
    "speculative",
    [
        Requires(f"{WORKER}._select_spec_graph_runner_cls"),
        Requires(f"{WORKER}.EAGLEDraftCudaGraphRunner"),
        Requires(f"{WORKER}.EAGLEDraftExtendCudaGraphRunner"),
        Attributes(
            f"{WORKER}.EagleDraftWorker",
            "_capture_cuda_graphs init_cuda_graphs cuda_graph_runner "
            "cuda_graph_runner_for_draft_extend",
        ),
        Attributes(
            f"{WORKER}.EAGLEWorkerV2",
            "alloc_memory_pool init_attention_backends init_cuda_graphs verify",
        ),
        Requires("srt.speculative.eagle_worker_common.eagle_sample", "verify_input"),
        Attributes("srt.sampling.sampling_params.SamplingParams", "custom_params"),
        *TRACE,
        Attributes(f"{_DRAFT}.EAGLEDraftCudaGraphRunner", "capture capture_one_shape backend"),
        Attributes(f"{_EXTEND}.EAGLEDraftExtendCudaGraphRunner", "capture_one_shape buffers"),
        Requires(f"{_DRAFT}.maybe_flashinfer_autotune_speculative_draft"),
        Requires(f"{_EXTEND}.maybe_flashinfer_autotune_speculative_draft"),
        Requires(f"{_EXTEND}.get_draft_input_from_target_hidden_dim"),
        Requires(f"{_GRAPH_SETUP}.drop_elastic_cuda_graph_state", "decode_runner eager_runner"),
        Attributes(
            "srt.model_executor.model_runner.ModelRunner",
            "init_prefill_cuda_graph prefill_cuda_graph_runner decode_cuda_graph_runner "
            "eager_runner spec_algorithm spec_aux_config",
        ),
        Attributes(
            _SCHEDULER,
            "tp_worker draft_worker spec_algorithm external_corpus_manager enable_overlap",
        ),
        *MODELS,
        Around(CREATE_WORKER, "speculative.worker.choose_class", "server_args"),
        Around(f"{_SCHEDULER}.init_model_worker", "speculative.startup.start"),
        Around(f"{_SCHEDULER}.maybe_init_draft_worker", "speculative.startup.load_draft"),
        Around(f"{_SCHEDULER}.init_memory_pools", "speculative.startup.allocate_pools"),
        Around(f"{_SCHEDULER}.init_all_attention_backends", "speculative.startup.build_backends"),
        Around(f"{_SCHEDULER}.init_all_cuda_graphs", "speculative.startup.capture_graphs"),
    ],
    needs=("launch",),
)

# Only reported: the fallback clears these addresses where it finds them.
ALL_REDUCE = Tier(
    "all_reduce_cleanup",
    [Attributes(versions.ALL_REDUCE, versions.PENDING_INPUTS)],
    needs=("speculative",),
)
