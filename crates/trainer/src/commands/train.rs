//! Making the data, training on it, and uploading the result.

use engine::Placement;

use super::push::Destination;
use super::synth;
use super::validate::validate_steps;
use crate::job::with_defaults;
use crate::{Error, Event, Report, Result, Run, TrainConfig, is_main_process};

/// Runs `config`, or resumes it. Its options, model and data are all checked before the first step.
///
/// If the config asks, a teacher makes the data first, and the result is uploaded afterwards.
pub fn train(config: &TrainConfig, on_event: impl FnMut(Event)) -> Result<Report> {
    train_with(Run::new(config), on_event)
}

/// The same, with the things that a config cannot hold.
pub fn train_with(run: Run<'_>, mut on_event: impl FnMut(Event)) -> Result<Report> {
    // Before a repository is made, or a teacher paid.
    validate_steps(run.config)?;
    with_defaults(
        run.config,
        run.method.as_deref().unwrap_or(&*run.config.method.implementation()),
        &mut drop,
    )?;

    if run.config.synthetic.use_agentic && Placement::from_env()?.is_some() {
        let cause = "every process of the launcher would make the data; make it first with `temper synth`";
        return Err(Error::option("use-agentic", cause));
    }

    let destination =
        is_main_process().then(|| Destination::check(run.config, &mut on_event)).transpose()?.flatten();
    let config = synth::supply(run.config, run.stop, &mut on_event)?;
    let report = run.train_on(&config, synth::system_prompt(&config), &mut on_event)?;
    if let Some(destination) = destination {
        destination.publish(&config, &mut on_event)?;
    }
    Ok(report)
}
