//! The shapes of OpenAI's replies.

use std::collections::BTreeMap;

use chat_data::{ChatTokenizer, Result, ToolCall};
use engine::Token;
use serde::Serialize;
use serde_json::Value;

use super::job::{Endpoint, Job};

/// A whole reply, or a chunk of a stream.
#[derive(Serialize)]
pub(super) struct Reply<'a> {
    pub id: &'a str,
    pub object: &'static str,
    pub created: u64,
    pub model: &'a str,
    pub choices: Vec<WireChoice>,
    pub usage: Option<Usage>,
}

#[derive(Clone, Copy, Serialize)]
pub(crate) struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

/// All of a choice, or what it has gained since its last chunk.
#[derive(Default)]
pub(super) struct Gain {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
    pub listed: Vec<Listed>,
    pub finish: Option<FinishReason>,
}

impl Gain {
    /// Takes it, unless it is empty.
    pub fn take(&mut self) -> Option<Self> {
        let length = self.reasoning.len() + self.content.len() + self.calls.len() + self.listed.len();
        (length > 0 || self.finish.is_some()).then(|| std::mem::take(self))
    }
}

#[derive(Serialize)]
pub(super) struct Call {
    /// Only a stream numbers them.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    id: String,
    r#type: &'static str,
    function: Function,
}

#[derive(Serialize)]
struct Function {
    name: String,
    arguments: String,
}

impl Call {
    pub fn new(ToolCall { name, arguments, .. }: ToolCall, index: Option<usize>) -> Self {
        // The client sends it back, and Mistral's templates take only nine letters and digits.
        let id = format!("{:09x}", super::random() >> 28);
        let function = Function { name, arguments: Value::from(arguments).to_string() };
        Self { index, id, r#type: "function", function }
    }
}

/// A token and its log-probability, which a prompt's first token lacks.
#[derive(Serialize)]
struct Scored {
    token: String,
    logprob: Option<f32>,
    bytes: Vec<u8>,
}

impl Scored {
    fn new(tokenizer: &ChatTokenizer, id: u32, logprob: Option<f32>) -> Result<Self> {
        let bytes = tokenizer.token_bytes(id)?;
        let escaped = |_| bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
        Ok(Self { token: String::from_utf8(bytes.clone()).unwrap_or_else(escaped), logprob, bytes })
    }
}

/// A token in a list of log-probabilities, in a chat's form.
#[derive(Serialize)]
pub(super) struct Listed {
    #[serde(flatten)]
    own: Scored,
    top_logprobs: Vec<Scored>,
    #[serde(skip)]
    offset: usize,
}

impl Listed {
    pub fn new(tokenizer: &ChatTokenizer, id: u32, score: Option<&Token>, offset: usize) -> Result<Self> {
        let top = score.iter().flat_map(|score| &score.top);
        Ok(Self {
            own: Scored::new(tokenizer, id, score.map(|score| score.log_prob))?,
            top_logprobs: top
                .map(|(id, value)| Scored::new(tokenizer, *id, Some(*value)))
                .collect::<Result<_>>()?,
            offset,
        })
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum LogProbs {
    Chat {
        content: Vec<Listed>,
    },
    Text {
        tokens: Vec<String>,
        token_logprobs: Vec<Option<f32>>,
        /// The token itself is among these, however unlikely.
        top_logprobs: Vec<Option<BTreeMap<String, Option<f32>>>>,
        text_offset: Vec<usize>,
    },
}

impl LogProbs {
    fn of_text(listed: Vec<Listed>) -> Self {
        let top = |Listed { own, top_logprobs, .. }: Listed| {
            // Where two tokens have one text, the likelier comes last, and stays.
            let is_scored = own.logprob.is_some();
            let all = [own].into_iter().chain(top_logprobs.into_iter().rev());
            is_scored.then(|| all.map(|scored| (scored.token, scored.logprob)).collect())
        };
        Self::Text {
            tokens: listed.iter().map(|listed| listed.own.token.clone()).collect(),
            token_logprobs: listed.iter().map(|listed| listed.own.logprob).collect(),
            text_offset: listed.iter().map(|listed| listed.offset).collect(),
            top_logprobs: listed.into_iter().map(top).collect(),
        }
    }
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said {
    Message(Message),
    Delta(Message),
    Text(String),
}

#[derive(Serialize)]
pub(super) struct WireChoice {
    index: usize,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<LogProbs>,
    finish_reason: Option<FinishReason>,
}

impl WireChoice {
    pub fn new(job: &Job<'_>, index: usize, gain: Gain, is_first: bool) -> Self {
        let Gain { reasoning, content, calls, listed, finish } = gain;
        let (said, logprobs) = match job.endpoint {
            Endpoint::Text => (Said::Text(content), LogProbs::of_text(listed)),
            Endpoint::Chat => {
                let message = Message {
                    role: is_first.then_some("assistant"),
                    content: (!content.is_empty() || is_first && calls.is_empty()).then_some(content),
                    reasoning_content: reasoning,
                    tool_calls: calls,
                };
                let said = if job.streams { Said::Delta(message) } else { Said::Message(message) };
                (said, LogProbs::Chat { content: listed })
            }
        };
        Self { index, said, logprobs: job.has_log_probs.then_some(logprobs), finish_reason: finish }
    }
}
