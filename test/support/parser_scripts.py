"""What a model writes for each of SGLang's parsers, and a tokenizer that spells it."""

import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, PreTrainedTokenizerFast

LEAD, THOUGHT, ANSWER, CITY = "Let me look.\n", "Hm, 天 is sky.", "It is 晴 today.", "Köln 北"
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTIONS = [
    {"name": "weather", "description": "In a city.", "parameters": _CITY},
    {"name": "now", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
]
_MARKER = r'<\|"\|>|\]<\]minimax\[>\[|｜..ML｜|</?(?!｜..ML)[\w|｜▁:]+>|\[/?[A-Z_]+\]|◁/?think▷'


def _calls(call, argument="", around="%s", between="", no_argument=""):
    """Two calls, the second without arguments. NAME, JSON and ARGS stand for their parts."""
    calls = [
        call.replace("NAME", name).replace("JSON", as_json).replace("ARGS", spelled)
        for name, as_json, spelled in (
            ("weather", json.dumps({"city": CITY}, ensure_ascii=False), argument),
            ("now", "{}", no_argument),
        )
    ]
    text = around % between.join(calls)
    return text.replace("KEY", "city").replace("VALUE", CITY)


def _invokes(block, invoke="invoke", parameter="parameter", more=""):
    return _calls(
        f'<{invoke} name="NAME">\nARGS</{invoke}>\n',
        f'<{parameter} name="KEY"{more}>VALUE</{parameter}>\n',
        f"<{block}>\n%s</{block}>",
    )


def _marked_invokes(mark, block):
    return _invokes(mark + block, f"{mark}invoke", f"{mark}parameter", ' string="true"')


def _functions(tag):
    call = f"<{tag}>\n<function=NAME>\nARGS</function>\n</{tag}>"
    return _calls(call, "<parameter=KEY>\nVALUE\n</parameter>\n", between="\n")


def _pairs(tag="tool_call", gap="", pair="arg", around="%s"):
    argument = f"<{pair}_key>KEY</{pair}_key>{gap}<{pair}_value>VALUE</{pair}_value>{gap}"
    return _calls(f"<{tag}>NAME{gap}ARGS</{tag}>", argument, around)


_OBJECT = '{"name": "NAME", "arguments": JSON}'
_DEEPSEEK = "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>"
_DEEPSEEK_PROMPT = (
    "<｜begin▁of▁sentence｜><｜System｜><｜User｜><｜Assistant｜><｜end▁of▁sentence｜>"
)
_M3 = "]<]minimax[>["
_ANALYSIS = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
_BEAM_CALLS = _calls(
    " to=NAME<|channel|>analysis <|constrain|>xml<|message|>ARGS",
    '<rfl:parameter name="KEY">\nVALUE\n</rfl:parameter>',
    "%s<|call|>",
    "<|end|><|start|>assistant",
)
_AFTER_LEAD = {
    "apertus2509": _calls('{"NAME": JSON}', "", "<|tools_prefix|>[%s]<|tools_suffix|>", ", "),
    "cohere_command4": _calls(
        '{"tool_name": "NAME", "parameters": JSON}', "", "<|START_ACTION|>[%s]<|END_ACTION|>", ", "
    ),
    "deepseekv3": _calls(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nJSON\n```<｜tool▁call▁end｜>",
        around=_DEEPSEEK,
        between="\n",
    ),
    "deepseekv31": _calls(
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜>", around=_DEEPSEEK
    ),
    "deepseekv32": _marked_invokes("｜DSML｜", "function_calls"),
    "deepseekv4": "\n" + _marked_invokes("｜DSML｜", "tool_calls"),
    "deepseekv41": "\n" + _marked_invokes("｜DSML｜ ", "calls"),
    "dots": _invokes("dots_function_call"),
    "ernie55": _invokes("ernie:tool_call"),
    "gemma4": _calls("<|tool_call>call:NAME{ARGS}<tool_call|>", 'KEY:<|"|>VALUE<|"|>'),
    "gigachat3": _calls(f"<|function_call|>{_OBJECT}\n").splitlines()[0],  # it takes one call
    "gigachat35 gigachat4": _marked_invokes("｜GCML｜", "tool_calls"),
    "glm glm45 ling3 poolside_v1": _pairs(gap="\n"),
    "glm47 flint spark25": _pairs(),
    "hermes": _calls(f"<tool_call>{_OBJECT}</tool_call>"),
    "hunyuan": _calls(
        "<tool_call>NAME<tool_sep>\nARGS</tool_call>\n",
        "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
        "<tool_calls>\n%s</tool_calls>",
    ),
    "inkling inkling2": _calls(
        '<|message_model|>NAME<|content_invoke_tool_json|>{"name":"NAME","args":JSON}<|end_message|>'
    ),
    "interns1": _calls(f"<|action_start|> <|plugin|>\n{_OBJECT}<|action_end|>"),
    "iquest_q1": _pairs("iquest_tool_call"),
    "k2_horizon": _pairs("ifm|tool_call", "\n", "ifm|arg", "<ifm|tool_calls>%s</ifm|tool_calls>"),
    "kimi_k2": _calls(
        "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>JSON<|tool_call_end|>",
        around="<|tool_calls_section_begin|>%s<|tool_calls_section_end|>",
    ),
    "kimi_k3": _calls(
        '<|open|>call tool="NAME" index="1"<|sep|>ARGS<|close|>call<|sep|>',
        '<|open|>argument key="KEY" type="string"<|sep|>VALUE<|close|>argument<|sep|>',
        "<|open|>tools<|sep|>%s<|close|>tools<|sep|>",
    ),
    "lfm2": _calls("NAME(ARGS)", 'KEY="VALUE"', "<|tool_call_start|>[%s]<|tool_call_end|>", ", "),
    "llama3": _calls(_OBJECT, around="<|python_tag|>%s", between=";"),
    "minicpm5": _calls('<function name="NAME">ARGS</function>', '<param name="KEY">VALUE</param>'),
    "minimax-m2": _invokes("minimax:tool_call"),
    "minimax-m3": _calls(
        f'{_M3}<invoke name="NAME">ARGS{_M3}</invoke>\n',
        f"{_M3}<KEY>VALUE{_M3}</KEY>",
        f"{_M3}<tool_call>\n%s{_M3}</tool_call>",
    ),
    "mistral": _calls("[TOOL_CALLS]NAME[ARGS]JSON", argument="ARGS", no_argument="ARGS"),
    "pythonic": _calls("NAME(ARGS)", 'KEY="VALUE"', "[%s]", ", "),
    "qwen qwen25 trinity": _calls(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "qwen3_coder qwen4 granite_toolcall_parser mimo nanbeige step3p5 step5": _functions(
        "tool_call"
    ),
    "step3": _calls(
        '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="NAME">\n'
        "ARGS</steptml:invoke><｜tool_call_end｜>\n",
        '<steptml:parameter name="KEY">VALUE</steptml:parameter>\n',
        "<｜tool_calls_begin｜>\n%s<｜tool_calls_end｜>",
    ),
    "xing4_0": _pairs(pair="param"),
    "zyphra_xml": _functions("zyphra_tool_call"),
}
_WHOLE = {
    "beam response_template": _ANALYSIS + _BEAM_CALLS,
    "gpt-oss": _ANALYSIS
    + _calls(
        "<|channel|>commentary to=functions.NAME<|constrain|>json<|message|>JSON<|call|>",
        between="<|start|>assistant",
    ),
    "muse": f" to=self<|message|>{THOUGHT}<|eom|><|start|>assistant to=weather<|message|>"
    + _invokes("atem:function_calls", "atem:invoke", "atem:parameter"),
}
_THINKING = {
    "apertus2509": "<|inner_prefix|>%s<|inner_suffix|>%s",
    "beam gpt-oss response_template": (
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant<|channel|>final<|message|>%s"
    ),
    "cohere_command4": "%s<|END_THINKING|><|START_TEXT|>%s<|END_TEXT|>",
    "ergo": "<ctrl1>%s<ctrl2>%s",
    "ernie55": "<ernie:think>%s</ernie:think>%s",
    "gemma4": "<|channel>thought\n%s<channel|>%s",
    "inkling": (
        "<|content_thinking|>%s<|end_message|><|message_model|><|content_text|>%s<|end_message|>"
    ),
    "k2_horizon": "%s</ifm|think>%s",
    "kimi": "◁think▷%s◁/think▷%s",
    "kimi_k3": "%s<|close|>think<|sep|><|open|>response<|sep|>%s<|close|>response<|sep|>",
    "minimax-m3": "<mm:think>%s</mm:think>%s",
    "mistral": "[THINK]%s[/THINK]%s",
    "muse": " to=self<|message|>%s<|eom|><|start|>assistant to=user<|message|>%s",
}


def _by_name(table, spell):
    return {name: spell(text) for names, text in table.items() for name in names.split()}


TOOL_SCRIPTS = _by_name(_AFTER_LEAD, LEAD.__add__) | _by_name(_WHOLE, str)


def offered(route):
    """The request's `tools`."""
    as_chat = route == "chat"
    return [{"type": "function"} | ({"function": each} if as_chat else each) for each in FUNCTIONS]


def reasoning_script(parser, answer=ANSWER):
    return _by_name(_THINKING, str).get(parser, "<think>%s</think>%s") % (THOUGHT, answer)


def tokenizer():
    """A token for each marker and word. Other alphabets take one for each byte."""
    texts = [*TOOL_SCRIPTS.values(), *_THINKING.values(), reasoning_script(None), _DEEPSEEK_PROMPT]
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    pieces.train_from_iterator(
        [re.sub(f"{_MARKER}|[^\0-~]", "\n", text) for text in texts], trainer
    )
    pieces.add_tokens(sorted({marker for text in texts for marker in re.findall(_MARKER, text)}))
    template = "{% for turn in messages %}{{ turn.content }}{% endfor %}<|start|>assistant"
    return PreTrainedTokenizerFast(
        tokenizer_object=pieces, eos_token="</s>", chat_template=template
    )


def write_model(folder, words):
    """All but the weights."""
    words.save_pretrained(folder)
    sizes = {"vocab_size": 1 << 18, "max_position_embeddings": 1 << 14}  # room for GPT-OSS's tokens
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"], eos_token_id=words.eos_token_id, **sizes
    )
    config.save_pretrained(folder)
