//! A conversation that comes from a client and not from a file, read as a dataset's row is.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::encode::Encoder;
use crate::message::{Chat, Message};
use crate::row::{self, Context, Diagnostics, Exchange};
use crate::{ChatTokenizer, DataError, DataOptions, Result};

/// A chat for the model to answer, in OpenAI's form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Conversation {
    /// The turns, each with a `role`, and a `content` or `tool_calls`.
    pub messages: Vec<Value>,
    /// The tools that the model may call, each with a `function`.
    pub tools: Vec<Value>,
    /// Variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// Opens it with a system turn, unless it has one.
    pub fn or_system_prompt(&mut self, system_prompt: &str) {
        let role = self.messages.first().and_then(|turn| turn["role"].as_str());
        if !matches!(role, Some("system" | "developer")) {
            self.messages.insert(0, Message::system(system_prompt).fields.into());
        }
    }
}

impl ChatTokenizer {
    /// The ids of `conversation` and the generation prompt: those that training makes of the same turns.
    pub fn conversation_prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let (options, warnings) = (&DataOptions::default(), &mut Vec::new());
        let turns = Value::from(conversation.messages.clone());
        let messages =
            row::read_turns(&turns, Context { tokenizer: self, options }, &mut Diagnostics::default());
        let prompt = Chat {
            messages: messages.map_err(DataError::Template)?,
            tools: conversation.tools.clone(),
            variables: conversation.variables.clone(),
        };
        let exchange = Exchange::Templated { prompt, answers: Vec::new() };
        let sequences = Encoder { tokenizer: self, options, warnings }.exchange(&exchange);
        Ok(sequences.map_err(DataError::Template)?.swap_remove(0).tokens)
    }
}
