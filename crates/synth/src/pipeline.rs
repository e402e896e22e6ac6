//! A run: which plans and records are under way, and what becomes of each.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use xxhash_rust::xxh3::xxh3_128;

use crate::calls::{CallResult, Calls, StopReason};
use crate::recipe::{Halt, Recipe, Record, TOPICS_IN_A_PLAN};
use crate::similar::DuplicateFilter;
use crate::store::{Journal, Records, record_id};
use crate::{Dropped, Error, Event, Options, Reply, Report, Result, Teacher};

/// A run gives up after this many attempts in a row come to nothing: while the file is empty, and later.
const PATIENCE: [usize; 2] = [24, 96];
/// A plan is told of this many of the latest topics.
const TOPICS_RECALLED: usize = 40;

/// What `path` holds already. It fails if records for `options` cannot be added there, and changes nothing.
pub fn inspect(options: &Options, path: &Path, mut on_event: impl FnMut(Event)) -> Result<Report> {
    options.validate()?;
    let records = Records::read(path, options, |_| {})?;
    if records.below_minimum > 0 {
        on_event(Event::Warning(format!(
            "{} of the records already in {} score below --min-quality-score, and stay there",
            records.below_minimum,
            path.display()
        )));
    }
    Ok(Report { path: path.into(), records: records.count, ..Report::default() })
}

/// Adds records to the JSONL file `path` until it holds as many as `options` asks for.
///
/// Each reply is stored as it comes, in a file with `.journal` after that name, so a later call pays
/// for none of them again. Once `stop` is set it returns [`Error::Short`], without waiting for open calls.
pub fn generate(
    options: &Options,
    path: &Path,
    teacher: &mut dyn Teacher,
    stop: Option<&AtomicBool>,
    mut on_event: impl FnMut(Event),
) -> Result<Report> {
    // A file that is whole, or is not ours, gets no journal.
    let report = inspect(options, path, |_| {})?;
    if report.records >= options.num_records {
        return Ok(report);
    }
    let (journal, mut instructions) = (Journal::lock(path)?, DuplicateFilter::default());
    let records = Records::read(path, options, |instruction| instructions.add(instruction))?;
    if journal.replies() > 0 {
        let (replies, place) = (journal.replies(), journal.path().display());
        on_event(Event::Notice(format!(
            "going on from {} records, and {replies} replies in {place}",
            records.count
        )));
    }
    on_event(Event::Records(records.count));
    let limit = options.call_limit(options.num_records.saturating_sub(records.count));
    Pipeline {
        options,
        calls: Calls::new(teacher, options, limit),
        journal,
        records,
        instructions,
        topics: Topics::default(),
        under_way: 0,
        fruitless: 0,
        examples: BTreeMap::new(),
        report,
        events: &mut on_event,
    }
    .run(stop)
}

enum Goal {
    Plan { earlier: Vec<String> },
    Record { topic: String },
}

/// A plan or a record that is under way.
struct Work {
    goal: Goal,
    number: u64,
    replies: Vec<Reply>,
    /// Where the journal keeps the reply that it is waiting for.
    key: String,
    /// Whether this run has made a call for it. If not, it only retraces an earlier run.
    is_fresh: bool,
    /// Whether its instruction is among those seen.
    is_admitted: bool,
}

impl Work {
    fn new(goal: Goal, number: u64) -> Self {
        Self { goal, number, replies: Vec::new(), key: String::new(), is_fresh: false, is_admitted: false }
    }
}

/// Plans are made one after another, so that each can avoid the topics of those before.
#[derive(Default)]
struct Topics {
    unused: VecDeque<Work>,
    latest: Vec<String>,
    known: HashSet<String>,
    plans: u64,
    is_planning: bool,
}

impl Topics {
    fn next_plan(&mut self) -> Work {
        (self.plans, self.is_planning) = (self.plans + 1, true);
        Work::new(Goal::Plan { earlier: self.latest.clone() }, self.plans - 1)
    }

    fn add(&mut self, plan: u64, mut topics: Vec<String>) {
        let new: Vec<_> =
            topics.iter().filter(|topic| self.known.insert(topic.to_lowercase())).cloned().collect();
        self.latest.extend(new.iter().cloned());
        self.latest.drain(..self.latest.len().saturating_sub(TOPICS_RECALLED));
        // A narrow task runs out of topics long before it runs out of instructions.
        if !new.is_empty() {
            topics = new;
        }
        let numbers = plan * TOPICS_IN_A_PLAN as u64..;
        self.unused
            .extend(numbers.zip(topics).map(|(number, topic)| Work::new(Goal::Record { topic }, number)));
    }
}

struct Pipeline<'a> {
    options: &'a Options,
    calls: Calls<'a, Work>,
    journal: Journal,
    records: Records,
    instructions: DuplicateFilter,
    topics: Topics,
    /// The records begun and not yet ended. They never outnumber those missing, so none is paid for in vain.
    under_way: usize,
    /// The attempts in a row that came to nothing.
    fruitless: usize,
    /// The latest of each kind of loss.
    examples: BTreeMap<Dropped, String>,
    report: Report,
    events: &'a mut dyn FnMut(Event),
}

