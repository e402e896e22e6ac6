#!/usr/bin/env python3
"""Writes chat-data's small tokenizer, its Parquet files, and transformers' results on its templates.

Run it through `cargo xtask fixtures`.
"""

import copy
import json
import lzma
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import tokenizers
import transformers

from data_cases import CASES, Row, chat

FIXTURES = Path(__file__).parents[2] / "crates/chat-data/tests/fixtures"

CHATML = """\
{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>' }}
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

# Templates in which Python, or Jinja, does something that another language might not.
EXPRESSIONS = [
    "{{ [1, 1.0, 1e16, 1.5e-7, 0.0001, true, none, 'a', \"it's\", {'k': 'é\\n\u00a0'}] }}",
    "{{ {'b': [1.0, 1e22, none], 'a': '<é>\\n&\\'', 'c': {}} | tojson }}",
    "{{ {'b': [1, []], 'a': '😀é'} | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
    "{{ {'a': [1, 2]} | tojson(separators=(',', ':')) }}",
    "{{ 'é b é'.find('b') }} {{ 'é b é'.rfind('é') }} {{ 'ab'.count('') }} {{ 'é b'.index('b') }}",
    "{{ 'a,b,c'.rsplit(',', 1) }} {{ 'a b'.partition(' ')[2] }} {{ ' a  b '.split() }} {{ 'ab'[::-1] }}",
    "[{{ '\x1f a\u2003'.strip() }}] [{{ ' a\x1c' | trim }}]",
    "{{ 'xxa'.lstrip('x') }} {{ 'ab'.removeprefix('a') }} {{ tools is none }} {{ strftime_now('%%') }}",
    "{{ 'a1'.islower() }} {{ ''.isspace() }} {{ 'ab'.startswith(('x', 'a')) }} {{ none | string }}",
    "{{ missing | length }} {{ none is iterable }} {{ 'a' is sequence }} {{ {} is sequence }}",
    "{% for k, v in {'z': 1, 'a': 0}.items() %}{{ k }}{% if v %}{% continue %}{% endif %}!{% endfor %}",
    "  {% if true %}\r\n  a\r\n  {% endif %}\r\n{{ '{% endfor %} {% generation %}' }}{# {% endfor %} #}\n",
    "{% raw %}{% endfor %}{% endraw %}{{ enable_thinking is defined }} {{ bos_token }}",
]


def make_tokenizer() -> Any:
    """Byte-level, with BOS before plain text, and with a pad token that is also EOS."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [
        text for row in CASES.values() for message in row["messages"] for text in map(str, message.values())
    ]
    tokenizer.train_from_iterator(texts + ["\n\n"] * 9, trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    folder = FIXTURES / "model"
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(
        json.dumps({**config, "chat_template": CHATML}, indent=2) + "\n"
    )
    return transformers.AutoTokenizer.from_pretrained(folder)


def expected(tokenizer: Any, template: Path, row: Row) -> Row:
    messages = copy.deepcopy(row["messages"])
    if template.stem == "last_turn_differs":
        for function in (call["function"] for message in messages for call in message.get("tool_calls", [])):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    encoded = tokenizer.apply_chat_template(
        messages,
        tools=row.get("tools"),
        chat_template=template.read_text(),
        return_assistant_tokens_mask=True,
    )
    return {"input_ids": encoded["input_ids"], "mask": "".join(map(str, encoded["assistant_masks"]))}


def write_lines(name: str, rows: list[Row]) -> None:
    (FIXTURES / name).write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def write_formats() -> None:
    """The exported rows in more containers, and a row of the column types that need care."""
    folder = FIXTURES / "formats"
    table = pa.parquet.read_table(FIXTURES / "exported.parquet")
    datasets.DatasetDict(train=datasets.Dataset(table), test=datasets.Dataset(table[:1])).save_to_disk(
        folder / "saved"
    )
    pa.parquet.write_table(table, folder / "brotli.parquet", compression="brotli")
    (folder / "exported.jsonl.xz").write_bytes(lzma.compress((FIXTURES / "exported.jsonl").read_bytes()))

    schema = pa.array(['{"city": {"type": "string"}}'], pa.json_())
    tool = pa.StructArray.from_arrays([pa.array(["find"]), schema], ["name", "properties"])
    typed = pa.table(
        {
            "question": pa.array(["Q"]).dictionary_encode(),
            "answer": pa.array([19.9], pa.float32()),
            "tools": pa.ListArray.from_arrays([0, 1], tool),
            "blob": [b"\xff\xfe"],
            "seen": pa.array([0], pa.timestamp("s")),
        }
    )
    pa.parquet.write_table(typed, folder / "typed.parquet")
    pa.feather.write_feather(typed, folder / "typed.feather")


def main() -> None:
    tokenizer = make_tokenizer()
    write_lines("chats.jsonl", [{"id": name, **row} for name, row in CASES.items()])
    for template in sorted((FIXTURES / "templates").glob("*.jinja")):
        write_lines(
            f"templates/{template.stem}.jsonl", [expected(tokenizer, template, row) for row in CASES.values()]
        )

    question = chat("Hi")["messages"]
    texts = [
        tokenizer.apply_chat_template(question, chat_template=source, tokenize=False)
        for source in EXPRESSIONS
    ]
    write_lines(
        "expressions.jsonl", [{"template": a, "text": b} for a, b in zip(EXPRESSIONS, texts, strict=True)]
    )

    # The same rows, as the datasets library and pandas export them.
    rows = [CASES[name] for name in ["non-Latin", "rounds", "white space", "reasoning", "ends in a call"]]
    rows = [{"messages": row["messages"], "tools": json.dumps(row.get("tools", []))} for row in rows]
    write_lines("exported.jsonl", rows)
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(FIXTURES / "exported.parquet")
    table.to_pandas().to_csv(FIXTURES / "exported.csv", index=False)
    write_formats()


if __name__ == "__main__":
    datasets.disable_progress_bars()
    main()
