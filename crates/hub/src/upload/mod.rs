//! Uploads, by the requests that `huggingface_hub` makes when it has no Xet.

mod commit;
mod contents;
mod lfs;
mod requests;

use std::io::Read;

use serde::Deserialize;
use serde_json::{Value, json};

pub use commit::Commit;

use crate::client::{Client, header};
use crate::error::{HubError, Result};
use crate::options::HubOptions;
use crate::progress::Progress;
use crate::repo::{Kind, Repo, is_repo_name};
use crate::retry::Retries;
use requests::{JSON, retry};

/// The most that [`Repository::read`] takes.
const MAX_READ_BYTES: u64 = 16 << 20;

/// Who can see a repository.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Visibility {
    /// Its owner, or the members of its organisation.
    Private,
    /// Everyone.
    Public,
}

/// The main branch of a model's repository, to write to.
///
/// ```no_run
/// use hub::{Commit, HubOptions, Repository, Visibility};
///
/// let mut repository = Repository::check("my-model", &HubOptions::from_env_for_upload()?, |_| {})?;
/// repository.create(Visibility::Private, |_| {})?;
/// let commit = Commit::new("Add the weights")
///     .with_file("model.safetensors", "out/model.safetensors")
///     .with_bytes("README.md", "# My model");
/// repository.upload(&commit, |progress| eprintln!("{progress}"))?;
/// # Ok::<(), hub::HubError>(())
/// ```
#[derive(Debug)]
pub struct Repository {
    name: String,
    options: HubOptions,
    visibility: Option<Visibility>,
}

