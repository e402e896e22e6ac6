//! What the GPU backends share.

use std::path::PathBuf;

use burn::tensor::backend::Backend;
use cubecl::{MemoryAllocationMode, Runtime};
use kernels::cube::pool;

use super::guarded::{Guarded, Watched};
use super::{DeviceChoice, Load, OnBackend, caches, faults};
use crate::executor::Executor;
use crate::{Error, Precision, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Api {
    #[cfg(feature = "cuda")]
    Cuda(usize),
    #[cfg(feature = "wgpu")]
    Wgpu,
}

/// A GPU that has started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gpu {
    api: Api,
    /// Tells its caches from those of any other card, driver or version of the kernels.
    fingerprint: u64,
    total_bytes: Option<u64>,
    has_bf16: bool,
    has_f16: bool,
}

/// Evaluates `$body` with the backend's runtime as `$runtime`, and its device as `$device`.
macro_rules! on_runtime {
    ($gpu:expr, |$runtime:ident, $device:ident| $body:expr) => {
        match $gpu.api {
            #[cfg(feature = "cuda")]
            Api::Cuda(index) => {
                type $runtime = cuda_runtime::Runtime;
                let $device = &cuda_runtime::CudaDevice { index };
                $body
            }
            #[cfg(feature = "wgpu")]
            Api::Wgpu => {
                type $runtime = cubecl::wgpu::WgpuRuntime;
                let $device = &cubecl::wgpu::WgpuDevice::DefaultDevice;
                $body
            }
        }
    };
}

/// The stream of a card that has started.
#[cfg(feature = "cuda")]
pub(crate) fn stream(index: usize) -> cuda_runtime::Stream {
    let client = cuda_runtime::Runtime::client(&cuda_runtime::CudaDevice { index });
    cuda_runtime::Stream::of(&client).expect("it is that runtime's client")
}

/// What to say if so many of cuBLASLt's algorithms have failed their check.
pub(super) fn rejection(algorithms: usize) -> Option<String> {
    (algorithms > 0).then(|| {
        format!(
            "{algorithms} of cuBLASLt's algorithms gave wrong results when they were tried, and are not used"
        )
    })
}

impl Gpu {
    /// `identity` names the card and all that compiles for it. cubecl claims bf16 on cards that only
    /// emulate it, so `may_have_bf16` has the last word.
    pub(super) fn start(
        api: Api,
        identity: &str,
        total_bytes: Option<u64>,
        may_have_bf16: bool,
    ) -> Result<Self, String> {
        let fingerprint = caches::fingerprint(identity);
        let mut gpu = Self { api, fingerprint, total_bytes, has_bf16: false, has_f16: false };
        caches::activate(fingerprint, gpu.choice() != DeviceChoice::Wgpu)?;
        let has = |precision: Precision| {
            on_runtime!(gpu, |R, device| kernels::cube::Gpu::<R>::supports_dtype(device, precision.dtype()))
        };
        let types = faults::catch(|| (has(Precision::Bf16) && may_have_bf16, has(Precision::F16)));
        (gpu.has_bf16, gpu.has_f16) = types.map_err(|fault| format!("the device did not start: {fault}"))?;
        Ok(gpu)
    }

    pub(super) fn precision(self, asked: Option<Precision>) -> Result<Precision> {
        let all = [(Precision::Bf16, self.has_bf16), (Precision::F16, self.has_f16), (Precision::F32, true)];
        let had: Vec<_> = all.into_iter().filter_map(|(precision, has)| has.then_some(precision)).collect();
        match asked {
            Some(asked) if !had.contains(&asked) => {
                let cause = format!("this device has no {asked}; use {}", had[0]);
                Err(Error::Option { option: "dtype", cause })
            }
            _ => Ok(asked.unwrap_or(had[0])),
        }
    }

    fn run_unguarded<T: OnBackend>(self, task: T) -> T::Output {
        on_runtime!(self, |R, device| task.run::<kernels::cube::Gpu<R>>(device))
    }

    pub(super) fn run<T: OnBackend>(self, task: T) -> Result<T::Output> {
        self.attempt(task).map_err(|fault| self.give_up(&fault, "close other programs that use it"))
    }

    /// The error of work that nothing will retry. Other work may use the device again.
    fn give_up(self, fault: &str, remedy: &str) -> Error {
        let error = self.describe(fault, remedy);
        drop(faults::catch(|| self.recover()));
        error
    }

    /// The same, with a fault in its own words.
    pub(super) fn attempt<T: OnBackend>(self, task: T) -> Result<T::Output, String> {
        faults::catch(|| self.run_unguarded(task))
    }

    /// Clears what a fault left behind, unless that was the end of this process's use of the device.
    pub(super) fn require_sound(self) -> Result<(), String> {
        drop(faults::catch(|| self.wait()));
        faults::catch(|| {
            self.recover();
            self.wait();
        })
    }

    /// How another process chooses it.
    pub(super) fn choice(self) -> DeviceChoice {
        match self.api {
            #[cfg(feature = "cuda")]
            Api::Cuda(index) => DeviceChoice::Cuda(index),
            #[cfg(feature = "wgpu")]
            Api::Wgpu => DeviceChoice::Wgpu,
        }
    }

