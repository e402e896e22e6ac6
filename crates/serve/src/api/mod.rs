//! OpenAI's requests as the engine's, and the engine's tokens as OpenAI's replies. Nothing here knows a socket.

mod answer;
mod choice;
mod job;
mod params;
mod prompts;
mod wire;

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

pub(crate) use answer::Answer;
pub(crate) use job::{Endpoint, Job, Limits, find_model};

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// For ids, and for the seed of a request that has none.
fn random() -> u64 {
    RandomState::new().hash_one(())
}
