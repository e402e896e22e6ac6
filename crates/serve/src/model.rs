//! What a request's `model` names.

use chat_data::ChatTokenizer;
use engine::AdapterChoice;

/// An adapter or the base model, with all that decides how a request becomes its tokens.
#[derive(Debug)]
pub struct Model {
    /// Its name in `/v1/models`.
    pub name: String,
    /// Its weights in the engine.
    pub adapter: AdapterChoice,
    /// Its tokenizer and chat template.
    pub tokenizer: ChatTokenizer,
    /// What opens a chat that has no system turn.
    pub system_prompt: Option<String>,
    /// The tokens that end an answer.
    pub stop_tokens: Vec<u32>,
    /// Whether it was trained on plain text, so that a question takes no chat template.
    pub is_plain: bool,
}
