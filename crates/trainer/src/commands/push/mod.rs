//! Uploading to the Hub.

mod base_name;
mod bundle;
mod card;
mod merged;
mod origin;

use std::fmt;
use std::path::{Path, PathBuf};

use hub::{Commit, HubOptions, Repository, Visibility};
use serde::Serialize;

use crate::config::changed_options;
use crate::event::Events;
use crate::inputs::hub_event;
use crate::inputs::run_files::ADAPTER;
use crate::text::quoted;
use crate::{Error, Event, PushConfig, PushOptions, RepositoryOptions, Result, TrainConfig};
use bundle::{Bundle, Kind};
use card::Card;
use merged::Merged;
use origin::{RunFiles, is_run};

const README: &str = "README.md";

/// What an upload did. Its `Display` is the repository's address.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Pushed {
    /// The repository's `owner/name`.
    pub hub_id: String,
    /// The address of its page.
    pub url: String,
    /// Whether it is private.
    pub private: bool,
    /// The new commit, or none if the repository already had these files.
    pub commit: Option<String>,
}

impl fmt::Display for Pushed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.url)
    }
}

/// Uploads a folder's model, with a model card, as one commit. The repository is created if need be.
/// The token and the Hub's address come from the environment, as in [`HubOptions::from_env`].
pub fn push(config: &PushConfig, mut on_event: impl FnMut(Event)) -> Result<Pushed> {
    let name = config.repository.name()?;
    if config.commit_message.as_ref().is_some_and(|message| message.trim().is_empty()) {
        return Err(Error::option("commit-message", "it is empty; write one, or leave the option out"));
    }
    // The folder's faults show before anything is made on the Hub.
    let subject = Subject::find(config)?;
    let mut destination = Destination::open(name, &config.repository, &mut on_event)?;
    destination.create(&config.repository, &mut on_event)?;
    destination.upload(subject, config, &mut on_event).map_err(|fault| not_uploaded(config, &fault))
}

/// What is to be uploaded, and the run that made it.
struct Subject {
    /// None if the run's merged model is yet to be made.
    bundle: Option<Bundle>,
    run: Option<RunFiles>,
}

impl Subject {
    fn find(config: &PushConfig) -> Result<Self> {
        let PushConfig { folder, include, repository, .. } = config;
        if is_run(folder) && config.run.is_some() {
            return Err(Error::option("run", "the folder is itself a run; leave the option out"));
        }
        let run = match &config.run {
            Some(run) => Some(RunFiles::finished(run)?),
            None => RunFiles::around(folder)?,
        };
        let bundle = match (is_run(folder), repository.push_adapter) {
            (true, false) => Merged::check_place(folder).map(|()| None)?,
            (true, true) => Some(Bundle::read(&folder.join(ADAPTER), include)?),
            (false, _) => Some(Bundle::read(folder, include)?),
        };
        if repository.push_adapter && bundle.as_ref().is_some_and(|bundle| bundle.kind != Kind::Adapter) {
            return Err(Error::option("push-adapter", format!("{} holds no adapter", folder.display())));
        }
        if bundle.is_none() && !include.is_empty() {
            return Err(Error::option("include", "a run's merged model has no other files; export it first"));
        }
        Ok(Self { bundle, run })
    }
}

/// Where a run's result will go, checked before the run starts.
pub(crate) struct Destination {
    repository: Repository,
    /// The Hugging Face cache, which tells datasets of the Hub from local ones.
    cache: PathBuf,
}

impl Destination {
    /// Creates the repository now, as transformers does: nothing less proves that the token may.
    pub fn check(config: &TrainConfig, events: Events<'_>) -> Result<Option<Self>> {
        let PushOptions { push, repository: options } = &config.publishing;
        if !push {
            for option in changed_options(options) {
                events(Event::Warning(format!("--{option} has no effect without --push")));
            }
            return Ok(None);
        }
        if !options.push_adapter {
            Merged::check_place(&config.output_dir)?;
        }
        let mut destination = Self::open(options.name()?, options, events)?;
        if config.smoke {
            let name = destination.repository.name();
            events(Event::Notice(format!(
                "the Hub accepts the token; a smoke run uploads nothing to {name}"
            )));
            return Ok(None);
        }
        destination.create(options, events)?;
        Ok(Some(destination))
    }

    pub fn publish(&self, config: &TrainConfig, events: Events<'_>) -> Result<()> {
        let mut push = PushConfig::new(&config.output_dir, self.repository.name());
        push.repository =
            RepositoryOptions { hub_id: push.repository.hub_id, ..config.publishing.repository.clone() };
        let pushed = Subject::find(&push).and_then(|subject| self.upload(subject, &push, events));
        pushed.map(drop).map_err(|fault| not_uploaded(&push, &fault))
    }

