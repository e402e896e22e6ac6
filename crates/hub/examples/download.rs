//! Prints the folder of a model, which is downloaded if need be.
//!
//! `cargo run --release --example download -- HuggingFaceTB/SmolLM2-135M-Instruct [REVISION]`

use std::process::ExitCode;

use hub::{HubOptions, Needs};

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let Some(name) = arguments.next() else {
        eprintln!("usage: download NAME [REVISION]");
        return ExitCode::from(2);
    };
    let folder = HubOptions::from_env().and_then(|mut options| {
        options.revision = arguments.next();
        hub::model(name, Needs::Weights, &options, |progress| eprintln!("{progress}"))
    });
    match folder {
        Ok(folder) => {
            println!("{}", folder.display());
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
