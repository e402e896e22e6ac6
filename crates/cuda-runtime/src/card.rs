//! What NVIDIA's driver says of itself and of its cards.

use std::fmt;

use cudarc::driver::result::{self, DriverError, device};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use crate::version::Version;

/// An NVIDIA GPU.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Card {
    /// Its place among the cards that the driver shows.
    pub index: usize,
    /// Its product name.
    pub name: String,
    /// What tells it from every other card.
    pub uuid: [u8; 16],
    /// Its compute capability.
    pub capability: Version,
    /// All of its memory.
    pub bytes: u64,
    /// Its streaming multiprocessors.
    pub processors: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// Whether it allocates in a stream's order. Some virtual GPUs do not.
    pub(crate) has_pools: bool,
}

impl Card {
    /// Starts the driver and lists its cards, or says why it cannot.
    pub fn all() -> Result<Vec<Self>, String> {
        driver_version()?;
        let cards = result::init().and_then(|()| (0..device::get_count()?).map(Self::describe).collect());
        cards.map_err(failure)
    }

    fn describe(index: i32) -> Result<Self, DriverError> {
        let handle = device::get(index)?;
        // SAFETY: the driver has just given out this handle.
        let ask = |attribute| unsafe { device::get_attribute(handle, attribute) };
        let major = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: as above, and the pointer is to a live value. This version tells the parts of a split card apart.
        unsafe { sys::cuDeviceGetUuid_v2(&raw mut uuid, handle) }.result()?;
        Ok(Self {
            uuid: bytemuck::cast(uuid.bytes),
            index: index as usize,
            name: device::get_name(handle)?,
            capability: Version(major as u32, minor as u32),
            // SAFETY: as above.
            bytes: unsafe { device::total_mem(handle) }? as u64,
            processors: ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            has_pools: ask(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
        })
    }
}

impl fmt::Display for Card {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, compute capability {}, {} MiB", self.name, self.capability, self.bytes >> 20)
    }
}

/// The newest CUDA that the driver runs, or why there is no driver to use. This does not start it.
pub fn driver_version() -> Result<Version, String> {
    // SAFETY: this loads NVIDIA's driver, whose initialisers ask nothing of the caller.
    if !unsafe { sys::is_culib_present() } {
        return Err("there is no NVIDIA driver".into());
    }
    let mut version = 0;
    // SAFETY: the driver is there, and the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().map_err(failure)?;
    let version = Version::from_packed(version as u32);
    if version < Version(12, 0) {
        return Err(format!("the NVIDIA driver runs only CUDA {version} (install release 525 or later)"));
    }
    Ok(version)
}

fn failure(DriverError(status): DriverError) -> String {
    match status {
        sys::CUresult::CUDA_ERROR_NO_DEVICE => {
            "the NVIDIA driver sees no card (check CUDA_VISIBLE_DEVICES)".into()
        }
        sys::CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
        | sys::CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "the NVIDIA driver's library and its kernel module are of different releases (reboot after an \
             upgrade, and take any `compat` folder out of LD_LIBRARY_PATH)"
                .into()
        }
        _ => format!("the NVIDIA driver did not start ({status:?}; see what `nvidia-smi` says)"),
    }
}
