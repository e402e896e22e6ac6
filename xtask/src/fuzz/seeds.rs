//! Sound inputs from which each target starts. The targets' own docs give their layouts.

use std::fs;

use anyhow::{Context, Result};

use super::Target;
use crate::workspace;

const ROWS: [&str; 8] = [
    r#"{"instruction": "I", "input": "N", "output": "O", "history": [["q", "a"]], "system": "S", "id": 7}"#,
    r#"{"prompt": "Q: ", "completion": "a", "label": true}"#,
    r#"{"text": "Some words, and some more.", "source": {"page": 1}}"#,
    r#"{"prompt": [{"role": "user", "content": "Q"}], "chosen": "a", "rejected": "b", "answer": 4}"#,
    r#"{"chosen": "Q: a", "rejected": "Q: b", "chat_template_kwargs": {"enable_thinking": false}}"#,
    r#"{"chosen": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "a", "weight": 1}],
        "rejected": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": [{"text": "b"}]}]}"#,
    r#"{"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": "{'name': 'f'}"},
        {"from": "observation", "value": "1"}, {"from": "gpt", "value": "a"}], "tools": "[{'name': 'f'}]"}"#,
    r#"{"version": 1, "data": [{"question": "Q", "answer": "a"}, {"q": "Q", "a": 2.5}]}"#,
];
const TABLE: &str = "Title\n\nQuestion;answer;rejected\r\n\"Q \"\"1\"\"\";\"a\nb\";c\r\n";
const SETTINGS: &str = "# note\nexport A = a # why\nB='x'\nC=\"two\nlines\\t\"\nD=${A}/${E:-z}\n";
const STATE: &str = r#"{"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [2, 64]"#;
const NESTED: &str = r#", "nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.25"#;
const HEADER: &str = r#"{"a": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]},
    "b": {"dtype": "BF16", "shape": [16], "data_offsets": [32, 64]}, "__metadata__": {"format": "pt"}}"#;
/// `{"w": tensor}`, as `torch.save` pickles it.
const PICKLE: &[u8] =
    b"\x80\x02}q\x00(X\x01\0\0\0wctorch._utils\n_rebuild_tensor_v2\nq\x01((X\x07\0\0\0storage\
    ctorch\nFloatStorage\nX\x01\0\0\x000X\x03\0\0\0cpuK\x06tQK\0K\x02K\x03\x86K\x01K\x02\x86\x89\
    ccollections\nOrderedDict\n)RtRq\x02X\x01\0\0\0vh\x02u.";

fn fixture(folder: &str, name: &str) -> Result<Vec<u8>> {
    let path = workspace::path(&format!("crates/{folder}/fixtures/{name}"));
    fs::read(&path).with_context(|| path.display().to_string())
}

pub fn of(target: Target) -> Result<Vec<Vec<u8>>> {
    let mut seeds = Vec::new();
    let mut add = |choices: &[u8], content: &[u8]| seeds.push([choices, content].concat());
    match target {
        Target::Dataset => {
            let chats = fixture("chat-data/tests", "chats.jsonl")?;
            let rows = chats.split(|byte| *byte == b'\n').chain(ROWS.map(str::as_bytes));
            for (number, row) in (0..).zip(rows) {
                (0..3).for_each(|task| add(&[1, task, number, 0], row));
            }
            add(&[2, 1, 0, 0], TABLE.as_bytes());
            add(&[3, 0, 0, 0], TABLE.replace(';', "\t").as_bytes());
            for (ending, name) in [
                (0, "exported.jsonl"),
                (2, "exported.csv"),
                (4, "exported.parquet"),
                (6, "formats/typed.feather"),
            ] {
                add(&[ending, 0, 0, 0], &fixture("chat-data/tests", name)?);
            }
        }
        Target::Dotenv => add(b"", SETTINGS.as_bytes()),
        Target::Quantization => {
            for nested in ["", NESTED] {
                add(format!("{STATE}{nested}}}\0").as_bytes(), &[2, 0, 0, 0, 0, 0, 128, 63].repeat(2));
            }
        }
        Target::Checkpoint => {
            add(b"s", &fixture("test-support", "mistral-bin/views.safetensors")?);
            add(b"z", &fixture("test-support", "mistral-bin/views.bin")?);
            add(b"h", HEADER.as_bytes());
            add(b"p", PICKLE);
            for model in
                ["llama", "mistral-int8", "qwen2-yarn", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"]
            {
                add(b"c", &fixture("test-support", &format!("{model}/config.json"))?);
            }
        }
    }
    Ok(seeds)
}
