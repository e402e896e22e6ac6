//! What the pipeline needs of a model.

use std::time::Duration;

use serde_json::Value;

/// What a request is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Listing topics.
    Plan,
    /// Writing an instruction on one.
    Instruct,
    /// Answering it.
    Answer,
    /// Scoring an answer.
    Judge,
    /// Mending an answer that fell short.
    Revise,
    /// Writing a plausible but worse answer.
    Worsen,
}

/// One turn for the teacher to answer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// What it is for.
    pub stage: Stage,
    /// The system turn.
    pub system: Option<String>,
    /// The user's turn. It describes the form of the reply too.
    pub prompt: String,
    /// The JSON schema of the reply, for a teacher that can be held to one.
    pub schema: Option<Value>,
    /// What logits are divided by.
    pub temperature: f32,
    /// The most tokens in the reply.
    pub max_tokens: usize,
    /// The same each time that this request is made.
    pub seed: u64,
}

impl Request {
    /// Both turns as one, for a model that has no system role.
    pub fn as_one_turn(&self) -> String {
        self.system.iter().map(|system| format!("{system}\n\n")).collect::<String>() + &self.prompt
    }
}

/// What the teacher wrote.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The model, as records name it.
    pub model: String,
    /// Its turn.
    pub text: String,
    /// Whether it ran into the limit on tokens.
    pub is_cut_off: bool,
    /// The tokens read, where that is known.
    pub prompt_tokens: u64,
    /// The tokens written, where that is known.
    pub completion_tokens: u64,
}

impl Reply {
    /// A whole reply.
    pub fn new(model: impl Into<String>, text: impl Into<String>) -> Self {
        let (model, text) = (model.into(), text.into());
        Self { model, text, is_cut_off: false, prompt_tokens: 0, completion_tokens: 0 }
    }
}

/// Why a call gave no reply. Its text is shown to the user.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// It may succeed later.
    Transient(String),
    /// The same, and no call at all should be made for this long.
    Busy(String, Duration),
    /// The teacher will ask in another way next time, so it is made again at once.
    Adapted(String),
    /// This request will never succeed. Others may.
    Refused(String),
    /// No request will succeed.
    Fatal(String),
}

/// How a call ended.
pub type Outcome = Result<Reply, Failure>;

/// A model that answers requests, several at a time. Retries and limits are the pipeline's business.
pub trait Teacher {
    /// The model that does `stage`. Stored replies are used again only under the same name.
    fn name(&self, stage: Stage) -> &str;

    /// Begins a call, and returns without waiting for it.
    fn start(&mut self, ticket: u64, request: &Request);

    /// The calls that have ended since the last time. With none yet, it waits for up to `timeout`,
    /// or does the work of those that are open.
    fn collect(&mut self, timeout: Duration) -> Vec<(u64, Outcome)>;
}

/// A teacher that answers each request by calling `answer`.
pub fn from_fn(name: &str, answer: impl FnMut(&Request) -> Outcome) -> impl Teacher {
    FromFn { name: name.to_owned(), answer, ended: Vec::new() }
}

struct FromFn<F> {
    name: String,
    answer: F,
    ended: Vec<(u64, Outcome)>,
}

impl<F: FnMut(&Request) -> Outcome> Teacher for FromFn<F> {
    fn name(&self, _stage: Stage) -> &str {
        &self.name
    }

    fn start(&mut self, ticket: u64, request: &Request) {
        self.ended.push((ticket, (self.answer)(request)));
    }

    fn collect(&mut self, _timeout: Duration) -> Vec<(u64, Outcome)> {
        std::mem::take(&mut self.ended)
    }
}
