//! A teacher behind OpenAI's chat completions API.

mod address;
mod dialect;
mod role;

use std::env::{self, VarError};
use std::io::ErrorKind;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_client::{MAX_TIMEOUT, agent_config, is_transient, retry_after, tls_error};
use serde_json::Value;
use ureq::Agent;
use ureq::http::Response;

pub use address::Address;
pub use role::Role;

use crate::error::excerpt;
use crate::{Error, Failure, Outcome, Reply, Request, Result, Stage, Teacher};
use dialect::{Dialect, Sent};

const MAX_REPLY_BYTES: u64 = 8 << 20;
/// The shortest secret that is hidden in a server's complaints, and in what a model writes. Local
/// servers are often given a common word for a key, which must stay in the data.
const SHORTEST_SECRET: [usize; 2] = [3, 12];

/// A call that has ended, as its thread hands it over.
struct FinishedCall {
    ticket: u64,
    stage: Stage,
    sent: Sent,
    response: Result<Response<Vec<u8>>, ureq::Error>,
}

/// An OpenAI-compatible server, such as `llama-server`, vLLM, Ollama or a hosted API.
///
/// Redirects are not followed, so credentials go to the given address alone.
pub struct Endpoint {
    role: Role,
    has_key: bool,
    address: Address,
    url: String,
    authorization: Option<String>,
    secrets: Vec<String>,
    model: Option<String>,
    judge: Option<String>,
    /// Stands for the model where none is named, so that another server's replies are not taken for its own.
    unnamed: String,
    timeout: Duration,
    agent: Agent,
    dialect: Dialect,
    has_responded: bool,
    /// Whether a request with a schema has had a reply.
    has_given_json: bool,
    ended: (Sender<FinishedCall>, Receiver<FinishedCall>),
}

impl Endpoint {
    /// The server at `address`. `timeout` bounds each call, from connecting to the reply's last byte.
    pub fn new(address: &Address, timeout: Duration) -> Result<Self> {
        Self::in_role(Role::TEACHER, address, timeout)
    }

    /// The same, for another use than teaching.
    pub fn in_role(role: Role, address: &Address, timeout: Duration) -> Result<Self> {
        let address::Parts { url, login, mut secrets, is_loopback, .. } = address.parts(role)?;
        let config = agent_config()
            .proxy(ureq::Proxy::try_from_env().filter(|_| !is_loopback))
            .timeout_global(Some(timeout.min(MAX_TIMEOUT)));
        let login = login.map(|login| STANDARD.encode(login));
        secrets.extend(login.clone());
        Ok(Self {
            role,
            has_key: false,
            address: address.clone(),
            unnamed: format!("unnamed-{:08x}", xxhash_rust::xxh3::xxh3_64(url.as_bytes()) >> 32),
            url,
            authorization: login.map(|login| format!("Basic {login}")),
            secrets,
            model: None,
            judge: None,
            timeout,
            agent: config.build().new_agent(),
            dialect: Dialect::default(),
            has_responded: false,
            has_given_json: false,
            ended: mpsc::channel(),
        })
    }

