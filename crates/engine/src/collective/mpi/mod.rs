//! MPI, loaded at run time. It carries messages, and the CPU's tensors.

mod install;
mod sys;

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use burn::tensor::{DType, Int, Tensor, TensorData};
use kernels::Cpu;
use libloading::Library;

pub use install::MpiLauncher;
pub(crate) use install::describe;

use super::placement::Placement;
use super::world::{Watch, lock};
use super::{Collective, Link, stalled};
use sys::{Abi, Functions, check};

/// A wait for a process that is still computing spins for this long, and then leaves its core to others.
const SPIN: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(200);

/// An operation under way, and the memory that it uses. If it never ends, that is never freed.
struct Request<H, T>(H, ManuallyDrop<T>);

struct Mpi<H> {
    /// Locked for each call, as MPI takes one thread at a time.
    functions: Mutex<Functions<H>>,
    abi: Abi<H>,
    rank: usize,
    size: usize,
    watch: Arc<Watch>,
    slots: Mutex<[Slot<H>; 2]>,
}

#[derive(Default)]
struct Slot<H> {
    words: usize,
    gather: Option<Request<H, Vec<i32>>>,
}

type Started = (Arc<dyn Link>, Arc<dyn Collective<Cpu>>);

/// Joins the launcher's job. MPI is ended with the process, unless others are `lost` by then.
pub(super) fn start(
    placement: &Placement,
    watch: Arc<Watch>,
    lost: Arc<OnceLock<String>>,
) -> Result<Started, String> {
    let (library, _) = install::library(Some(placement.launcher))?;
    match sys::open_mpi(&library) {
        Some(abi) => Mpi::start((library, abi), placement, watch, lost),
        None => Mpi::start((library, sys::MPICH), placement, watch, lost),
    }
}

static AT_EXIT: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

extern "C" fn at_exit() {
    AT_EXIT.get().into_iter().for_each(|end| end());
}

fn count(values: usize) -> Result<i32, String> {
    values.try_into().map_err(|_| format!("MPI cannot send {values} values at once"))
}

impl<H: Copy + Default + Send + Sync + 'static> Mpi<H> {
    fn start(
        (library, abi): (Library, Abi<H>),
        placement: &Placement,
        watch: Arc<Watch>,
        lost: Arc<OnceLock<String>>,
    ) -> Result<Started, String> {
        static ONCE: Mutex<bool> = Mutex::new(false);
        if std::mem::replace(&mut lock(&ONCE), true) {
            return Err("MPI can start only once in a process, and this one has failed to join before".into());
        }
        // SAFETY: the ABI was told from the library's symbols, and this is the first start.
        let (functions, [rank, size]) = unsafe {
            let functions = Functions::load(library).map_err(|error| format!("MPI is too old: {error}"))?;
            let place = functions.start(&abi)?;
            (functions, place)
        };
        if [rank, size] != [placement.rank, placement.size] {
            return Err(format!(
                "the launcher started {} processes, and MPI joined {size}; use the mpiexec that belongs with the \
                 library, or give srun --mpi=pmi2 (MPICH) or --mpi=pmix (Open MPI)",
                placement.size
            ));
        }
        let mpi =
            Arc::new(Self { functions: functions.into(), abi, rank, size, watch, slots: Mutex::default() });
        let ending = mpi.clone();
        AT_EXIT.get_or_init(|| {
            // It waits for all the others, which a process that ends in the middle of its work must not do.
            Box::new(move || {
                if let Ok(functions) = ending.functions.try_lock()
                    && lost.get().is_none()
                    && ending.watch.is_at_rest()
                {
                    // SAFETY: MPI has started, and the lock keeps other calls out.
                    unsafe { (functions.MPI_Finalize)() };
                }
            })
        });
        // SAFETY: the function takes no arguments, and lasts as long as the process.
        unsafe { libc::atexit(at_exit) };
        Ok((mpi.clone(), mpi))
    }

    /// `call` starts an operation on `memory`, whose buffers must not move when it does.
    fn begin<T>(
        &self,
        memory: T,
        call: impl FnOnce(&Functions<H>, &mut T, *mut H) -> i32,
    ) -> Result<Request<H, T>, String> {
        let (mut handle, mut memory) = (H::default(), ManuallyDrop::new(memory));
        check(call(&lock(&self.functions), &mut memory, &raw mut handle)).map(|()| Request(handle, memory))
    }

    /// Its memory once it is done, or nothing at `deadline`. MPI moves data only while it is asked, so only a wait
    /// that `naps` leaves the core.
    fn wait<T>(
        &self,
        mut request: Request<H, T>,
        deadline: Instant,
        naps: bool,
    ) -> Result<Option<T>, String> {
        let (start, mut is_done) = (Instant::now(), 0);
        loop {
            // SAFETY: the request is under way, and both pointers are to live values.
            check(unsafe {
                (lock(&self.functions).MPI_Test)(&raw mut request.0, &raw mut is_done, self.abi.status_ignore)
            })?;
            if is_done != 0 {
                return Ok(Some(ManuallyDrop::into_inner(request.1)));
            } else if Instant::now() > deadline {
                return Ok(None);
            } else if naps && start.elapsed() > SPIN {
                std::thread::sleep(NAP);
            } else {
                std::thread::yield_now();
            }
        }
    }

    /// For an operation that all processes are known to have come to.
    fn finish<T>(&self, request: Result<Request<H, T>, String>) -> Result<T, String> {
        if let Some(trouble) = self.watch.trouble.get() {
            return Err(trouble.clone());
        }
        let memory = self.wait(request?, Instant::now() + self.watch.patience(), false)?;
        memory.ok_or_else(|| "MPI did not finish a transfer within --ddp-timeout".into())
    }

    fn or_trouble<T>(&self, result: Result<T, String>) -> Option<T> {
        result.map_err(|cause| self.watch.trouble.get_or_init(|| cause)).ok()
    }

    /// Every process's `length`. Each is sent by itself, since a collective would not tell who is missing.
    fn roll_call(&self, length: i32, deadline: Instant) -> Result<Vec<i32>, String> {
        let (Abi { byte, world, .. }, mut requests) = (self.abi, Vec::new());
        for peer in (0..self.size as i32).filter(|peer| *peer != self.rank as i32) {
            // SAFETY: the request holds the four bytes.
            let heard = self.begin(Box::new([0; 4]), |mpi, bytes, request| unsafe {
                (mpi.MPI_Irecv)(bytes.as_mut_ptr(), 4, byte, peer, 0, world, request)
            });
            // SAFETY: the same.
            let said = self.begin(Box::new(length.to_le_bytes()), |mpi, bytes, request| unsafe {
                (mpi.MPI_Isend)(bytes.as_ptr(), 4, byte, peer, 0, world, request)
            });
            requests.push((peer as usize, heard?, said?));
        }
        let (mut lengths, mut absent) = (vec![length; self.size], Vec::new());
        for (peer, heard, said) in requests {
            match self.wait(heard, deadline, true)?.zip(self.wait(said, deadline, true)?) {
                Some((bytes, _)) => lengths[peer] = i32::from_le_bytes(*bytes),
                None => absent.push(peer),
            }
        }
        if absent.is_empty() { Ok(lengths) } else { Err(stalled(&absent)) }
    }
}