impl Repository {
    /// Checks the name and the token, and changes nothing on the Hub. A name with no owner is the
    /// token's user's. Whether a new repository is allowed, only [`create`](Self::create) can tell.
    pub fn check(
        name: &str,
        options: &HubOptions,
        mut on_progress: impl FnMut(Progress<'_>),
    ) -> Result<Self> {
        let options = HubOptions { revision: None, ..options.clone() };
        let mut repository = Self { name: name.to_owned(), options, visibility: None };
        let account: Value = repository.ask(&mut on_progress, |client| {
            if client.options.local_files_only {
                return Err(HubError::Offline);
            }
            client.options.token.as_ref().ok_or(HubError::NoToken)?;
            client.json(
                client
                    .error_for_status(client.get_metadata(&format!("{}/api/whoami-v2", client.endpoint))?)?,
            )
        })?;
        if !name.contains('/') {
            let user = account["name"].as_str().filter(|user| is_repo_name(&format!("{user}/{name}")));
            let user = user.ok_or_else(|| HubError::InvalidName { name: name.to_owned() })?;
            repository.name = format!("{user}/{name}");
        }
        if account["auth"]["accessToken"]["role"] == "read" {
            return Err(HubError::NotWritable { repo: repository.name, reason: "it may only read".into() });
        }
        repository.look_up(&mut on_progress)?;
        if repository.visibility.is_some() {
            repository.ask(&mut on_progress, require_write_access)?;
        }
        Ok(repository)
    }

    /// `owner/name`, as the Hub spells it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The address of its page.
    pub fn url(&self) -> String {
        format!("{}/{}", self.options.endpoint.trim_end_matches('/'), self.name)
    }

    /// None until it exists.
    pub fn visibility(&self) -> Option<Visibility> {
        self.visibility
    }

    /// Creates it, unless it exists; then it keeps its own [`visibility`](Self::visibility).
    pub fn create(
        &mut self,
        visibility: Visibility,
        mut on_progress: impl FnMut(Progress<'_>),
    ) -> Result<()> {
        if self.visibility.is_some() {
            return Ok(());
        }
        let (owner, name) = self.name.split_once('/').expect("`check` adds the owner");
        let word = if visibility == Visibility::Private { "private" } else { "public" };
        let body = json!({ "name": name, "organization": owner, "visibility": word }).to_string();
        self.ask(&mut on_progress, |client| {
            let response = client.post(&format!("{}/api/repos/create", client.endpoint), JSON, &body)?;
            // It has appeared since `check`, perhaps by an attempt whose reply was lost.
            if response.status() == 409 {
                return match client.error_message(response) {
                    reason if reason.contains("in progress") => Err(client.interruption(reason, None)),
                    _ => require_write_access(client),
                };
            }
            client.error_for_status(response).map(drop)
        })?;
        // The Hub's word counts over ours, lest a misread request make weights public unseen.
        self.visibility = Some(visibility);
        self.look_up(&mut on_progress)
    }

    /// The names of its files; none before its first commit.
    pub fn files(&self, mut on_progress: impl FnMut(Progress<'_>)) -> Result<Vec<String>> {
        self.ask(&mut on_progress, |client| match client.commit() {
            Ok(commit) => Ok(client.listing(&commit)?.files.into_keys().collect()),
            Err(HubError::NotFound { .. } | HubError::RevisionNotFound { .. }) => Ok(Vec::new()),
            Err(error) => Err(error),
        })
    }

    /// One of its files, of up to 16 MiB. The cache is not used.
    pub fn read(&self, file: &str, mut on_progress: impl FnMut(Progress<'_>)) -> Result<Vec<u8>> {
        self.ask(&mut on_progress, |client| {
            let (mut bytes, (_, body)) = (Vec::new(), client.open(&client.commit()?, file, 0)?);
            body.take(MAX_READ_BYTES + 1)
                .read_to_end(&mut bytes)
                .map_err(|cause| client.repo.unreachable(cause))?;
            if bytes.len() as u64 > MAX_READ_BYTES {
                return Err(client.repo.bad_reply(format!("{file} exceeds {} MiB", MAX_READ_BYTES >> 20)));
            }
            Ok(bytes)
        })
    }

    /// Sends what the Hub lacks, and commits. Returns the commit's id, or none if there was nothing to
    /// change. After a failure, the large files that did arrive are not sent again.
    pub fn upload(
        &self,
        commit: &Commit,
        mut on_progress: impl FnMut(Progress<'_>),
    ) -> Result<Option<String>> {
        let repo = Repo::new(Kind::Model, &self.name, None)?;
        commit.send(&Client::new(&repo, &self.options)?, &mut on_progress)
    }

    /// Learns whether it exists, and under what name: the Hub redirects from an earlier one.
    fn look_up(&mut self, on_progress: impl FnMut(Progress<'_>)) -> Result<()> {
        #[derive(Deserialize)]
        struct Info {
            id: String,
            private: bool,
        }
        let info: Option<Info> = self.ask(on_progress, |client| {
            let response = client.get_metadata(client.api("").trim_end_matches('/'))?;
            match response.status().as_u16() {
                401 | 404 => Ok(None),
                _ => client.json(client.error_for_status(response)?).map(Some),
            }
        })?;
        if let Some(Info { id, private }) = info {
            self.visibility = Some(if private { Visibility::Private } else { Visibility::Public });
            if id.contains('/') && is_repo_name(&id) {
                self.name = id;
            }
        }
        Ok(())
    }

    fn ask<T>(
        &self,
        mut on_progress: impl FnMut(Progress<'_>),
        ask: impl Fn(&Client) -> Result<T>,
    ) -> Result<T> {
        let repo = Repo::new(Kind::Model, &self.name, None)?;
        let client = Client::new(&repo, &self.options)?;
        retry(Retries::new(self.options.retries), &mut on_progress, || ask(&client))
    }
}

fn require_write_access(client: &Client) -> Result<()> {
    let response = client.get_metadata(&client.api("auth-check/write"))?;
    // A mirror that lacks this route gives no code. The upload itself will tell.
    if response.status() == 404 && header(&response, "x-error-code").is_none() {
        return Ok(());
    }
    client.error_for_status(response).map(drop)
}
