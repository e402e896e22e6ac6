//! What the processes of a run must have in common before its first step.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use engine::World;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::output::Settings;
use crate::error::AtPath;
use crate::inputs::ModelSource;
use crate::memory::Fit;
use crate::{Error, Events, Result};

const CHUNK_BYTES: u64 = 64 << 20;

/// Settings that may differ between machines. What the paths hold is compared instead.
const LOCAL: [&str; 13] = [
    "adapter",
    "chat_template",
    "dataset",
    "dataset_cache_dir",
    "device",
    "eval_dataset",
    "local_files_only",
    "logging_dir",
    "memory",
    "model",
    "nproc_per_node",
    "output_dir",
    "python",
];

/// Refuses processes whose base, data or settings differ from the first one's.
pub(super) fn require_same(
    world: &World,
    settings: &Settings,
    source: &ModelSource,
    events: Events<'_>,
) -> Result<()> {
    if world.size() == 1 {
        return Ok(());
    }
    let mut own = settings.fields().clone();
    own.retain(|name, _| !LOCAL.contains(&name.as_str()));
    let Some(Value::Object(found)) = own.remove("resolved") else {
        unreachable!("settings have that object")
    };
    let flags = own.into_iter().map(|(name, value)| (format!("--{}", name.replace('_', "-")), value));
    let facts = found.into_iter().map(|(name, value)| (name.replace('_', " "), value));
    let base = ("the model's weights".into(), json!(source.fingerprint(events)?));
    let all = world.gather(Vec::from_iter(flags.chain(facts).chain([base])))?;
    for (rank, theirs) in all.iter().enumerate() {
        let differing =
            Vec::from_iter(all[0].iter().filter(|it| !theirs.contains(it)).map(|(name, _)| &name[..]));
        if !differing.is_empty() {
            return Err(Error::Setting(format!(
                "process {rank} differs from process 0 in {}; give all the same command, model and data",
                differing.join(", ")
            )));
        }
    }
    Ok(())
}

/// `fit` with passes that every device holds, so that all cut a step alike.
pub(super) fn common_fit(world: &World, fit: Fit) -> Result<Fit> {
    Ok(Fit { pass_tokens: world.gather(fit.pass_tokens)?.into_iter().fold(usize::MAX, usize::min), ..fit })
}

/// Sends the files in the main process's `folder` to the others, which need share no disk with it. Those get a copy.
pub(super) fn copy_to_others(world: &World, folder: Option<&Path>) -> Result<Option<TempDir>> {
    if world.size() == 1 {
        return Ok(None);
    }
    let mut names = Vec::new();
    for entry in
        folder.map(|folder| fs::read_dir(folder).at(folder)).transpose()?.into_iter().flatten().flatten()
    {
        names.extend(entry.file_name().into_string().ok().filter(|_| entry.path().is_file()));
    }
    let copy = folder.is_none().then(tempfile::tempdir).transpose().at(&std::env::temp_dir())?;
    for name in world.broadcast(names)? {
        let name = Path::new(&name).file_name().unwrap_or_default();
        let path = folder.or(copy.as_ref().map(TempDir::path)).expect("there is one or the other").join(name);
        let mut file = if copy.is_some() { File::create(&path) } else { File::open(&path) }.at(&path)?;
        loop {
            let mut chunk = Vec::new();
            if copy.is_none() {
                (&file).take(CHUNK_BYTES).read_to_end(&mut chunk).at(&path)?;
            }
            let chunk = world.broadcast_bytes(&chunk)?;
            if copy.is_some() {
                file.write_all(&chunk).at(&path)?;
            }
            if (chunk.len() as u64) < CHUNK_BYTES {
                break;
            }
        }
    }
    Ok(copy)
}