    fn open(name: &str, options: &RepositoryOptions, events: Events<'_>) -> Result<Self> {
        let hub = HubOptions::from_env_for_upload()?;
        let repository = Repository::check(name, &hub, |progress| events(hub_event(progress)))?;
        let (name, visibility) = (repository.name(), repository.visibility());
        match (visibility, options.private) {
            (Some(Visibility::Public), Some(true) | None) => return Err(is_public(name)),
            (Some(Visibility::Private), Some(false)) => events(Event::Warning(format!(
                "{name} exists and stays private; its settings on the Hub can make it public"
            ))),
            _ => {}
        }
        Ok(Self { repository, cache: hub.cache_dir })
    }

    fn create(&mut self, options: &RepositoryOptions, events: Events<'_>) -> Result<()> {
        if self.repository.visibility().is_some() {
            return Ok(());
        }
        let asked = if options.private == Some(false) { Visibility::Public } else { Visibility::Private };
        self.repository.create(asked, |progress| events(hub_event(progress)))?;
        if asked == Visibility::Private && !self.is_private() {
            return Err(is_public(self.repository.name()));
        }
        let access = if self.is_private() { "private" } else { "public" };
        events(Event::Notice(format!("created the {access} repository {}", self.repository.name())));
        Ok(())
    }

    fn is_private(&self) -> bool {
        self.repository.visibility() == Some(Visibility::Private)
    }

    fn upload(
        &self,
        Subject { bundle, run }: Subject,
        config: &PushConfig,
        events: Events<'_>,
    ) -> Result<Pushed> {
        let merged;
        let bundle = match bundle {
            Some(bundle) => bundle,
            None => {
                merged = Merged::of(&config.folder, events)?;
                Bundle::read(&merged.folder, &[])?
            }
        };
        let bundle = if is_run(&config.folder) { bundle.with_papers_of(&config.folder)? } else { bundle };
        let (name, url) = (self.repository.name(), self.repository.url());
        events(Event::Notice(format!("uploading {bundle} to {name}")));
        let message = config.commit_message.as_deref().unwrap_or("Upload with temper");
        let mut commit = bundle.add_to(Commit::new(message), events)?;

        let theirs = self.repository.files(|progress| events(hub_event(progress)))?;
        for file in bundle.supersedes(&theirs) {
            events(Event::Notice(format!("{file} of an earlier upload is replaced by these weights")));
            commit = commit.with_deletion(file);
        }
        if bundle.kind == Kind::Model && theirs.iter().any(|file| file == bundle::ADAPTER_CONFIG) {
            events(Event::Warning(format!(
                "{name} also holds an adapter, which transformers loads in place of this model; delete {} \
                 there, or choose another --hub-id",
                bundle::ADAPTER_CONFIG
            )));
        }
        if bundle.kind == Kind::Adapter && theirs.iter().any(|file| file == bundle::CONFIG) {
            events(Event::Warning(format!(
                "{name} also holds a whole model, onto which transformers would load this adapter; choose \
                 another --hub-id if that model has an adapter merged into it"
            )));
        }
        if !bundle.has(README) {
            let has_card = theirs.iter().any(|file| file == README);
            let read = || self.repository.read(README, |progress| events(hub_event(progress)));
            let earlier = has_card.then(read).transpose()?.unwrap_or_default();
            let card = Card { name, bundle: &bundle, run: run.as_ref(), cache: &self.cache };
            match card.over(&String::from_utf8_lossy(&earlier))? {
                Some(text) => commit = commit.with_bytes(README, text),
                None => events(Event::Notice(format!("{name} keeps its model card, which says more"))),
            }
        }

        let commit = self.repository.upload(&commit, |progress| events(hub_event(progress)))?;
        events(Event::Notice(match commit {
            Some(_) => format!("uploaded to {url}"),
            None => format!("{url} already has these files"),
        }));
        Ok(Pushed { hub_id: name.into(), url, private: self.is_private(), commit })
    }
}

fn is_public(name: &str) -> Error {
    Error::option(
        "private",
        format!(
            "{name} is public; make it private on the Hub, choose another --hub-id, or say --private false"
        ),
    )
}

/// `fault`, with the command that tries again from any working folder.
fn not_uploaded(config: &PushConfig, fault: &Error) -> Error {
    let PushConfig { folder, repository, run, include, commit_message } = config;
    let whole =
        |path: &PathBuf| std::path::absolute(path).unwrap_or_else(|_| path.clone()).display().to_string();
    let mut command = format!("temper push {}", quoted(&whole(folder)));
    command.extend(repository.hub_id.iter().map(|name| format!(" --hub-id {name}")));
    command.extend(repository.private.map(|private| format!(" --private {private}")));
    command.extend(repository.push_adapter.then_some(" --push-adapter"));
    command.extend(run.iter().map(|run| format!(" --run {}", quoted(&whole(run)))));
    command.extend(include.iter().map(|name| format!(" --include={}", quoted(name))));
    command.extend(commit_message.iter().map(|text| format!(" --commit-message={}", quoted(text))));
    Error::file(folder, format!("it is safe on disk, but was not uploaded: {fault}\nto try again: {command}"))
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
