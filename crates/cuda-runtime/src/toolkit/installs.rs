//! Where a system, conda or pip install keeps CUDA's libraries and headers.

use std::env;
use std::path::{Path, PathBuf};

use platform::libraries::{PYTHON_PROGRAMS, cuda_file_name, folders, python_packages};

use crate::version::Version;

/// What CubeCL's kernels include, directly or not. None of CCCL is among them, as the runtime offers no
/// feature that needs it.
const HEADERS: [&str; 5] = ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h", "crt/mma.h"];

/// Where one install keeps its files.
pub(super) struct Install {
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

/// What the user has named or activated, and the environment that the program is installed in, come before the usual
/// places.
fn prefixes() -> Vec<PathBuf> {
    let named = ["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(env::var_os);
    let program = env::current_exe().unwrap_or_default();
    let own = program
        .parent()
        .filter(|folder| folder.ends_with(PYTHON_PROGRAMS))
        .and_then(Path::parent)
        .map(Path::to_owned);
    let programs = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&programs).filter_map(|folder| Some(folder.parent()?.to_owned()));
    let usual = ["/usr/local/cuda", "/opt/cuda", "/usr/local", "/usr"].map(PathBuf::from);
    let side_by_side = children(Path::new("/usr/local")).into_iter().filter(|path| is_named(path, "cuda-"));
    let all = named.map(PathBuf::from).chain(own).chain(on_path).chain(usual).chain(side_by_side.rev());
    all.chain(env::home_dir().map(|home| home.join(".local"))).filter(|prefix| prefix.is_absolute()).collect()
}

impl Install {
    /// Every place that could hold one, in the order of preference.
    pub fn all() -> Vec<Self> {
        prefixes().iter().flat_map(|prefix| Self::under(prefix)).collect()
    }

    fn under(prefix: &Path) -> Vec<Self> {
        let mut installs = Vec::new();
        for root in [prefix.to_owned()].into_iter().chain(children(&prefix.join("targets"))) {
            installs.extend(
                folders()
                    .map(|name| Self { libraries: root.join(name), headers: vec![root.join("include")] }),
            );
        }
        for packages in python_packages(prefix) {
            // PyTorch installs no `crt/` headers of NVIDIA's, but its Triton carries a copy.
            let mut install = |library: &str, headers: &[&str]| {
                let own = headers.iter().map(|name| packages.join("nvidia").join(name).join("include"));
                let headers: Vec<_> = own.chain([packages.join("triton/backends/nvidia/include")]).collect();
                let folders = folders().map(|name| packages.join("nvidia").join(library).join(name));
                installs.extend(folders.map(|libraries| Self { libraries, headers: headers.clone() }));
            };
            install("cu13", &["cu13"]);
            install("cuda_nvrtc", &["cuda_runtime", "cuda_nvcc", "cuda_cccl"]);
            install("cublas", &[]);
            install("nccl", &[]);
        }
        installs
    }

    /// The folders that exist, if they hold every header, for this major version.
    pub fn headers_for(&self, major: u32) -> Option<Vec<PathBuf>> {
        let folders: Vec<_> = self.headers.iter().filter(|folder| folder.is_dir()).cloned().collect();
        let find = |name: &str| folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
        let text = std::fs::read_to_string(find("cuda_runtime_api.h")?).ok()?;
        let number =
            text.lines().find_map(|line| line.strip_prefix("#define CUDART_VERSION")?.trim().parse().ok())?;
        (Version::from_packed(number).0 == major && HEADERS.iter().all(|name| find(name).is_some()))
            .then_some(folders)
    }
}

/// Each copy of the library `name` once, with its install, and then the names that the system may resolve.
pub(super) fn libraries<'a>(installs: &'a [Install], name: &str) -> Vec<(PathBuf, Option<&'a Install>)> {
    let names = [13, 12].map(|major| cuda_file_name(name, major));
    let mut seen = std::collections::HashSet::new();
    let paths =
        installs.iter().flat_map(|it| names.iter().map(move |name| (it.libraries.join(name), Some(it))));
    let found = paths.filter(|(path, _)| path.canonicalize().is_ok_and(|real| seen.insert(real)));
    found.chain(names.iter().map(|name| (name.into(), None))).collect()
}

/// The places of a library that has one `name` for all of CUDA's releases.
pub(crate) fn libraries_named(name: &str) -> Vec<PathBuf> {
    let paths = Install::all().into_iter().map(|install| install.libraries.join(name));
    paths.filter(|path| path.is_file()).chain([name.into()]).collect()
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
        let find =
            |major| Install::under(prefix.path()).iter().find_map(|install| install.headers_for(major));

        write(&runtime, &["cuda_runtime_api.h", "cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h"]);
        assert_eq!(find(12), None);
        write(&triton, &["crt/mma.h"]);
        assert_eq!((find(12), find(13)), (Some(vec![runtime, triton]), None));
    }

    #[test]
    #[cfg(unix)]
    fn both_layouts_of_pytorch_s_wheels_give_cublas() {
        let prefix = tempfile::tempdir().unwrap();
        let nvidia = prefix.path().join("lib/python3.12/site-packages/nvidia");
        let names = ["cu13/lib/libcublasLt.so.13", "cublas/lib/libcublasLt.so.12"];
        write(&nvidia, &names);
        let installs: Vec<_> = [0, 1].iter().flat_map(|_| Install::under(prefix.path())).collect();
        let found = libraries(&installs, "cublasLt").into_iter().filter(|(_, install)| install.is_some());
        assert_eq!(found.map(|(path, _)| path).collect::<Vec<_>>(), names.map(|name| nvidia.join(name)));
    }
}
