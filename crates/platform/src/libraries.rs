//! Where NVIDIA's libraries are, and what they are called.

/// The folders of an install that may hold its libraries.
pub fn folders() -> [String; 3] {
    let arch = std::env::consts::ARCH;
    match cfg!(windows) {
        true => ["bin".into(), "bin/x64".into(), format!("bin/{arch}")],
        false => ["lib".into(), "lib64".into(), format!("lib/{arch}-linux-gnu")],
    }
}

/// The file of CUDA's library `name` in a `major` release.
pub fn cuda_file_name(name: &str, major: u32) -> String {
    match cfg!(windows) {
        true if name == "nvrtc" => format!("{name}64_{major}0_0.dll"),
        true => format!("{name}64_{major}.dll"),
        false => format!("lib{name}.so.{major}"),
    }
}

/// The folder in which a Python environment has its programs.
pub const PYTHON_PROGRAMS: &str = if cfg!(windows) { "Scripts" } else { "bin" };

/// Where the Python environment at `prefix` may have its packages.
pub fn python_packages(prefix: &std::path::Path) -> Vec<std::path::PathBuf> {
    if cfg!(windows) {
        return vec![prefix.join("Lib/site-packages")];
    }
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let mut pythons: Vec<_> = pythons.map(|entry| entry.path()).collect();
    pythons.sort();
    pythons
        .iter()
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
        .collect()
}
