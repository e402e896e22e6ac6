//! The `configs:` in the YAML at the top of a dataset's card.

use std::collections::BTreeMap;

use serde::Deserialize;

const MAX_BYTES: usize = 4 << 20;
/// The parser's time grows with the square of the brackets that are open.
const MAX_OPEN_BRACKETS: usize = 32;

#[derive(Debug, Deserialize)]
pub(crate) struct Config {
    pub config_name: String,
    #[serde(default)]
    pub default: bool,
    data_dir: Option<String>,
    data_files: Option<DataFiles>,
}

#[derive(Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "`data_files` must be a path, a list of paths, or a list of `split` and `path`"
)]
enum DataFiles {
    Train(Patterns),
    Listed(Vec<Split>),
    Named(BTreeMap<String, Patterns>),
}

#[derive(Debug, Deserialize)]
struct Split {
    split: String,
    path: Patterns,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
enum Patterns {
    One(String),
    Many(Vec<String>),
}

impl Patterns {
    fn list(&self) -> &[String] {
        match self {
            Self::One(pattern) => std::slice::from_ref(pattern),
            Self::Many(patterns) => patterns,
        }
    }
}

impl Config {
    /// What the paths of its files start with.
    pub fn folder(&self) -> String {
        let folder =
            self.data_dir.as_deref().unwrap_or_default().trim_start_matches("./").trim_end_matches('/');
        if matches!(folder, "" | ".") { String::new() } else { format!("{folder}/") }
    }

    /// Each split's patterns, if the card gives any.
    pub fn splits(&self) -> Vec<(&str, &[String])> {
        match &self.data_files {
            None => Vec::new(),
            Some(DataFiles::Train(patterns)) => vec![("train", patterns.list())],
            Some(DataFiles::Listed(splits)) => {
                splits.iter().map(|split| (&*split.split, split.path.list())).collect()
            }
            Some(DataFiles::Named(splits)) => {
                splits.iter().map(|(name, patterns)| (&**name, patterns.list())).collect()
            }
        }
    }
}

/// Only this one key is parsed, so that a fault elsewhere in the card does no harm.
pub(crate) fn configs(card: &str) -> Result<Vec<Config>, String> {
    #[derive(Deserialize)]
    struct Card {
        configs: Vec<Config>,
    }
    let mut lines = card.trim_start_matches(|c: char| !c.is_ascii_graphic()).lines();
    if lines.next().is_none_or(|first| first.trim() != "---") {
        return Ok(Vec::new());
    }
    let mut lines =
        lines.take_while(|line| line.trim_end() != "---").skip_while(|line| !line.starts_with("configs:"));
    let first = lines.next();
    let rest = lines.take_while(|line| !line.starts_with(char::is_alphanumeric));
    let yaml = first.into_iter().chain(rest).collect::<Vec<_>>().join("\n");
    // Older cards list bare names, which say nothing of files.
    if !yaml.contains("config_name") {
        return Ok(Vec::new());
    }
    let mut open = 0_usize;
    let too_deep = yaml.bytes().any(|byte| {
        open = (open + usize::from(b"[{".contains(&byte))).saturating_sub(usize::from(b"]}".contains(&byte)));
        open > MAX_OPEN_BRACKETS
    });
    if too_deep || yaml.len() > MAX_BYTES {
        return Err(format!("they may have {} MiB, nested {MAX_OPEN_BRACKETS} levels deep", MAX_BYTES >> 20));
    }
    serde_norway::from_str(&yaml).map(|card: Card| card.configs).map_err(|error| error.to_string())
}