    /// Sends `key` as a bearer token.
    pub fn with_key(mut self, key: &str) -> Result<Self> {
        let key = key.trim();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::option(self.role.key_option, "the key must be one word of ASCII characters"));
        }
        if self.authorization.replace(format!("Bearer {key}")).is_some() {
            return Err(Error::option(
                self.role.url,
                "it has a login, and there is an API key too; give one",
            ));
        }
        self.secrets.push(key.into());
        Ok(Self { has_key: true, ..self })
    }

    /// Sends the key that the environment has in `variable`. Without one, that in the role's own, if it is set.
    pub fn with_key_from(self, variable: Option<&str>) -> Result<Self> {
        match env::var(variable.unwrap_or(self.role.key_variable)) {
            Ok(key) if !key.trim().is_empty() => self.with_key(&key),
            Ok(_) | Err(VarError::NotPresent) if variable.is_none() => Ok(self),
            _ => Err(Error::option(self.role.key_option, "the variable holds no key; export it first")),
        }
    }

    /// Whether a key would cross a network unencrypted.
    pub fn exposes_key(&self) -> bool {
        self.has_key && self.address.is_exposed()
    }

    /// Names the model. A server with only one may need no name.
    pub fn with_model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Has another of the server's models do the judging.
    pub fn with_judge(self, model: impl Into<String>) -> Self {
        Self { judge: Some(model.into()), ..self }
    }

    fn model(&self, stage: Stage) -> Option<&str> {
        self.judge.as_deref().filter(|_| stage == Stage::Judge).or(self.model.as_deref())
    }

    /// Servers quote what they were sent.
    fn redacted(&self, text: &str, shortest: usize) -> String {
        let mut secrets: Vec<_> = self.secrets.iter().filter(|secret| secret.len() >= shortest).collect();
        // One may be a part of another.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        secrets.into_iter().fold(text.to_owned(), |text, secret| text.replace(secret, "(hidden)"))
    }

    fn quoted(&self, text: &str) -> String {
        excerpt(&self.redacted(text, SHORTEST_SECRET[0]))
    }

    fn outcome(&mut self, FinishedCall { stage, sent, response, .. }: FinishedCall) -> Outcome {
        let response = response.map_err(|error| self.transport_failure(error))?;
        self.has_responded = true;
        let text = String::from_utf8_lossy(response.body());
        let body: Value = serde_json::from_str(&text).unwrap_or_default();
        let status = response.status();
        if status.is_success() && body["choices"][0]["message"].is_object() {
            self.has_given_json |= sent.has_schema;
            return self.reply(&body, stage);
        }

        let places = [&body["error"]["message"], &body["error"], &body["message"], &body["detail"]];
        let whole = if body.is_null() { text.into_owned() } else { body.to_string() };
        let complaint = places.into_iter().find_map(Value::as_str).unwrap_or(&whole);
        let cause = format!("{} answered {status}: \"{}\"", self.address, self.quoted(complaint));
        let status = status.as_u16();
        if status == 402 || is_out_of_credit(&body["error"], complaint) {
            return Err(Failure::Fatal(format!("{cause}; check the account's credit")));
        }
        if matches!(status, 400 | 422 | 500 | 501)
            && let Some(change) = self.dialect.adapt(sent, complaint, status < 500 && !self.has_given_json)
        {
            return Err(Failure::Adapted(change.into()));
        }
        let Role { url, model, key_option, key_variable } = self.role;
        let fatal = |remedy: String| Failure::Fatal(format!("{cause}; {remedy}"));
        Err(match (status, retry_after(response.headers())) {
            (200..=299, _) => Failure::Transient(format!("{cause}, which is not a chat completion")),
            (300..=399, _) => {
                fatal(format!("redirects are not followed, so give the final address as --{url}"))
            }
            (401 | 403, _) => {
                fatal(format!("put a valid key in {key_variable}, or name its variable with --{key_option}"))
            }
            (404 | 405, _) => fatal(format!("check --{url}, which usually ends in /v1, and {model}")),
            // A conflict passes too, and so does a request's being too early.
            _ if !is_transient(status) && !matches!(status, 409 | 425) => Failure::Refused(cause),
            (_, Some(pause)) => Failure::Busy(cause, pause),
            (_, None) => Failure::Transient(cause),
        })
    }

    fn reply(&self, body: &Value, stage: Stage) -> Outcome {
        let (message, finish) = (&body["choices"][0]["message"], &body["choices"][0]["finish_reason"]);
        let refusal = message["refusal"].as_str().filter(|refusal| !refusal.is_empty());
        if let Some(refusal) = refusal.or(finish.as_str().filter(|finish| *finish == "content_filter")) {
            return Err(Failure::Refused(format!("the teacher's refusal \"{}\"", self.quoted(refusal))));
        }
        if finish == "error" || finish == "abort" {
            return Err(Failure::Transient(format!("{} broke off a reply", self.address)));
        }
        let text: String = match &message["content"] {
            Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
            content => content.as_str().unwrap_or_default().into(),
        };
        let model = body["model"].as_str().filter(|model| !model.is_empty()).unwrap_or(self.name(stage));
        let count = |name: &str| body["usage"][name].as_u64().unwrap_or(0);
        Ok(Reply {
            model: excerpt(&self.redacted(model, SHORTEST_SECRET[1])),
            text: self.redacted(&text, SHORTEST_SECRET[1]),
            is_cut_off: finish == "length",
            prompt_tokens: count("prompt_tokens"),
            completion_tokens: count("completion_tokens"),
        })
    }

    /// A call that got no whole response.
    fn transport_failure(&self, error: ureq::Error) -> Failure {
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Timeout};
        let cause = format!("the call to {} failed: {}", self.address, self.quoted(&error.to_string()));
        let is_absent = matches!(&error, Io(io) if io.kind() == ErrorKind::ConnectionRefused)
            || matches!(error, HostNotFound | ConnectionFailed);
        match error {
            Timeout(_) => Failure::Transient(format!(
                "{} gave no reply in {} s",
                self.address,
                self.timeout.as_secs_f64()
            )),
            // A server that has answered before may only be restarting.
            _ if self.has_responded => Failure::Transient(cause),
            _ if tls_error(&error).is_some() => {
                Failure::Fatal(format!("{cause}; check its certificate, and that it speaks HTTPS"))
            }
            _ if is_absent => {
                Failure::Fatal(format!("{cause}; start the server, or check --{}", self.role.url))
            }
            _ => Failure::Transient(cause),
        }
    }
}

