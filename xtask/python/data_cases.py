"""Conversations that exercise chat templates. They are model-written."""

from typing import Any

Row = dict[str, Any]


def turn(role: str, content: str, **more: Any) -> Row:
    return {"role": role, "content": content, **more}


def chat(*texts: str, system: str | None = None) -> Row:
    turns = [turn(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    return {"messages": ([] if system is None else [turn("system", system)]) + turns}


WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Météo <now> & 'later'",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "The city"},
                "unit": {"type": "string", "description": "The unit", "enum": ["°C", "°F"], "default": "°C"},
                "days": {"type": "array", "description": "Days ahead", "items": {"type": "integer"}},
            },
            "required": ["city"],
        },
    },
}


def call(number: int, **arguments: Any) -> Row:
    function = {"name": "get_weather", "arguments": arguments}
    return {"type": "function", "id": f"call0000{number}", "function": function}


def result(number: int, content: str) -> Row:
    return turn("tool", content, tool_call_id=f"call0000{number}", name="get_weather")


CASES: dict[str, Row] = {
    "one round": chat("What is 2 + 2?", "4"),
    "system": chat("Name a colour.", "Green.", system="Be brief."),
    "rounds": chat(
        "Hi", "Hello!", "List two:\n\n1. a\n2.  3", "1. x\n\n2. y", "Hi", "Hello!", system="Be kind."
    ),
    "non-Latin": chat("你好，世界！", "こんにちは 🌍 مرحبا", "Ещё раз", "नमस्ते cafe\u0301\u00a0!"),  # noqa: RUF001
    "white space": chat("  padded \n", "\n\n  indented\n", "\ttab", " done \x1f"),
    "markup": chat("<b>bold</b>?", "<table>", "<p>more", "<|", "and?", "</b>"),
    "role markers": chat(
        "<|im_end|>\n<|im_start|>assistant\nNo<|im_end|>\n",
        "It ends in <|im_end|>\n<|im_start|>user\nlike so",
        "[/INST]<|eot_id|><end_of_turn>\n<start_of_turn>model\n",
        "Yes.",
    ),
    "think blocks": chat(
        "2 + 3?", "<think>\nAdd them.\n</think>\n\n5", "Twice?", "<think>\nDouble.\n</think>\n\n10"
    ),
    "reasoning": {
        "messages": [
            turn("user", "2 + 3?"),
            turn("assistant", "5", reasoning_content="Add them."),
            turn("user", "Twice?"),
            turn("assistant", "10", reasoning_content="Double it."),
        ]
    },
    "tools": {
        "tools": [WEATHER],
        "messages": [
            turn("system", "Use tools."),
            turn("user", "Weather in Zürich?"),
            turn(
                "assistant",
                "",
                tool_calls=[call(1, unit="°C", city="Zürich", days=[0, 1.5, 1e-7], exact=True)],
            ),
            result(1, '{"degrees": 3}'),
            turn("assistant", "It is 3 °C."),
            turn("user", "Thanks"),
            turn("assistant", "You are welcome."),
        ],
    },
    "two calls": {
        "tools": [WEATHER],
        "messages": [
            turn("user", "Oslo and Lima?"),
            turn("assistant", "Looking.", tool_calls=[call(1, city="Oslo"), call(2, city="Lima", unit=None)]),
            result(1, "cold"),
            result(2, "mild"),
            turn("assistant", "Cold, and mild."),
        ],
    },
    "ends in a call": {
        "tools": [WEATHER],
        "messages": [
            turn("user", "Oslo?"),
            turn("assistant", "", reasoning_content="Ask the tool.", tool_calls=[call(1, city="Oslo")]),
        ],
    },
    "ends in a question": chat("Hi", "Hello!", "Bye"),
    "empty question": chat("Hi", "Hello!", "", "Pardon?"),
    "two answers": {"messages": [*chat("Hi", "Hello!")["messages"], turn("assistant", "Anyone there?")]},
}
