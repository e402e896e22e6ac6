//! A model that scores another's answers, while the caller goes on with its work.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};

use xxhash_rust::xxh3::xxh3_64;

use crate::calls::{Calls, StopReason};
use crate::error::excerpt;
use crate::recipe::{ATTEMPTS, parse, prompts};
use crate::{Event, Options, Request, Teacher};

const BEST_SCORE: f64 = 4.0;
/// A judge whose first so many cases all end without a score is of no use.
const FIRST_CASES: usize = 8;

/// An answer to be scored.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Case {
    /// What was asked.
    pub request: String,
    /// What was answered.
    pub response: String,
    /// An answer that is known to be right.
    pub reference: Option<String>,
}

impl Case {
    /// A case with no reference.
    pub fn new(request: impl Into<String>, response: impl Into<String>) -> Self {
        Self { request: request.into(), response: response.into(), reference: None }
    }
}

enum News {
    Score(usize, Option<f64>),
    Event(Event),
    Fault(String),
}

/// Scores cases from 0 to 1, in quarters, on a thread of its own. Calls are retried as a teacher's are.
pub struct Judge {
    cases: Sender<Case>,
    news: Receiver<News>,
    /// Those that have come and have not been taken, by their cases' numbers.
    scores: BTreeMap<usize, Option<f64>>,
    taken: usize,
}

impl Judge {
    /// Has `model` hold answers to `rubric`, or else to being right and clear, with at most `concurrency` calls open.
    pub fn start(
        mut model: impl Teacher + Send + 'static,
        rubric: Option<String>,
        concurrency: usize,
    ) -> Self {
        let ((cases, inbox), (outbox, news)) = (channel(), channel());
        let options = Options { concurrency: concurrency.max(1), ..Options::default() };
        std::thread::spawn(move || {
            let mut tell = |news| drop(outbox.send(news));
            let fault = work(&mut model, (rubric.as_deref(), &options), &inbox, &mut tell);
            fault.into_iter().for_each(|cause| tell(News::Fault(cause)));
        });
        Self { cases, news, scores: BTreeMap::new(), taken: 0 }
    }

    /// Queues a case, and does not wait.
    pub fn submit(&mut self, case: Case) {
        // If the thread has ended, `take` says why.
        drop(self.cases.send(case));
    }

    /// The scores of the next `count` cases, once all of them have come. A case has none if the judge refused it or
    /// could not be read. An error says why no more will come.
    pub fn take(
        &mut self,
        count: usize,
        mut on_event: impl FnMut(Event),
    ) -> Result<Option<Vec<Option<f64>>>, String> {
        loop {
            match self.news.try_recv() {
                Ok(News::Score(number, score)) => self.scores.extend([(number, score)]),
                Ok(News::Event(event)) => on_event(event),
                Ok(News::Fault(cause)) => return Err(cause),
                Err(TryRecvError::Disconnected) => return Err("the judge has stopped".into()),
                Err(TryRecvError::Empty) => break,
            }
        }
        let wanted = self.taken..self.taken + count;
        if self.scores.range(wanted.clone()).count() < count {
            return Ok(None);
        }
        self.taken = wanted.end;
        Ok(wanted.map(|number| self.scores.remove(&number)).collect())
    }
}

fn request(rubric: Option<&str>, options: &Options, case: &Case, attempt: usize) -> Request {
    let question = prompts::grade(rubric, case);
    Request {
        stage: question.stage,
        system: question.system,
        seed: xxh3_64(question.prompt.as_bytes()),
        prompt: question.prompt,
        schema: question.schema,
        // A greedy judge that could not be read would write the same again.
        temperature: if attempt == 0 { 0.0 } else { options.temperature },
        max_tokens: options.max_tokens,
    }
}

/// Answers cases until their sender has gone. Returns what ended it sooner.
fn work(
    model: &mut dyn Teacher,
    (rubric, options): (Option<&str>, &Options),
    inbox: &Receiver<Case>,
    tell: &mut dyn FnMut(News),
) -> Option<String> {
    let (mut calls, mut numbers) = (Calls::new(model, options, usize::MAX), 0..);
    let (mut scored, mut unscored) = (0, 0);
    calls.advice = "check the server, lower --judge-concurrency, or raise --reward-timeout";
    loop {
        let mut next = if calls.is_over() { Ok(inbox.recv().ok()?) } else { inbox.try_recv() };
        while let Ok(case) = next {
            calls.push(request(rubric, options, &case, 0), (numbers.next()?, case, 0));
            next = inbox.try_recv();
        }
        if next == Err(TryRecvError::Disconnected) {
            return None;
        }
        let settled = calls.poll(&mut |event| tell(News::Event(event)));
        if let Some(StopReason::Fault(cause) | StopReason::Spent(cause)) = calls.halt.take() {
            return Some(cause);
        }
        for ((number, case, attempt), result) in settled {
            let cause = match result.map(|reply| parse::verdict(&reply).ok_or(reply)) {
                Ok(Ok((score, _))) => {
                    scored += 1;
                    tell(News::Score(number, Some(f64::from(score) / BEST_SCORE)));
                    continue;
                }
                Ok(Err(_)) if attempt + 1 < ATTEMPTS => {
                    calls.push(request(rubric, options, &case, attempt + 1), (number, case, attempt + 1));
                    continue;
                }
                Ok(Err(reply)) => format!("the reply \"{}\"", excerpt(&reply.text)),
                Err((_, cause)) => cause,
            };
            unscored += 1;
            if scored == 0 && unscored == FIRST_CASES {
                return Some(format!(
                    "it scored none of its first {FIRST_CASES} answers ({cause}); try a stronger model"
                ));
            } else if unscored == 1 {
                tell(News::Event(Event::Warning(format!(
                    "{cause} gave no score; such answers go without one"
                ))));
            }
            tell(News::Score(number, None));
        }
    }
}
