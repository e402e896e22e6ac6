//! NVRTC and CUDA's headers, which compile the kernels at run time, from a system, conda or pip install.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;

/// A major and a minor number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub u32, pub u32);

impl Version {
    /// From CUDA's form, in which 12.4 is 12040.
    pub fn from_packed(number: u32) -> Self {
        Self(number / 1000, number % 1000 / 10)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

#[derive(Debug, Clone)]
pub(super) struct Toolkit {
    pub version: Version,
    pub library: PathBuf,
    /// Folders that together hold every header. pip spreads them over several packages.
    pub headers: Vec<PathBuf>,
}

/// What the kernels include, directly or not.
const HEADERS: [&str; 5] = ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h", "crt/mma.h"];

/// Where one install keeps its files.
struct Install {
    libraries: PathBuf,
    headers: Vec<PathBuf>,
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start))
}

/// The places that could hold an install under `prefix`.
fn installs(prefix: &Path) -> Vec<Install> {
    let mut installs = Vec::new();
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    for root in [prefix.to_owned()].into_iter().chain(children(&prefix.join("targets"))) {
        for libraries in ["lib64", "lib", &multiarch] {
            installs.push(Install { libraries: root.join(libraries), headers: vec![root.join("include")] });
        }
    }
    for python in children(&prefix.join("lib")).into_iter().filter(|path| is_named(path, "python3")) {
        for packages in ["site-packages", "dist-packages"].map(|name| python.join(name)) {
            // PyTorch installs no `crt/` headers of NVIDIA's, but its Triton carries a copy.
            let install = |library: &str, headers: &[&str]| {
                let own = headers.iter().map(|name| packages.join("nvidia").join(name).join("include"));
                let headers = own.chain([packages.join("triton/backends/nvidia/include")]).collect();
                Install { libraries: packages.join("nvidia").join(library).join("lib"), headers }
            };
            installs.push(install("cu13", &["cu13"]));
            installs.push(install("cuda_nvrtc", &["cuda_runtime", "cuda_nvcc", "cuda_cccl"]));
        }
    }
    installs
}

/// What the user has named or activated comes before the usual places.
fn prefixes() -> Vec<PathBuf> {
    let named = ["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(env::var_os);
    let programs = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&programs).filter_map(|folder| Some(folder.parent()?.to_owned()));
    let usual = ["/usr/local/cuda", "/opt/cuda", "/usr/local", "/usr"].map(PathBuf::from);
    let all = named
        .map(PathBuf::from)
        .chain(on_path)
        .chain(usual)
        .chain(env::home_dir().map(|home| home.join(".local")));
    all.filter(|prefix| prefix.is_absolute()).collect()
}

impl Install {
    /// The folders that exist, if they hold every header, for this major version.
    fn headers_for(&self, major: u32) -> Option<Vec<PathBuf>> {
        let folders: Vec<_> = self.headers.iter().filter(|folder| folder.is_dir()).cloned().collect();
        let find = |name: &str| folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
        let text = std::fs::read_to_string(find("cuda_runtime_api.h")?).ok()?;
        let number =
            text.lines().find_map(|line| line.strip_prefix("#define CUDART_VERSION")?.trim().parse().ok())?;
        (Version::from_packed(number).0 == major && HEADERS.iter().all(|name| find(name).is_some()))
            .then_some(folders)
    }
}

fn load(path: &Path) -> Option<(Library, Version)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: a library of this name is NVRTC, and `nvrtcVersion` has this signature in every release.
    let library = unsafe {
        let library = Library::new(path).ok()?;
        library.get::<unsafe extern "C" fn(*mut u32, *mut u32) -> i32>(b"nvrtcVersion").ok()?(
            &mut major, &mut minor,
        );
        library
    };
    Some((library, Version(major, minor)))
}

impl Toolkit {
    /// Finds a compiler whose output `driver` can load, and makes it the one that cubecl uses.
    pub fn activate(driver: Option<Version>) -> Result<Self, String> {
        static ACTIVE: OnceLock<Result<Toolkit, String>> = OnceLock::new();
        let activate = || {
            let toolkit =
                Self::find(driver).map_err(|fault| format!("{fault} ({})", how_to_install(driver)))?;
            toolkit
                .expose_headers()
                .map_err(|cause| format!("CUDA's headers cannot be gathered: {cause}"))?;
            Ok(toolkit)
        };
        ACTIVE.get_or_init(activate).clone()
    }

