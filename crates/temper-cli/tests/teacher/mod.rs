//! An OpenAI-compatible server on loopback, which misbehaves on request.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use test_support::http::{self, Request, Response};

#[derive(Clone)]
pub struct Call {
    /// Counted from 0, as they arrive.
    pub number: usize,
    pub arrived: Instant,
    /// The request line and the headers.
    pub head: String,
    pub body: Value,
}

pub enum Act {
    /// What a good model would write.
    Answer,
    /// A completion with this text and `finish_reason`.
    Say(String, &'static str),
    /// A status, header lines and a body.
    Send(u16, &'static str, String),
    /// These bytes, and then it hangs up.
    HangUp(&'static [u8]),
    /// These bytes, and then nothing until the client hangs up.
    Stall(&'static [u8]),
}

#[derive(Default)]
struct Log {
    calls: Mutex<Vec<Call>>,
    open: AtomicUsize,
    most_open: AtomicUsize,
}

pub struct Server {
    /// `HOST:PORT`.
    pub place: String,
    log: Arc<Log>,
}

impl Server {
    pub fn new(act: impl Fn(&Call) -> Act + Send + Sync + 'static) -> Self {
        let log = Arc::<Log>::default();
        let shared = Arc::clone(&log);
        let address = http::serve(move |request| respond(request, &shared, &act)).unwrap();
        Self { place: address.to_string(), log }
    }

    pub fn sound() -> Self {
        Self::new(|_| Act::Answer)
    }

    /// The options that make it the teacher of a task.
    pub fn options(&self) -> String {
        format!("--task Arithmetic --teacher-url http://{}/v1", self.place)
    }

    pub fn calls(&self) -> Vec<Call> {
        self.log.calls.lock().unwrap().clone()
    }

    pub fn most_open(&self) -> usize {
        self.log.most_open.load(SeqCst)
    }
}

fn respond(Request { head, body }: Request, log: &Log, act: &dyn Fn(&Call) -> Act) -> Response {
    let body = serde_json::from_slice(&body).unwrap();
    let mut calls = log.calls.lock().unwrap();
    let call = Call { number: calls.len(), arrived: Instant::now(), head, body };
    calls.push(call.clone());
    drop(calls);

    log.most_open.fetch_max(log.open.fetch_add(1, SeqCst) + 1, SeqCst);
    // So that calls can overlap.
    std::thread::sleep(Duration::from_millis(5));
    let act = act(&call);
    log.open.fetch_sub(1, SeqCst);
    let completion = |text: String, finish: &str| {
        let choice = json!({"message": {"role": "assistant", "content": text}, "finish_reason": finish});
        let model = call.body["model"].as_str().unwrap_or("only-model");
        let usage = json!({"prompt_tokens": 7, "completion_tokens": 2});
        Response::new(200, "", json!({"model": model, "choices": [choice], "usage": usage}).to_string())
    };
    match act {
        Act::Answer => completion(answer(&call.body), "stop"),
        Act::Say(text, finish) => completion(text, finish),
        Act::Send(status, headers, body) => Response::new(status, headers, body),
        Act::HangUp(bytes) => Response::raw(bytes),
        Act::Stall(bytes) => Response::raw(bytes).then_stall(),
    }
}

/// It goes by the prompt alone, as a model without constrained output does.
fn answer(body: &Value) -> String {
    let prompt = body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap();
    let seed = body["seed"].as_u64().unwrap_or(prompt.bytes().map(u64::from).sum());
    let mut words = prompt.split_once("What is ").into_iter().flat_map(|(_, rest)| rest.split([' ', '?']));
    let sum: u64 = words.by_ref().take(3).filter_map(|word| word.parse::<u64>().ok()).sum();
    let object = if prompt.contains("\"topics\"") {
        json!({"topics": (0..8).map(|n| format!("sums {seed} {n}")).collect::<Vec<_>>()})
    } else if prompt.contains("\"instruction\"") {
        json!({"instruction": format!("What is {} + {}?", seed % 997, seed % 991)})
    } else if prompt.contains("\"score\"") {
        let is_right = [format!("is {sum}."), format!(">{sum}<")].iter().any(|right| prompt.contains(right));
        json!({"reason": "I added them up.", "score": if is_right { 4 } else { 1 }})
    } else if prompt.contains("\"answer\"") {
        json!({"reasoning": "Add them.", "answer": (sum + u64::from(prompt.contains("worse"))).to_string()})
    } else {
        return format!("It is {sum}.");
    };
    format!("Here you are:\n```json\n{object}\n```")
}