impl<H: Copy + Default + Send + Sync + 'static> Link for Mpi<H> {
    fn exchange(&self, own: &[u8], patience: Duration) -> Result<Vec<Vec<u8>>, String> {
        let lengths = self.roll_call(count(own.len())?, Instant::now() + patience)?;
        let mut starts = vec![0];
        for length in &lengths {
            starts.push(count(starts[starts.len() - 1] as usize + *length as usize)?);
        }
        let mut bytes = vec![0; starts[self.size] as usize];
        bytes[starts[self.rank] as usize..][..own.len()].copy_from_slice(own);
        let Abi { byte, world, in_place, .. } = self.abi;
        // SAFETY: the request holds all three lists, and the bytes have room for each process's at its start.
        let request = self.begin((bytes, lengths, starts), |mpi, (bytes, lengths, starts), request| unsafe {
            let (bytes, lengths, starts) = (bytes.as_mut_ptr(), lengths.as_ptr(), starts.as_ptr());
            (mpi.MPI_Iallgatherv)(in_place, 0, byte, bytes, lengths, starts, byte, world, request)
        });
        // After trouble, an earlier collective may still be open on some processes.
        match self.finish(request) {
            Ok((bytes, _, starts)) => {
                Ok(starts.windows(2).map(|ends| bytes[ends[0] as usize..ends[1] as usize].to_vec()).collect())
            }
            Err(cause) if self.watch.trouble.get().is_some() => Err(cause),
            Err(cause) => self.roll_call(0, Instant::now() + super::GRACE).and(Err(cause)),
        }
    }
}

impl<H: Copy + Default + Send + Sync + 'static> Collective<Cpu> for Mpi<H> {
    fn sum(&self, values: Tensor<Cpu, 1>) -> Tensor<Cpu, 1> {
        let (Abi { float, sum, world, in_place, .. }, [length], device) =
            (self.abi, values.dims(), values.device());
        let values: Vec<f32> = values.into_data().into_vec().expect("sums are of f32");
        let request = count(length).and_then(|count| {
            // SAFETY: the request holds that many values.
            self.begin(values, |mpi, values, request| unsafe {
                (mpi.MPI_Iallreduce)(in_place, values.as_mut_ptr().cast(), count, float, sum, world, request)
            })
        });
        let sums = self.or_trouble(self.finish(request)).unwrap_or_else(|| vec![0.0; length]);
        Tensor::from_data(TensorData::new(sums, [length]), (&device, DType::F32))
    }

    fn start_gather(&self, shard: &Tensor<Cpu, 1, Int>, slot: usize) {
        let (Abi { byte, world, in_place, .. }, [words], own) = (self.abi, shard.dims(), shard.to_data());
        let mut whole = vec![0; words * self.size];
        whole[words * self.rank..][..words].copy_from_slice(own.as_slice::<i32>().expect("shards are words"));
        let request = count(4 * words).and_then(|count| {
            // SAFETY: the request holds that many bytes for each process.
            self.begin(whole, |mpi, whole, request| unsafe {
                (mpi.MPI_Iallgather)(
                    in_place,
                    0,
                    byte,
                    whole.as_mut_ptr().cast(),
                    count,
                    byte,
                    world,
                    request,
                )
            })
        });
        lock(&self.slots)[slot] = Slot { words: words * self.size, gather: self.or_trouble(request) };
    }

    fn finish_gather(&self, slot: usize) -> Tensor<Cpu, 1, Int> {
        let Slot { words, gather } = std::mem::take(&mut lock(&self.slots)[slot]);
        let whole = gather.and_then(|request| self.or_trouble(self.finish(Ok(request))));
        let whole = TensorData::new(whole.unwrap_or_else(|| vec![0; words]), [words]);
        Tensor::from_data(whole, (&Default::default(), DType::I32))
    }
}