    fn find(driver: Option<Version>) -> Result<Self, String> {
        let installs: Vec<_> = prefixes().iter().flat_map(|prefix| installs(prefix)).collect();
        // cubecl loads NVRTC by these names, so one that the system resolves cannot be overruled.
        let names = cudarc::get_lib_name_candidates("nvrtc");
        let libraries: Vec<(PathBuf, Option<&Install>)> =
            match names.iter().find(|name| load(Path::new(name)).is_some()) {
                Some(name) => vec![(name.into(), None)],
                None => {
                    let versioned = || names.iter().filter(|name| name.contains(".so."));
                    let paths = installs
                        .iter()
                        .flat_map(|it| versioned().map(move |name| (it.libraries.join(name), Some(it))));
                    paths.filter(|(path, _)| path.is_file()).collect()
                }
            };
        let mut fault = "NVRTC is missing".to_owned();
        for (path, own) in libraries {
            let Some((library, version)) = load(&path) else { continue };
            if version < Version(12, 0) || driver.is_some_and(|driver| version > driver) {
                fault = format!("NVRTC {version} at {} does not suit the driver", path.display());
                continue;
            }
            let Some(headers) =
                own.into_iter().chain(&installs).find_map(|install| install.headers_for(version.0))
            else {
                fault = format!("NVRTC {version} is there, but not all of CUDA {}'s headers", version.0);
                continue;
            };
            // While these stay loaded, their bare names lead to them.
            let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{version}"));
            // SAFETY: this is NVRTC's companion, which holds only data.
            std::mem::forget((library, unsafe { Library::new(builtins) }));
            return Ok(Self { version, library: path, headers });
        }
        Err(fault)
    }

    /// cubecl looks only in `$CUDA_PATH/include`.
    fn expose_headers(&self) -> std::io::Result<()> {
        let root = match &self.headers[..] {
            [only] => only.parent().unwrap_or(only).to_owned(),
            several => gather(several)?,
        };
        if cubecl::cuda::install::cuda_path().as_ref() != Some(&root) {
            // SAFETY: Rust's own readers take the same lock. C's do not, so this comes before the driver
            // starts, and `DeviceChoice` tells programs with C threads of their own to set it themselves.
            unsafe { env::set_var("CUDA_PATH", root) };
        }
        Ok(())
    }
}

/// A folder whose `include` links to everything in `folders`. The first to have a name wins.
fn gather(folders: &[PathBuf]) -> std::io::Result<PathBuf> {
    let root = super::caches::folder(super::caches::fingerprint(&format!("{folders:?}")));
    let include = root.join("include");
    std::fs::create_dir_all(&include)?;
    #[cfg(unix)]
    for path in folders.iter().flat_map(|folder| children(folder)) {
        match std::os::unix::fs::symlink(&path, include.join(path.file_name().unwrap_or_default())) {
            Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(root)
}

fn how_to_install(driver: Option<Version>) -> String {
    // The newest release that both the driver and temper's bindings know.
    let version = driver.unwrap_or(Version(13, 0)).min(Version(13, 0));
    let packages = match version.0 {
        12 => ["cuda-nvrtc-cu12", "cuda-runtime-cu12", "cuda-nvcc-cu12", "cuda-cccl-cu12"],
        _ => ["cuda-nvrtc", "cuda-runtime", "cuda-crt", "cuda-cccl"],
    };
    let pip = packages.map(|package| format!("'nvidia-{package}=={version}.*'")).join(" ");
    format!(
        "install CUDA {version}'s toolkit, or in an active environment run `pip install {pip}` or \
         `conda install -c conda-forge cuda-nvrtc cuda-cudart-dev cuda-crt cuda-cccl cuda-version={version}`"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(folder: &Path, names: &[&str]) {
        for path in names.iter().map(|name| folder.join(name)) {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "#define CUDART_VERSION  12080\n").unwrap();
        }
    }

    #[test]
    fn pip_headers_count_only_when_all_are_there_for_the_right_version() {
        let prefix = tempfile::tempdir().unwrap();
        let packages = prefix.path().join("lib/python3.12/site-packages");
        let (runtime, triton) =
            (packages.join("nvidia/cuda_runtime/include"), packages.join("triton/backends/nvidia/include"));
        let find = |major| installs(prefix.path()).iter().find_map(|install| install.headers_for(major));

        write(&runtime, &["cuda_runtime_api.h", "cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h"]);
        assert_eq!(find(12), None);
        write(&triton, &["crt/mma.h"]);
        assert_eq!((find(12), find(13)), (Some(vec![runtime, triton]), None));
    }
}
