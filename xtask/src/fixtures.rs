//! `cargo xtask fixtures`: the small checkpoints and expected values that `cargo test` reads.

use anyhow::Result;

use crate::process;
use crate::python::Python;

pub fn run() -> Result<()> {
    let python = Python::set_up()?;
    process::run_visibly(&mut python.script("make_fixtures.py"))?;
    process::run_visibly(&mut python.script("make_data_fixtures.py"))
}
