//! The files behind a run's rewards and tools.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::stored::checksum;
use crate::{GrpoOptions, Result};

const SCRIPT_ENDINGS: [&str; 12] =
    ["py", "sh", "bash", "js", "mjs", "cjs", "ts", "rb", "pl", "r", "jl", "lua"];

/// The scripts that `command` gives to an interpreter, or else its program. Other files may be its output.
fn scripts(command: &str) -> Vec<PathBuf> {
    let words = shlex::split(command).unwrap_or_default();
    let mut scripts = Vec::new();
    for (before, word) in words.iter().zip(words.iter().skip(1)) {
        if before == "-m" {
            scripts.extend([".py", "/__main__.py"].map(|file| PathBuf::from(word.replace('.', "/") + file)));
        } else if Path::new(word).is_file() && is_script(Path::new(word)) {
            scripts.push(word.into());
        }
    }
    scripts.retain(|path| path.is_file());
    if scripts.is_empty() {
        scripts.extend(words.first().map(PathBuf::from).filter(|program| program.is_file()));
    }
    scripts
}

/// Whether the file at `path` is meant for an interpreter.
fn is_script(path: &Path) -> bool {
    let (ending, mut start) = (path.extension().unwrap_or_default(), [0; 2]);
    SCRIPT_ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known))
        || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *b"#!"
}

/// The file of `FILE.py[:NAME]`, or of `module.NAME` if that lies under the working folder.
fn python_file(source: &str) -> Option<PathBuf> {
    let candidates = match source.split_once(".py:") {
        Some((stem, _)) => vec![format!("{stem}.py")],
        None if source.ends_with(".py") => vec![source.into()],
        None => {
            let module = source.split('(').next()?.rsplit_once('.')?.0.replace('.', "/");
            vec![format!("{module}/__init__.py"), format!("{module}.py")]
        }
    };
    candidates.into_iter().map(PathBuf::from).find(|path| path.is_file())
}

/// The checksums of all the scripts that `options` name.
pub(crate) fn script_checksums(options: &GrpoOptions) -> Result<Vec<String>> {
    let sources = options.reward_funcs.iter().chain(&options.tools).chain(&options.environment);
    let commands = options.reward_command.iter().flat_map(|command| scripts(command));
    commands.chain(sources.filter_map(|source| python_file(source))).map(|script| checksum(&script)).collect()
}
