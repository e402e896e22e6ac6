//! Finding NCCL.

use std::path::PathBuf;

use libloading::Library;

use super::sys::{self, Functions, UniqueId};
use crate::card::driver_version;
use crate::driver::Result;
use crate::toolkit::libraries_named;
use crate::version::Version;

/// NCCL, loaded.
#[derive(Debug)]
pub struct NcclLibrary {
    /// Its release.
    pub version: Version,
    /// Its file, or the name that the system resolved.
    pub path: PathBuf,
    pub(super) functions: Functions,
}

pub(super) fn check(status: i32, doing: &str) -> Result {
    let kind = match status {
        sys::ncclSuccess => return Ok(()),
        1 => "a CUDA error",
        2 => "an error of the system or the network",
        4 | 5 => "an invalid use",
        6 => "the loss of another process",
        _ => "an error of its own",
    };
    Err(format!("NCCL met {kind} (status {status}) while {doing}; NCCL_DEBUG=WARN makes it say more"))
}

impl NcclLibrary {
    const VARIABLE: &str = "TEMPER_NCCL";

    /// The first that loads, or how to install one.
    pub fn find() -> Result<Self> {
        if let Some(path) =
            std::env::var_os(Self::VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
        {
            let refusal =
                format!("no NCCL loads from {} (correct or unset {})", path.display(), Self::VARIABLE);
            return Self::load(path).ok_or(refusal);
        }
        libraries_named("libnccl.so.2").into_iter().find_map(Self::load).ok_or_else(|| {
            let major = driver_version().map_or(13, |driver| driver.0.min(13));
            format!(
                "NCCL is missing (in an active environment run `pip install nvidia-nccl-cu{major}` or \
                 `conda install -c conda-forge nccl cuda-version={major}`)"
            )
        })
    }

    fn load(path: PathBuf) -> Option<Self> {
        let mut number = 0;
        // SAFETY: a library of this name is NCCL, and the pointer is to a live integer.
        let functions = unsafe {
            let functions = Functions::load(Library::new(&path).ok()?).ok()?;
            check((functions.ncclGetVersion)(&raw mut number), "giving its version").ok()?;
            functions
        };
        Some(Self { version: Version(number as u32 / 10_000, number as u32 / 100 % 100), path, functions })
    }

    /// What one process makes, and all give to [`Communicator::join`](super::Communicator::join).
    pub fn new_id(&self) -> Result<Vec<u8>> {
        let mut id = UniqueId { internal: [0; 128] };
        // SAFETY: the pointer is to a live id.
        check(unsafe { (self.functions.ncclGetUniqueId)(&raw mut id) }, "starting")
            .map(|()| id.internal.into())
    }
}
