//! The trait that a training method implements, and temper's own.
//!
//! This is the one place that tells methods apart. To add one, implement the trait in a file of its own, give
//! [`Method`] a variant, and name both in [`built_in`].

mod dpo;
mod grpo;
mod kto;
mod method;
mod orpo;
mod pairs;
mod reference;
mod rewards;
pub(crate) mod score;
mod sft;
mod step;
mod tally;
mod workload;

use chat_data::Task;

pub use method::TrainingMethod;
pub(crate) use rewards::{OwnRewards, script_checksums};
pub use step::{HeldOut, Step, StepOutcome, passes};
pub use workload::Workload;

use crate::config::changed_options;
use crate::event::Events;
use crate::{Error, Event, Method, Result, TrainConfig};

/// One of temper's own methods, with the `rewards` of a library user.
pub(crate) fn built_in<'a>(method: Method, rewards: OwnRewards<'a>) -> Result<Box<dyn TrainingMethod + 'a>> {
    Ok(match method {
        Method::Grpo => Box::new(grpo::Grpo::with_rewards(rewards)),
        _ if !rewards.is_empty() => return Err(Error::Misuse("only GRPO uses rewards".into())),
        Method::Sft => Box::new(sft::Sft::default()),
        Method::Dpo => Box::new(dpo::Dpo::default()),
        Method::Kto => Box::new(kto::Kto::default()),
        Method::Orpo => Box::new(orpo::Orpo),
    })
}

impl Method {
    /// What it takes from a row of data.
    pub fn task(self) -> Task {
        self.implementation().task()
    }

    pub(crate) fn implementation(self) -> Box<dyn TrainingMethod> {
        built_in(self, Vec::new()).expect("only rewards are refused")
    }
}

/// Starts `method`, and names the options that were given and that it has no use for.
pub(crate) fn start(method: &mut dyn TrainingMethod, config: &TrainConfig, events: Events<'_>) -> Result<()> {
    let is_for_score = |option: &str| !config.evaluation.score.is_empty() && score::OPTIONS.contains(&option);
    for option in changed_options(&config.objective) {
        if !method.uses_option(&option) && !is_for_score(&option) {
            events(Event::Warning(format!("--{option} has no effect with --method {}", method.name())));
        }
    }
    method.start(config)
}

/// Refuses a `--metric-for-best-model` that the evaluations of `method`, which has started, will not have.
pub(crate) fn check_metric(config: &TrainConfig, method: &dyn TrainingMethod) -> Result<()> {
    let metric = config.evaluation.metric();
    let names = [method.metric_names(), score::metric_names(&config.evaluation.score)?].concat();
    if metric == "loss" || names.iter().any(|name| name == metric) {
        return Ok(());
    }
    Err(Error::option(
        "metric-for-best-model",
        format!("there is no {metric:?}; there are loss, {}", names.join(", ")),
    ))
}
