//! Choosing NVRTC and cuBLASLt among those that are installed.

mod installs;
mod nvrtc;

use std::path::PathBuf;
use std::sync::Arc;

use libloading::Library;

use crate::version::Version;
pub(crate) use installs::libraries_named;
use installs::{Install, libraries};
use nvrtc::Nvrtc;

/// Older cards have no tensor cores, and current compilers have dropped them.
const OLDEST: Version = Version(7, 0);

/// What kernels are compiled to, and for which capability.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// Machine code, which any driver of the compiler's major version loads.
    Cubin(Version),
    /// For a card that is newer than the compiler. The driver finishes the work, so it must be as new as the compiler.
    Ptx(Version),
}

/// A compiler that suits a driver and a card, with CUDA's headers.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Toolkit {
    /// NVRTC's release.
    pub version: Version,
    /// NVRTC's file.
    pub library: PathBuf,
    /// Folders that together hold every header. pip spreads them over several packages.
    pub headers: Vec<PathBuf>,
    /// What it compiles to.
    pub target: Target,
    pub(crate) nvrtc: Arc<Nvrtc>,
}

/// How a compiler of `version`, which knows `capabilities`, serves `card` under `driver`, or why it cannot.
fn target(
    version: Version,
    capabilities: &[Version],
    driver: Version,
    card: Version,
) -> Result<Target, String> {
    if version.0 > driver.0 {
        return Err(format!("needs a newer driver, for CUDA {}", version.0));
    }
    match capabilities.iter().copied().filter(|known| (OLDEST..=card).contains(known)).max() {
        Some(known) if known.0 == card.0 => Ok(Target::Cubin(known)),
        Some(known) if version <= driver => Ok(Target::Ptx(known)),
        _ => Err(format!("does not compile for capability {card}")),
    }
}

impl Toolkit {
    /// The first compiler that knows the card, or else the first whose PTX the driver takes. The error says what is
    /// wrong with each that was found, and what to install.
    pub fn find(driver: Version, card: Version) -> Result<Self, String> {
        if card < OLDEST {
            return Err(format!(
                "the card is too old: it has compute capability {card}, and {OLDEST} is needed"
            ));
        }
        let (installs, mut faults, mut second_best) = (Install::all(), Vec::new(), None);
        for (library, own) in libraries(&installs, "nvrtc") {
            let Some(nvrtc) = Nvrtc::load(&library) else { continue };
            let version = nvrtc.version;
            let headers = own.into_iter().chain(&installs).find_map(|install| install.headers_for(version.0));
            let headers = headers.ok_or_else(|| format!("lacks some of CUDA {}'s headers", version.0));
            match target(version, &nvrtc.capabilities, driver, card).and_then(|target| Ok((target, headers?)))
            {
                Ok((target, headers)) => {
                    let toolkit = Self { version, library, headers, target, nvrtc: Arc::new(nvrtc) };
                    match target {
                        Target::Cubin(_) => return Ok(toolkit),
                        Target::Ptx(_) => second_best = second_best.or(Some(toolkit)),
                    }
                }
                // A bare name leads to a copy that was already tried, if there is one.
                Err(_) if own.is_none() && !faults.is_empty() => {}
                Err(fault) => faults.push(format!("NVRTC {version} at {} {fault}", library.display())),
            }
        }
        second_best.ok_or_else(|| {
            let cause = if faults.is_empty() { "NVRTC is missing".into() } else { faults.join("; ") };
            let (pip, conda) =
                (["cuda-nvrtc", "cuda-runtime", "cuda-crt"], "cuda-nvrtc cuda-cudart-dev cuda-crt");
            format!("{cause} ({})", how_to_install(&pip, conda, driver, card))
        })
    }
}

/// A copy of cuBLASLt that suits a driver and a card.
#[derive(Debug)]
#[non_exhaustive]
pub struct BlasLibrary {
    /// Its release.
    pub version: Version,
    /// Its file.
    pub path: PathBuf,
    pub(crate) library: Library,
}

/// Release 12.8 brought Blackwell, and 13 dropped Volta.
fn blas_suits(version: Version, driver: Version, card: Version) -> bool {
    (12..=driver.0).contains(&version.0)
        && (card.0 < 10 || version >= Version(12, 8))
        && (version.0 < 13 || card >= Version(7, 5))
}

impl BlasLibrary {
    /// Names the file to use, in place of a search.
    const VARIABLE: &str = "TEMPER_CUBLASLT";