impl Teacher for Endpoint {
    fn name(&self, stage: Stage) -> &str {
        self.model(stage).unwrap_or(&self.unnamed)
    }

    fn start(&mut self, ticket: u64, request: &Request) {
        let (stage, sent) =
            (request.stage, Sent { dialect: self.dialect, has_schema: request.schema.is_some() });
        let body = self.dialect.body(request, self.model(stage)).to_string();
        let mut post = self.agent.post(&self.url).content_type("application/json");
        if let Some(authorization) = &self.authorization {
            post = post.header("authorization", authorization);
        }
        let sender = self.ended.0.clone();
        let call = move || {
            let response = post.send(body).and_then(|response| {
                let (head, body) = response.into_parts();
                Ok(Response::from_parts(head, body.into_with_config().limit(MAX_REPLY_BYTES).read_to_vec()?))
            });
            // Nobody listens once the run has been stopped.
            drop(sender.send(FinishedCall { ticket, stage, sent, response }));
        };
        if let Err(error) = std::thread::Builder::new().spawn(call) {
            drop(self.ended.0.send(FinishedCall { ticket, stage, sent, response: Err(error.into()) }));
        }
    }

    fn collect(&mut self, timeout: Duration) -> Vec<(u64, Outcome)> {
        let first = self.ended.1.recv_timeout(timeout);
        let ended: Vec<_> = first.into_iter().chain(self.ended.1.try_iter()).collect();
        ended.into_iter().map(|ended| (ended.ticket, self.outcome(ended))).collect()
    }
}

/// Providers say so under several statuses and codes. "Quota" alone does not: some call a minute's limit that.
fn is_out_of_credit(error: &Value, complaint: &str) -> bool {
    const SIGNS: [&str; 12] = [
        "billing hard limit",
        "billing not active",
        "budget exceeded",
        "credit balance",
        "exceeded current quota error",
        "insufficient balance",
        "insufficient credit",
        "insufficient quota",
        "no credits",
        "out of credits",
        "spend limit",
        "spending limit",
    ];
    let said = format!("{} {} {complaint}", error["code"], error["type"]).to_lowercase().replace('_', " ");
    error["code"] == 402 || SIGNS.iter().any(|sign| said.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_on_the_rate_is_no_lack_of_credit() {
        let error = serde_json::json!({"code": "rate_limit_exceeded", "type": "tokens"});
        assert!(!is_out_of_credit(
            &error,
            "Quota exceeded for requests per minute; see your billing details."
        ));
    }
}
