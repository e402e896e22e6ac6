//! The `temper` program: arguments in, results to standard output, progress to standard error.

#![forbid(unsafe_code)]

mod args;
mod data;
mod export;
mod generate;
mod help;
mod init;
mod manual;
mod progress;
mod push;
mod serve;
mod signals;
mod synth;
mod train;
mod with_json;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use args::Command;
use progress::Progress;
use serde::Serialize;

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("{}", .0.with_flags())]
    Trainer(#[from] trainer::Error),
    #[error(transparent)]
    Data(#[from] trainer::chat_data::DataError),
    #[error(transparent)]
    Terminal(#[from] io::Error),
    /// The plan that was printed has the remedies.
    #[error("the run does not fit in memory")]
    DoesNotFit,
}

impl Fault {
    fn file(path: &Path, cause: impl ToString) -> Self {
        trainer::Error::File { path: path.into(), cause: cause.to_string() }.into()
    }
}

fn print(result: &(impl Serialize + Display), json: bool, progress: &mut Progress) -> Result<(), Fault> {
    progress.clear();
    if !trainer::is_main_process() {
        return Ok(());
    }
    let text = if json { serde_json::json!(result).to_string() } else { result.to_string() };
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}

fn run(progress: &mut Progress) -> Result<(), Fault> {
    let (command, matches) = args::parse(|event| progress.show(event))?;
    match command {
        Command::Train(sources) => train::train(&sources, &matches, progress),
        Command::Plan(args) => {
            let config = args.config.layers(&matches, progress)?.config()?;
            let plan = trainer::plan(&config, |event| progress.show(event))?;
            print(&plan, args.json, progress)?;
            plan.refusal.map_or(Ok(()), |_| Err(Fault::DoesNotFit))
        }
        Command::Sweep(args) => train::sweep(&args, &matches, progress),
        Command::Report(args) => {
            trainer::write_report(&args.runs, &args.output)?;
            Ok(writeln!(io::stdout(), "{}", args.output.display())?)
        }
        Command::Eval(mut args) => {
            args.config.model.given = args::given(&matches);
            let evaluation = trainer::evaluate(&args.config, |event| progress.show(event))?;
            print(&evaluation, args.json, progress)
        }
        Command::Data(args) => data::run(&args, &matches, progress),
        Command::Generate(args) => generate::run(&args, progress),
        Command::Serve(config) => serve::run(*config, &matches, progress),
        Command::Init(args) => init::run(&args, progress),
        Command::Synth(args) => synth::run(&args, progress),
        Command::Export(args) => export::run(&args, progress),
        Command::Push(args) => push::run(&args, progress),
        Command::Completions(args) => manual::completions(&args, args::command()),
        Command::Manual(args) => manual::run(&args, args::command()),
        Command::Bench(args) => {
            let (config, sequences) =
                (args.config.sources.layers(&matches, progress)?.config()?, &args.config.generate);
            let show = |event| progress.show(event);
            match sequences.is_empty() {
                true => print(&trainer::bench(&config, show)?, args.json, progress),
                false => print(&trainer::bench_generation(&config, sequences, show)?, args.json, progress),
            }
        }
        Command::Doctor(args) => {
            let diagnosis = trainer::doctor(&args.config, |event| progress.show(event));
            print(&diagnosis, args.json, progress)?;
            diagnosis.problem().map_or(Ok(()), |problem| Err(trainer::Error::Device(problem).into()))
        }
    }
}

fn main() -> ExitCode {
    trainer::host_self_checks();
    trainer::host_workers();
    let mut progress = Progress::new();
    match run(&mut progress) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as `head` does.
        Err(Fault::Terminal(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(Fault::Trainer(stopped @ trainer::Error::Stopped { .. })) => {
            progress.clear();
            progress.show(trainer::Event::Notice(stopped.to_string()));
            // What shells report for an interrupted program.
            ExitCode::from(130)
        }
        Err(fault) => {
            progress.clear();
            // The main process reports a failure that all know of.
            if trainer::is_main_process() || !matches!(fault, Fault::Trainer(trainer::Error::Process(_))) {
                progress.line(&format!("error: {fault}"));
            }
            ExitCode::from(if matches!(&fault, Fault::Trainer(error) if error.is_usage()) { 2 } else { 1 })
        }
    }
}
