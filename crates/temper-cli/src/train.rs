//! `temper train` and `temper sweep`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{ArgAction, ArgMatches, Args};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use trainer::{Axis, Event, Layers, Run, TrainConfig};

use crate::Fault;
use crate::progress::{Progress, harmless};

/// A run's settings, from every source.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Sources {
    /// TOML, YAML, JSON or .env files; each overrides the one before, and flags override all
    #[arg(value_name = "CONFIG")]
    files: Vec<PathBuf>,

    /// The same as a CONFIG, after those
    #[arg(long = "config", alias = "env-file", value_name = "FILE")]
    more_files: Vec<PathBuf>,

    /// Read settings from the environment too, over the files: TEMPER_LORA_R, BASE_MODEL and the like
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    from_env: bool,

    /// Here for its flags. Which of them were typed is read from the matches.
    #[command(flatten)]
    _flags: TrainConfig,
}

#[derive(Args)]
pub struct SweepArgs {
    /// A setting and the values to try; give one for each setting to vary
    #[arg(long, value_name = "NAME=VALUE,...", required = true)]
    grid: Vec<Axis>,

    #[command(flatten)]
    sources: Sources,
}

impl Sources {
    pub fn layers(&self, matches: &ArgMatches, progress: &mut Progress) -> Result<Layers, Fault> {
        let mut layers = Layers::default();
        for file in self.files.iter().chain(&self.more_files) {
            layers = layers.file(file, |event| progress.show(event))?;
        }
        if self.from_env {
            layers = layers.environment(|event| progress.show(event))?;
        }
        Ok(layers.flags(matches))
    }
}

/// During training SIGINT, SIGTERM and SIGHUP ask for a checkpoint; at any other time they end the program.
///
/// So does a SIGINT after any of them. The other two may come twice unasked: `timeout` signals the process
/// and then its group, and a closed terminal's hangup comes from the shell and from the kernel.
struct Signals {
    stop: Arc<AtomicBool>,
    has_nothing_to_save: Arc<AtomicBool>,
}

impl Signals {
    fn catch() -> io::Result<Self> {
        let signals = Self { stop: Arc::default(), has_nothing_to_save: Arc::new(true.into()) };
        #[cfg(unix)]
        let hangup = Some(signal_hook::consts::SIGHUP).filter(|signal| !trainer::is_signal_ignored(*signal));
        #[cfg(not(unix))]
        let hangup = None;
        flag::register_conditional_default(SIGINT, signals.stop.clone())?;
        for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
            flag::register_conditional_default(signal, signals.has_nothing_to_save.clone())?;
            flag::register(signal, signals.stop.clone())?;
        }
        Ok(signals)
    }

    fn show(&self, event: Event, progress: &mut Progress) {
        match event {
            Event::Started(_) => self.has_nothing_to_save.store(false, Ordering::SeqCst),
            Event::Saved(_) => self.has_nothing_to_save.store(true, Ordering::SeqCst),
            _ => {}
        }
        progress.show(event);
    }
}

pub fn train(sources: &Sources, matches: &ArgMatches, progress: &mut Progress) -> Result<(), Fault> {
    let (config, signals) = (sources.layers(matches, progress)?.config()?, Signals::catch()?);
    let report = Run::new(&config).with_stop(&signals.stop).train(|event| signals.show(event, progress))?;
    progress.clear();
    Ok(writeln!(io::stdout(), "{}", report.adapter_dir.display())?)
}

pub fn sweep(args: &SweepArgs, matches: &ArgMatches, progress: &mut Progress) -> Result<(), Fault> {
    let (layers, signals) = (args.sources.layers(matches, progress)?, Signals::catch()?);
    let mut trials =
        trainer::sweep(&layers, &args.grid, &signals.stop, |event| signals.show(event, progress))?;
    progress.clear();
    let (mut out, width) =
        (io::stdout(), trials.iter().map(|trial| trial.name.len()).max().unwrap_or(0).max(8));
    for (index, trial) in trials.iter().enumerate() {
        if index == 0 || trial.group != trials[index - 1].group {
            let gap = if index == 0 { "" } else { "\n" };
            writeln!(out, "{gap}{:>12}  {:width$}  adapter", trial.metric, "settings")?;
        }
        let score = trial.score.map_or("failed".into(), |score| format!("{score:.4}"));
        let place =
            trial.result.as_ref().map_or(String::new(), |report| report.adapter_dir.display().to_string());
        writeln!(out, "{}", harmless(&format!("{score:>12}  {:width$}  {place}", trial.name)))?;
    }
    // The best has failed only if all have.
    Ok(trials.swap_remove(0).result.map(drop)?)
}
