//! NVIDIA's driver. It is asked first, because burn panics without one.

use cudarc::driver::result::{self, device};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::cuda_context::keep_freed_memory;
use super::finding::Finding;
use super::gpu::{Api, Gpu};
use super::toolkit::{Toolkit, Version};

/// Older cards have no tensor cores, and current compilers have dropped them.
const OLDEST: Version = Version(7, 0);
const FIRST_WITH_BF16: Version = Version(8, 0);

struct Card {
    name: String,
    capability: Version,
    bytes: u64,
}

impl std::fmt::Display for Card {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}, compute capability {}, {} MiB", self.name, self.capability, self.bytes >> 20)
    }
}

/// The newest CUDA that the driver runs. This does not start it.
fn driver_version() -> Result<Version, String> {
    // SAFETY: this loads NVIDIA's driver, whose initialisers ask nothing of the caller.
    if !unsafe { sys::is_culib_present() } {
        return Err("there is no NVIDIA driver".into());
    }
    let mut version = 0;
    // SAFETY: the driver is there, and the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().map_err(|error| failure(error.0))?;
    let version = Version::from_packed(version as u32);
    if version < Version(12, 0) {
        return Err(format!("the NVIDIA driver runs only CUDA {version} (install release 525 or later)"));
    }
    Ok(version)
}

fn failure(status: sys::CUresult) -> String {
    match status {
        sys::CUresult::CUDA_ERROR_NO_DEVICE => {
            "the NVIDIA driver sees no card (check CUDA_VISIBLE_DEVICES)".into()
        }
        _ => format!("the NVIDIA driver did not start ({status:?}; see what `nvidia-smi` says)"),
    }
}

fn cards() -> Result<Vec<Card>, String> {
    let card = |number| {
        let handle = device::get(number)?;
        // SAFETY: the driver has just given out this handle.
        let (major, minor, bytes) = unsafe {
            (
                device::get_attribute(handle, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                device::get_attribute(handle, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                device::total_mem(handle)?,
            )
        };
        Ok(Card {
            name: device::get_name(handle)?,
            capability: Version(major as u32, minor as u32),
            bytes: bytes as u64,
        })
    };
    let cards = result::init().and_then(|()| (0..device::get_count()?).map(card).collect());
    cards.map_err(|error| failure(error.0))
}

/// Starts a card, or says why it cannot be used.
pub(super) fn open(number: usize) -> Result<(Gpu, String), String> {
    let driver = driver_version()?;
    // Before the driver starts its threads, as this may change the environment.
    let toolkit = Toolkit::activate(Some(driver));
    let cards = cards()?;
    let card = cards.get(number).ok_or_else(|| format!("the NVIDIA driver has {} card(s)", cards.len()))?;
    let toolkit = toolkit?;
    let oldest = if toolkit.version >= Version(13, 0) { Version(7, 5) } else { OLDEST };
    if card.capability < oldest {
        return Err(format!(
            "the card ({card}) is too old; NVRTC {} needs capability {oldest}",
            toolkit.version
        ));
    }
    let identity = format!("{card}, driver {driver}, NVRTC {}", toolkit.version);
    let gpu = Gpu::start(Api::Cuda(number), &identity, Some(card.bytes), card.capability >= FIRST_WITH_BF16)?;
    keep_freed_memory(number);
    Ok((gpu, format!("cuda:{number} ({card})")))
}

/// The driver, the cards, the compiler and its headers.
pub(super) fn findings() -> Vec<Finding> {
    let driver = driver_version();
    let toolkit = Toolkit::activate(driver.clone().ok());
    let mut findings =
        vec![Finding::new("CUDA driver", driver.clone().map(|version| format!("runs CUDA {version}")))];
    match driver.map(|_| cards()) {
        Ok(Ok(cards)) => findings.extend(
            cards
                .iter()
                .enumerate()
                .map(|(number, card)| Finding::new(&format!("cuda:{number}"), Ok(card.to_string()))),
        ),
        Ok(Err(why)) => findings.push(Finding::new("CUDA cards", Err(why))),
        Err(_) => {
            findings[0].detail += "; CUDA needs one of release 525 or later, from NVIDIA or your distribution"
        }
    }
    match toolkit {
        Ok(Toolkit { version, library, headers }) => {
            let headers: Vec<_> = headers.iter().map(|folder| folder.display().to_string()).collect();
            findings.push(Finding::new("NVRTC", Ok(format!("{version}, {}", library.display()))));
            findings.push(Finding::new("CUDA headers", Ok(headers.join(", "))));
        }
        Err(why) => findings.push(Finding::new("NVRTC and headers", Err(why))),
    }
    findings
}
