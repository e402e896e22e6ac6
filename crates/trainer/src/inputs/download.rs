//! Models from the Hub, with their progress as events.

use std::path::PathBuf;

use hub::{HubOptions, Needs};

use crate::event::Events;
use crate::{Event, Phase, Result};

pub(crate) fn fetch(name: &str, needs: Needs, options: &HubOptions, events: Events<'_>) -> Result<PathBuf> {
    Ok(hub::model(name, needs, options, |progress| events(hub_event(progress)))?)
}

pub(crate) fn hub_event(progress: hub::Progress<'_>) -> Event {
    match progress {
        hub::Progress::Downloading { file, done, total } => {
            Event::Progress { phase: Phase::Downloading(file.into()), done, total }
        }
        hub::Progress::Hashing { file, done, total } => {
            Event::Progress { phase: Phase::Uploading(format!("{file} (hashing)")), done, total }
        }
        hub::Progress::Uploading { file, done, total } => {
            Event::Progress { phase: Phase::Uploading(file.into()), done, total }
        }
        other => Event::Notice(other.to_string()),
    }
}
