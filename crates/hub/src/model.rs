use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{At, HubError, Result};
use crate::listing::MAX_JSON_BYTES;
use crate::options::HubOptions;
use crate::progress::{OnProgress, Progress};
use crate::repo::{Kind, Repo, is_repo_name};
use crate::snapshot::{self, Snapshot};

const REQUIRED: [&str; 2] = ["config.json", "tokenizer.json"];
const OPTIONAL: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// The folder of named templates, such as the one for chats with tools.
const MORE_TEMPLATES: &str = "additional_chat_templates/";
/// Of no use to training, but a merged model is not whole without them. `export` copies the same names.
const BESIDE_WEIGHTS: [&str; 7] = [
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
    "LICENSE.txt",
    "NOTICE",
    "USE_POLICY.md",
];
/// Each format's single file and its index, in the order that transformers prefers them.
const FORMATS: [[&str; 2]; 2] = [
    ["model.safetensors", "model.safetensors.index.json"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json"],
];

/// Which of a model's files to fetch. Other formats, such as ONNX and GGUF, never are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Needs {
    /// The configuration, the tokenizer and the chat template: a few megabytes.
    Tokenizer,
    /// Those, the licence, any processor's settings, and the weights: safetensors, or else PyTorch's files.
    Weights,
}

/// The folder that holds a model's files.
///
/// If `name` is a local folder it is returned as it is. Otherwise it is a name on the Hub, and the result
/// is a snapshot in the cache, to which whatever it lacks has been downloaded.
pub fn model(
    name: impl AsRef<Path>,
    needs: Needs,
    options: &HubOptions,
    mut on_progress: impl FnMut(Progress<'_>),
) -> Result<PathBuf> {
    let path = name.as_ref().to_owned();
    if path.is_dir() {
        return match options.revision.clone() {
            Some(revision) => Err(HubError::RevisionOfFolder { path, revision }),
            None => Ok(path),
        };
    }
    if path.exists() {
        return Err(HubError::NotAFolder { path });
    }
    let Some(name) = path.to_str().filter(|name| is_repo_name(name)) else {
        return Err(HubError::NoSuchFolder { path });
    };
    let repo = Repo::new(Kind::Model, name, options.revision.as_deref())?;
    snapshot::open(&repo, options, &mut on_progress, |snapshot, on_progress| {
        fetch(snapshot, needs, on_progress)
    })
}

fn fetch(snapshot: &Snapshot, needs: Needs, on_progress: OnProgress) -> Result<PathBuf> {
    let files = snapshot.files();
    for file in REQUIRED.into_iter().chain(OPTIONAL.into_iter().filter(|&file| files.contains(file))) {
        snapshot.fetch(file, on_progress)?;
    }
    let is_template = |file: &&String| {
        file.strip_prefix(MORE_TEMPLATES).is_some_and(|name| name.ends_with(".jinja") && !name.contains('/'))
    };
    for file in files.iter().filter(is_template) {
        snapshot.fetch(file, on_progress)?;
    }
    if needs == Needs::Weights {
        for file in BESIDE_WEIGHTS.into_iter().filter(|&file| files.contains(file)) {
            match snapshot.fetch(file, on_progress) {
                // Other programs fill a cache without them.
                Ok(_) | Err(HubError::NotCached { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        let [single, index] = FORMATS
            .into_iter()
            .find(|names| names.iter().any(|name| files.contains(*name)))
            .unwrap_or(FORMATS[0]);
        // Where there are both, transformers too takes the single file.
        if files.contains(single) || !files.contains(index) {
            snapshot.fetch(single, on_progress)?;
        } else {
            for shard in shards(snapshot.repo, &snapshot.fetch(index, on_progress)?)? {
                snapshot.fetch(&shard, on_progress)?;
            }
        }
    }
    Ok(snapshot.folder())
}

fn shards(repo: &Repo, index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let reader = BufReader::new(File::open(index).at(index)?.take(MAX_JSON_BYTES));
    let index: Index = serde_json::from_reader(reader).map_err(|error| {
        repo.bad_reply(format!(
            "the index of its weights is malformed or exceeds {} MiB ({error})",
            MAX_JSON_BYTES >> 20
        ))
    })?;
    Ok(index.weight_map.into_values().collect())
}
