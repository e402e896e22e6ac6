//! The software devices, and the settings that put `temper` on them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::tally::Tally;
use super::tools;
use crate::program::{Options, Program, Training};
use crate::workspace;

const CUBLASLT: &str = "libcublasLt.so.13";

pub fn fixture(name: &str) -> PathBuf {
    workspace::path("crates/test-support/fixtures").join(name)
}

pub struct Rig<'a> {
    pub temper: Program<'a>,
    pub tools: PathBuf,
    /// The prefix of cuBLASLt's header and of `cuobjdump`.
    pub inspection: PathBuf,
    scratch: TempDir,
    /// Holds the simulated `libcuda.so` and cuBLASLt.
    driver: PathBuf,
}

impl<'a> Rig<'a> {
    /// The simulated driver must lie beside `temper`, as it does after a build of the workspace.
    pub fn new(temper: &'a Path) -> Result<Self> {
        let ([tools, inspection], scratch) = (tools::set_up()?, tempfile::tempdir()?);
        let (simulator, driver) =
            (temper.with_file_name("libsimulated_cuda.so"), scratch.path().join("driver"));
        fs::create_dir(&driver)?;
        fs::copy(&simulator, driver.join("libcuda.so"))
            .with_context(|| format!("{}: build the whole workspace to get it", simulator.display()))?;
        // One file under two names is loaded once, so both share the card.
        fs::hard_link(driver.join("libcuda.so"), driver.join(CUBLASLT))?;
        // NVRTC's results go by a kernel's whole source, so they can outlive a run. The self-check's verdicts must not.
        let (compiled, cache) = (workspace::cache("gpu-kernels")?, scratch.path().join("cache"));
        fs::create_dir_all(&compiled).and_then(|()| fs::create_dir(&cache))?;
        #[cfg(unix)]
        std::os::unix::fs::symlink(&compiled, cache.join("cuda"))?;
        Ok(Self { temper: Program::Temper(temper), tools, inspection, scratch, driver })
    }

    /// The stand-in for NCCL, which is part of the driver's.
    pub fn nccl(&self) -> PathBuf {
        self.driver.join("libcuda.so")
    }

    fn environment(&self) -> Options {
        let cache = env::var_os("TEMPER_KERNEL_CACHE")
            .map_or_else(|| self.scratch.path().join("cache"), PathBuf::from);
        Options::default().env("TEMPER_KERNEL_CACHE", cache)
    }

    /// What the other devices are held to.
    pub fn cpu(&self) -> Options {
        Options::default().and("--device cpu --dtype f32")
    }

    pub fn lavapipe(&self) -> Options {
        let driver = self.tools.join("share/vulkan/icd.d/lvp_icd.x86_64.json");
        let options = self.environment().and("--device wgpu").env("VK_DRIVER_FILES", driver);
        // The kernels run on so little data that optimising them takes longer than it saves.
        options.env("LD_LIBRARY_PATH", self.tools.join("lib")).env("GALLIVM_PERF", "nopt")
    }

    /// Only the prefix is named, so that temper must find the compiler and its headers as in conda.
    /// Tuning is off because a simulation has no timings to compare, and it interprets PTX, not cubins.
    pub fn card(&self, capability: u32) -> Options {
        (self.environment().and("--device cuda"))
            .env("LD_LIBRARY_PATH", &self.driver)
            .env("CUDA_PATH", &self.tools)
            .env("SIMULATED_CUDA_CAPABILITY", capability.to_string())
            .env("TEMPER_CUBLASLT", self.driver.join(CUBLASLT))
            .env("TEMPER_GPU_DISABLE", "autotune,cubin")
    }

    /// For a check that would only repeat another's self-check.
    pub fn unchecked_card(&self, capability: u32) -> Options {
        self.card(capability).env("TEMPER_GPU_DISABLE", "autotune,cubin,self-check")
    }

    /// A card that loads cubins and allocates, but runs nothing, and so can take a real model's shape.
    pub fn idle_card(&self, capability: u32, mebibytes: u32) -> Options {
        (self.card(capability).env("SIMULATED_CUDA_SKIP", "all"))
            .env("SIMULATED_CUDA_MIB", mebibytes.to_string())
            .env("TEMPER_GPU_DISABLE", "autotune,self-check")
    }

    pub fn train(&self, device: &Options, options: &Options, steps: usize) -> Result<Training> {
        self.temper.train(&device.then(options), &self.folder()?.join("run"), steps)
    }

    /// What `run` gives with `card`'s options, and what it asks of the driver.
    pub fn count<T>(&self, card: &Options, run: impl FnOnce(&Options) -> Result<T>) -> Result<(T, Tally)> {
        let path = self.folder()?.join("counts.json");
        let result = run(&card.env("SIMULATED_CUDA_COUNTS", &path))?;
        let counts = fs::read(&path).context("the driver wrote no counts")?;
        Ok((result, serde_json::from_slice(&counts).context("reading the driver's counts")?))
    }

    pub fn folder(&self) -> Result<PathBuf> {
        Ok(tempfile::tempdir_in(&self.scratch)?.keep())
    }

    /// A bare config, for which `bench` makes up weights.
    pub fn config(&self, config: &serde_json::Value) -> Result<PathBuf> {
        let path = self.folder()?.join("config.json");
        fs::write(&path, config.to_string())?;
        Ok(path)
    }
}
