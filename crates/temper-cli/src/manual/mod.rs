//! `temper completions` and `temper manual`, both made from the command line's own definition.

mod markdown;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use clap_complete::Shell;

use crate::Fault;

#[derive(Args)]
pub struct CompletionsArgs {
    /// The shell; for bash, add `source <(temper completions bash)` to ~/.bashrc
    shell: Shell,
}

#[derive(Args)]
pub struct ManualArgs {
    /// Write temper.1 and a page for each command here, such as ~/.local/share/man/man1
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
}

pub fn completions(args: &CompletionsArgs, mut program: clap::Command) -> Result<(), Fault> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, "temper", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn run(args: &ManualArgs, program: clap::Command) -> Result<(), Fault> {
    let Some(folder) = &args.output_dir else {
        return Ok(io::stdout().write_all(markdown::reference(program).as_bytes())?);
    };
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(program, folder))
        .map_err(|cause| Fault::file(folder, cause))?;
    Ok(writeln!(io::stdout(), "{}", folder.join("temper.1").display())?)
}
