//! The fields that a row can have, and the columns that hold them.

use std::fmt;
use std::str::FromStr;

use serde_json::{Map, Value};

use crate::error::excerpt;
use crate::{Columns, literal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Field {
    Messages,
    Instruction,
    Question,
    Prompt,
    Text,
    Input,
    Output,
    Chosen,
    Rejected,
    System,
    History,
    Tools,
    Label,
    Id,
    Variables,
    Choices,
    Reasoning,
    InputIds,
    Labels,
}

impl Field {
    /// Each field, with the names of the columns that hold it, best first.
    const NAMES: [(Self, &[&str]); 19] = [
        (Self::Messages, &["messages", "conversations", "conversation"]),
        (Self::Instruction, &["instruction"]),
        (Self::Question, &["question", "problem", "query"]),
        (Self::Prompt, &["prompt"]),
        (Self::Text, &["text"]),
        (Self::Input, &["input", "context"]),
        (Self::Output, &["completion", "output", "response", "solution", "answer", "answerKey"]),
        (Self::Chosen, &["chosen", "preferred_output", "chosen_response", "chosen_messages"]),
        (Self::Rejected, &["rejected", "non_preferred_output", "rejected_response", "rejected_messages"]),
        (Self::System, &["system", "system_prompt"]),
        (Self::History, &["history"]),
        (Self::Tools, &["tools", "functions"]),
        (Self::Label, &["label"]),
        (Self::Id, &["id"]),
        (Self::Variables, &["chat_template_kwargs"]),
        (Self::Choices, &["choices", "options"]),
        (
            Self::Reasoning,
            &[
                "reasoning",
                "reasoning_content",
                "thinking",
                "complex_cot",
                "cot",
                "chain_of_thought",
                "rationale",
            ],
        ),
        (Self::InputIds, &["input_ids"]),
        (Self::Labels, &["labels"]),
    ];

    /// The fields that decide a row's shape, best first.
    pub const LEADING: [Self; 5] =
        [Self::Messages, Self::Instruction, Self::Question, Self::Prompt, Self::Text];

    /// The fields that a row may lack although `--columns` names them.
    pub const OPTIONAL: [Self; 6] =
        [Self::Input, Self::System, Self::History, Self::Tools, Self::Choices, Self::Reasoning];

    /// The field that a column of this name usually holds.
    pub fn of_column(column: &str) -> Option<Self> {
        Self::NAMES
            .iter()
            .find(|(_, names)| names.iter().any(|name| same_name(name, column)))
            .map(|entry| entry.0)
    }

    /// Whether a row can have a shape by this field alone.
    pub fn gives_shape(self) -> bool {
        Self::LEADING.contains(&self) || matches!(self, Self::Chosen | Self::InputIds)
    }

    fn names(self) -> &'static [&'static str] {
        Self::NAMES[self as usize].1
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names()[0])
    }
}

impl FromStr for Field {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::of_column(name).ok_or_else(|| {
            let fields: Vec<_> = Self::NAMES.iter().map(|(_, names)| names[0]).collect();
            format!("{name:?} is not a field; write FIELD=COLUMN with one of: answer, {}", fields.join(", "))
        })
    }
}

pub(crate) fn same_name(a: &str, b: &str) -> bool {
    a.trim().eq_ignore_ascii_case(b.trim())
}

pub(super) fn is_among(name: &str, names: &[impl AsRef<str>]) -> bool {
    names.iter().any(|other| same_name(other.as_ref(), name))
}

/// A row's columns, by the field that each holds.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    pub row: &'a Map<String, Value>,
    pub overrides: Option<&'a Columns>,
}

impl<'a> Fields<'a> {
    /// The name and value of the column that holds `field`. A null counts as no column.
    pub fn column(&self, field: Field) -> Option<(&'a str, &'a Value)> {
        let named = |name: &str| self.named(name);
        let Some(columns @ Columns(overrides)) = self.overrides else {
            return field.names().iter().find_map(|name| named(name));
        };
        if let Some(mapping) = overrides.get(&field) {
            return named(&mapping.name);
        }
        // Naming a leading field chooses the shape, and a column holds one field only.
        if Field::LEADING.contains(&field) && overrides.keys().any(|field| Field::LEADING.contains(field)) {
            return None;
        }
        let free = |name: &&&str| !columns.reads(name);
        field.names().iter().filter(free).find_map(|name| named(name))
    }

    pub fn named(&self, name: &str) -> Option<(&'a str, &'a Value)> {
        let mut columns = self.row.iter().map(|(column, value)| (column.as_str(), value));
        columns.find(|(column, value)| same_name(column, name) && !value.is_null())
    }

    /// Whether `--columns` names the field.
    pub fn is_chosen(&self, field: Field) -> bool {
        self.overrides.is_some_and(|columns| columns.0.contains_key(&field))
    }

    pub fn get(&self, field: Field) -> Option<&'a Value> {
        self.column(field).map(|column| column.1)
    }

    pub fn list_columns(&self) -> String {
        let show = |(name, value): (&String, &Value)| {
            format!("`{}`{}", excerpt(name), if value.is_null() { " (null)" } else { "" })
        };
        let mut names: Vec<_> = self.row.iter().take(30).map(show).collect();
        names.extend((self.row.len() > 30).then(|| "…".into()));
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }
}

/// A string, or a number or truth value that stands where text should.
pub(crate) fn text(value: &Value) -> Result<String, String> {
    if let Some(number) = literal::spelling(value) {
        return Ok(number.into());
    }
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) if number.is_f64() && number.as_f64().is_some_and(|x| x.abs() >= 1e15) => {
            Err("is a float too long to have kept its digits; save the column as text".into())
        }
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ if literal::is_opaque(value) => Err("holds bytes or another type that is not text".into()),
        _ => Err(format!("should be text, but is {}", excerpt(&literal::plain(value).to_string()))),
    }
}
