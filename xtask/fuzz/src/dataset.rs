//! A dataset file, from its bytes to masked tokens.
//!
//! An input is four bytes that choose the file's ending, the task, the template and the options, then the file.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use chat_data::{ChatTokenizer, DataOptions, Loader, LossOn, Task, TemplateOptions, Truncation};

use crate::{SCRATCH, file};

const ENDINGS: [&str; 8] = ["jsonl", "json", "csv", "tsv", "parquet", "txt", "arrow", "xlsx"];

/// The tests' templates with their `generation` tags, and without.
static TOKENIZERS: LazyLock<Vec<ChatTokenizer>> = LazyLock::new(|| {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../crates/chat-data/tests/fixtures");
    let sources = ["thinking", "moving_system", "last_turn_differs"].into_iter().flat_map(|name| {
        let tagged = fs::read_to_string(fixtures.join(format!("templates/{name}.jinja"))).expect("a fixture");
        [tagged.replace(" generation %}", " if true %}").replace(" endgeneration %}", " endif %}"), tagged]
    });
    let load = |source: String| {
        let mut options = TemplateOptions::default();
        options.chat_template = Some(file("template.jinja", source.as_bytes()).display().to_string());
        ChatTokenizer::load(fixtures.join("model"), &options).expect("the fixtures load")
    };
    sources.map(load).collect()
});

fn choose<T>(choices: &[T], byte: u8) -> &T {
    &choices[usize::from(byte) % choices.len()]
}

pub fn run(input: &[u8]) {
    let Some((&[ending, task, template, flags], content)) = input.split_first_chunk() else { return };
    let task = *choose(&[Task::Supervised, Task::Preference, Task::Prompts], task);
    let (flag, cache) = (|bit: u8| flags >> bit & 1 == 1, SCRATCH.join("cache"));
    let mut options = DataOptions::default();
    (options.skip_invalid, options.split_turns) = (flag(0), flag(1));
    options.loss_on = *choose(&[LossOn::Assistant, LossOn::LastAssistant, LossOn::All], flags >> 2 & 3);
    options.max_length = if flag(4) { 24 } else { 2048 };
    options.truncation = if flag(5) { Truncation::Left } else { Truncation::Right };
    options.system_prompt = flag(6).then(|| "S".into());
    options.columns = flag(7).then(|| "question=q,answer=a".parse().expect("these are fields"));
    options.dataset_cache_dir = Some(cache.clone());

    let path = file(&format!("rows.{}", choose(&ENDINGS, ending)), content);
    let loaded = Loader::new(choose(&TOKENIZERS, template), &options).with_task(task).for_evaluation(&[path]);
    // An input that ran before must be parsed again.
    let _ = fs::remove_dir_all(cache);
    let dataset = match loaded {
        Ok(dataset) => dataset,
        Err(error) => {
            let message = error.to_string();
            return assert!(message.contains("rows.") || message.starts_with("--"), "{message}");
        }
    };
    for example in dataset.examples() {
        assert_eq!(example.rejected.is_some(), task == Task::Preference);
        for side in [&example.sequence].into_iter().chain(&example.rejected) {
            assert!((1..=options.max_length).contains(&side.tokens().len()));
            assert_eq!(side.supervised()[1..].contains(&true), task != Task::Prompts);
        }
        if let Some(rejected) = &example.rejected {
            let prompts = [&example.sequence, rejected].map(|side| &side.tokens()[..side.prompt_len()]);
            assert_eq!(prompts[0], prompts[1]);
        }
    }
}
