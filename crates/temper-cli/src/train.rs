//! `temper train` and `temper sweep`, and the options that `temper bench` shares with them.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{ArgAction, ArgMatches, Args};
use trainer::{Axis, Layers, Run, TrainConfig};

use crate::Fault;
use crate::progress::{Progress, harmless};
use crate::signals::Signals;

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

#[derive(Args)]
pub struct BenchArgs {
    /// Time generation instead, with each of these numbers of sequences in a batch
    #[arg(long, value_name = "SEQUENCES", num_args = 1..)]
    pub generate: Vec<NonZeroUsize>,

    #[command(flatten)]
    pub sources: Sources,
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

pub fn train(sources: &Sources, matches: &ArgMatches, progress: &mut Progress) -> Result<(), Fault> {
    let (config, signals) = (sources.layers(matches, progress)?.config()?, Signals::catch()?);
    let run = Run::new(&config).with_stop(&signals.stop);
    let report = trainer::train_with(run, |event| signals.show(event, progress))?;
    progress.clear();
    if trainer::is_main_process() {
        writeln!(io::stdout(), "{}", report.adapter_dir.display())?;
    }
    Ok(())
}

pub fn sweep(args: &SweepArgs, matches: &ArgMatches, progress: &mut Progress) -> Result<(), Fault> {
    let (layers, signals) = (args.sources.layers(matches, progress)?, Signals::catch()?);
    let mut trials =
        trainer::sweep(&layers, &args.grid, &signals.stop, |event| signals.show(event, progress))?;
    progress.clear();
    let (mut out, width) =
        (io::stdout(), trials.iter().map(|trial| trial.name.len()).max().unwrap_or(0).max(8));
    for (index, trial) in trials.iter().enumerate().filter(|_| trainer::is_main_process()) {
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
