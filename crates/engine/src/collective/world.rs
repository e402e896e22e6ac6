//! What the processes of a job say to one another.

use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use burn::tensor::backend::Backend;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Collective, GRACE, Link};
use crate::{Error, Failure, FailureKind, Result};

/// A message's first byte.
const VALUE: u8 = 0;
const BUSY: u8 = 1;
const FAILED: u8 = 2;
const BROKEN: u8 = 3;
const SWEEP: u8 = 4;

/// How often a process that is busy says so.
const BUSY_INTERVAL: Duration = Duration::from_secs(1);

/// The direction in which a pass meets sharded layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sweep {
    Forward,
    Backward,
}

/// Sharded weights, as a process that is not computing lends them to those that are.
pub(super) trait Lender: Send + Sync {
    /// Does the rest of the gathers that it has agreed to.
    fn finish_sweep(&self);
    /// Does all of a sweep's gathers.
    fn serve(&self, sweep: Sweep);
}

/// How long others may take, and what has gone wrong in moving tensors.
#[derive(Default)]
pub(super) struct Watch {
    seconds: AtomicU64,
    pub trouble: OnceLock<String>,
    /// When tensors were last sent, unless messages have been since.
    pub sent: Mutex<Option<Instant>>,
    /// Whether the last exchange was the end of a command.
    at_rest: AtomicBool,
}

impl Watch {
    pub fn is_at_rest(&self) -> bool {
        self.at_rest.load(Ordering::Relaxed)
    }

    pub fn patience(&self) -> Duration {
        Duration::from_secs(self.seconds.load(Ordering::Relaxed))
    }

    pub fn set_patience(&self, patience: Duration) {
        self.seconds.store(patience.as_secs(), Ordering::Relaxed);
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The processes of a job, or this one alone.
///
/// All must call its methods in the same order. One that fails calls [`fail`](Self::fail) in place of its next call,
/// and the others' calls then return [`Error::Process`]. So they are in step again, and can retry together.
pub struct World {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) local_rank: usize,
    pub(super) local_size: usize,
    pub(super) peers: Option<Peers>,
}

pub(super) struct Peers {
    pub link: Arc<dyn Link>,
    pub watch: Arc<Watch>,
    /// An `Arc<dyn Collective<B>>` for the device's backend.
    pub collective: OnceLock<Box<dyn Any + Send + Sync>>,
    /// Hands over the transfers that are still queued, for which others may be waiting.
    pub flush: OnceLock<Box<dyn Fn() + Send + Sync>>,
    pub lender: Mutex<Option<Weak<dyn Lender>>>,
    /// Why nothing more can be exchanged.
    pub lost: Arc<OnceLock<String>>,
    /// The failure that the last exchange has told everyone of.
    pub failure: Mutex<Option<Failure>>,
    pub last_busy: Mutex<Instant>,
}

fn encode(tag: u8, value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = vec![tag];
    // Unlike JSON, it carries a loss that is not finite.
    rmp_serde::encode::write_named(&mut bytes, value).map_err(|error| Error::Misuse(error.to_string()))?;
    Ok(bytes)
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    rmp_serde::from_slice(&message[1..]).map_err(|error| {
        Error::Lost(format!("the processes are out of step ({error}); all must run one release of temper"))
    })
}

impl Peers {
    fn lender(&self) -> Option<Arc<dyn Lender>> {
        lock(&self.lender).as_ref()?.upgrade()
    }

    fn round(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let lose = |cause: String| Error::Lost(self.lost.get_or_init(|| cause).clone());
        if let Some(cause) = self.lost.get() {
            return Err(Error::Lost(cause.clone()));
        }
        if lock(&self.watch.sent).is_some() {
            self.flush.get().into_iter().for_each(|flush| flush());
        }
        *lock(&self.watch.sent) = None;
        self.watch.at_rest.store(false, Ordering::Relaxed);
        // Whoever does not come now is the likelier cause.
        let all = match self.watch.trouble.get() {
            Some(trouble) => self.link.exchange(&[&[BROKEN], trouble.as_bytes()].concat(), GRACE),
            None => self.link.exchange(own, self.watch.patience()),
        };
        let all = all.map_err(lose)?;
        match all.iter().position(|message| message.first().is_none_or(|tag| *tag == BROKEN)) {
            Some(rank) => {
                let cause = String::from_utf8_lossy(all[rank].get(1..).unwrap_or_default());
                Err(lose(format!("process {rank}: {cause}")))
            }
            None => Ok(all),
        }
    }

