//! Turns and conversations, in the form that transformers gives to a template.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The field of a turn that lists the byte ranges of its content which are not to be learnt.
pub(crate) const MASKED_BYTES: &str = "__masked_bytes";

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Message {
    /// `role` first, then `content` as a string, and whatever else the row has. No value is null.
    pub(crate) fields: Map<String, Value>,
}

impl Message {
    /// A turn of any role.
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        let fields = [("role".into(), role.into()), ("content".into(), content.into().into())];
        Self { fields: Map::from_iter(fields) }
    }

    /// The instructions that open a chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model says.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// Who speaks.
    pub fn role(&self) -> &str {
        self.text("role")
    }

    /// What is said, which is nothing in a bare tool call.
    pub fn content(&self) -> &str {
        self.text("content")
    }

    /// This turn, with reasoning under both of the names that templates read.
    pub(crate) fn with_reasoning(mut self, reasoning: &str) -> Self {
        self.fields.extend(["thinking", "reasoning_content"].map(|key| (key.into(), reasoning.into())));
        self
    }

    pub(crate) fn text(&self, field: &str) -> &str {
        self.fields.get(field).and_then(Value::as_str).unwrap_or_default()
    }

    pub(crate) fn is_assistant(&self) -> bool {
        self.role() == "assistant"
    }

    /// Whether the row says not to learn it, as with `weight: 0`.
    pub(crate) fn is_muted(&self) -> bool {
        self.fields.get("weight").and_then(Value::as_f64) == Some(0.0)
    }

    /// The parts of its content that the row says not to learn.
    pub(crate) fn masked_bytes(&self) -> Vec<Range<usize>> {
        let pairs =
            self.fields.get(MASKED_BYTES).and_then(|pairs| Vec::<[usize; 2]>::deserialize(pairs).ok());
        pairs.into_iter().flatten().map(|[start, end]| start..end).collect()
    }

    /// Its content without those.
    pub(crate) fn unmasked_content(&self) -> String {
        let masked = self.masked_bytes();
        let kept =
            self.content().char_indices().filter(|(at, _)| !masked.iter().any(|part| part.contains(at)));
        kept.map(|(_, character)| character).collect()
    }

    pub(crate) fn tool_calls(&self) -> &[Value] {
        self.fields.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// The reasoning, from its own field or from a think block, and the answer without it.
    pub(crate) fn reasoning_and_answer(&self) -> (&str, &str) {
        match (self.text("reasoning_content"), self.content().rsplit_once("</think>")) {
            ("", Some((thought, answer))) => (thought.trim_start().trim_start_matches("<think>"), answer),
            (thought, _) => (thought, self.content()),
        }
    }
}

/// A conversation with all else that its template sees.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
    /// The row's own `chat_template_kwargs`.
    pub variables: Map<String, Value>,
}

impl Chat {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    pub fn with_messages(&self, messages: Vec<Message>) -> Self {
        Self { messages, tools: self.tools.clone(), variables: self.variables.clone() }
    }
}
