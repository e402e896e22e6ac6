//! A connection's requests, each to its answer.

use std::io;
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::Instant;

use serde_json::{Value, json};
use ureq_proto::http::{Method, StatusCode};

use crate::api::{self, Answer, Endpoint, Job, Limits};
use crate::batch::{Batch, Ticket};
use crate::http::{Exchange, Socket};
use crate::lifecycle::{Lifecycle, Place, TICK};
use crate::refusal::{Refusal, excerpt};
use crate::{ApiKey, Model, access};

/// Tokenizing takes hundreds of times a text's size, so bodies above this are read one at a time.
const LARGE_BODY_BYTES: usize = 128 << 10;

/// What the connections share.
pub(crate) struct Routes<'a> {
    pub models: &'a [Model],
    pub limits: Limits,
    pub key: Option<&'a ApiKey>,
    pub batch: Batch,
    pub lifecycle: &'a Lifecycle,
    /// When the server started, which stands for when its models were made.
    pub started: u64,
    /// Held while a large body becomes tokens.
    pub reading: Mutex<()>,
}

enum Work<'a> {
    Known(Value),
    Generate(Box<Job<'a>>, Place<'a>),
}

impl<'a> Routes<'a> {
    /// Answers requests until either side closes the connection.
    pub fn converse(&self, stream: TcpStream) {
        let Ok(mut socket) = Socket::new(stream, self.lifecycle) else { return };
        while let Ok(true) = Exchange::receive(&mut socket).and_then(|exchange| self.reply(exchange)) {}
        socket.close();
    }

    /// Returns whether the connection can take another request.
    fn reply(&self, mut exchange: Exchange<'_, '_>) -> io::Result<bool> {
        let began = Instant::now();
        match self.route(&mut exchange) {
            Ok(Work::Known(value)) => exchange.respond(StatusCode::OK, value.to_string().as_bytes()),
            Ok(Work::Generate(job, _place)) => {
                let (mut answer, ticket) = (Answer::new(&job), self.batch.submit(&job.requests));
                let result = match job.streams {
                    true => stream(exchange, &mut answer, ticket),
                    false => gather(exchange, &mut answer, ticket),
                };
                let outcome = match &result {
                    Ok((_, None)) => "200".to_owned(),
                    Ok((_, Some(refusal))) => summary(refusal),
                    Err(_) => "the client left".to_owned(),
                };
                let (usage, seconds) = (answer.usage(), began.elapsed().as_secs_f64());
                self.batch.log(format!(
                    "{outcome}: {}, {} prompt and {} new tokens, {seconds:.2} s",
                    job.model.name, usage.prompt_tokens, usage.completion_tokens
                ));
                result.map(|(is_open, _)| is_open)
            }
            Err(refusal) => {
                self.batch.log(summary(&refusal));
                refuse(exchange, &refusal)
            }
        }
    }

    fn route(&self, exchange: &mut Exchange<'_, '_>) -> Result<Work<'a>, Refusal> {
        let head = exchange.head.as_ref().map_err(Clone::clone)?;
        access::check(head.headers(), self.key)?;
        if self.lifecycle.is_closing() {
            return Err(Refusal::shutting_down());
        }
        let path = head.uri().path().trim_end_matches('/');
        let require = |method: Method| {
            let refusal = || {
                Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", format!("use {method}"))
            };
            (head.method() == method).then_some(()).ok_or_else(refusal)
        };
        let endpoint = match (path, path.strip_prefix("/v1/models/")) {
            ("/v1/chat/completions", _) => Endpoint::Chat,
            ("/v1/completions", _) => Endpoint::Text,
            ("/v1/models", _) => {
                let data: Vec<_> = self.models.iter().map(|model| self.describe(model)).collect();
                return require(Method::GET).map(|()| Work::Known(json!({"object": "list", "data": data})));
            }
            (_, Some(name)) => {
                require(Method::GET)?;
                let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
                return Ok(Work::Known(self.describe(api::find_model(self.models, Some(&name))?)));
            }
            _ => {
                let message = format!(
                    "there is no {:?}; this server has /v1/models, /v1/chat/completions and /v1/completions",
                    excerpt(path)
                );
                return Err(Refusal::new(StatusCode::NOT_FOUND, "unknown_url", message));
            }
        };
        require(Method::POST)?;
        let place = self.lifecycle.requests.take().ok_or_else(|| {
            let limit = self.lifecycle.requests.limit;
            let message =
                format!("the server has {limit} requests already (--max-requests); try again shortly");
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;
        let body = exchange.body()?;
        let _turn = (body.len() > LARGE_BODY_BYTES).then(|| self.reading.lock());
        Ok(Work::Generate(Box::new(Job::read(endpoint, &body, self.models, self.limits)?), place))
    }

    fn describe(&self, model: &Model) -> Value {
        json!({
            "id": model.name,
            "object": "model",
            "created": self.started,
            "owned_by": "temper",
            "max_model_len": self.limits.length,
        })
    }
}

/// For the log. The message is left out, since it may quote the request.
fn summary(refusal: &Refusal) -> String {
    format!("{} {}", refusal.status.as_u16(), refusal.code)
}

fn refuse(exchange: Exchange<'_, '_>, refusal: &Refusal) -> io::Result<bool> {
    exchange.respond(refusal.status, refusal.body().to_string().as_bytes())
}

/// Whether the connection can take another request, and why the answer broke off, if it did.
type Ending = io::Result<(bool, Option<Refusal>)>;

/// Feeds `answer` until it is whole or refused. `attend` is called whenever there is news, and told when it is time
/// to see whether the client is still there.
fn follow(
    answer: &mut Answer<'_>,
    ticket: Ticket<'_>,
    mut attend: impl FnMut(&mut Answer<'_>, bool) -> io::Result<()>,
) -> io::Result<Result<(), Refusal>> {
    let mut checked = Instant::now();
    while !answer.is_finished() {
        let end = |prompt, completion| ticket.end(prompt, completion);
        let taken = ticket.next().and_then(|news| news.map_or(Ok(()), |news| answer.take(news, end)));
        if taken.is_err() {
            return Ok(taken);
        }
        let is_due = checked.elapsed() >= TICK;
        checked = if is_due { Instant::now() } else { checked };
        attend(answer, is_due)?;
    }
    Ok(Ok(()))
}

fn gather(exchange: Exchange<'_, '_>, answer: &mut Answer<'_>, ticket: Ticket<'_>) -> Ending {
    let followed =
        follow(answer, ticket, |_, is_due| if is_due { exchange.check_present() } else { Ok(()) })?;
    match followed {
        Ok(()) => Ok((exchange.respond(StatusCode::OK, &answer.whole()?)?, None)),
        Err(refusal) => Ok((refuse(exchange, &refusal)?, Some(refusal))),
    }
}

fn stream(exchange: Exchange<'_, '_>, answer: &mut Answer<'_>, ticket: Ticket<'_>) -> Ending {
    let (mut body, event) = (exchange.stream()?, |json: &[u8]| [b"data: ", json, b"\n\n"].concat());
    let followed = follow(answer, ticket, |answer, is_due| {
        answer.chunks()?.iter().try_for_each(|chunk| body.write(&event(chunk)))?;
        if is_due { body.check_present() } else { Ok(()) }
    })?;
    match &followed {
        Ok(()) => body.write(&event(b"[DONE]"))?,
        Err(refusal) => body.write(&event(refusal.body().to_string().as_bytes()))?,
    }
    Ok((body.finish()?, followed.err()))
}
