//! Calls to the teacher: how many at once, how many in all, and when to try again.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use http_client::Backoff;

use crate::{Dropped, Event, Failure, Options, Reply, Request, Teacher};

/// How long one wait lasts, and so how soon a stop is noticed.
const TICK: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A server that asks for a longer pause than this ends the run.
const MAX_PAUSE: Duration = Duration::from_secs(15 * 60);
/// The teacher is taken to be down when this many requests in a row use up their retries.
const MAX_UNANSWERED: usize = 3;
/// Each cause of failure is shown once, and only this many of them.
const MAX_CAUSES_SHOWN: usize = 20;

/// A request, and whatever is waiting for its reply.
struct Call<T> {
    request: Request,
    owner: T,
    backoff: Backoff,
    not_before: Instant,
}

/// A request's reply, or why it will never have one.
pub(crate) type CallResult = Result<Reply, (Dropped, String)>;

pub(crate) struct Calls<'a, T> {
    pub teacher: &'a mut dyn Teacher,
    options: &'a Options,
    limit: usize,
    waiting: VecDeque<Call<T>>,
    open: HashMap<u64, Call<T>>,
    paused_until: Instant,
    pub made: usize,
    pub failed: usize,
    /// The requests since the last reply that used up their retries.
    unanswered: usize,
    has_had_reply: bool,
    shown: HashSet<String>,
    /// Why no more calls are made. Those that are open are paid for, and still count.
    pub halt: Option<StopReason>,
    /// What the user is told to do if the teacher is down.
    pub advice: &'static str,
}

pub(crate) enum StopReason {
    /// The teacher cannot be used.
    Fault(String),
    /// It can, but too little comes of it.
    Spent(String),
}

impl<'a, T> Calls<'a, T> {
    pub fn new(teacher: &'a mut dyn Teacher, options: &'a Options, limit: usize) -> Self {
        Self {
            teacher,
            options,
            limit,
            waiting: VecDeque::new(),
            open: HashMap::new(),
            paused_until: Instant::now(),
            made: 0,
            failed: 0,
            unanswered: 0,
            has_had_reply: false,
            shown: HashSet::new(),
            halt: None,
            advice: Dropped::Unanswered.advice(),
        }
    }

    pub fn push(&mut self, request: Request, owner: T) {
        let backoff = Backoff::new(self.options.retries, self.options.first_pause, MAX_BACKOFF);
        self.waiting.push_back(Call { request, owner, backoff, not_before: Instant::now() });
    }

    /// Whether nothing more will be settled.
    pub fn is_over(&self) -> bool {
        self.open.is_empty() && (self.halt.is_some() || self.waiting.is_empty())
    }

    /// Starts the calls that are due, waits a little, and returns the requests that are settled.
    pub fn poll(&mut self, events: &mut dyn FnMut(Event)) -> Vec<(T, CallResult)> {
        let now = Instant::now();
        if self.made == self.limit && !self.waiting.is_empty() {
            let cause = format!("the limit of {} calls is reached; --max-calls sets it", self.limit);
            self.halt.get_or_insert(StopReason::Spent(cause));
        }
        while self.halt.is_none()
            && self.made < self.limit
            && self.open.len() < self.options.concurrency
            && self.paused_until <= now
            && let Some(due) = self.waiting.iter().position(|call| call.not_before <= now)
            && let Some(call) = self.waiting.remove(due)
        {
            self.made += 1;
            self.teacher.start(self.made as u64, &call.request);
            self.open.insert(self.made as u64, call);
        }
        if self.open.is_empty() {
            std::thread::sleep(if self.is_over() { Duration::ZERO } else { TICK });
            return Vec::new();
        }
        let mut settled = Vec::new();
        for (ticket, outcome) in self.teacher.collect(TICK) {
            let Some(call) = self.open.remove(&ticket) else { continue };
            match outcome {
                Ok(reply) => {
                    (self.unanswered, self.has_had_reply) = (0, true);
                    settled.push((call.owner, Ok(reply)));
                }
                Err(failure) => settled.extend(self.fail(call, failure, events)),
            }
        }
        settled
    }

    fn fail(
        &mut self,
        call: Call<T>,
        failure: Failure,
        events: &mut dyn FnMut(Event),
    ) -> Option<(T, CallResult)> {
        self.failed += 1;
        match failure {
            Failure::Fatal(cause) => self.halt = Some(StopReason::Fault(cause)),
            Failure::Refused(cause) => return Some((call.owner, Err((Dropped::Refused, cause)))),
            Failure::Adapted(change) => {
                self.show_once(change, Event::Notice, events);
                self.waiting.push_front(call);
            }
            Failure::Busy(cause, pause) if pause > MAX_PAUSE => {
                let cause = format!("{cause}, and asks for a pause of {} s; try again then", pause.as_secs());
                self.halt = Some(StopReason::Fault(cause));
            }
            Failure::Busy(cause, pause) => {
                let now = Instant::now();
                if self.paused_until <= now && pause.as_secs() >= 5 {
                    events(Event::Notice(format!("waiting {} s, as the server asks", pause.as_secs())));
                }
                self.paused_until = self.paused_until.max(now + pause);
                return self.retry(call, cause, events);
            }
            Failure::Transient(cause) => return self.retry(call, cause, events),
        }
        None
    }

    fn retry(
        &mut self,
        mut call: Call<T>,
        cause: String,
        events: &mut dyn FnMut(Event),
    ) -> Option<(T, CallResult)> {
        if let Some(pause) = call.backoff.next() {
            self.show_once(format!("{cause}; such calls are made again"), Event::Warning, events);
            call.not_before = Instant::now() + with_jitter(pause, call.request.seed);
            self.waiting.push_back(call);
            return None;
        }
        self.unanswered += 1;
        if self.unanswered >= MAX_UNANSWERED || !self.has_had_reply {
            let (tries, advice) = (self.options.retries + 1, self.advice);
            self.halt = Some(StopReason::Fault(format!("{cause}, on the last of {tries} tries; {advice}")));
        }
        Some((call.owner, Err((Dropped::Unanswered, cause))))
    }

    fn show_once(&mut self, text: String, event: fn(String) -> Event, events: &mut dyn FnMut(Event)) {
        if self.shown.len() < MAX_CAUSES_SHOWN && self.shown.insert(text.clone()) {
            events(event(text));
        }
    }
}

/// Up to a quarter more, by `seed`, which parts calls that failed together.
fn with_jitter(pause: Duration, seed: u64) -> Duration {
    pause.mul_f64(1.0 + (seed % 256) as f64 / 1024.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jitter_adds_less_than_a_quarter() {
        let seconds = |seed| with_jitter(Duration::from_secs(1024), seed).as_secs();
        assert_eq!([0, 128, 255, 256].map(seconds), [1024, 1152, 1279, 1024]);
    }
}
