//! Events on standard error: a bar on a terminal, and plain lines anywhere else.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};
use trainer::chat_data::printable;
use trainer::{Event, Phase, StepLog};

/// How often a log file hears of a long wait, and of steps after the first few.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: Option<ProgressBar>,
    /// What the bar stands for: a wait, or with `None` the training steps.
    phase: Option<Phase>,
    steps: u64,
    /// The first step seen and its time, from which the time left is worked out.
    first_step: Option<(u64, Instant)>,
    last_line: Instant,
    /// Of several processes, only the first shows events.
    is_main: bool,
}

/// [`printable`], for text that keeps its lines and tabs.
pub fn harmless(text: &str) -> String {
    let line =
        |line: &str| line.split('\t').map(|part| printable(part).to_string()).collect::<Vec<_>>().join("\t");
    text.split('\n').map(line).collect::<Vec<_>>().join("\n")
}

impl Progress {
    pub fn new() -> Self {
        let (last_line, is_main) = (Instant::now(), trainer::is_main_process());
        Self { bar: None, phase: None, steps: 0, first_step: None, last_line, is_main }
    }

    pub fn show(&mut self, event: Event) {
        match &event {
            _ if !self.is_main => {}
            Event::Progress { phase, done, total } => {
                let bar = self.bar(Some(phase.clone()), *total);
                bar.set_position(*done);
                if bar.is_hidden() && self.last_line.elapsed() > LINE_INTERVAL {
                    self.line(&event.to_string());
                }
            }
            Event::Started(plan) => {
                (self.steps, self.first_step) = (plan.steps, None);
                self.line(&event.to_string());
                self.bar(None, self.steps).set_position(plan.resumed_at);
            }
            Event::Step(log) => {
                let (bar, status) = (self.bar(None, self.steps), self.status(log));
                if bar.is_hidden()
                    && (log.step <= 3 || log.step == self.steps || self.last_line.elapsed() > LINE_INTERVAL)
                {
                    self.line(&format!("step {}/{}  {status}", log.step, self.steps));
                }
                bar.set_message(status);
                bar.set_position(log.step);
            }
            _ => self.line(&event.to_string()),
        }
    }

    fn status(&mut self, log: &StepLog) -> String {
        let (first, since) = *self.first_step.get_or_insert((log.step, Instant::now()));
        let mut status = format!("loss {:.4}  {:.0} tokens/s", log.loss, log.tokens_per_s);
        for (name, label) in [("reward", "reward"), ("rewards/accuracies", "preferred")] {
            status.extend(log.metrics.get(name).map(|value| format!("  {label} {value:.3}")));
        }
        if let Some(bytes) = log.memory_bytes {
            status += &format!("  {}", HumanBytes(bytes));
        }
        if first < log.step && log.step < self.steps {
            let seconds =
                since.elapsed().as_secs_f64() * (self.steps - log.step) as f64 / (log.step - first) as f64;
            status += &format!("  {} left", HumanDuration(Duration::from_secs(seconds as u64)));
        }
        status
    }

    /// The bar for `phase`, which replaces any other.
    fn bar(&mut self, phase: Option<Phase>, total: u64) -> ProgressBar {
        if self.phase != phase {
            self.clear();
        }
        let (label, template) = match &phase {
            None => (String::new(), "step {pos}/{len} {bar:20} {wide_msg}"),
            Some(phase @ (Phase::Downloading(_) | Phase::Uploading(_) | Phase::Tokenizing)) => {
                (phase.to_string(), "{prefix} {bar:20} {bytes}/{total_bytes}  {eta} left")
            }
            Some(phase) => (phase.to_string(), "{prefix} {bar:20} {pos}/{len}"),
        };
        self.phase = phase;
        let new = || {
            let style = ProgressStyle::with_template(template).expect("the templates are constants");
            ProgressBar::new(total).with_style(style).with_prefix(harmless(&label))
        };
        self.bar.get_or_insert_with(new).clone()
    }

    /// A line above the bar.
    pub fn line(&mut self, text: &str) {
        // A closed standard error is no reason to stop a run. One write keeps several processes' lines apart.
        let write = || drop(io::stderr().write_all((harmless(text) + "\n").as_bytes()));
        match &self.bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
        self.last_line = Instant::now();
    }

    pub fn clear(&mut self) {
        self.bar.take().inspect(|bar| bar.finish_and_clear());
    }
}
