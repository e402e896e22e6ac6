//! The fields that a row can have, and the names of the columns that hold them.

use std::fmt;
use std::str::FromStr;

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

    pub fn names(self) -> &'static [&'static str] {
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

pub(crate) fn is_among(name: &str, names: &[impl AsRef<str>]) -> bool {
    names.iter().any(|other| same_name(other.as_ref(), name))
}
