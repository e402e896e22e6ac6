//! MLflow and Weights & Biases. Each gets a thread that follows the run's files, so training never waits for one,
//! and one that was down catches up.

mod follower;
mod mlflow;
mod source;
mod wandb;

use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use crate::{Error, Event, Events, ReportTo, Result, TrainConfig};
use follower::{Connect, Follower, Order};
use source::{Ending, Source};

pub(super) use source::FILE;

/// How long a run that has ended waits for trackers that are still taking its record, and one that was stopped.
const PATIENCE: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(10)];

/// The trackers that a run reports to.
pub(crate) struct Trackers {
    run_name: Option<String>,
    waiting: Vec<(&'static str, Connect)>,
    /// Each thread's name, its orders, and its warnings, which end when it does.
    running: Vec<(&'static str, Sender<Order>, Receiver<String>)>,
}

impl Trackers {
    /// Checks their settings, and sends nothing.
    pub fn new(config: &TrainConfig) -> Result<Self> {
        let (asked, mut waiting) = (&config.logging.report_to, Vec::new());
        if asked.contains(&ReportTo::Mlflow) {
            waiting.push(("MLflow", mlflow::connect(mlflow::Server::from_env()?)));
        }
        if asked.contains(&ReportTo::Wandb) {
            waiting.push(("Weights & Biases", wandb::connect(config.objective.grpo.python.clone())));
        }
        Ok(Self { run_name: config.logging.run_name.clone(), waiting, running: Vec::new() })
    }

    /// The run in `folder` has started, or has gone back to a checkpoint.
    pub fn start(&mut self, folder: &Path, events: Events<'_>) {
        for (_, orders, _) in &self.running {
            orders.send(Order::Rewind).ok();
        }
        if self.waiting.is_empty() {
            return;
        }
        let source = match Source::open(folder, self.run_name.as_deref()) {
            Ok(source) => source,
            Err(fault) => return events(Event::Warning(format!("nothing is reported to trackers: {fault}"))),
        };
        for (name, connect) in self.waiting.drain(..) {
            let ((orders, taken), (said, warnings)) = (channel(), channel());
            let follower = Follower::new(name, connect, source.clone(), said);
            std::thread::spawn(move || follower.run(&taken));
            self.running.push((name, orders, warnings));
        }
    }

    /// Passes on what the threads have had to say.
    pub fn pass_warnings(&self, events: Events<'_>) {
        let warnings = self.running.iter().flat_map(|(_, _, warnings)| warnings.try_iter());
        warnings.for_each(|warning| events(Event::Warning(warning)));
    }

    /// Has each send what is left, with how the run ended.
    pub fn finish(self, fault: Option<&Error>, events: Events<'_>) {
        let ending = match fault {
            None => Ending::Finished,
            Some(Error::Stopped { .. }) => Ending::Stopped,
            Some(_) => Ending::Failed,
        };
        for (_, orders, _) in &self.running {
            orders.send(Order::Finish(ending)).ok();
        }
        let deadline = Instant::now() + PATIENCE[usize::from(ending == Ending::Stopped)];
        for (name, _, warnings) in self.running {
            while let Ok(warning) = warnings.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            {
                events(Event::Warning(warning));
            }
            if warnings.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
                events(Event::Warning(follower::unsent(name, "it is too slow")));
            }
        }
    }
}
