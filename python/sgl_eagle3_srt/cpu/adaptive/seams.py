from sgl_eagle3_srt.compat.hooks import Attributes, Requires, SetUp
from sgl_eagle3_srt.compat.tier import Tier

CPU_ADAPTIVE = Tier(
    "cpu_adaptive",
    [
        SetUp("srt.speculative.eagle_worker_v2.EAGLEWorkerV2", "cpu.adaptive.fast_path.register"),
        Requires(
            "srt.managers.utils.GenerationBatchResult",
            "logits_output next_token_ids can_run_cuda_graph speculative_num_draft_tokens "
            "next_draft_input accept_lens accept_index new_seq_lens",
        ),
        Attributes("srt.managers.schedule_batch.Req", "return_sampling_mask"),
        Attributes(
            "srt.managers.schedule_batch.ScheduleBatch",
            "return_logprob return_hidden_states has_grammar sampling_info",
        ),
        Attributes(
            "srt.sampling.sampling_batch_info.SamplingBatchInfo",
            "temperatures top_ks top_ps min_ps",
        ),
    ],
    needs=("adaptive", "cpu_speculation"),
)
