//! The buffers that kernels write: each of its own size, and kept for the next that needs one.
//!
//! cubecl's pool cuts buffers from pages of up to a quarter of the card, keeps separate pages for each
//! range of sizes, and never gives one back. That wastes more than a 7B model leaves on 8 GiB.
//!
//! A buffer is idle once no tensor holds it, even if queued kernels still use it, since they run in order.
//! cubecl gives each thread its own queue, so each thread has its own pool.

mod shelf;

use std::any::TypeId;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::device::{Device, DeviceId};
use cubecl::prelude::ComputeClient;
use cubecl::server::Handle;

use shelf::{Buffer, Shelf};

/// Smaller buffers waste nothing that matters in cubecl's pool.
const SMALLEST: u64 = 16 << 10;

/// cubecl gives an exact buffer to every later request of the same size. An odd size keeps burn's
/// tensors, which would then stay outside the shelf's accounts, from matching.
const ODD_BYTES: u64 = 1536;

impl Buffer for Handle {
    /// cubecl's own pool is the one other holder that this allows.
    fn is_idle(&self) -> bool {
        self.can_mut()
    }
}

#[derive(Default)]
struct Pool {
    shelf: Shelf<Handle>,
    scratch: Option<Handle>,
    /// Whether small buffers come from the shelf too.
    is_private: bool,
    /// The products that have been tuned.
    tuned: HashSet<[usize; 4]>,
    /// As seen each time before memory was given back.
    most_reserved: u64,
}

thread_local! {
    static POOLS: RefCell<HashMap<(TypeId, DeviceId), Pool>> = RefCell::default();
}

fn with_pool<R: CubeRuntime, T>(device: &R::Device, work: impl FnOnce(&mut Pool) -> T) -> T {
    POOLS.with_borrow_mut(|pools| work(pools.entry((TypeId::of::<R>(), device.to_id())).or_default()))
}

impl Pool {
    fn note_reserved<R: CubeRuntime>(&mut self, client: &ComputeClient<R>) {
        // An error stays in the stream for the next read.
        let reserved = client.memory_usage().map_or(0, |usage| usage.bytes_reserved);
        self.most_reserved = self.most_reserved.max(reserved);
    }

    /// Frees what was dropped, in the queue's order, and so without waiting for the device.
    fn give_back<R: CubeRuntime>(&mut self, client: &ComputeClient<R>) {
        self.note_reserved(client);
        client.memory_cleanup();
    }

    /// Idle buffers may take about a sixty-fourth of a card beyond the most that was needed.
    fn make_room<R: CubeRuntime>(&mut self, client: &ComputeClient<R>, bytes: u64) {
        if self.shelf.make_room(bytes, client.properties().memory.max_page_size / 16) {
            self.give_back(client);
        }
    }
}

/// Does `work`, whose buffers each get their exact size.
fn exactly<R: CubeRuntime, T: Send>(client: &ComputeClient<R>, work: impl FnOnce() -> T + Send) -> T {
    client.memory_persistent_allocation((), |()| work()).expect("changing the mode is infallible")
}

fn allocate<R: CubeRuntime>(client: &ComputeClient<R>, bytes: u64) -> Handle {
    let empty = || client.empty((bytes + ODD_BYTES) as usize);
    // Only cubecl's pool refuses a buffer that the device cannot bind.
    if bytes + ODD_BYTES > client.properties().memory.max_page_size {
        empty()
    } else {
        exactly(client, empty)
    }
}

/// At least `bytes` on `beside`'s device, which no tensor holds.
pub(super) fn take<R: CubeRuntime>(beside: &CubeTensor<R>, bytes: u64) -> Handle {
    with_pool::<R, _>(&beside.device, |pool| {
        if bytes < SMALLEST && !pool.is_private {
            return beside.client.empty(bytes as usize);
        }
        pool.shelf.reuse(bytes).unwrap_or_else(|| {
            pool.make_room(&beside.client, bytes);
            let handle = allocate(&beside.client, bytes);
            pool.shelf.add(handle.clone(), bytes);
            handle
        })
    })
}

/// At least `bytes` in the device's one scratch buffer, which the next call hands out again.
pub(super) fn scratch<R: CubeRuntime>(beside: &CubeTensor<R>, bytes: u64) -> Handle {
    with_pool::<R, _>(&beside.device, |pool| {
        if pool.scratch.take_if(|handle| handle.size_in_used() < bytes).is_some() {
            pool.give_back(&beside.client);
        }
        pool.scratch.get_or_insert_with(|| allocate(&beside.client, bytes)).clone()
    })
}

/// Does `work` with a shelf of its own, whose buffers no later work is given while anything holds them.
#[cfg(feature = "cuda")]
pub(super) fn privately<R: CubeRuntime, T>(beside: &CubeTensor<R>, work: impl FnOnce() -> T) -> T {
    let swap = |other| with_pool::<R, _>(&beside.device, |pool| std::mem::replace(pool, other));
    let common = swap(Pool { is_private: true, ..Pool::default() });
    let result = work();
    swap(common);
    result
}

/// Runs a product through burn's tuner. That copies the output when it first meets a `shape`, and the
/// copy must not leave a page of cubecl's pool behind.
pub(super) fn tuning<R: CubeRuntime>(
    output: &CubeTensor<R>,
    shape: [usize; 4],
    multiply: impl FnOnce() + Send,
) {
    with_pool::<R, _>(&output.device, |pool| {
        if !pool.tuned.insert(shape) {
            return multiply();
        }
        pool.make_room(&output.client, output.handle.size_in_used());
        exactly(&output.client, multiply);
        pool.give_back(&output.client);
    });
}

/// The most bytes that this thread has had reserved on `device`.
pub fn most_reserved<R: CubeRuntime>(device: &R::Device) -> u64 {
    with_pool::<R, _>(device, |pool| {
        pool.note_reserved(&R::client(device));
        pool.most_reserved
    })
}

/// Gives back every buffer that no tensor holds, before work that needs others.
pub fn release<R: CubeRuntime>(device: &R::Device) {
    super::uploaded::forget_lists();
    with_pool::<R, _>(device, |pool| {
        (pool.shelf, pool.scratch, pool.is_private) = Default::default();
        pool.give_back(&R::client(device));
    });
}

/// Lets work run again after a fault, such as a lack of memory. What was computed since then holds anything.
pub fn recover<R: CubeRuntime>(device: &R::Device) {
    release::<R>(device);
    #[cfg(feature = "cuda")]
    cuda_runtime::Stream::of(&R::client(device)).inspect(|stream| stream.recover());
}
