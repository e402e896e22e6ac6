//! The command line.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, Args, CommandFactory, FromArgMatches, Parser};
use trainer::{DoctorConfig, EvalConfig, Event};

use crate::data::DataArgs;
use crate::export::ExportArgs;
use crate::generate::GenerateArgs;
use crate::init::InitArgs;
use crate::manual::{CompletionsArgs, ManualArgs};
use crate::push::PushArgs;
use crate::synth::SynthArgs;
use crate::train::{Sources, SweepArgs};

/// LoRA and QLoRA fine-tuning of language models
#[derive(Parser)]
#[command(
    name = "temper",
    version,
    after_help = "Options may be spelt with - or _. Booleans take an optional true or false."
)]
pub enum Command {
    /// Train an adapter, or resume the run in the output folder
    Train(Box<Sources>),
    /// Train a grid of settings on one loaded model, and rank them
    Sweep(Box<SweepArgs>),
    /// Work out a run's memory and steps, without loading any weights
    Plan(Box<WithJson<Sources>>),
    /// Write one HTML page that plots and compares runs
    Report(ReportArgs),
    /// Measure the loss, the preferences or the rewards on a dataset
    Eval(Box<WithJson<EvalConfig>>),
    /// Show what the model will see of a dataset
    Data(Box<DataArgs>),
    /// Answer a prompt, or chat
    Generate(Box<GenerateArgs>),
    #[command(about = "Write a config and a small dataset to start from")]
    Init(Box<InitArgs>),
    #[command(about = "Make training data from a description of the task")]
    Synth(Box<SynthArgs>),
    #[command(about = "Write a merged, NF4 or GGUF model")]
    Export(Box<ExportArgs>),
    #[command(about = "Upload a model or an adapter to the Hugging Face Hub")]
    Push(Box<PushArgs>),
    /// Time training steps, for a model or a bare config.json
    #[command(about = "Time training steps, for a model or a bare config.json")]
    Bench(Box<WithJson<Sources>>),
    /// List devices and what they lack, and check every kernel
    #[command(about = "List devices and what they lack, and check every kernel")]
    Doctor(WithJson<DoctorConfig>),
    /// Print a shell's completion script
    Completions(CompletionsArgs),
    /// Print every command's options as Markdown, or write manual pages
    Manual(ManualArgs),
}

#[derive(Args)]
pub struct WithJson<Config: Args> {
    /// Print the result as a JSON object
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub json: bool,

    #[command(flatten)]
    pub config: Config,
}

#[derive(Args)]
pub struct ReportArgs {
    /// The runs' output folders
    #[arg(value_name = "RUN", required = true)]
    pub runs: Vec<PathBuf>,

    /// The page to write
    #[arg(long, short, value_name = "FILE", default_value = "report.html")]
    pub output: PathBuf,
}

pub fn command() -> clap::Command {
    Command::command().mut_subcommands(|command| command.mut_args(trainer::lenient).args_override_self(true))
}

/// The command, and its own matches. Exits with the usage if the arguments are wrong.
pub fn parse(on_event: impl FnMut(Event)) -> trainer::Result<(Command, ArgMatches)> {
    let mut matches = command().get_matches_from(trainer::respell_flags(std::env::args_os(), on_event)?);
    let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    Ok((command, matches.remove_subcommand().map(|(_, own)| own).unwrap_or_default()))
}

/// The options that were typed, as flags spell them.
pub fn given(matches: &ArgMatches) -> BTreeSet<String> {
    let is_typed = |id: &&str| matches.value_source(id) == Some(ValueSource::CommandLine);
    matches.ids().map(clap::Id::as_str).filter(is_typed).map(|id| id.replace('_', "-")).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_command_is_described_and_no_two_options_clash() {
        assert!(super::command().get_subcommands().all(|command| command.get_about().is_some()));
        for command in super::command().get_subcommands() {
            let spellings = command
                .get_arguments()
                .flat_map(|arg| arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default()));
            let mut seen = std::collections::HashSet::new();
            spellings
                .for_each(|name| assert!(seen.insert(name), "{} has --{name} twice", command.get_name()));
        }
    }
}
