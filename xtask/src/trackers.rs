//! `cargo xtask trackers`: a run's record in a real MLflow server on loopback, and in the W&B client's files.

use anyhow::Result;

use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::{self, Binary};

pub fn run(binary: &Binary) -> Result<()> {
    let (temper, python) = (binary.build(&[])?, Python::set_up_trackers()?);
    let fixtures = workspace::path("crates/test-support/fixtures");
    Verdict::of_script(python.script("check_trackers.py").arg(temper).arg(fixtures))?.finish()
}
