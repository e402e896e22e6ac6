//! A stand-in for NCCL between processes that each have a simulated card.
//!
//! Each call leaves a file in a folder that the id names, and returns when every process's is there. It fails unless
//! all made the same call at the same place in their order.

#![allow(non_upper_case_globals)]

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use crate::Fault;
use crate::card::card;
use crate::driver::current_card;
use crate::order::Use;
use crate::settings::SETTINGS;

pub const ncclSuccess: i32 = 0;
pub const ncclInvalidUsage: i32 = 5;
pub const ncclSum: i32 = 0;
pub const ncclUint8: i32 = 1;
pub const ncclFloat32: i32 = 7;

/// `ncclUniqueId`.
#[repr(C)]
pub struct UniqueId {
    pub internal: [u8; 128],
}

struct Communicator {
    folder: PathBuf,
    rank: usize,
    size: usize,
    calls: AtomicUsize,
    is_aborted: AtomicBool,
}

fn status(result: Result<(), Fault>) -> i32 {
    result.map_err(|fault| eprintln!("simulated NCCL: {fault}")).map_or(ncclInvalidUsage, |()| ncclSuccess)
}

impl Communicator {
    /// Every process's `payload` for this `call`, or nothing after an abort.
    fn meet(&self, call: &str, payload: &[u8]) -> Result<Option<Vec<Vec<u8>>>, Fault> {
        let number = self.calls.fetch_add(1, Ordering::Relaxed);
        let path = |number: usize, rank: usize| self.folder.join(format!("{number}-{rank}"));
        let (own, heading) = (path(number, self.rank), format!("{call}\n"));
        let written = fs::write(own.with_extension("part"), [heading.as_bytes(), payload].concat());
        written
            .and_then(|()| fs::rename(own.with_extension("part"), own))
            .map_err(|error| error.to_string())?;
        let mut all = Vec::new();
        while all.len() < self.size {
            match fs::read(path(number, all.len())) {
                Ok(bytes) => {
                    all.push(Vec::from(bytes.strip_prefix(heading.as_bytes()).ok_or_else(|| {
                        format!(
                            "call {number} is `{call}` on rank {}, and another on rank {}",
                            self.rank,
                            all.len()
                        )
                    })?))
                }
                Err(_) if self.is_aborted.load(Ordering::Relaxed) => return Ok(None),
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        // All have come this far, so all have read the call before.
        drop(fs::remove_file(path(number.wrapping_sub(1), self.rank)));
        Ok(Some(all))
    }

    /// Reads `source`, and writes to `target` what `combine` makes of every process's.
    fn run(
        &self,
        call: &str,
        [source, target]: [(u64, usize); 2],
        stream: usize,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Vec<u8>,
    ) -> Result<(), Fault> {
        if self.is_aborted.load(Ordering::Relaxed) {
            return Err(format!("`{call}` after an abort"));
        }
        let payload = {
            let card = &mut *card();
            let is_held = [source, target].iter().all(|(address, bytes)| card.global.holds(*address, *bytes));
            if !is_held || stream == 0 || card.order.end_of(stream).is_none() || card.capture.is_some() {
                return Err(format!("`{call}` leaves its buffers, or has no stream that it can use"));
            }
            let uses = vec![Use::new(source.0, source.1, false), Use::new(target.0, target.1, true)];
            card.order.submit(stream, call, uses)?;
            card.counts.collective(target.1);
            let bytes = SETTINGS.runs_kernels().then(|| card.global.bytes(source.0, source.1)).flatten();
            bytes.map(|bytes| bytes.to_vec()).unwrap_or_default()
        };
        if let Some(all) = self.meet(call, &payload)?.filter(|_| SETTINGS.runs_kernels()) {
            card()
                .global
                .bytes(target.0, target.1)
                .ok_or("a buffer was freed")?
                .copy_from_slice(&combine(all));
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut i32) -> i32 {
    *version = 22_800;
    ncclSuccess
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> i32 {
    let nanoseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let name = format!("simulated-nccl-{}-{nanoseconds}", std::process::id());
    id.internal.copy_from_slice(format!("{name:128}").as_bytes());
    status(fs::create_dir(std::env::temp_dir().join(name)).map_err(|error| error.to_string()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(handle: &mut usize, size: i32, id: UniqueId, rank: i32) -> i32 {
    let folder = std::env::temp_dir().join(String::from_utf8_lossy(&id.internal).trim_end());
    let Some(own) = current_card().filter(|_| (0..size).contains(&rank)) else {
        return status(Err("joining needs a context, and a rank below the size".into()));
    };
    let (rank, size, calls, is_aborted) = (rank as usize, size as usize, 0.into(), false.into());
    let communicator = Box::leak(Box::new(Communicator { folder, rank, size, calls, is_aborted }));
    *handle = std::ptr::from_ref(communicator).expose_provenance();
    status(communicator.meet(&format!("joining {size}"), &[own as u8]).and_then(|cards| {
        let sharers = cards.iter().flatten().filter(|card| card[..] == [own as u8]).count();
        if sharers == 1 { Ok(()) } else { Err(format!("{sharers} ranks have card {own}")) }
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(communicator: &Communicator, error: &mut i32) -> i32 {
    *error = ncclSuccess;
    status(if communicator.is_aborted.load(Ordering::Relaxed) {
        Err("a question after an abort".into())
    } else {
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(communicator: &Communicator) -> i32 {
    status(if communicator.is_aborted.swap(true, Ordering::Relaxed) {
        Err("a second abort".into())
    } else {
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    source: u64,
    target: u64,
    count: usize,
    kind: i32,
    operation: i32,
    communicator: &Communicator,
    stream: usize,
) -> i32 {
    if (kind, operation) != (ncclFloat32, ncclSum) {
        return status(Err("only sums of f32 are simulated".into()));
    }
    status(communicator.run(
        &format!("summing {count}"),
        [source, target].map(|at| (at, 4 * count)),
        stream,
        |all| {
            let sum = |index: usize| {
                all.iter().map(|bytes| f32::from_ne_bytes(bytes.as_chunks().0[index])).sum::<f32>()
            };
            (0..count).flat_map(|index| sum(index).to_ne_bytes()).collect()
        },
    ))
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    source: u64,
    target: u64,
    count: usize,
    kind: i32,
    communicator: &Communicator,
    stream: usize,
) -> i32 {
    if kind != ncclUint8 {
        return status(Err("only gathers of bytes are simulated".into()));
    }
    let buffers = [(source, count), (target, count * communicator.size)];
    status(communicator.run(&format!("gathering {count}"), buffers, stream, |all| all.concat()))
}
