//! The files of a folder that make up its model. Only these, and those asked for by name, are uploaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use hub::Commit;
use serde_json::Value;

use super::base_name::BaseName;
use super::file_name;
use crate::error::AtPath;
use crate::event::Events;
use crate::stored::read_json;
use crate::{Error, Event, Result};

pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(super) const CONFIG: &str = "config.json";
/// The one folder inside a model's own.
const TEMPLATES: &str = "additional_chat_templates";
const COMPANIONS: [&str; 18] = [
    ADAPTER_CONFIG,
    CONFIG,
    export::HOW_TO_LOAD_FILE,
    "Modelfile",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "temper.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
];
/// Where temper and the Python stack record the path that a model was loaded from.
const FILES_WITH_PATHS: [&str; 3] = [ADAPTER_CONFIG, CONFIG, "tokenizer_config.json"];
const KEYS_WITH_PATHS: [&str; 5] =
    ["base_model_name_or_path", "_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file"];
/// How many of the files that stay behind a notice names.
const NAMES_SHOWN: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Adapter,
    Model,
    Gguf,
}

/// What `name` holds the weights of, or the index to.
fn weights_of(name: &str) -> Option<Kind> {
    let file = name.strip_suffix(".index.json").unwrap_or(name);
    let is = |stem: &str, ending: &str| {
        let shard = file.strip_prefix(stem).and_then(|rest| rest.strip_suffix(ending));
        let shard = shard.map(|shard| shard.strip_prefix(ending).unwrap_or(shard));
        let is_numbered =
            |shard: &str| shard.replace("-of-", "").chars().all(|c| c == '-' || c.is_ascii_digit());
        shard.is_some_and(|shard| shard.is_empty() || shard.contains("-of-") && is_numbered(shard))
    };
    if is("adapter_model", ".safetensors") || is("adapter_model", ".bin") {
        Some(Kind::Adapter)
    } else if is("model", ".safetensors") || is("pytorch_model", ".bin") {
        Some(Kind::Model)
    } else {
        (name.ends_with(".gguf") && !name.starts_with('.')).then_some(Kind::Gguf)
    }
}

/// Whether `name` is a card or a licence.
fn is_paper(name: &str) -> bool {
    let stem = name.strip_suffix(".md").or(name.strip_suffix(".txt")).unwrap_or(name);
    [super::README, "USE_POLICY.md"].contains(&name) || ["LICENSE", "NOTICE"].contains(&stem)
}

fn is_part_of_model(name: &str) -> bool {
    let template = name.strip_prefix(TEMPLATES).and_then(|rest| rest.strip_prefix('/'));
    COMPANIONS.contains(&name)
        || is_paper(name)
        || name.starts_with("Modelfile-")
        || template
            .map_or(weights_of(name).is_some(), |file| file.ends_with(".jinja") && !file.starts_with('.'))
}

pub(super) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).at(folder)?;
    entries.map(|entry| Ok(entry.at(folder)?.file_name().to_string_lossy().into_owned())).collect()
}

pub(super) fn holds_weights(folder: &Path) -> bool {
    names_in(folder).is_ok_and(|names| names.iter().any(|name| weights_of(name).is_some()))
}

pub(super) struct Bundle {
    pub kind: Kind,
    /// Each file's real path, by its name in the repository.
    files: BTreeMap<String, PathBuf>,
    left_out: Vec<String>,
}

impl Bundle {
    pub fn read(folder: &Path, included: &[String]) -> Result<Self> {
        let mut names = names_in(folder)?;
        if folder.join(TEMPLATES).is_dir() {
            names.retain(|name| name != TEMPLATES);
            names.extend(names_in(&folder.join(TEMPLATES))?.iter().map(|file| format!("{TEMPLATES}/{file}")));
        }
        names.sort();
        if let Some(name) =
            included.iter().find(|name| name.split('/').any(|part| ["", ".", ".."].contains(&part)))
        {
            return Err(Error::option(
                "include",
                format!("{name:?} is no name inside the folder, such as plots/loss.png"),
            ));
        }
        let (names, mut left_out): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| is_part_of_model(name));
        left_out.retain(|name| !name.starts_with('.') && !included.contains(name));

