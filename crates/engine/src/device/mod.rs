//! Choosing a device. Each backend is instantiated here, and nowhere else.

#[cfg(feature = "gpu")]
mod caches;
mod choice;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod doctor;
// These two are always compiled, so that any build holds `Guarded` to the `Executor` trait.
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod faults;
mod finding;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod guarded;
mod matmul;
#[cfg(feature = "cuda")]
mod presence;
#[cfg(feature = "gpu")]
mod self_check;
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod suite;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::path::Path;

use models::LoadOptions;
use nf4_quant::Nf4Backend;

use crate::event::Events;
use crate::executor::{BurnExecutor, Executor};
use crate::{Error, Precision, Result};
pub use choice::DeviceChoice;
pub use doctor::{Diagnosis, DoctorConfig, KernelVerdict, doctor};
pub use finding::Finding;
#[cfg(feature = "cuda")]
pub(crate) use gpu::stream as cuda_stream;

/// A device that is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The processor.
    Cpu,
    /// A card that has started.
    #[cfg(feature = "gpu")]
    Gpu(gpu::Gpu),
}

/// What a model is loaded for, besides passes with no gradient. A GPU's check leaves out the other kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Purpose {
    /// Whether it takes steps.
    pub trains: bool,
    /// Whether it generates.
    pub samples: bool,
}

impl Purpose {
    /// All three verbs.
    pub const ANY: Self = Self { trains: true, samples: true };
}

/// Lets this program check a GPU's kernels in child processes, which are copies of itself. Call it first in `main`.
///
/// In such a child it never returns. A kernel that crashes, hangs or reads a wrong address then ends only the child,
/// and gives way to a slower one.
///
/// A program that has not called it, such as a test, is never started again. It checks in its own process, one case
/// at a time and with no time limit. Wrong results still make a kernel give way. A fault that ends the process's use
/// of the card is an error, and is recorded, so that the next start gets further.
pub fn host_self_checks() {
    #[cfg(feature = "gpu")]
    self_check::host();
}

/// Work that any backend can do.
trait OnBackend {
    type Output;

    fn run<B: Nf4Backend>(self, device: &B::Device) -> Self::Output;
}

impl Device {
    /// The device, and a line that says what was chosen. `auto` takes the CPU only if there is no NVIDIA card.
    pub fn choose(choice: DeviceChoice) -> Result<(Self, String)> {
        let refused = |why| Error::Device(format!("--device {choice}: {why}; --device cpu needs no GPU"));
        match choice {
            DeviceChoice::Cpu => Ok((Self::Cpu, cpu::open()?)),
            DeviceChoice::Auto => Self::cuda(0).or_else(|why| {
                #[cfg(feature = "cuda")]
                cuda::require_no_card(&why)?;
                Self::cpu_because(&why)
            }),
            DeviceChoice::Cuda(number) => Self::cuda(number).map_err(refused),
            DeviceChoice::Wgpu => Self::wgpu().map_err(refused),
        }
    }

    /// The same, for work so short that `auto` may as well take the CPU beside a card that cannot be used.
    pub fn choose_leniently(choice: DeviceChoice) -> Result<(Self, String)> {
        match choice {
            DeviceChoice::Auto => Self::cuda(0).or_else(|why| Self::cpu_because(&why)),
            _ => Self::choose(choice),
        }
    }

    fn cpu_because(why: &str) -> Result<(Self, String)> {
        Ok((Self::Cpu, format!("{}, because {why}", cpu::open()?)))
    }

    #[cfg(not(feature = "cuda"))]
    fn cuda(_number: usize) -> Result<(Self, String), String> {
        Err("this build has no CUDA backend".into())
    }

    #[cfg(feature = "cuda")]
    fn cuda(number: usize) -> Result<(Self, String), String> {
        cuda::open(number).map(|(gpu, description)| (Self::Gpu(gpu), description))
    }

    #[cfg(not(feature = "wgpu"))]
    fn wgpu() -> Result<(Self, String), String> {
        Err("this build has no wgpu backend (build with `--features wgpu`)".into())
    }

    #[cfg(feature = "wgpu")]
    fn wgpu() -> Result<(Self, String), String> {
        wgpu::open().map(|(gpu, description)| (Self::Gpu(gpu), description))
    }

    /// Its number among the CUDA cards, and what tells it from any other card.
    pub(crate) fn card(self) -> Option<(usize, [u8; 16])> {
        #[cfg(feature = "cuda")]
        if let Self::Gpu(gpu) = self
            && let DeviceChoice::Cuda(index) = gpu.choice()
        {
            return Some((index, gpu::stream(index).card().uuid));
        }
        None
    }

