//! The command line.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, CommandFactory, FromArgMatches, Parser};
use trainer::command_line::{is_config_file, lenient, respell_flags, suggestion};
use trainer::{DoctorConfig, EvalConfig, Event, Layers, ServeConfig};

use crate::data::DataArgs;
use crate::export::ExportArgs;
use crate::generate::GenerateArgs;
use crate::init::InitArgs;
use crate::manual::{CompletionsArgs, ManualArgs};
use crate::push::PushArgs;
use crate::synth::SynthArgs;
use crate::train::{BenchArgs, Sources, SweepArgs};
use crate::with_json::WithJson;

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
    #[command(about = "Serve adapters and their base through OpenAI's API")]
    Serve(Box<ServeConfig>),
    #[command(about = "Write a config and a small dataset to start from")]
    Init(Box<InitArgs>),
    #[command(about = "Make training data from a description of the task")]
    Synth(Box<SynthArgs>),
    #[command(about = "Write a merged, NF4 or GGUF model")]
    Export(Box<ExportArgs>),
    #[command(about = "Upload a model or an adapter to the Hugging Face Hub")]
    Push(Box<PushArgs>),
    /// Time training steps or generation, for a model or a bare config.json
    #[command(about = "Time training steps or generation, for a model or a bare config.json")]
    Bench(Box<WithJson<BenchArgs>>),
    /// List devices and what they lack, and check every kernel
    #[command(about = "List devices and what they lack, and check every kernel")]
    Doctor(WithJson<DoctorConfig>),
    /// Print a shell's completion script
    Completions(CompletionsArgs),
    /// Print every command's options as Markdown, or write manual pages
    Manual(ManualArgs),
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

/// These use a run's result, and so take its config files too.
const AFTER_TRAINING: [&str; 3] = ["eval", "export", "generate"];
const FILES: &str = "config_files";

pub fn command() -> clap::Command {
    let files =
        Arg::new(FILES).long("config").value_name("FILE").action(ArgAction::Append).help_heading(None);
    let files = files.value_parser(clap::value_parser!(PathBuf)).help(
        "A config file, with or without this flag before it. \
         A run's file means its adapter and held-out data",
    );
    Command::command().mut_subcommands(|command| {
        let command =
            if AFTER_TRAINING.contains(&command.get_name()) { command.arg(files.clone()) } else { command };
        command.mut_args(lenient).args_override_self(true)
    })
}

/// The command, and its own matches. Exits with the usage if the arguments are wrong.
pub fn parse(mut on_event: impl FnMut(Event)) -> trainer::Result<(Command, ArgMatches)> {
    let (program, mut words) = (command(), Vec::from_iter(std::env::args_os()));
    let own = words.get(1).and_then(|name| program.find_subcommand(name)).cloned();
    if let Some(own) = &own {
        words = respell_flags(own, words, &mut on_event)?;
        if AFTER_TRAINING.contains(&own.get_name()) {
            let from_files = settings_in_files(own, &mut words[2..], on_event)?;
            words.splice(2..2, from_files);
        }
    }
    let program = program.mut_subcommand("train", crate::help::common_first);
    let mut matches = program.try_get_matches_from(words).unwrap_or_else(|error| exit(error, own.as_ref()));
    let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    Ok((command, matches.remove_subcommand().map(|(_, own)| own).unwrap_or_default()))
}

/// The flags that the config files among `words` stand for. A file that stands alone is rewritten as `--config`.
fn settings_in_files(
    own: &clap::Command,
    words: &mut [OsString],
    on_event: impl FnMut(Event),
) -> trainer::Result<Vec<OsString>> {
    // `generate` has a word of its own there: the prompt.
    let takes_text = own.get_positionals().next().is_some();
    let mut values_left = 0;
    for word in words.iter_mut().take_while(|word| *word != "--") {
        if let Some(name) =
            word.to_str().and_then(|word| word.strip_prefix("--")).map(|name| name.replace('_', "-"))
        {
            let is_named = |arg: &&Arg| {
                arg.get_long() == Some(&name)
                    || arg.get_all_aliases().is_some_and(|all| all.contains(&&*name))
            };
            let arg = own.get_arguments().find(is_named).filter(|arg| arg.get_action().takes_values());
            values_left = arg.map_or(0, |arg| arg.get_num_args().map_or(1, |range| range.max_values()));
        } else if values_left > 0 {
            values_left -= 1;
        } else if is_config_file(word.as_ref()) || !takes_text && !word.as_encoded_bytes().starts_with(b"-") {
            *word = OsString::from_iter(["--config=".into(), word.clone()]);
        }
    }
    let lax = own.clone().no_binary_name(true).mut_args(|arg| arg.required(false));
    // Any fault here shows again when the whole line is read.
    let Ok(typed) = lax.try_get_matches_from(&*words) else { return Ok(Vec::new()) };
    let files: Vec<PathBuf> = typed.get_many(FILES).into_iter().flatten().cloned().collect();
    Layers::words_for(own, &files, &typed, on_event)
}

/// clap suggests any option that looks alike, though it may mean something else.
fn exit(mut error: clap::Error, own: Option<&clap::Command>) -> ! {
    if let (Some(_), Some(own)) = (error.remove(ContextKind::SuggestedArg), own) {
        error.remove(ContextKind::Usage);
        let typed = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        if let Some(meant) = suggestion(own, &typed) {
            error.insert(ContextKind::SuggestedArg, ContextValue::String(format!("--{meant}")));
        }
    }
    error.exit()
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
