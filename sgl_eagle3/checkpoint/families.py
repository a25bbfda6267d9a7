"""SGLang's classes of targets: which can feed an EAGLE3 head, and how each reads layer ids.

A tap is the input of a layer, so the output of layer i is tap i + 1.
test/contract/test_families.py holds these tables against SGLang's own classes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

# "outputs": the ids always name layers' outputs.
# "first-is-1": outputs if the first id is 1, else inputs (DeepSeek).
# "unless-last": outputs, unless the largest id is the number of layers (GPT-OSS).
IdRule = Literal["outputs", "first-is-1", "unless-last"]


def taps_of(ids: Sequence[int], rule: IdRule, layers: int) -> tuple[int, ...]:
    names_outputs = {
        "outputs": True,
        "first-is-1": ids[0] == 1,
        "unless-last": max(ids) != layers,
    }[rule]
    return tuple(sorted(layer + names_outputs for layer in ids))


def ids_for(taps: Sequence[int], rule: IdRule) -> list[int] | None:
    """Ids that `rule` reads as these ascending taps; None if there are none."""
    if rule != "first-is-1" or taps[0] == 2:
        return [tap - 1 for tap in taps]
    if taps[0] != 1:
        return list(taps)
    # States are captured in layer order, whatever the order of the ids.
    return [*taps[1:], 1] if len(taps) > 1 else None


@dataclass(frozen=True, kw_only=True)
class Family:
    ids: IdRule = "outputs"
    default_shift: int = 0  # added to the usual default taps
    final_tap: bool = False  # whether SGLang alone can tap the last layer's output
    # What a tap holds: the residual stream, or only what the layer before added to it last.
    tap_holds: Literal["residual", "mlp"] = "residual"
    # Hyper-connections make each tap `hc_mult` times as wide: always, or if the config sets `mhc`.
    streams: Literal["one", "always", "mhc"] = "one"
    # For all but the first two, SGLang has backends and rules that our table does not describe.
    attention: Literal["full", "sinks", "mla", "linear", "special"] = "full"
    has_kda: bool = False  # linear attention on which flashinfer verifies only chains
    is_sparse: bool = False  # DeepSeek's sparse attention
    windowed: bool = False  # some layers slide a window, and each kind has its own RoPE
    scaled_embedding: bool = False  # by the root of the width; a head borrows it unscaled
    float32_as: str = "float16"  # what `--dtype auto` makes of a float32 checkpoint
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for keys left out

    def default_taps(self, layers: int) -> tuple[int, ...]:
        return tuple(sorted(tap + self.default_shift for tap in (2, layers // 2, layers - 3)))

    @property
    def has_usual_backends(self) -> bool:
        return self.attention in ("full", "sinks")

    @property
    def verifies_trees(self) -> bool:
        """Rightly, with whichever backend SGLang takes by itself."""
        return self.has_usual_backends and not self.windowed


USUAL = Family()
_GPT_OSS = Family(ids="unless-last", final_tap=True, attention="sinks")
_DEEPSEEK = Family(ids="first-is-1", attention="mla")
_DSA = replace(_DEEPSEEK, is_sparse=True)
_LINEAR = Family(attention="linear")
_SPECIAL = Family(attention="special")
_LLAMA4 = replace(_SPECIAL, defaults={"attention_chunk_size": 8192})
_MINIMAX_M3 = replace(_SPECIAL, final_tap=True)
_GEMMA = Family(final_tap=True, windowed=True, scaled_embedding=True, float32_as="bfloat16")
_GEMMA_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
_GEMMA3 = replace(_GEMMA, tap_holds="mlp", defaults=_GEMMA_DEFAULTS | {"vocab_size": 262208})
_GEMMA4 = replace(_GEMMA, attention="special", defaults=_GEMMA_DEFAULTS | {"vocab_size": 262144})

# (architecture, the model type that stands for it in a config that names none, family)
_TABLE: tuple[tuple[str, str | None, Family], ...] = (
    ("ApertusForCausalLM", "apertus", USUAL),
    ("BailingMoEForCausalLM", None, USUAL),
    ("BailingMoeForCausalLM", "bailing_moe", USUAL),
    ("BailingMoeV2ForCausalLM", "bailing_moe_v2", USUAL),
    ("Cosmos3ForConditionalGeneration", "cosmos3_omni", USUAL),
    ("DeepseekV2ForCausalLM", "deepseek_v2", _DEEPSEEK),
    ("DeepseekV3ForCausalLM", "deepseek_v3", _DEEPSEEK),
    ("DeepseekV32ForCausalLM", "deepseek_v32", _DSA),
    ("ExaoneMoEForCausalLM", None, _SPECIAL),
    ("ExaoneMoeForCausalLM", "exaone_moe", _SPECIAL),
    ("FlintForCausalLM", "flint", _SPECIAL),
    ("Gemma3ForCausalLM", "gemma3_text", _GEMMA3),
    ("Gemma3ForConditionalGeneration", "gemma3", _GEMMA3),
    ("Gemma4ForCausalLM", "gemma4_text", _GEMMA4),
    ("Gemma4ForConditionalGeneration", "gemma4", _GEMMA4),
    ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", _GEMMA4),
    ("Glm4MoeForCausalLM", "glm4_moe", USUAL),
    ("Glm4MoeLiteForCausalLM", "glm4_moe_lite", _DEEPSEEK),
    (
        "Glm5NextForConditionalGeneration",
        "glm5_next",
        Family(attention="mla", has_kda=True, streams="mhc", defaults={"hc_mult": 4}),
    ),
    ("GlmMoeDsaForCausalLM", "glm_moe_dsa", _DSA),
    ("GptOssForCausalLM", "gpt_oss", _GPT_OSS),
    ("InternLM3ForCausalLM", "internlm3", USUAL),
    ("InternS1ProForConditionalGeneration", "interns1_pro", USUAL),
    ("InternS2MobiusForConditionalGeneration", "interns2_mobius", _LINEAR),
    ("InternS2PreviewForConditionalGeneration", "intern_s2_preview", _LINEAR),
    ("IQuestCoderForCausalLM", "iquestcoder", USUAL),
    ("KimiK25ForConditionalGeneration", "kimi_k25", _DEEPSEEK),
    ("Llama4ForCausalLM", "llama4_text", _LLAMA4),
    ("Llama4ForConditionalGeneration", "llama4", _LLAMA4),
    ("LlamaForCausalLM", "llama", USUAL),
    ("LongcatFlashForCausalLM", "longcat_flash", Family(attention="mla")),
    ("MellumForCausalLM", "mellum", replace(USUAL, windowed=True)),
    ("MiniCPM5ForCausalLM", "minicpm5_moe", replace(_SPECIAL, final_tap=True)),
    ("MiniMaxM2ForCausalLM", "minimax_m2", USUAL),
    ("MiniMaxM3SparseForCausalLM", None, _MINIMAX_M3),
    (
        "MiniMaxM3SparseForConditionalGeneration",
        "minimax_m3_vl",
        replace(_MINIMAX_M3, default_shift=1),
    ),
    ("Ministral3ForCausalLM", "ministral3", USUAL),
    ("MistralForCausalLM", "mistral", USUAL),
    ("MistralLarge3ForCausalLM", None, _DEEPSEEK),
    ("MistralLarge4ForCausalLM", None, _DEEPSEEK),
    ("Phi3ForCausalLM", "phi3", USUAL),
    ("Qwen2ForCausalLM", "qwen2", USUAL),
    ("Qwen2MoeForCausalLM", "qwen2_moe", USUAL),
    ("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", USUAL),
    ("Qwen3ForCausalLM", "qwen3", USUAL),
    ("Qwen3MoeForCausalLM", "qwen3_moe", USUAL),
    ("Qwen3NextForCausalLM", "qwen3_next", _LINEAR),
    ("Qwen3VLForConditionalGeneration", "qwen3_vl", USUAL),
    ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", USUAL),
    ("Qwen3_5ForCausalLM", "qwen3_5_text", _LINEAR),
    ("Qwen3_5ForConditionalGeneration", "qwen3_5", _LINEAR),
    ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _LINEAR),
    ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", _LINEAR),
    (
        "Qwen4ExpForConditionalGeneration",
        "qwen4_exp",
        Family(attention="linear", streams="always"),
    ),
    ("SarvamMoEForCausalLM", "sarvam_moe", USUAL),
    ("TeleFLMForCausalLM", "TeleFLM", USUAL),
)
FAMILIES = {architecture: family for architecture, _, family in _TABLE}
_OF_MODEL_TYPE = {model_type: name for name, model_type, _ in _TABLE if model_type}
# SGLang renames these as it reads the config.
_ALIASES = {
    "LongcatCausalLM": "LongcatFlashForCausalLM",
    "LongcatFlashNgramForCausalLM": "LongcatFlashForCausalLM",
    "Qwen4ForConditionalGeneration": "Qwen4ExpForConditionalGeneration",
    "Qwen4MoeForConditionalGeneration": "Qwen4ExpForConditionalGeneration",
}

# SGLang serves these, but their classes hand over no hidden states for EAGLE3.
_UNTAPPED = """
AfmoeForCausalLM ArceeForCausalLM BaichuanForCausalLM BailingMM2NativeForConditionalGeneration
BailingMMNativeForConditionalGeneration BailingMoeV2_5ForCausalLM BailingMoeV3ForCausalLM
BailingMoeV3VLForConditionalGeneration BeamForCausalLM ChatGLMModel Cohere2ForCausalLM
Cohere2MoeForCausalLM Cohere2VisionForConditionalGeneration CohereForCausalLM
Cosmos3EdgeForConditionalGeneration DbrxForCausalLM DeciLMForCausalLM DeepseekForCausalLM
DeepseekOCRForCausalLM DeepseekV4ForCausalLM DeepseekVL2ForCausalLM DiffusionGemmaForBlockDiffusion
Dots3NoteForCausalLM DotsOCRForCausalLM DotsVLMForCausalLM ErgoForCausalLM Ernie4_5_ForCausalLM
Ernie4_5_MoeForCausalLM Ernie4_5_VLMoeForConditionalGeneration Ernie5_5_MoeForCausalLM
Exaone4ForCausalLM ExaoneForCausalLM FalconH1ForCausalLM FalconMambaForCausalLM GPT2LMHeadModel
GPTBigCodeForCausalLM GPTJForCausalLM Gemma2ForCausalLM Gemma3nForCausalLM
Gemma3nForConditionalGeneration GemmaForCausalLM GigaChat35ForCausalLM GigaChat4ForCausalLM
Glm4ForCausalLM Glm4vForConditionalGeneration Glm4vMoeForConditionalGeneration
GlmAsrForConditionalGeneration GlmImageForConditionalGeneration GlmOcrForConditionalGeneration
GraniteForCausalLM GraniteMoeForCausalLM GraniteMoeHybridForCausalLM GraniteMoeSWAForCausalLM
GraniteMoeSharedForCausalLM GraniteSWAForCausalLM Grok1ForCausalLM Grok1ModelForCausalLM
HYV3ForCausalLM HYV4FlashForConditionalGeneration HYV4ForCausalLM HrmTextForCausalLM
HunYuanDenseV1ForCausalLM HunYuanMoEV1ForCausalLM IQuestLoopCoderForCausalLM IQuestQ1ForCausalLM
Inkling2ForConditionalGeneration Inkling2LoopForConditionalGeneration
InklingForConditionalGeneration InternLM2ForCausalLM InternS1ForConditionalGeneration
InternVLChatModel JetNemotronForCausalLM JetVLMForConditionalGeneration K2HorizonForCausalLM
KimiK31ForConditionalGeneration KimiK3ForConditionalGeneration KimiK3LinearForCausalLM
KimiLinearForCausalLM KimiVLForConditionalGeneration LLaDA2MoeModelLM LagunaForCausalLM
Lfm2ForCausalLM Lfm2MoeForCausalLM Lfm2VlForConditionalGeneration Lfm3AudioForConditionalGeneration
Lfm3ForCausalLM Lfm3OmniForConditionalGeneration Lfm3VlForConditionalGeneration
LightOnOCRForConditionalGeneration LlavaForConditionalGeneration LlavaLlamaForCausalLM
LlavaMistralForCausalLM LlavaQwenForCausalLM LlavaVidForCausalLM
LocateAnythingForConditionalGeneration Mamba2ForCausalLM MambaForCausalLM MiDashengLMModel
MiMoForCausalLM MiMoV2ASRForCausalLM MiMoV2FlashForCausalLM MiMoV2ForCausalLM MiniCPM3ForCausalLM
MiniCPMForCausalLM MiniCPMO MiniCPMSALAForCausalLM Mistral3ForConditionalGeneration
MixtralForCausalLM MllamaForConditionalGeneration MossVLForConditionalGeneration
MultiModalityCausalLM MuseGlimmerForCausalLM MuseGlimmerForConditionalGeneration
MuseSparkForConditionalGeneration NVILAForConditionalGeneration NVILALiteForConditionalGeneration
NanbeigeForCausalLM Nemotron4ForConditionalGeneration NemotronHForCausalLM
NemotronHPuzzleForCausalLM NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2
NemotronH_Omni_Reasoning_V3 OPTForCausalLM Olmo2ForCausalLM OlmoForCausalLM OlmoeForCausalLM
OrionForCausalLM POINTSV15ChatModel PaddleOCRVLForConditionalGeneration PersimmonForCausalLM
Phi3SmallForCausalLM Phi4MMForCausalLM PhiForCausalLM PhiMoEForCausalLM
PixtralForConditionalGeneration QWenLMHeadModel QuantMixtralForCausalLM
Qwen2AudioForConditionalGeneration Qwen2VLForConditionalGeneration Qwen3ASRForConditionalGeneration
Qwen3OmniMoeForConditionalGeneration RadioMBartPrefixForCausalLM SDARForCausalLM SDARMoeForCausalLM
Sarashina2VisionForCausalLM SarvamMLAForCausalLM SolarForCausalLM Spark2_5ForCausalLM
StableLmForCausalLM Starcoder2ForCausalLM Step3VLForConditionalGeneration Step3p5ForCausalLM
Step3p7ForConditionalGeneration Step5ForCausalLM Step5ForConditionalGeneration
StepVLForConditionalGeneration TorchNativeLlamaForCausalLM TorchNativePhi3ForCausalLM
UnlimitedOCRForCausalLM UnlimitedOCRV2ForCausalLM VoxtralForConditionalGeneration
WhisperForConditionalGeneration XLMRobertaModel Xing4_0ForCausalLM XllmForCausalLM
XverseForCausalLM XverseMoeForCausalLM YiVLForCausalLM ZayaForCausalLM
"""
UNTAPPED = frozenset(_UNTAPPED.split())
NEWEST_SGLANG = (1, 0, 1)  # a later one may have taught any of them


def served_as(architectures: Sequence[str], model_type: str | None) -> list[str]:
    """The names under which SGLang looks for a model class, in its order."""
    if architectures:
        return [_ALIASES.get(name, name) for name in architectures]
    return [_OF_MODEL_TYPE[model_type]] if model_type in _OF_MODEL_TYPE else []
