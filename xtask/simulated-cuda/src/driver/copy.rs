//! Copies to and from the card.

use std::slice;

use super::status::{INVALID_VALUE, call_on, require};
use crate::Fault;
use crate::card::Card;
use crate::order::Use;
use crate::settings::SETTINGS;

/// One run of bytes between the host and the card.
struct Transfer {
    host: *mut u8,
    device: u64,
    count: usize,
    uploads: bool,
}

impl Transfer {
    /// # Safety
    /// `host` must have `count` bytes, which for a download are writable.
    unsafe fn run(&self, card: &mut Card, stream: usize) -> Result<(), Fault> {
        let Self { host, device, count, uploads } = *self;
        let pinned = Use::new(host.addr() as u64, count, !uploads);
        let pinned = card.pinned.bytes(&pinned).is_some().then_some(pinned);
        let uses = pinned.iter().cloned().chain([Use::new(device, count, uploads)]).collect();
        let ticket = card.order.submit(stream, if uploads { "an upload" } else { "a download" }, uses)?;
        if pinned.is_none() && !uploads {
            // A download to pageable memory holds the host until it is done.
            card.wait(&card.order.end_of(stream).unwrap_or_default());
        }
        if !SETTINGS.runs_kernels() {
            // Nothing reads what is offloaded, so the host need not back it.
            if !uploads && (pinned.is_none() || count < 1 << 20) {
                // SAFETY: the caller gives `count` writable bytes.
                unsafe { host.write_bytes(0, count) };
            }
            return Ok(());
        }
        let device = card.global.bytes(device, count).ok_or("a copy leaves its buffer")?;
        match (pinned, uploads) {
            (Some(pinned), true) => device.copy_from_slice(card.pinned.upload(ticket, pinned)?),
            (Some(pinned), false) => card.pinned.download(ticket, pinned, device.to_vec())?,
            // SAFETY: the caller gives `count` readable bytes.
            (None, true) => device.copy_from_slice(unsafe { slice::from_raw_parts(host, count) }),
            // SAFETY: the caller gives `count` writable bytes.
            (None, false) => unsafe { host.copy_from_nonoverlapping(device.as_ptr(), count) },
        }
        Ok(())
    }

    /// Does this `rows` times, with the host's and the card's pitch between them.
    ///
    /// # Safety
    /// Each row must be fit for [`Self::run`].
    unsafe fn submit(self, rows: usize, pitches: [usize; 2], stream: usize) -> i32 {
        call_on(stream, |card| {
            if self.count == 0 || rows == 0 {
                return Ok(());
            }
            require(card.global.holds(self.device, (rows - 1) * pitches[1] + self.count))?;
            card.counts.copy(self.uploads, rows * self.count);
            let (rows, count) =
                if pitches == [self.count; 2] { (1, rows * self.count) } else { (rows, self.count) };
            let done = (0..rows).try_for_each(|row| {
                let (host, device) =
                    (self.host.wrapping_add(row * pitches[0]), self.device + (row * pitches[1]) as u64);
                // SAFETY: the caller vouches for each row.
                unsafe { Self { host, device, count, ..self }.run(card, stream) }
            });
            card.watch(done);
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    device: u64,
    host: *mut u8,
    count: usize,
    stream: usize,
) -> i32 {
    // SAFETY: the caller gives `count` readable bytes.
    unsafe { Transfer { host, device, count, uploads: true }.submit(1, [count; 2], stream) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    host: *mut u8,
    device: u64,
    count: usize,
    stream: usize,
) -> i32 {
    // SAFETY: the caller gives `count` writable bytes.
    unsafe { Transfer { host, device, count, uploads: false }.submit(1, [count; 2], stream) }
}

/// One side of `CUDA_MEMCPY2D`.
#[repr(C)]
struct Side {
    origin: [usize; 2],
    memory_type: u32,
    host: *mut u8,
    device: u64,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Copy2d {
    source: Side,
    target: Side,
    width: usize,
    height: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(copy: &Copy2d, stream: usize) -> i32 {
    const HOST: u32 = 1;
    let Copy2d { source, target, width, height } = copy;
    let uploads = source.memory_type == HOST;
    let (host, device) = if uploads { (source, target) } else { (target, source) };
    if host.memory_type != HOST || source.pitch.min(target.pitch) < *width {
        return INVALID_VALUE;
    }
    let row = Transfer { host: host.host, device: device.device, count: *width, uploads };
    // SAFETY: the caller gives `height` rows on the host's side, `pitch` bytes apart.
    unsafe { row.submit(*height, [host.pitch, device.pitch], stream) }
}
