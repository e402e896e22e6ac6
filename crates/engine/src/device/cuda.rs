//! NVIDIA's driver and libraries. They are asked first, because burn panics without them.

use std::path::Path;

use cuda_runtime::{BlasLibrary, Card, NcclLibrary, Target, Toolkit, Version, driver_version};

use super::finding::Finding;
use super::gpu::{Api, Gpu};
use super::presence;
use crate::Error;

const FIRST_WITH_BF16: Version = Version(8, 0);

/// Without a driver or a card, the libraries are judged for these.
const ASSUMED_DRIVER: Version = Version(13, 0);
const ASSUMED_CARD: Version = Version(8, 0);

const DRIVER_REMEDY: &str = "CUDA needs a driver of release 525 or later, from NVIDIA or your distribution, and a \
                             container needs `--gpus all`";
const WITHOUT_BLAS: &str = "without it, products are slower and take minutes to tune";

/// Starts a card, or says why it cannot be used.
pub(super) fn open(number: usize) -> Result<(Gpu, String), String> {
    let (driver, cards) = (driver_version()?, Card::all()?);
    let card = cards.get(number).ok_or_else(|| format!("the NVIDIA driver has {} card(s)", cards.len()))?;
    let toolkit = Toolkit::find(driver, card.capability)?;
    let blas = BlasLibrary::find(driver, card.capability).map(|blas| blas.version).ok();
    let identity = format!("{card}, driver {driver}, NVRTC {}, cuBLASLt {blas:?}", toolkit.version);
    let gpu = Gpu::start(Api::Cuda(number), &identity, Some(card.bytes), card.capability >= FIRST_WITH_BF16)?;
    let lack = if blas.is_some() { "" } else { ", slow without cuBLASLt: see `temper doctor`" };
    Ok((gpu, format!("cuda:{number} ({card}{lack})")))
}

/// Refuses to go on without CUDA, which failed for this reason, if a card is there and not hidden on purpose.
pub(super) fn require_no_card(why: &str) -> Result<(), Error> {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let has_card = Card::all().map_or_else(
        |_| presence::is_any_visible(presence::count_cards(Path::new("/")), visible.as_deref()),
        |cards| !cards.is_empty(),
    );
    if !has_card {
        return Ok(());
    }
    let remedy = if driver_version().is_ok() { String::new() } else { format!("; {DRIVER_REMEDY}") };
    Err(Error::Device(format!(
        "there is an NVIDIA card, but it cannot be used: {why}{remedy}; to do without it, and be far slower, \
         add --device cpu"
    )))
}

/// The driver, the cards, and the libraries for the first of them.
pub(super) fn findings() -> Vec<Finding> {
    let driver = driver_version();
    let mut findings =
        vec![Finding::new("CUDA driver", driver.clone().map(|version| format!("runs CUDA {version}")))];
    let mut capability = ASSUMED_CARD;
    match driver.as_ref().map(|_| Card::all()) {
        Ok(Ok(cards)) => {
            capability = cards.first().map_or(capability, |card| card.capability);
            findings.extend(
                cards.iter().map(|card| Finding::new(&format!("cuda:{}", card.index), Ok(card.to_string()))),
            );
        }
        Ok(Err(why)) => findings.push(Finding::new("CUDA cards", Err(why))),
        Err(_) => findings[0].detail += &format!("; {DRIVER_REMEDY}"),
    }
    let driver = driver.unwrap_or(ASSUMED_DRIVER);
    match Toolkit::find(driver, capability) {
        Ok(Toolkit { version, library, headers, target, .. }) => {
            let code = match target {
                Target::Cubin(capability) => format!("machine code for capability {capability}"),
                Target::Ptx(capability) => format!("PTX for capability {capability}"),
            };
            let headers: Vec<_> = headers.iter().map(|folder| folder.display().to_string()).collect();
            findings
                .push(Finding::new("NVRTC", Ok(format!("{version}, {}, making {code}", library.display()))));
            findings.push(Finding::new("CUDA headers", Ok(headers.join(", "))));
        }
        Err(why) => findings.push(Finding::new("NVRTC and headers", Err(why))),
    }
    let blas = BlasLibrary::find(driver, capability).map_err(|why| format!("{why}; {WITHOUT_BLAS}"));
    findings.push(Finding::new(
        "cuBLASLt",
        blas.map(|blas| format!("{}, {}", blas.version, blas.path.display())),
    ));
    let nccl = NcclLibrary::find().map_err(|why| format!("{why}; only several GPUs need it"));
    findings
        .push(Finding::new("NCCL", nccl.map(|nccl| format!("{}, {}", nccl.version, nccl.path.display()))));
    findings
}
