"""An agent's logged chat, and small chat templates that treat it as the real families do."""

import json

CLOCK = {
    "name": "clock",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    "description": "Local time",
}
TOOLS = [{"type": "function", "function": CLOCK}]


def call(city, identifier="call00001"):
    arguments = json.dumps({"city": city}, ensure_ascii=False)
    function = {"name": "clock", "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def messages(city="Oslo"):
    return [
        {"role": "user", "content": f"Time in {city}?"},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Look it up.",
            "tool_calls": [call(city)],
        },
        {"role": "tool", "content": "0930", "tool_call_id": "call00001"},
        {"role": "assistant", "content": "Half past nine.", "reasoning_content": "Say it."},
    ]


# Prints all that it is given, and keeps the reasoning only since the user last spoke.
THINK_TAGS = """
{%- if tools %}<tools>{{ tools | tojson }}{% endif %}
{%- if reasoning_effort %}<effort>{{ reasoning_effort }}{% endif %}
{%- for turn in messages %}<{{ turn.role }}>
{%- if turn.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') -%}
<think>{{ turn.reasoning_content }}</think>
{%- endif %}{{ turn.tool_call_id }}{{ turn.content }}
{%- if turn.tool_calls %}{{ turn.tool_calls | tojson }}{% endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<assistant>
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

# Reads `thinking`, writes one call a turn, and forgets a call's analysis once an answer follows.
CHANNELS = """
{%- for tool in tools or [] %}<|start|>tools {{ tool.function.name }}<|end|>{% endfor %}
{%- for turn in messages %}
{%- if turn.role != 'assistant' %}<|start|>{{ turn.role }}<|message|>{{ turn.content }}<|end|>
{%- else %}
{%- set is_over = not loop.last and messages[-1].role == 'assistant' %}
{%- set analysis = turn.thinking or (turn.tool_calls and turn.content) %}
{%- if analysis and not is_over %}<|start|>assistant<|analysis|>{{ analysis }}<|end|>{% endif %}
{%- if turn.tool_calls %}{% set function = turn.tool_calls[0].function -%}
<|start|>assistant to={{ function.name }}<|message|>{{ function.arguments | tojson }}<|call|>
{%- else %}<|start|>assistant<|final|>{{ turn.content }}
{{- '<|return|>' if loop.last else '<|end|>' }}
{%- endif %}{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

# Opens the reasoning in the prompt, and never writes it.
OPEN_THINK = """
{%- for turn in messages %}<{{ turn.role }}>{{ turn.content.split('</think>')[-1] }}<|end|>
{%- endfor %}{% if add_generation_prompt %}<assistant><think>{% endif %}"""

TEXT_ONLY = """
{%- for turn in messages if turn.role != 'tool' %}<{{ turn.role }}>{{ turn.content }}<|end|>
{%- endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
