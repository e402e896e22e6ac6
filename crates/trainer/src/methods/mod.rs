//! The trait that a training method implements, and temper's own.
//!
//! This is the one place that tells methods apart. To add one, implement the trait in a file of its own, give
//! [`Method`] a variant, and name both in [`built_in`].

mod agent;
pub(crate) mod balance;
mod distill;
mod dpo;
mod episode;
mod grpo;
mod kto;
mod method;
mod orpo;
mod pairs;
mod reference;
mod rewards;
mod roll_out;
pub(crate) mod score;
mod sft;
mod step;
mod tally;
mod user_code;
mod workload;

use chat_data::Task;

pub use agent::{Environment, ToolError};
pub(crate) use grpo::Extensions;
pub use method::TrainingMethod;
pub(crate) use rewards::script_checksums;
pub use step::{HeldOut, Step, StepOutcome, passes};
pub(crate) use workload::Teaching;
pub use workload::Workload;

use crate::config::changed_options;
use crate::event::Events;
use crate::{Error, Event, Method, Result, TrainConfig};

/// One of temper's own methods, with the `extensions` of a library user.
pub(crate) fn built_in<'a>(
    method: Method,
    extensions: Extensions<'a>,
) -> Result<Box<dyn TrainingMethod + 'a>> {
    Ok(match method {
        Method::Grpo => Box::new(grpo::Grpo::with_extensions(extensions)),
        _ if !extensions.is_empty() => {
            return Err(Error::Misuse("only GRPO uses rewards and environments".into()));
        }
        Method::Sft => Box::new(sft::Sft::default()),
        Method::Dpo => Box::new(dpo::Dpo::default()),
        Method::Distill => Box::new(distill::Distill::default()),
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
        built_in(self, Extensions::default()).expect("only extensions are refused")
    }
}

/// Starts `method`, and names the options that were given and that it has no use for.
pub(crate) fn start(method: &mut dyn TrainingMethod, config: &TrainConfig, events: Events<'_>) -> Result<()> {
    let is_for_score = |option: &str| score::uses_option(&config.evaluation.score, option);
    for option in changed_options(&config.objective) {
        let writes_data = option == "teacher-model" && config.synthetic.use_agentic;
        let runs_tracker = option == "python" && config.logging.report_to.contains(&crate::ReportTo::Wandb);
        if !method.uses_option(&option) && !runs_tracker && !writes_data && !is_for_score(&option) {
            events(Event::Warning(format!("--{option} has no effect with --method {}", method.name())));
        }
    }
    method.start(config)
}

/// Refuses a `--metric-for-best-model` that the evaluations of `method`, which has started, will not have.
pub(crate) fn check_metric(config: &TrainConfig, method: &dyn TrainingMethod) -> Result<()> {
    let metric = config.evaluation.metric();
    let names =
        [method.metric_names(), score::metric_names(&config.evaluation.score, &config.objective.grpo)?]
            .concat();
    if metric == "loss" || names.iter().any(|name| name == metric) {
        return Ok(());
    }
    Err(Error::option(
        "metric-for-best-model",
        format!("there is no {metric:?}; there are loss, {}", names.join(", ")),
    ))
}
