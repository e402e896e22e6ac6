//! GSM8K's problems as chats.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

/// Writes the first `count` problems of `split` into the folder `out`, and returns the file's path.
pub fn write_chats(data: &Path, split: &str, count: usize, out: &Path) -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct Problem {
        question: String,
        answer: String,
    }
    let source = data.join(format!("datasets/gsm8k_{split}.jsonl"));
    let text = fs::read_to_string(&source).with_context(|| {
        format!(
            "cannot read {}; put {split}.jsonl from github.com/openai/grade-school-math there",
            source.display()
        )
    })?;
    let available = text.lines().count();
    ensure!(available >= count, "{} has {available} problems and this run needs {count}", source.display());

    let mut chats = String::new();
    for (index, line) in text.lines().take(count).enumerate() {
        let Problem { question, answer } =
            serde_json::from_str(line).with_context(|| format!("{}:{}", source.display(), index + 1))?;
        let turns =
            json!([{ "role": "user", "content": question }, { "role": "assistant", "content": answer }]);
        chats += &format!("{}\n", json!({ "messages": turns }));
    }
    let path = out.join(format!("{split}.jsonl"));
    fs::write(&path, chats).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