    /// The device of the process that is `local_rank` on its machine, which takes the card that many further on.
    pub(crate) fn choose_among_several(choice: DeviceChoice, local_rank: usize) -> Result<(Self, String)> {
        #[cfg(feature = "cuda")]
        let cards = cuda_runtime::Card::all().map_or(0, |cards| cards.len());
        #[cfg(not(feature = "cuda"))]
        let cards = 0;
        // A scheduler may show each process its own card alone.
        let further = if cards > 1 { local_rank } else { 0 };
        match choice {
            DeviceChoice::Wgpu => {
                Err(Error::Option { option: "device", cause: "several processes need cuda or cpu".into() })
            }
            DeviceChoice::Cuda(first) => Self::choose(DeviceChoice::Cuda(first.saturating_add(further))),
            DeviceChoice::Auto if further > 0 => Self::choose(DeviceChoice::Cuda(further)),
            _ => Self::choose(choice),
        }
    }

    /// Whether `choice` means the CPU. This starts no card.
    pub fn means_cpu(choice: DeviceChoice) -> bool {
        #[cfg(feature = "cuda")]
        let has_no_card = || cuda::require_no_card("").is_ok();
        #[cfg(not(feature = "cuda"))]
        let has_no_card = || true;
        choice == DeviceChoice::Cpu || choice == DeviceChoice::Auto && has_no_card()
    }

    /// The type that was asked for, if the device has it, or else the best that it has.
    pub fn precision(self, asked: Option<Precision>) -> Result<Precision> {
        match self {
            Self::Cpu => Ok(asked.unwrap_or(Precision::Bf16)),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.precision(asked),
        }
    }

    /// The same for `model`, which gets f16 only by asking if it would overflow there.
    pub fn precision_for(self, model: &models::ModelConfig, asked: Option<Precision>) -> Result<Precision> {
        let found = self.precision(asked)?;
        Ok(if asked.is_none() && found == Precision::F16 && model.overflows_f16 {
            Precision::F32
        } else {
            found
        })
    }

    /// Does `task` here. A GPU's faults become errors.
    fn run<T: OnBackend>(self, task: T) -> Result<T::Output> {
        match self {
            Self::Cpu => Ok(task.run::<kernels::Cpu>(&Default::default())),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.run(task),
        }
    }

    /// Loads the model at `path`. A GPU's kernels are checked first, once for each device and version.
    pub(crate) fn load(
        self,
        path: &Path,
        options: &LoadOptions,
        #[cfg_attr(not(feature = "gpu"), allow(unused_variables))] purpose: Purpose,
        events: Events<'_>,
    ) -> Result<Box<dyn Executor>> {
        match self {
            Self::Cpu => {
                platform::memory::keep_freed_memory();
                self.run(Load { path, options, events })?
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => self_check::around(gpu, (path, options, purpose), events, |events| {
                gpu.load(Load { path, options, events })
            }),
        }
    }

    /// All that a run may use: what is free, and what this process already has.
    pub fn memory_available(self) -> Option<u64> {
        match self {
            Self::Cpu => platform::memory::available_bytes(),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.available_bytes(),
        }
    }

    /// The process's resident memory, or the most that it has reserved on a GPU.
    pub fn memory_in_use(self) -> Option<u64> {
        match self {
            Self::Cpu => platform::memory::resident_bytes(),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => Some(gpu.most_reserved()),
        }
    }

    /// The most that has been in use at once.
    pub fn peak_memory(self) -> Option<u64> {
        if self == Self::Cpu { platform::memory::peak_bytes() } else { self.memory_in_use() }
    }

    /// Something that has gone wrong in the work so far, and has cost only speed.
    pub fn warning(self) -> Option<String> {
        match self {
            Self::Cpu => None,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu::rejection(gpu.rejected_algorithms()),
        }
    }

    /// Times `[rows, inputs]·[outputs, inputs]ᵀ`, and gives its operations a second.
    pub fn matmul_rate(
        self,
        rows: usize,
        [outputs, inputs]: [usize; 2],
        precision: Precision,
    ) -> Result<f64> {
        #[cfg(feature = "gpu")]
        if let Self::Gpu(gpu) = self {
            guarded::Watched::release(&gpu);
        }
        self.run(matmul::Rate { rows, inputs, outputs, dtype: precision.dtype() })
    }

    /// Does `work` as the range that a profiler captures, on devices that have such ranges.
    pub fn captured<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        #[cfg(feature = "gpu")]
        if let Self::Gpu(gpu) = self {
            gpu.mark_capture(true)?;
            let result = work()?;
            return gpu.mark_capture(false).map(|()| result);
        }
        work()
    }
}

struct Load<'a> {
    path: &'a Path,
    options: &'a LoadOptions,
    events: Events<'a>,
}

impl OnBackend for Load<'_> {
    type Output = Result<Box<dyn Executor>>;

    fn run<B: Nf4Backend>(self, device: &B::Device) -> Self::Output {
        BurnExecutor::<B>::load(self.path, self.options, device, self.events)
    }
}
