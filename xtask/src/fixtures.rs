//! `cargo xtask fixtures`: the small checkpoints and expected values that `cargo test` reads.

use anyhow::Result;

use crate::process;
use crate::python::Python;
use crate::workspace::Binary;

pub fn run(binary: &Binary) -> Result<()> {
    let python = Python::set_up()?;
    process::run_visibly(&mut python.script("make_fixtures.py"))?;
    process::run_visibly(&mut python.script("make_family_fixtures.py"))?;
    process::run_visibly(&mut python.script("make_adapter_fixtures.py"))?;
    process::run_visibly(&mut python.script("make_compact_fixtures.py"))?;
    process::run_visibly(&mut python.script("make_schedule_fixtures.py"))?;
    process::run_visibly(python.script("make_method_fixtures.py").arg(binary.build(&[])?))?;
    process::run_visibly(python.script("make_rloo_fixtures.py").arg(binary.build(&[])?))?;
    process::run_visibly(&mut python.script("make_data_fixtures.py"))
}