impl Pipeline<'_> {
    fn run(mut self, stop: Option<&AtomicBool>) -> Result<Report> {
        while !stop.is_some_and(|stop| stop.load(Ordering::SeqCst)) {
            if let Some(work) = self.next_work() {
                self.advance(work)?;
            } else if self.calls.is_over() {
                break;
            } else {
                for (work, settled) in self.calls.poll(self.events) {
                    self.receive(work, settled)?;
                }
            }
        }
        let (calls, failed_calls) = (self.calls.made, self.calls.failed);
        let report = Report { records: self.records.count, calls, failed_calls, ..self.report };
        let commonest = report.dropped.iter().max_by_key(|(_, count)| **count).map(|(cause, _)| cause);
        let cause = match (self.calls.halt, commonest) {
            _ if report.records >= self.options.num_records => return Ok(report),
            (Some(StopReason::Spent(cause)), Some(loss)) => {
                format!(
                    "{cause}\nthe commonest loss is \"{loss}\", as with {}\n{}",
                    self.examples[loss],
                    loss.advice()
                )
            }
            (Some(StopReason::Spent(cause) | StopReason::Fault(cause)), _) => cause,
            (None, _) => "stopped on request".into(),
        };
        Err(Error::Short { cause, wanted: self.options.num_records, report: Box::new(report) })
    }

    fn next_work(&mut self) -> Option<Work> {
        let wanted = self.options.num_records.saturating_sub(self.records.count + self.under_way);
        let concurrency = self.options.concurrency;
        if wanted == 0 || self.calls.halt.is_some() {
            None
        } else if self.under_way < concurrency
            && let Some(work) = self.topics.unused.pop_front()
        {
            self.under_way += 1;
            Some(work)
        } else {
            let is_short = self.topics.unused.len() < wanted.min(concurrency);
            (is_short && !self.topics.is_planning).then(|| self.topics.next_plan())
        }
    }

    fn receive(&mut self, mut work: Work, settled: CallResult) -> Result<()> {
        match settled {
            Ok(reply) => {
                self.journal.add_reply(&work.key, &reply, self.options.max_tokens)?;
                let Report { prompt_tokens, completion_tokens, .. } = &mut self.report;
                *prompt_tokens = prompt_tokens.saturating_add(reply.prompt_tokens);
                *completion_tokens = completion_tokens.saturating_add(reply.completion_tokens);
                work.replies.push(reply);
                self.advance(work)
            }
            Err((cause, example)) => {
                self.abandon(&work, cause, example);
                Ok(())
            }
        }
    }

    /// Takes `work` as far as the stored replies go.
    fn advance(&mut self, mut work: Work) -> Result<()> {
        loop {
            let recipe = Recipe::new(self.options, work.number, &work.replies);
            let halt = match &work.goal {
                Goal::Plan { earlier } => match recipe.plan(earlier) {
                    Ok(topics) => {
                        self.topics.is_planning = false;
                        self.topics.add(work.number, topics);
                        return Ok(());
                    }
                    Err(halt) => halt,
                },
                Goal::Record { topic } => match recipe.record(topic, |instruction| {
                    work.is_admitted = work.is_admitted || self.admit(instruction);
                    work.is_admitted
                }) {
                    Ok(record) => return self.keep(&record),
                    Err(halt) => halt,
                },
            };
            let (request, hash) = match halt {
                Halt::Ask(request, hash) => (*request, hash),
                Halt::Drop(cause, example) => {
                    self.abandon(&work, cause, example);
                    return Ok(());
                }
            };
            let model = self.calls.teacher.name(request.stage);
            work.key = format!("{:032x}", hash ^ xxh3_128(model.as_bytes()));
            let Some(reply) = self.journal.reply(&work.key, request.max_tokens)? else {
                work.is_fresh = true;
                self.calls.push(request, work);
                return Ok(());
            };
            work.replies.push(reply);
        }
    }

    fn admit(&mut self, instruction: &str) -> bool {
        let id = record_id(instruction);
        let is_done = self.records.ids.contains(&id) || self.journal.was_kept(&id);
        !is_done && self.instructions.add_if_new(instruction, self.options.max_similarity)
    }

    fn keep(&mut self, record: &Record) -> Result<()> {
        self.records.add(record, self.options)?;
        self.journal.mark_kept(record_id(&record.instruction))?;
        (self.under_way, self.fruitless) = (self.under_way - 1, 0);
        self.report.added += 1;
        self.report.revised += usize::from(record.is_revised);
        (self.events)(Event::Records(self.records.count));
        Ok(())
    }

    fn abandon(&mut self, work: &Work, cause: Dropped, example: String) {
        let attempts = match work.goal {
            Goal::Plan { .. } => {
                self.topics.is_planning = false;
                TOPICS_IN_A_PLAN
            }
            Goal::Record { .. } => {
                self.under_way -= 1;
                1
            }
        };
        // The run that paid for it has counted it.
        if !work.is_fresh {
            return;
        }
        *self.report.dropped.entry(cause).or_default() += 1;
        self.examples.insert(cause, example);
        self.fruitless += attempts;
        if self.fruitless >= PATIENCE[usize::from(self.records.count > 0)] {
            self.calls.halt.get_or_insert(StopReason::Spent("gave up, since nothing is passing".into()));
        }
    }
}
