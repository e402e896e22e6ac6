//! `cargo xtask push`: uploads to a Hub on loopback, beside the official Python client.

use anyhow::Result;

use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::{self, Binary};

#[derive(clap::Args)]
pub struct Args {
    /// The model that both clients upload: a folder or a Hub name, with more than 16 MiB of weights.
    #[arg(long, default_value = crate::MODEL)]
    model: String,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: &Args) -> Result<()> {
    let (temper, python) = (args.binary.build(&[])?, Python::set_up()?);
    // The script starts the Hub, and gives both clients its address and a made-up token.
    let mut script = python.script("check_push.py");
    script.arg("--temper").arg(temper).arg("--model").arg(python.model_folder(&args.model)?);
    script.arg("--fixtures").arg(workspace::path("crates/test-support/fixtures"));
    Verdict::of_script(&mut script)?.finish()
}
