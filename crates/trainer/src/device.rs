//! Choosing a device. Each backend is instantiated here, and nowhere else.

use std::path::Path;

use kernels::cpu::Isa;

use crate::engine::{BurnEngine, Engine};
use crate::event::Events;
use crate::{DeviceChoice, Error, Precision, Quantization, Result, memory};

/// A device that is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Device {
    Cpu,
    #[cfg(feature = "cuda")]
    Cuda(usize),
}

impl Device {
    /// The device, and a line that says what was chosen.
    pub fn choose(choice: DeviceChoice) -> Result<(Self, String)> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let cpu = format!("cpu ({}, {threads} cores)", Isa::current());
        match choice {
            DeviceChoice::Cpu => Ok((Self::Cpu, cpu)),
            DeviceChoice::Auto => {
                Ok(cuda(0).unwrap_or_else(|why| (Self::Cpu, format!("{cpu}, because {why}"))))
            }
            DeviceChoice::Cuda(number) => cuda(number).map_err(|why| {
                Error::Device(format!("--device cuda: {why}; use --device cpu or auto instead"))
            }),
            DeviceChoice::Wgpu => Err(Error::Device("--device wgpu: this build has no wgpu backend".into())),
        }
    }

    pub fn best_precision(self) -> Precision {
        Precision::Bf16
    }

    pub fn load(
        self,
        folder: &Path,
        quantization: Quantization,
        precision: Precision,
        events: Events<'_>,
    ) -> Result<Box<dyn Engine>> {
        match self {
            Self::Cpu => {
                memory::keep_freed_memory();
                BurnEngine::<kernels::Cpu>::load(folder, quantization, precision, &Default::default(), events)
            }
            #[cfg(feature = "cuda")]
            Self::Cuda(index) => {
                let mut device = burn::tensor::Device::<kernels::Cuda>::default();
                device.index = index;
                BurnEngine::<kernels::Cuda>::load(folder, quantization, precision, &device, events)
            }
        }
    }

    pub fn memory_in_use(self) -> Option<u64> {
        if self == Self::Cpu { memory::resident_bytes() } else { None }
    }
}

#[cfg(not(feature = "cuda"))]
fn cuda(_number: usize) -> Result<(Device, String), String> {
    Err("this build has no CUDA backend".into())
}

/// Asks the driver first, because burn panics without one.
#[cfg(feature = "cuda")]
fn cuda(number: usize) -> Result<(Device, String), String> {
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    let mut count = 0;
    // SAFETY: this is NVIDIA's driver, whose two functions have these signatures in every release.
    let status = unsafe {
        let driver =
            libloading::Library::new(name).map_err(|_| format!("there is no NVIDIA driver ({name})"))?;
        let driver = Box::leak(Box::new(driver));
        let init = driver
            .get::<unsafe extern "system" fn(u32) -> i32>(b"cuInit")
            .map_err(|error| error.to_string())?;
        let device_count = driver
            .get::<unsafe extern "system" fn(*mut i32) -> i32>(b"cuDeviceGetCount")
            .map_err(|error| error.to_string())?;
        match init(0) {
            0 => device_count(&mut count),
            status => status,
        }
    };
    match status {
        0 if number < count as usize => Ok((Device::Cuda(number), format!("cuda:{number}"))),
        0 => Err(format!("the NVIDIA driver has {count} device(s)")),
        _ => Err(format!("the NVIDIA driver did not start (error {status})")),
    }
}
