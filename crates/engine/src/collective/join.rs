//! From a launcher's variables to a device of one's own, and a connection to the others.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::placement::{Launcher, Placement};
use super::rendezvous::Rendezvous;
use super::world::{Peers, Watch, World, lock};
use super::{Link, mpi};
use crate::{Device, DeviceChoice, Error, Result};

/// A process joins once, however many runs it then makes.
static JOINED: Mutex<Option<(&'static World, (Device, String))>> = Mutex::new(None);

/// What a process has to itself, or shares with its neighbours.
#[derive(Serialize, Deserialize)]
struct Seat {
    host: Option<String>,
    /// The cores that it may use, as the kernel lists them.
    cores: Option<String>,
    card: Option<[u8; 16]>,
}

impl Seat {
    fn of(device: Device) -> Self {
        let (host, cores) = (platform::process::host_name(), platform::process::allowed_cores());
        Self { host, cores, card: device.card().map(|(_, uuid)| uuid) }
    }
}

impl World {
    /// The job that this process belongs to, and its device there. Started alone, it takes the device of `choice`.
    ///
    /// As one of several, it takes the card that is as far after that one as its rank on its machine says. It then
    /// waits for any other process for at most `patience`, here and in every later exchange.
    pub fn join(choice: DeviceChoice, patience: Duration) -> Result<(&'static Self, (Device, String))> {
        let Some(placement) = Placement::from_env()? else {
            return Ok((Self::alone(), Device::choose(choice)?));
        };
        let mut joined = lock(&JOINED);
        let (world, device) = match joined.clone() {
            Some(earlier) => earlier,
            None => {
                let device = Device::choose_among_several(choice, placement.local_rank)?;
                joined.insert((connect(&placement, device.0, patience)?, device)).clone()
            }
        };
        world.peers.iter().for_each(|peers| peers.watch.set_patience(patience));
        Ok((world, device))
    }

    /// The job that this process has joined, if any.
    pub fn joined() -> &'static Self {
        lock(&JOINED).as_ref().map_or(Self::alone(), |(world, _)| world)
    }
}

fn connect(placement: &Placement, device: Device, patience: Duration) -> Result<&'static World> {
    let Placement { rank, size, local_rank, launcher } = *placement;
    let (watch, lost, collective) = (Arc::<Watch>::default(), Arc::<OnceLock<_>>::default(), OnceLock::new());
    watch.set_patience(patience);
    let link: Arc<dyn Link> = match (device == Device::Cpu, launcher) {
        (true, Launcher::Torchrun) => {
            return Err(Error::Device(format!(
                "this is one of {size} processes on the CPU, which only MPI can join; start them with \
                 --nproc-per-node or mpiexec, in place of torchrun"
            )));
        }
        (false, Launcher::Torchrun | Launcher::Slurm) => {
            let (place, job) = placement.meeting_place()?;
            Arc::new(Rendezvous::meet(place, &job, [rank, size], patience).map_err(Error::Lost)?)
        }
        (is_cpu, _) => {
            let (link, on_cpu) = mpi::start(placement, watch.clone(), lost.clone()).map_err(Error::Device)?;
            if is_cpu {
                collective.get_or_init(|| Box::new(on_cpu) as _);
            }
            link
        }
    };
    let (flush, lender, failure) = Default::default();
    let peers =
        Peers { link, watch, collective, flush, lender, lost, failure, last_busy: Instant::now().into() };
    let mut world = World { rank, size, local_rank, local_size: 1, peers: Some(peers) };

    let seats = world.gather(Seat::of(device))?;
    let neighbours = || seats.iter().filter(|seat| seat.host == seats[rank].host);
    world.local_size = neighbours().count();
    check_cards(&seats)?;
    share_cores(neighbours().filter(|seat| seat.cores == seats[rank].cores).count());
    #[cfg(feature = "cuda")]
    if let Some((card, _)) = device.card() {
        super::nccl::start(&world, card)?;
    }
    Ok(Box::leak(Box::new(world)))
}

fn check_cards(seats: &[Seat]) -> Result<()> {
    for (rank, seat) in seats.iter().enumerate() {
        if seat.card.is_some() != seats[0].card.is_some() {
            let cause =
                format!("only one of processes 0 and {rank} has a GPU; all need the same kind of device");
            return Err(Error::Device(cause));
        }
        if let Some(other) =
            seats[..rank].iter().position(|other| seat.card.is_some() && other.card == seat.card)
        {
            return Err(Error::Device(format!(
                "processes {other} and {rank} have the same GPU; start no more processes on a machine than it has \
                 GPUs, and check CUDA_VISIBLE_DEVICES"
            )));
        }
    }
    Ok(())
}

/// Threads that outnumber the cores would wait for one another in every kernel.
fn share_cores(processes: usize) {
    if std::env::var_os("RAYON_NUM_THREADS").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // A program that has made its own pool keeps it.
        drop(rayon::ThreadPoolBuilder::new().num_threads((cores / processes).max(1)).build_global());
    }
}
