//! The command line.

use clap::{Arg, ArgAction, Args, CommandFactory, FromArgMatches, Parser};
use trainer::{EvalConfig, TrainConfig};

use crate::generate::GenerateArgs;

/// LoRA and QLoRA fine-tuning of language models
#[derive(Parser)]
#[command(
    name = "temper",
    version,
    after_help = "Options may be spelt with - or _. Booleans take an optional true or false."
)]
pub enum Command {
    /// Train an adapter, and print its folder
    #[command(about = "Train an adapter, and print its folder")]
    Train(Box<TrainConfig>),
    /// Measure the loss on a dataset
    Eval(Box<EvalArgs>),
    /// Answer a prompt, or chat
    Generate(Box<GenerateArgs>),
}

#[derive(Args)]
pub struct EvalArgs {
    /// Print the result as a JSON object
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub json: bool,

    #[command(flatten)]
    pub config: EvalConfig,
}

/// Lets an option be spelt with underscores, as Python scripts spell it, and its value be negative.
fn lenient(arg: Arg) -> Arg {
    let names = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
    let spellings: Vec<String> =
        names.filter(|name| name.contains('-')).map(|name| name.replace('-', "_")).collect();
    let takes_values = arg.get_action().takes_values();
    let arg = arg.aliases(spellings).allow_negative_numbers(takes_values);
    // Python spells its booleans with a capital.
    if arg.get_value_parser().type_id() == clap::value_parser!(bool).type_id() && takes_values {
        arg.value_parser(clap::builder::BoolishValueParser::new()).hide_possible_values(true)
    } else {
        arg
    }
}

fn command() -> clap::Command {
    Command::command().mut_subcommands(|command| command.mut_args(lenient).args_override_self(true))
}

/// Exits with the usage if the arguments are wrong.
pub fn parse() -> Command {
    Command::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit())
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
