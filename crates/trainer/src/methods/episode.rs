//! One completion of one row, with all that a reward or a loss may ask about it.

use std::ops::Range;
use std::rc::Rc;

use chat_data::{ChatTokenizer, Conversation, Example, SpecialTokens};
use objectives::rewards::Attempt;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Finish, Result};

/// A prompt as the model gets it, which with tools is not quite its row's.
pub(crate) struct Opening {
    pub tokens: Vec<u32>,
    /// With its template.
    pub text: String,
    pub conversation: Option<Conversation>,
}

impl Opening {
    pub fn new(
        tokens: Vec<u32>,
        conversation: Option<Conversation>,
        tokenizer: &ChatTokenizer,
    ) -> Result<Self> {
        Ok(Self { text: tokenizer.decode(&tokens, SpecialTokens::Keep)?, tokens, conversation })
    }
}

/// All that follows a prompt.
#[derive(Serialize, Deserialize)]
pub(crate) struct Transcript {
    /// As they were drawn, or put there.
    pub tokens: Vec<u32>,
    /// The parts of `tokens` that bring the tools' results.
    pub tool_spans: Vec<Range<usize>>,
    /// The model's last turn, without its calls.
    pub text: String,
    pub finish: Finish,
    /// With tools, the model's turns and theirs.
    pub turns: Vec<Value>,
}

impl Transcript {
    /// The tokens that the model itself wrote.
    pub fn drawn_tokens(&self) -> usize {
        self.tokens.len() - self.tool_spans.iter().map(Range::len).sum::<usize>()
    }
}

pub(crate) struct Episode {
    /// Its place in the rollout.
    pub number: usize,
    pub row: Rc<Example>,
    pub prompt: Rc<Opening>,
    pub written: Transcript,
    /// What an environment that is written in Rust made of it.
    pub environment_reward: Option<f64>,
}

impl Episode {
    pub fn new(number: usize, row: Rc<Example>, prompt: Rc<Opening>) -> Self {
        let (tokens, tool_spans, text, turns) = Default::default();
        let written = Transcript { tokens, tool_spans, text, finish: Finish::Length, turns };
        Self { number, row, prompt, written, environment_reward: None }
    }

    /// `longest` is the limit on its tokens.
    pub fn attempt(&self, longest: usize) -> Attempt<'_> {
        let mut attempt = Attempt::new(&self.prompt.text, &self.written.text, &self.row.columns);
        attempt.length_share = self.written.tokens.len() as f64 / longest as f64;
        attempt
    }

    /// Its prompt as TRL has it: turns for a chat, and else a string.
    pub fn prompt_value(&self) -> Value {
        match &self.prompt.conversation {
            Some(conversation) => json!(conversation.messages),
            None => json!(self.row.prompt.text.as_ref().unwrap_or(&self.prompt.text)),
        }
    }

    /// The same for its completion.
    pub fn completion_value(&self) -> Value {
        match &self.prompt.conversation {
            Some(_) if self.written.turns.is_empty() => {
                json!([{"role": "assistant", "content": self.written.text}])
            }
            Some(_) => json!(self.written.turns),
            None => json!(self.written.text),
        }
    }
}

/// Every column of a row but its prompt, under the names that its file gives them too.
pub(super) fn all_columns(row: &Example) -> Map<String, Value> {
    row.columns.clone().into_iter().chain(row.prompt.columns.clone()).collect()
}
