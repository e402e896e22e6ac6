//! NCCL between the processes' cards.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use burn::tensor::{DType, Int, Tensor};
use cubecl::server::Handle;
use cuda_runtime::{Communicator, CudaDevice, NcclLibrary};
use kernels::Cuda;

use super::world::{Watch, World, lock};
use super::{Collective, Link};
use crate::device::cuda_stream;
use crate::{Error, FailureKind, Result};

const WATCH_INTERVAL: Duration = Duration::from_millis(200);

struct Nccl {
    communicator: Communicator,
    watch: Arc<Watch>,
    /// They are made once, so that a process that has run out of memory can still take part.
    slots: Mutex<Vec<Tensor<Cuda, 1, Int>>>,
}

/// Gives `world` a collective on this process's card.
pub(super) fn start(world: &World, card: usize) -> Result<()> {
    let Some(peers) = &world.peers else { return Ok(()) };
    let found = NcclLibrary::find().and_then(|library| {
        let id = world.is_main().then(|| library.new_id()).transpose()?;
        Ok((library, id.unwrap_or_default()))
    });
    let (library, id) = match found {
        Ok(found) => found,
        Err(cause) => return Err(Error::Process(world.fail(FailureKind::Lasting, cause)?)),
    };
    let id = world.broadcast_bytes(&id)?;
    let communicator = Communicator::join(cuda_stream(card), library, &id, [world.rank, world.size]);
    let communicator = communicator.map_err(Error::Device)?;
    let nccl = Arc::new(Nccl { communicator, watch: peers.watch.clone(), slots: Mutex::default() });
    let (watched, link) = (nccl.clone(), peers.link.clone());
    thread::spawn(move || watched.watch_over(&*link));
    let flushed = nccl.clone();
    peers.flush.get_or_init(|| Box::new(move || flushed.flush()));
    peers.collective.get_or_init(|| Box::new(nccl as Arc<dyn Collective<Cuda>>));
    Ok(())
}

fn words(tensor: &Tensor<Cuda, 1, Int>) -> Handle {
    tensor.clone().into_primitive().handle
}

impl Nccl {
    /// NCCL's kernels wait for ever for a process that is gone, and the host for them. This ends that wait.
    fn watch_over(&self, link: &dyn Link) {
        let trouble = loop {
            thread::sleep(WATCH_INTERVAL);
            let waited = lock(&self.watch.sent).map(|sent| sent.elapsed());
            if let Some(fault) = self.communicator.fault() {
                break fault;
            } else if waited.is_some() && link.has_lost() {
                break "a process was lost during a transfer".into();
            } else if waited.is_some_and(|waited| waited > self.watch.patience()) {
                break "NCCL did not finish a transfer within --ddp-timeout".into();
            }
        };
        self.watch.trouble.get_or_init(|| trouble);
        self.communicator.abort();
    }

    fn flush(&self) {
        self.communicator.flush();
        self.communicator.fault().into_iter().for_each(|fault| drop(self.watch.trouble.set(fault)));
    }

    fn note_sending(&self) {
        *lock(&self.watch.sent) = Some(Instant::now());
    }
}

impl Collective<Cuda> for Nccl {
    fn sum(&self, values: Tensor<Cuda, 1>) -> Tensor<Cuda, 1> {
        assert_eq!(values.dtype(), DType::F32, "sums are of f32");
        self.note_sending();
        self.communicator.sum(&values.clone().into_primitive().tensor().handle, values.dims()[0]);
        values
    }

    fn reserve(&self, words: usize, device: &CudaDevice) {
        *lock(&self.slots) = Vec::from([0, 1].map(|_| Tensor::empty([words], (device, DType::I32))));
    }

    fn start_gather(&self, shard: &Tensor<Cuda, 1, Int>, slot: usize) {
        self.note_sending();
        self.communicator.gather(&words(shard), &words(&lock(&self.slots)[slot]), 4 * shard.dims()[0], slot);
    }

    fn finish_gather(&self, slot: usize) -> Tensor<Cuda, 1, Int> {
        self.communicator.follow(slot);
        lock(&self.slots)[slot].clone()
    }
}
