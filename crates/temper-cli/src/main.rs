//! The `temper` program: arguments in, results to standard output, progress to standard error.

#![forbid(unsafe_code)]

mod args;
mod generate;
mod progress;

use std::io::{self, Write};
use std::process::ExitCode;

use args::Command;
use progress::Progress;

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Trainer(#[from] trainer::Error),
    #[error(transparent)]
    Data(#[from] trainer::chat_data::DataError),
    #[error(transparent)]
    Terminal(#[from] io::Error),
}

fn run(command: Command, progress: &mut Progress) -> Result<(), Fault> {
    match command {
        Command::Train(config) => {
            let report = trainer::train(&config, |event| progress.show(event))?;
            progress.clear();
            Ok(writeln!(io::stdout(), "{}", report.adapter_dir.display())?)
        }
        Command::Eval(args) => {
            let evaluation = trainer::evaluate(&args.config, |event| progress.show(event))?;
            progress.clear();
            let line =
                if args.json { serde_json::json!(evaluation).to_string() } else { evaluation.to_string() };
            Ok(writeln!(io::stdout(), "{line}")?)
        }
        Command::Generate(args) => generate::run(&args, progress),
    }
}

fn main() -> ExitCode {
    let mut progress = Progress::new();
    match run(args::parse(), &mut progress) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as `head` does.
        Err(Fault::Terminal(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(fault) => {
            progress.clear();
            progress.line(&format!("error: {fault}"));
            ExitCode::from(if matches!(&fault, Fault::Trainer(error) if error.is_usage()) { 2 } else { 1 })
        }
    }
}
