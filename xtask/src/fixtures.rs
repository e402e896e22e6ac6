//! `cargo xtask fixtures`: the small checkpoints and expected values that `cargo test` reads.

use anyhow::Result;

use crate::process;
use crate::python::Python;

pub fn run() -> Result<()> {
    process::run_visibly(&mut Python::set_up()?.script("make_fixtures.py"))
}