    /// The first that suits. The error says what was found, and what to install.
    pub fn find(driver: Version, card: Version) -> Result<Self, String> {
        let named = std::env::var_os(Self::VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        let search = || libraries(&Install::all(), "cublasLt").into_iter().map(|(path, _)| path).collect();
        let (paths, mut fault) = (named.clone().map_or_else(search, |path| vec![path]), None);
        for found in paths.into_iter().filter_map(Self::load) {
            if blas_suits(found.version, driver, card) {
                return Ok(found);
            }
            let (version, path) = (found.version, found.path.display());
            fault = Some(format!("cuBLASLt {version} at {path} does not suit the card and driver"));
        }
        let (missing, remedy) = match named {
            Some(path) => (
                format!("no cuBLASLt loads from {}", path.display()),
                format!("correct or unset {}", Self::VARIABLE),
            ),
            None => ("cuBLASLt is missing".into(), how_to_install(&["cublas"], "libcublas", driver, card)),
        };
        Err(format!("{} ({remedy})", fault.unwrap_or(missing)))
    }

    fn load(path: PathBuf) -> Option<Self> {
        // SAFETY: a library of this name is cuBLASLt, and the function has this signature in every release.
        let (number, library) = unsafe {
            let library = Library::new(&path).ok()?;
            (library.get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion").ok()?() as u32, library)
        };
        Some(Self { version: Version(number / 10_000, number / 100 % 100), path, library })
    }
}

/// The last minor release of a major one knows the most cards, and runs on all of that major one's drivers.
fn how_to_install(pip: &[&str], conda: &str, driver: Version, card: Version) -> String {
    let major = if card < Version(7, 5) { 12 } else { driver.0.min(13) };
    let package = |name: &&str| match major {
        12 => format!("nvidia-{}-cu12", name.replace("cuda-crt", "cuda-nvcc")),
        _ => format!("'nvidia-{name}=={major}.*'"),
    };
    let pip = pip.iter().map(package).collect::<Vec<_>>().join(" ");
    format!(
        "install CUDA {major}'s toolkit, or in an active environment run `pip install {pip}` or \
         `conda install -c conda-forge {conda} cuda-version={major}`"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With the capabilities that `nvrtcGetSupportedArchs` lists in each release.
    fn choose(version: Version, driver: Version, card: u32) -> Option<Target> {
        let known: &[u32] = match version {
            Version(12, 4) => &[50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90],
            Version(12, 8) => &[50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120],
            _ => &[75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121],
        };
        let known: Vec<_> = known.iter().copied().map(Version::from_architecture).collect();
        target(version, &known, driver, Version::from_architecture(card)).ok()
    }

    #[test]
    fn a_later_minor_compiler_serves_but_not_a_later_major_one() {
        assert_eq!(choose(Version(13, 2), Version(13, 0), 90), Some(Target::Cubin(Version(9, 0))));
        assert_eq!(choose(Version(12, 8), Version(12, 2), 86), Some(Target::Cubin(Version(8, 6))));
        assert_eq!(choose(Version(13, 0), Version(12, 9), 90), None);
    }

    #[test]
    fn a_card_that_the_compiler_does_not_know_gets_the_nearest_code_that_runs() {
        assert_eq!(choose(Version(12, 8), Version(13, 0), 121), Some(Target::Cubin(Version(12, 0))));
        assert_eq!(choose(Version(12, 4), Version(12, 8), 120), Some(Target::Ptx(Version(9, 0))));
        assert_eq!(choose(Version(13, 2), Version(13, 0), 130), None);
        assert_eq!(choose(Version(13, 0), Version(13, 0), 70), None);
    }

    #[test]
    fn the_remedy_names_the_wheel_for_the_driver() {
        let remedy = |driver| how_to_install(&["cublas"], "libcublas", driver, Version(8, 6));
        assert!(remedy(Version(12, 8)).contains("`pip install nvidia-cublas-cu12`"));
        assert!(remedy(Version(13, 0)).contains("`pip install 'nvidia-cublas==13.*'`"));
    }

    #[test]
    fn cublas_must_know_the_card() {
        let suits = |version, card| blas_suits(version, Version(13, 0), card);
        assert!(suits(Version(12, 4), Version(9, 0)) && suits(Version(13, 1), Version(12, 0)));
        assert!(!suits(Version(12, 4), Version(12, 0)) && !suits(Version(13, 1), Version(7, 0)));
        assert!(!blas_suits(Version(13, 0), Version(12, 8), Version(9, 0)));
    }
}
