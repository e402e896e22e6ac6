//! A scratch folder with a tokenizer, and ways to look at examples.

use std::fs;
use std::path::{Path, PathBuf};

use chat_data::{
    ChatTokenizer, DataOptions, Dataset, Loader, Result, Sequence, SpecialTokens, Splits, Task,
    TemplateOptions, WarningKind,
};
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn fixture_lines(name: &str) -> Vec<Value> {
    fs::read_to_string(fixture(name))
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// One of the fixture templates, without its `generation` tags.
pub fn untagged(name: &str) -> String {
    let source = fs::read_to_string(fixture(&format!("templates/{name}.jinja"))).unwrap();
    source.replace(" generation %}", " if true %}").replace(" endgeneration %}", " endif %}")
}

/// A row in which the user and the assistant take turns.
pub fn chat(texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].iter().cycle();
    let turns: Vec<_> = roles.zip(texts).map(|(role, text)| json!({"role": role, "content": text})).collect();
    json!({ "messages": turns })
}

pub struct Bench {
    pub folder: TempDir,
    pub tokenizer: ChatTokenizer,
    pub options: DataOptions,
    pub task: Task,
}

impl Bench {
    /// With the fixture model's own template, ChatML.
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let tokenizer = ChatTokenizer::load(fixture("model"), &TemplateOptions::default()).unwrap();
        let mut options = DataOptions::default();
        options.dataset_cache_dir = Some(folder.path().join("cache"));
        Self { folder, tokenizer, options, task: Task::Supervised }
    }

    pub fn with_template(source: &str) -> Self {
        let mut bench = Self::new();
        bench.set_template(source, TemplateOptions::default()).unwrap();
        bench
    }

    pub fn set_template(&mut self, source: &str, mut options: TemplateOptions) -> Result<()> {
        options.chat_template = Some(self.write("template.jinja", source).to_str().unwrap().into());
        self.tokenizer = ChatTokenizer::load(fixture("model"), &options)?;
        Ok(())
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn write_rows(&self, name: &str, rows: &[Value]) -> PathBuf {
        self.write(name, rows.iter().map(|row| format!("{row}\n")).collect::<String>())
    }

    pub fn loader(&self) -> Loader<'_> {
        Loader::new(&self.tokenizer, &self.options).with_task(self.task)
    }

    pub fn splits(&self, path: &Path) -> Result<Splits> {
        self.loader().for_training(&[path], &[])
    }

    pub fn load(&self, rows: &[Value]) -> Result<Dataset> {
        Ok(self.splits(&self.write_rows("rows.jsonl", rows))?.train)
    }

    /// The message with which `rows` are refused, without the scratch folder's name.
    pub fn refusal(&self, rows: &[Value]) -> String {
        self.load(rows).unwrap_err().to_string().replace(self.folder.path().to_str().unwrap(), "")
    }

    /// The text of a sequence, with `«` and `»` around what is supervised and ChatML's tokens as `(` and `)`.
    pub fn show(&self, sequence: &Sequence) -> String {
        let pairs: Vec<_> = sequence.tokens().iter().zip(sequence.supervised()).collect();
        let runs = pairs.chunk_by(|a, b| a.1 == b.1).map(|run| {
            let ids: Vec<u32> = run.iter().map(|pair| *pair.0).collect();
            let text = self.tokenizer.decode(&ids, SpecialTokens::Keep).unwrap();
            if *run[0].1 { format!("«{text}»") } else { text }
        });
        runs.collect::<String>().replace("<|im_start|>", "(").replace("<|im_end|>\n", ")")
    }

    /// Every sequence of `dataset`, shown.
    pub fn show_all(&self, dataset: &Dataset) -> Vec<String> {
        let sides = dataset.examples().flat_map(|example| [Some(example.sequence), example.rejected]);
        sides.flatten().map(|sequence| self.show(&sequence)).collect()
    }

    /// Every sequence that one row gives, shown.
    pub fn shown(&self, row: Value) -> Vec<String> {
        self.show_all(&self.load(&[row]).unwrap())
    }
}

/// Each warning's kind, and the lines that it names.
pub fn warnings(dataset: &Dataset) -> Vec<(WarningKind, Vec<u64>)> {
    let all = dataset
        .summary()
        .warnings
        .iter()
        .inspect(|warning| assert_eq!(warning.count, warning.rows.len() as u64));
    all.map(|warning| (warning.kind, warning.rows.iter().map(|row| row.origin.line).collect())).collect()
}

#[track_caller]
pub fn assert_says(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "expected {parts:?} in: {message}");
}