        let kinds: Vec<_> = names.iter().filter_map(|name| weights_of(name)).collect();
        let kind = [Kind::Model, Kind::Adapter, Kind::Gguf].into_iter().find(|kind| kinds.contains(kind));
        let kind = kind.ok_or_else(|| {
            Error::file(folder, "it holds no weights; name a run's folder, an adapter, or an exported model")
        })?;
        let root = folder.canonicalize().at(folder)?;
        let locate = |name: &String| Ok((name.clone(), real_path(&root, name, included)?));
        let files = names.iter().chain(included).map(locate).collect::<Result<_>>()?;
        let bundle = Self { kind, files, left_out };
        bundle.require_whole(folder)?;
        Ok(bundle)
    }

    /// Takes the card and the licence that the user keeps in `run`'s own folder.
    pub fn with_papers_of(mut self, run: &Path) -> Result<Self> {
        let root = run.canonicalize().at(run)?;
        for name in names_in(run)?.into_iter().filter(|name| is_paper(name)) {
            let path = real_path(&root, &name, &[])?;
            self.files.insert(name, path);
        }
        Ok(self)
    }

    /// A model that lacks a part would fail only for those who download it.
    fn require_whole(&self, folder: &Path) -> Result<()> {
        let mut needed = match self.kind {
            Kind::Adapter => vec![ADAPTER_CONFIG.to_owned()],
            Kind::Model => vec![CONFIG.to_owned()],
            Kind::Gguf => Vec::new(),
        };
        for index in
            self.files.keys().filter(|name| name.ends_with(".index.json") && weights_of(name).is_some())
        {
            let index = self.json(index)?;
            let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
            needed.extend(shards.filter_map(Value::as_str).map(String::from));
        }
        FILES_WITH_PATHS.iter().try_for_each(|name| self.json(name).map(drop))?;
        match needed.iter().find(|name| !self.has(name)) {
            Some(name) => {
                Err(Error::file(folder, format!("the model lacks {name}; restore it, or --include it")))
            }
            None => Ok(()),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Whether this is a GGUF LoRA with no model beside it. It is known by the name that `export` gives.
    pub fn is_gguf_adapter(&self) -> bool {
        let mut weights = self.files.keys().filter(|name| weights_of(name).is_some());
        self.kind == Kind::Gguf && weights.all(|name| name.starts_with("adapter"))
    }

    /// Null if there is no such file.
    pub fn json(&self, name: &str) -> Result<Value> {
        self.files.get(name).map_or(Ok(Value::Null), |path| read_json(path))
    }

    /// Adds the files. The uploaded copies of configs lose their local paths; those on disk keep them.
    pub fn add_to(&self, mut commit: Commit, events: Events<'_>) -> Result<Commit> {
        if !self.left_out.is_empty() {
            let mut names = self.left_out[..self.left_out.len().min(NAMES_SHOWN)].join(", ");
            names.extend(
                (self.left_out.len() > NAMES_SHOWN)
                    .then(|| format!(" and {} more", self.left_out.len() - NAMES_SHOWN)),
            );
            events(Event::Notice(format!(
                "left out, as no part of the model (--include adds a file): {names}"
            )));
        }
        for (name, path) in &self.files {
            let original =
                if FILES_WITH_PATHS.contains(&name.as_str()) { self.json(name)? } else { Value::Null };
            let mut public = original.clone();
            for key in KEYS_WITH_PATHS {
                let Some(Value::String(text)) = public.get_mut(key) else { continue };
                let base = BaseName::of(text);
                if name == ADAPTER_CONFIG && matches!(base, BaseName::Local(_)) && base.as_str() != text {
                    events(Event::Warning(format!(
                        "the adapter's base model is a local folder, so the upload calls it only {:?}, and its \
                         users must supply that model",
                        base.as_str()
                    )));
                }
                *text = base.as_str().into();
            }
            commit = match public == original {
                true => commit.with_file(name, path),
                false => commit.with_bytes(name, format!("{public:#}\n")),
            };
        }
        Ok(commit)
    }

    /// Those of a repository's files that a loader could take in place of these weights. GGUF files are
    /// chosen by name, so several can stand side by side.
    pub fn supersedes<'a>(&self, theirs: &'a [String]) -> Vec<&'a String> {
        let is_stale = |name: &&String| weights_of(name) == Some(self.kind) && !self.has(name);
        theirs.iter().filter(is_stale).filter(|_| self.kind != Kind::Gguf).collect()
    }
}

/// Where `name` really is. A link may lead only to a file of the folder that is itself fit to upload.
fn real_path(root: &Path, name: &str, included: &[String]) -> Result<PathBuf> {
    let path = root.join(name);
    let real = path.canonicalize().at(&path)?;
    let Ok(inside) = real.strip_prefix(root) else {
        return Err(Error::file(&path, "it is a link that leads out of the folder; put a copy in its place"));
    };
    let is_hidden = inside.iter().any(|part| part.as_encoded_bytes().starts_with(b"."));
    let is_asked_for = included.iter().any(|name| Path::new(name) == inside);
    if real != path && !is_asked_for && (is_hidden || !is_part_of_model(file_name(&real))) {
        let cause = format!(
            "it is a link to {}, which is no part of a model; put a copy in its place",
            inside.display()
        );
        return Err(Error::file(&path, cause));
    }
    if real.is_file() {
        Ok(real)
    } else {
        Err(Error::file(&path, "it is not a file; only files can be uploaded"))
    }
}

impl fmt::Display for Bundle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            Kind::Adapter => "the adapter",
            Kind::Model => "the model",
            Kind::Gguf => "the GGUF model",
        };
        let bytes = self.files.values().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
        write!(formatter, "{what} ({} files, {})", self.files.len(), crate::text::size(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_models_own_files_are_taken() {
        let own = "model.safetensors model-00001-of-00002.safetensors model.safetensors-00001-of-00002.safetensors \
                   model.safetensors.index.json pytorch_model.bin adapter_model.safetensors tiny-q8_0.gguf \
                   Modelfile-q8_0 LICENSE.txt additional_chat_templates/tool_use.jinja";
        for name in own.split_whitespace() {
            assert!(is_part_of_model(name), "{name}");
        }
        let others = "optimizer.safetensors optimizer.pt training_args.bin model_optimizer.safetensors .env \
                      model-old.safetensors .partial.gguf train.jsonl training_config.json progress.json \
                      additional_chat_templates/.env additional_chat_templates/a.gguf";
        for name in others.split_whitespace() {
            assert!(!is_part_of_model(name), "{name}");
        }
    }
}
