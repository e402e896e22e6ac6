//! A command as one of several processes, and starting those processes.

#[cfg(unix)]
mod launch;
#[cfg(unix)]
pub(crate) mod worker;

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use engine::{Device, Failure, Placement, World};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, EvalConfig, Event, Events, ModelOptions, ParallelOptions, Result, TrainConfig};

/// What a process is started for.
#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    Train { config: TrainConfig, system_prompt: Option<String> },
    Bench(TrainConfig),
    Evaluate(Box<EvalConfig>),
}

impl Task {
    fn parts(&mut self) -> (&mut ModelOptions, &ParallelOptions) {
        match self {
            Self::Train { config, .. } | Self::Bench(config) => (&mut config.model, &config.parallel),
            Self::Evaluate(config) => (&mut config.model, &config.parallel),
        }
    }
}

/// Whether this process is the only one, or the first of several. Only that one should print or write files.
pub fn is_main_process() -> bool {
    !matches!(Placement::from_env(), Ok(Some(placement)) if placement.rank > 0)
}

/// Whether this process is to start others, and leave the work to them.
pub(crate) fn must_launch(options: &ParallelOptions) -> Result<bool> {
    Ok(options.nproc_per_node.is_some_and(|count| count > 1) && Placement::from_env()?.is_none())
}

/// Starts the processes that `task` asks for, and returns what the first of them does. Its events come here.
#[cfg_attr(not(unix), allow(unused_variables))]
pub(crate) fn launch<T: DeserializeOwned>(
    task: Task,
    stop: Option<&AtomicBool>,
    events: Events<'_>,
) -> Result<T> {
    #[cfg(unix)]
    return launch::run(task, stop, events);
    #[cfg(not(unix))]
    Err(Error::option("nproc-per-node", "needs Linux or macOS; leave it out"))
}

/// Each process reads the data for itself.
pub(crate) fn require_files<'a>(
    mut paths: impl Iterator<Item = &'a PathBuf>,
    options: &ParallelOptions,
) -> Result<()> {
    if options.devices() > 1 && paths.any(|path| path.as_os_str() == "-") {
        return Err(Error::option(
            "dataset",
            "several processes cannot share standard input; save it to a file",
        ));
    }
    Ok(())
}

/// Joins the job that this process was started in, if any, and does `work` on its device there.
///
/// All processes end together, and each with an error if any has one. The others' events are dropped, but for the
/// two that say when there is something to save.
pub(crate) fn together<T>(
    (model, options): (&ModelOptions, &ParallelOptions),
    events: Events<'_>,
    work: impl FnOnce(&'static World, (Device, String), Events<'_>) -> Result<T>,
) -> Result<T> {
    let (world, (device, description)) = World::join(model.device, options.patience())?;
    if world.size() == 1 {
        options.idle_option().map(Event::Warning).into_iter().for_each(&mut *events);
        return work(world, (device, description), events);
    }
    let result = match options.nproc_per_node.filter(|count| *count != world.local_size()) {
        Some(count) => Err(Error::option(
            "nproc-per-node",
            format!(
                "is {count}, and the launcher has started {} on this machine; leave it out",
                world.local_size()
            ),
        )),
        None => work(
            world,
            (device, format!("{description}, the first of {} processes", world.size())),
            &mut |event| {
                if world.is_main() || matches!(event, Event::Started(_) | Event::Saved(_)) {
                    events(event);
                }
            },
        ),
    };
    let result = result.and_then(|value| Ok(world.gather(()).map(|_| value)?));
    let result = result.map_err(|own| match share_failure(world, &own) {
        Ok(_) if world.is_main() || matches!(own, Error::Stopped { .. }) => own,
        Ok(failure) => Error::Process(failure),
        Err(lost) => lost,
    });
    // A launcher ends all processes when one fails, so none leaves while another is still saving.
    let parted = world.part();
    result.and_then(|value| Ok(parted.map(|()| value)?))
}

/// Tells the others of `error`, unless it came from them, and returns the failure that all then act on.
pub(crate) fn share_failure(world: &World, error: &Error) -> Result<Failure> {
    Ok(world.fail(error.kind(), error.with_flags())?)
}

/// Does `work` first on the main process, then on the first of each other machine, and then on the rest, which find
/// what it downloads and tokenises in their machine's cache.
pub(crate) fn in_turns<T>(
    world: &World,
    events: Events<'_>,
    work: impl FnOnce(Events<'_>) -> Result<T>,
) -> Result<T> {
    let own_turn = if world.is_main() { 0 } else { 1 + usize::from(world.local_rank() > 0) };
    (0..own_turn).try_for_each(|_| world.gather(()).map(drop))?;
    let done = work(&mut |event| {
        world.keep_waiting();
        events(event);
    })?;
    (own_turn..3).try_for_each(|_| world.gather(()).map(drop))?;
    Ok(done)
}
