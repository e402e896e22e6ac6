//! What this machine has, what it lacks, and whether the kernels are right on it.

use std::fmt;

use clap::{ArgAction, Args};
use kernels::check::Depth;
use serde::Serialize;

use super::choice::DeviceChoice;
use super::finding::Finding;
use super::suite::{Case, Comparison};
use super::{Device, cpu};
use crate::{Event, Precision, Result};

/// What to examine.
#[derive(Debug, Clone, Default, PartialEq, Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct DoctorConfig {
    /// Whose kernels to check
    #[arg(long, value_name = "auto|cpu|cuda|cuda:N|wgpu", default_value_t)]
    pub device: DeviceChoice,

    /// The type of activations [default: the device's best]
    #[arg(long, value_enum)]
    pub dtype: Option<Precision>,

    /// Check each kernel at a model's shapes only, and not at its edges
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub quick: bool,
}

/// How one kernel compares with its reference.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelVerdict {
    /// The kernel.
    pub name: String,
    /// The results that were compared.
    pub comparisons: usize,
    /// The largest relative error, which is infinite if a result was missing or not a number.
    pub error: f32,
    /// The largest that rounding explains.
    pub tolerance: f32,
    /// The cases that went beyond it.
    pub failures: Vec<String>,
}

/// The result of [`doctor`]. Its `Display` is a report for a person to read.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The devices and libraries.
    pub findings: Vec<Finding>,
    /// The device whose kernels were checked.
    pub device: Option<String>,
    /// The type that they were checked in.
    pub dtype: Option<Precision>,
    /// The tensor-core instructions of attention and the adapters: `mma`, `cmma` or none.
    pub tensor_cores: Option<&'static str>,
    /// Each kernel's result.
    pub kernels: Vec<KernelVerdict>,
    /// Why the device could not be used, or the first fault that it reported.
    pub fault: Option<String>,
}

impl Diagnosis {
    /// Whether the device works, and every kernel agreed with its reference.
    pub fn is_healthy(&self) -> bool {
        self.problem().is_none()
    }

    /// What is wrong otherwise, in a line.
    pub fn problem(&self) -> Option<String> {
        let failed = self.kernels.iter().filter(|kernel| !kernel.failures.is_empty());
        let names = failed.map(|kernel| kernel.name.as_str()).collect::<Vec<_>>().join(", ");
        if names.is_empty() {
            return self.fault.clone();
        }
        let cause = self.fault.as_deref().unwrap_or("some kernels gave wrong results");
        Some(format!("{cause}; training will avoid {names}"))
    }

    fn check(&mut self, config: &DoctorConfig, on_event: &mut dyn FnMut(Event)) -> Result<()> {
        let (device, description) = Device::choose(config.device)?;
        let precision = device.precision(config.dtype)?;
        on_event(Event::Notice(format!("checking every kernel on {description}")));
        (self.device, self.dtype) = (Some(description), Some(precision));
        let depth = if config.quick { Depth::Quick } else { Depth::Full };
        let cases = Case::all(depth, precision.dtype(), |_| true);
        match device {
            Device::Cpu => cases.into_iter().try_for_each(|case| {
                device.run(case).map(|all| all.into_iter().for_each(|comparison| self.add(comparison)))
            }),
            #[cfg(feature = "gpu")]
            Device::Gpu(gpu) => {
                let rejected = super::self_check::examine(gpu, cases, |comparison, fault| {
                    self.add(comparison);
                    self.fault = self.fault.take().or(fault);
                })?;
                let rejection = super::gpu::rejection(rejected);
                self.findings.extend(rejection.map(|why| Finding::new("cuBLASLt's algorithms", Err(why))));
                self.tensor_cores = gpu.tensor_cores(precision.dtype());
                Ok(())
            }
        }
    }

    fn add(&mut self, outcome: Comparison) {
        let (name, tolerance) = (&outcome.kernel, outcome.tolerance);
        let index = self.kernels.iter().position(|kernel| kernel.name == *name).unwrap_or_else(|| {
            self.kernels.push(KernelVerdict {
                name: name.clone(),
                comparisons: 0,
                error: 0.0,
                tolerance,
                failures: Vec::new(),
            });
            self.kernels.len() - 1
        });
        let kernel = &mut self.kernels[index];
        (kernel.comparisons, kernel.error) =
            (kernel.comparisons + 1, kernel.error.max(outcome.error.unwrap_or(f32::INFINITY)));
        if !outcome.passed() && kernel.failures.last() != Some(&outcome.case) {
            kernel.failures.push(outcome.case);
        }
    }
}

/// Lists the devices and libraries, and runs every kernel against its reference on the chosen device.
pub fn doctor(config: &DoctorConfig, mut on_event: impl FnMut(Event)) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    diagnosis.findings.push(Finding::new("cpu", cpu::open().map_err(|fault| fault.to_string())));
    #[cfg(feature = "cuda")]
    diagnosis.findings.extend(super::cuda::findings());
    #[cfg(feature = "wgpu")]
    diagnosis.findings.extend(super::wgpu::findings());
    diagnosis.findings.push(Finding::new("MPI", crate::collective::describe_mpi()));
    for (feature, built) in [("cuda", cfg!(feature = "cuda")), ("wgpu", cfg!(feature = "wgpu"))] {
        let absent = Err(format!("not in this build; build with `--features {feature}`"));
        diagnosis.findings.extend((!built).then(|| Finding::new(feature, absent)));
    }
    if let Err(error) = diagnosis.check(config, &mut on_event) {
        diagnosis.fault = Some(error.to_string());
    }
    diagnosis
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { subject, present, detail } in &self.findings {
            writeln!(formatter, "{:<8}{subject}: {detail}", if *present { "found" } else { "missing" })?;
        }
        let (Some(device), Some(dtype)) = (&self.device, &self.dtype) else { return Ok(()) };
        let cores = self.tensor_cores.map(|name| format!(", tensor cores by {name}")).unwrap_or_default();
        writeln!(formatter, "\nkernels on {device}, in {dtype}{cores}:")?;
        for KernelVerdict { name, comparisons, error, tolerance, failures } in &self.kernels {
            let verdict = if failures.is_empty() { "ok" } else { "FAILED" };
            writeln!(
                formatter,
                "{verdict:<8}{name:<19}{comparisons:>3} comparisons, error {error:.1e} of {tolerance:.0e} allowed"
            )?;
            failures.iter().try_for_each(|case| writeln!(formatter, "          {case:.200}"))?;
        }
        Ok(())
    }
}
