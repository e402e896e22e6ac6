//! One commit: ask how each file must travel, send the large ones, then name them all.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::Deserialize;
use serde_json::{Value, json};

use super::contents::{Contents, UploadFile, require_name, unfit};
use super::lfs;
use super::requests::{JSON, as_upload_error, retry};
use crate::client::Client;
use crate::error::Result;
use crate::listing::git_hash;
use crate::progress::OnProgress;

const MAX_CHANGES: usize = 1_000;
/// Small files travel inside the commit's request, which is held in memory.
const MAX_INLINE_BYTES: u64 = 256 << 20;
const FILES_A_QUESTION: usize = 256;
/// The Hub tells text from binary by this much of a file.
const SAMPLE_BYTES: u64 = 512;

/// Up to 1,000 files to add, replace or delete at once. Other files of the repository stay.
#[derive(Debug, Clone)]
pub struct Commit {
    message: String,
    files: BTreeMap<String, Contents>,
    deletions: BTreeSet<String>,
}

/// What the Hub says of a file that it is offered.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Preupload {
    path: String,
    upload_mode: Mode,
    #[serde(default)]
    should_ignore: bool,
    /// The hash of the file that has this name now.
    oid: Option<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Regular,
    Lfs,
}

impl Commit {
    /// A commit of nothing yet.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), files: BTreeMap::new(), deletions: BTreeSet::new() }
    }

    /// Adds the file at `path` as `name`, in which `/` separates folders.
    #[must_use]
    pub fn with_file(mut self, name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.files.insert(name.into(), Contents::File(path.into()));
        self
    }

    /// Adds `bytes` as `name`.
    #[must_use]
    pub fn with_bytes(mut self, name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), Contents::Bytes(bytes.into()));
        self
    }

    /// Deletes `name`, if the repository has it and this commit does not add it.
    #[must_use]
    pub fn with_deletion(mut self, name: impl Into<String>) -> Self {
        self.deletions.insert(name.into());
        self
    }

    pub(super) fn send(&self, client: &Client, on_progress: OnProgress) -> Result<Option<String>> {
        let changes = self.files.len() + self.deletions.len();
        if changes > MAX_CHANGES {
            let remedy = format!("a commit takes {MAX_CHANGES}; split it");
            return Err(unfit(&format!("{changes} files"), remedy));
        }
        self.deletions.iter().try_for_each(|name| require_name(name))?;
        let files = self.files.iter().map(|(name, contents)| UploadFile::new(name, contents));
        let mut files = files.collect::<Result<Vec<_>>>()?;

        let (mut retries, mut was_tried) = (client.retries(), false);
        // A commit whose reply was lost may have been made, so each attempt asks anew what is lacking.
        loop {
            let mut lines = additions(client, &mut files, on_progress)?;
            lines.extend(retry(client.retries(), on_progress, || self.deletions(client))?);
            if lines.is_empty() {
                return was_tried
                    .then(|| retry(client.retries(), on_progress, || client.commit()))
                    .transpose();
            }
            files.iter().try_for_each(UploadFile::require_unchanged)?;
            match self.post_commit(client, &lines) {
                Ok(id) => return Ok(Some(id)),
                Err(error) => retries.wait(as_upload_error(error), on_progress)?,
            }
            was_tried = true;
        }
    }

    /// The Hub refuses a commit that deletes what is not there.
    fn deletions(&self, client: &Client) -> Result<Vec<Value>> {
        let mut names: Vec<_> =
            self.deletions.iter().filter(|name| !self.files.contains_key(*name)).collect();
        if !names.is_empty() {
            let listing = client.listing(&client.commit()?)?;
            names.retain(|name| listing.files.contains_key(*name));
        }
        Ok(names.into_iter().map(|name| line("deletedFile", json!({ "path": name }))).collect())
    }

    fn post_commit(&self, client: &Client, lines: &[Value]) -> Result<String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct CommitInfo {
            commit_oid: String,
        }
        let header = line("header", json!({ "summary": self.message, "description": "" }));
        let body: String = [&header].into_iter().chain(lines).map(|line| format!("{line}\n")).collect();
        let response = client.post(&client.api("commit/main"), "application/x-ndjson", &body)?;
        client.json(client.error_for_status(response)?).map(|made: CommitInfo| made.commit_oid)
    }
}

fn line(key: &str, value: Value) -> Value {
    json!({ "key": key, "value": value })
}

/// The commit's lines for the files that differ from the Hub's. Large ones are sent on the way.
fn additions(client: &Client, files: &mut [UploadFile], on_progress: OnProgress) -> Result<Vec<Value>> {
    let mut preuploads = Vec::new();
    for some in files.chunks(FILES_A_QUESTION) {
        preuploads.extend(retry(client.retries(), on_progress, || preupload(client, some))?);
    }
    let (mut lines, mut inline_bytes) = (Vec::new(), 0);
    for (file, preupload) in files.iter_mut().zip(preuploads) {
        // Storage takes no empty file.
        if preupload.upload_mode == Mode::Lfs && file.size > 0 {
            let oid = file.sha256(on_progress)?;
            if preupload.oid.as_ref() != Some(&oid) {
                lfs::send(client, file, &oid, on_progress)?;
                let pointer = json!({ "path": file.name, "algo": "sha256", "oid": oid, "size": file.size });
                lines.push(line("lfsFile", pointer));
            }
            continue;
        }
        inline_bytes += file.size;
        if inline_bytes > MAX_INLINE_BYTES {
            let limit = MAX_INLINE_BYTES >> 20;
            let reason = format!("files outside LFS may take {limit} MiB in all; name it in .gitattributes");
            return Err(unfit(file.name, reason));
        }
        let bytes = file.start(file.size)?;
        if preupload.oid != Some(git_hash(file.size, &bytes[..]).map_err(|cause| unfit(file.name, cause))?) {
            let inline = json!({ "path": file.name, "encoding": "base64", "content": BASE64.encode(bytes) });
            lines.push(line("file", inline));
        }
    }
    Ok(lines)
}

/// How the Hub wants each of `files` sent, in their order.
fn preupload(client: &Client, files: &[UploadFile]) -> Result<Vec<Preupload>> {
    #[derive(Deserialize)]
    struct Reply {
        files: Vec<Preupload>,
    }
    let offer = |file: &UploadFile| {
        Ok(
            json!({ "path": file.name, "size": file.size, "sample": BASE64.encode(file.start(SAMPLE_BYTES)?) }),
        )
    };
    let body = json!({ "files": files.iter().map(offer).collect::<Result<Vec<_>>>()? }).to_string();
    let reply: Reply = client.json(client.error_for_status(client.post(
        &client.api("preupload/main"),
        JSON,
        &body,
    )?)?)?;
    let mut by_name: BTreeMap<_, _> =
        reply.files.into_iter().map(|preupload| (preupload.path.clone(), preupload)).collect();
    let find = |file: &UploadFile| match by_name.remove(file.name) {
        Some(preupload) if preupload.should_ignore => {
            Err(unfit(file.name, "the repository's .gitignore excludes it; remove that rule"))
        }
        Some(preupload) => Ok(preupload),
        None => Err(client.repo.bad_reply(format!("it does not say how to send {}", file.name))),
    };
    files.iter().map(find).collect()
}
