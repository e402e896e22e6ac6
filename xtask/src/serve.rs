//! `cargo xtask serve`: real clients against `temper serve` on loopback.

use anyhow::Result;

use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::{self, Binary};

#[derive(clap::Args)]
pub struct Args {
    /// The model that the `openai` client and lm-eval ask: a folder or a Hub name, tuned to follow instructions.
    #[arg(long, default_value = crate::MODEL)]
    model: String,
    /// How many requests 64 clients send to a tiny model.
    #[arg(long, default_value_t = 10_000)]
    requests: usize,
    /// Runs only these checks.
    #[arg(long, num_args = 1.., value_parser = ["openai", "lm-eval", "crowd"], default_values = ["openai", "lm-eval", "crowd"])]
    only: Vec<String>,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: &Args) -> Result<()> {
    let (temper, python) = (args.binary.build(&[])?, Python::set_up_clients()?);
    let mut script = python.script("check_serve.py");
    script.arg("--temper").arg(temper).arg("--model").arg(python.model_folder(&args.model)?);
    script.arg("--fixtures").arg(workspace::path("crates/test-support/fixtures"));
    script.args(["--requests", &args.requests.to_string(), "--only"]).args(&args.only);
    Verdict::of_script(&mut script)?.finish()
}