    /// Repeats `own` until `is_answer` takes a round, and meanwhile joins in the sweeps that others ask for.
    fn until(
        &self,
        own: &[u8],
        is_answer: impl Fn(&[Vec<u8>], Option<Sweep>) -> bool,
    ) -> Result<Vec<Vec<u8>>> {
        let lender = self.lender();
        lender.iter().for_each(|lender| lender.finish_sweep());
        loop {
            let all = self.round(own)?;
            let is_asked = |sweep: &Sweep| all.iter().any(|message| message[..] == [SWEEP, *sweep as u8]);
            // Those that are behind go first, which brings all into step.
            let sweep = [Sweep::Forward, Sweep::Backward].into_iter().find(is_asked);
            if is_answer(&all, sweep) {
                return Ok(all);
            }
            lender.iter().zip(sweep).for_each(|(lender, sweep)| lender.serve(sweep));
        }
    }

    fn exchange(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let all = self.until(own, |all, _| all.iter().all(|message| matches!(message[0], VALUE | FAILED)))?;
        let failures = all.iter().filter(|message| message[0] == FAILED).map(|message| decode(message));
        let gravest = failures.collect::<Result<Vec<Failure>>>()?.into_iter().rev().max_by_key(|it| it.kind);
        lock(&self.failure).clone_from(&gravest);
        gravest.map_or(Ok(all), |failure| Err(Error::Process(failure)))
    }
}

impl World {
    /// This process by itself.
    pub fn alone() -> &'static Self {
        static ALONE: World = World { rank: 0, size: 1, local_rank: 0, local_size: 1, peers: None };
        &ALONE
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// All processes, on all machines.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number on its own machine.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The processes on that machine.
    pub fn local_size(&self) -> usize {
        self.local_size
    }

    /// Whether this is process 0, which writes the files.
    pub fn is_main(&self) -> bool {
        self.rank == 0
    }

    /// Every process's value, by rank.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let Some(peers) = &self.peers else { return Ok(vec![own]) };
        peers.exchange(&encode(VALUE, &own)?)?.iter().map(|message| decode(message)).collect()
    }

    /// Process 0's value.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<T> {
        let first = self.gather(self.is_main().then_some([own]))?.swap_remove(0);
        first.map(|[value]| value).ok_or_else(|| Error::Lost("the processes are out of step".into()))
    }

    /// The same for bytes, as they are.
    pub fn broadcast_bytes(&self, own: &[u8]) -> Result<Vec<u8>> {
        let Some(peers) = &self.peers else { return Ok(own.to_vec()) };
        let own = [&[VALUE][..], if self.is_main() { own } else { &[] }].concat();
        Ok(peers.exchange(&own)?.swap_remove(0).split_off(1))
    }

    /// Whether it holds for any process.
    pub fn any(&self, holds: bool) -> Result<bool> {
        Ok(self.gather(holds)?.contains(&true))
    }

    /// Tells the others that this process has failed, unless the last exchange ended in a failure already. Returns the
    /// gravest among all.
    pub fn fail(&self, kind: FailureKind, cause: String) -> Result<Failure> {
        let own = Failure { rank: self.rank, kind, cause };
        let Some(peers) = &self.peers else { return Ok(own) };
        if lock(&peers.failure).is_none()
            && let Err(lost @ Error::Lost(_)) = peers.exchange(&encode(FAILED, &own)?)
        {
            return Err(lost);
        }
        Ok(lock(&peers.failure).clone().unwrap_or(own))
    }

    /// Waits for all processes at the end of a command, after which this one may exit.
    pub fn part(&self) -> Result<()> {
        self.gather(())?;
        self.peers.iter().for_each(|peers| peers.watch.at_rest.store(true, Ordering::Relaxed));
        Ok(())
    }

    /// Tells those that wait for this process that it is making progress, so that their patience starts again.
    pub fn keep_waiting(&self) {
        let Some(peers) = self.peers.as_ref().filter(|it| lock(&it.last_busy).elapsed() > BUSY_INTERVAL)
        else {
            return;
        };
        // The next exchange reports a loss.
        drop(peers.round(&[BUSY]));
        *lock(&peers.last_busy) = Instant::now();
    }

    /// Returns true when all processes are ready for `sweep`, or false if some are lost.
    pub(super) fn agree_on(&self, sweep: Sweep) -> bool {
        let agree = |peers: &Peers| peers.until(&[SWEEP, sweep as u8], |_, next| next == Some(sweep)).is_ok();
        self.peers.as_ref().is_some_and(agree)
    }

    pub(crate) fn collective<B: Backend>(&self) -> Result<Arc<dyn Collective<B>>> {
        let found = self.peers.as_ref().and_then(|peers| peers.collective.get()?.downcast_ref().cloned());
        found.ok_or_else(|| Error::Misuse("the processes were not joined on this device".into()))
    }
}
