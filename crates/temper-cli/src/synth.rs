//! `temper synth`.

use std::io::{self, Write};

use trainer::SynthConfig;

use crate::Fault;
use crate::progress::Progress;
use crate::with_json::WithJson;

pub type SynthArgs = WithJson<SynthConfig>;

pub fn run(args: &SynthArgs, progress: &mut Progress) -> Result<(), Fault> {
    let report = trainer::synthesize(&args.config, |event| progress.show(event))?;
    progress.clear();
    let text =
        if args.json { serde_json::json!(report).to_string() } else { report.path.display().to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
}