    pub(super) fn cache_folder(self) -> PathBuf {
        caches::folder(self.fingerprint)
    }

    pub(super) fn tensor_cores(self, dtype: burn::tensor::DType) -> Option<&'static str> {
        on_runtime!(self, |R, device| kernels::cube::tensor_cores::<R>(device, dtype))
    }

    pub(super) fn load(self, load: Load<'_>) -> Result<Box<dyn Executor>> {
        let events = &mut |event| faults::let_through(|| (load.events)(event));
        self.release();
        self.allocate_exactly(true);
        let loaded = faults::catch(|| {
            let executor = self.run_unguarded(Load { path: load.path, options: load.options, events });
            self.wait();
            executor
        });
        let remedy = match load.options.quantization {
            models::Quantization::Nf4 => "use a smaller model, or close other programs that use the card",
            _ => "use --quantization nf4, or a smaller model",
        };
        let executor = loaded.map_err(|fault| self.give_up(&fault, remedy));
        self.allocate_exactly(false);
        Ok(Box::new(Guarded::new(executor??, Box::new(self))))
    }

    pub(super) fn most_reserved(self) -> u64 {
        on_runtime!(self, |R, device| pool::most_reserved::<R>(device))
    }

    /// What no process holds, where the driver tells.
    pub(super) fn free_bytes(self) -> Option<u64> {
        match self.api {
            #[cfg(feature = "cuda")]
            Api::Cuda(index) => faults::catch(|| stream(index).free_bytes()).flatten().ok(),
            #[cfg(feature = "wgpu")]
            Api::Wgpu => None,
        }
    }

    /// How many of cuBLASLt's algorithms have failed their check in this process.
    pub(super) fn rejected_algorithms(self) -> usize {
        match self.api {
            #[cfg(feature = "cuda")]
            Api::Cuda(index) => stream(index).rejected_algorithms(),
            #[cfg(feature = "wgpu")]
            Api::Wgpu => 0,
        }
    }

    /// What is free, and what this process holds in tensors.
    pub(super) fn available_bytes(self) -> Option<u64> {
        Some(self.free_bytes()? + faults::catch(|| self.reserved_bytes()).ok()??)
    }

    fn reserved_bytes(self) -> Option<u64> {
        Some(on_runtime!(self, |R, device| R::client(device).memory_usage()).ok()?.bytes_reserved)
    }

    pub(super) fn mark_capture(self, is_open: bool) -> Result<()> {
        let mark = || match self.api {
            #[cfg(feature = "cuda")]
            Api::Cuda(index) => stream(index).mark_capture(is_open),
            #[cfg(feature = "wgpu")]
            Api::Wgpu => _ = is_open,
        };
        faults::catch(mark).map_err(|fault| self.explain(&fault))
    }

    /// `remedy` is for a lack of memory.
    pub(super) fn describe(self, fault: &str, remedy: &str) -> Error {
        // A panic's own words may leave out the lack of memory that led to it.
        let pending = || faults::refused_bytes(&faults::catch(|| self.wait()).err()?);
        let Some(needed) = faults::refused_bytes(fault).or_else(pending) else {
            return Error::Device(format!(
                "the GPU failed: {fault}; `temper doctor` checks it and its kernels"
            ));
        };
        let mebibytes = |bytes: u64| bytes.div_ceil(1 << 20);
        let mut cause = needed
            .map_or("more was needed".into(), |bytes| format!("{} MiB more was needed", mebibytes(bytes)));
        // Asking runs what was still queued, whose own faults only follow from this one.
        let mut reserved = None;
        drop(faults::catch(|| reserved = self.reserved_bytes()));
        if let Some(reserved) = reserved {
            cause += &format!(" with {} MiB in use", mebibytes(reserved));
        }
        if let Some(total) = self.total_bytes {
            cause += &format!(", on a card of {} MiB", mebibytes(total));
        }
        Error::OutOfMemory { cause, remedy: remedy.into() }
    }
}

impl Watched for Gpu {
    fn wait(&self) {
        on_runtime!(self, |R, device| cubecl::future::block_on(R::client(device).sync()))
            .expect("the device failed");
    }

    fn allocate_exactly(&self, is_exact: bool) {
        let mode = if is_exact { MemoryAllocationMode::Persistent } else { MemoryAllocationMode::Auto };
        on_runtime!(self, |R, device| {
            let client = R::client(device);
            client.memory_cleanup();
            // SAFETY: the mode belongs to this thread's stream, and every caller sets it back.
            unsafe { client.allocation_mode(mode) };
        });
    }

    fn release(&self) {
        on_runtime!(self, |R, device| pool::release::<R>(device));
    }

    fn recover(&self) {
        on_runtime!(self, |R, device| pool::recover::<R>(device));
    }

    fn free_bytes(&self) -> Option<u64> {
        Gpu::free_bytes(*self)
    }

    fn explain(&self, fault: &str) -> Error {
        let remedy = "lower --max-length or --micro-batch-tokens (for `bench`, --per-device-train-batch-size), \
                      and use --gradient-checkpointing true and --quantization nf4";
        self.describe(fault, remedy)
    }
}
