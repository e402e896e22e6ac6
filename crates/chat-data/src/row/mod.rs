//! Recognises a row's shape, takes from it what the task needs, and accounts for the rest.

mod choices;
mod fields;
mod label;
mod map_columns;
mod reader;
mod tokens;
mod tools;
mod turns;
mod unread;

use serde_json::{Map, Value};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::cell::text;
use crate::error::excerpt;
use crate::field::Field;
use crate::message::{Chat, Message};
use crate::{ChatTokenizer, Columns, DataOptions, Sequence, WarningKind};
use fields::Fields;
use unread::{Kind, Lost};

pub(crate) use map_columns::map_columns;
pub(crate) use reader::{read, task_for};
pub(crate) use tools::functions;
pub(crate) use turns::read as read_turns;

/// A prompt with its answers: none, one, or a chosen and a rejected one.
#[derive(Debug)]
pub(crate) enum Exchange {
    Plain { prompt: String, answers: Vec<String> },
    Templated { prompt: Chat, answers: Vec<Vec<Message>> },
}

#[derive(Debug)]
pub(crate) enum Content {
    /// The row is left out, with a warning.
    Nothing,
    Text(String),
    Chat(Chat),
    Exchange(Exchange),
    Tokens(Sequence),
}

impl Content {
    /// A hash of all that comes before the answer; of raw text, the text.
    pub fn prompt_hash(&self) -> Option<u64> {
        let add = |hash, text: &str| xxh3_64_with_seed(text.trim().as_bytes(), hash);
        let turns = match self {
            Self::Nothing => return None,
            Self::Tokens(sequence) => {
                let end = Some(sequence.answer_start()).filter(|start| *start > 1).unwrap_or(sequence.len());
                return Some(xxh3_64(bytemuck::cast_slice(&sequence.tokens[..end])));
            }
            Self::Text(prompt) | Self::Exchange(Exchange::Plain { prompt, .. }) => {
                return Some(add(0, prompt));
            }
            Self::Exchange(Exchange::Templated { prompt, .. }) => &prompt.messages[..],
            Self::Chat(chat) => match &chat.messages[..] {
                [prompt @ .., answer] if answer.is_assistant() => prompt,
                all => all,
            },
        };
        Some(turns.iter().fold(0, |hash, turn| add(hash, turn.content())))
    }
}

pub(crate) struct Row {
    pub content: Content,
    /// The names of the columns that decided its shape.
    pub shape: String,
    /// What the rewards get.
    pub columns: Map<String, Value>,
    /// Whether each of its answers is desirable, if the task asks.
    pub labels: Vec<bool>,
}

/// What rows are read for.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub tokenizer: &'a ChatTokenizer,
    pub options: &'a DataOptions,
}

/// What was noticed in a row.
#[derive(Default)]
pub(crate) struct Diagnostics {
    pub warnings: Vec<WarningKind>,
    /// The columns and keys of turns that were not read, and need not be.
    pub unread: Vec<String>,
    /// Those that hold content.
    pub lost: Vec<Lost>,
    /// The field that has the prompt, and a template that gives it, if something is lost.
    prompt: Option<(Field, String)>,
    /// A bit for each field that `--columns` names and the row has.
    pub fields: u32,
}

impl Diagnostics {
    fn note(&mut self, name: String, loss: Option<Kind>, options: &DataOptions) {
        let ignores_all = || options.legacy_rows || options.ignore_columns.iter().any(|name| name == "*");
        match loss {
            Some(kind) if kind == Kind::Media && !options.legacy_rows || !ignores_all() => {
                self.lost.push(Lost { name, kind });
            }
            _ => self.unread.push(name),
        }
    }

    /// Says what this row and the `later` ones would lose, so that one refusal names it all.
    pub fn explain<'a>(&'a self, later: impl Iterator<Item = &'a Self>, options: &DataOptions) -> String {
        let mut lost: Vec<Lost> = Vec::new();
        for found in [self].into_iter().chain(later).flat_map(|diagnostics| &diagnostics.lost) {
            if lost.len() < 20 && lost.iter().all(|known| known.name != found.name) {
                lost.push(found.clone());
            }
        }
        let named = options.columns.iter().flat_map(|columns| &columns.0);
        let others = named.filter(|(field, _)| self.prompt.as_ref().is_none_or(|prompt| prompt.0 != **field));
        let others: Vec<_> = others.map(|(field, mapping)| format!("{field}={}", mapping.name)).collect();
        unread::explain(&lost, self.prompt.clone(), &others, &options.ignore_columns)
    }
}

/// The row's `id`.
pub(crate) fn id(row: &Map<String, Value>, overrides: Option<&Columns>) -> Option<String> {
    let id = text(Fields { row, overrides }.get(Field::Id)?).ok()?;
    (!id.trim().is_empty()).then(|| excerpt(&id))
}
