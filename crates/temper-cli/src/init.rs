//! `temper init`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Args;

use crate::Fault;
use crate::progress::Progress;

const FILES: [(&str, &str); 4] = [
    ("data/train.jsonl", include_str!("../starter/train.jsonl")),
    ("data/eval.jsonl", include_str!("../starter/eval.jsonl")),
    ("data/tickets.csv", include_str!("../starter/tickets.csv")),
    ("temper.toml", include_str!("../starter/temper.toml")),
];

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct InitArgs {
    /// Where to write temper.toml and data/; no file is ever replaced [default: the working folder]
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,
}

pub fn run(args: &InitArgs, progress: &mut Progress) -> Result<(), Fault> {
    let folder = args.folder.clone().unwrap_or_default();
    let files = FILES.map(|(name, text)| (folder.join(name), text));
    // All are looked at first, so that a refusal leaves nothing behind.
    let (present, absent): (Vec<_>, Vec<_>) =
        files.iter().partition(|(path, _)| path.symlink_metadata().is_ok());
    if let Some((path, _)) = present.iter().find(|(path, text)| !holds(path, text)) {
        return Err(Fault::file(
            path,
            "it exists, so nothing was written; name a new folder: temper init DIR",
        ));
    }
    for (path, text) in absent {
        create(path, text).map_err(|cause| Fault::file(path, cause))?;
    }
    files.iter().try_for_each(|(path, _)| writeln!(io::stdout(), "{}", path.display()))?;
    let place = args.folder.as_ref().map_or(String::new(), |folder| format!(", in {}", folder.display()));
    progress.line(&format!("next{place}: temper train temper.toml"));
    Ok(())
}

/// The length comes first: a user's own file of this name may be huge, or a pipe.
fn holds(path: &Path, text: &str) -> bool {
    path.metadata().is_ok_and(|about| about.len() == text.len() as u64)
        && fs::read(path).is_ok_and(|bytes| bytes == text.as_bytes())
}

/// The file appears whole, and only if there is still none.
fn create(path: &Path, text: &str) -> io::Result<()> {
    let folder = Path::new(".").join(path.parent().unwrap_or(path));
    fs::create_dir_all(&folder)?;
    // Unlike a temporary file's, these permissions follow the umask.
    let mut staged = tempfile::Builder::new().make_in(folder, |staged| File::create_new(staged))?;
    staged.write_all(text.as_bytes())?;
    staged.persist_noclobber(path)?;
    Ok(())
}
