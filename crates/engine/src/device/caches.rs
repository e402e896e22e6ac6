//! Where compiled kernels, tuning results and the self-check's verdict are kept.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;

use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

/// cubecl's own keys leave out both a kernel's body and the card, so each pairing gets a folder.
pub(super) fn fingerprint(identity: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), kernels::cube::SOURCES, nf4_quant::GPU_SOURCES, identity).hash(&mut hasher);
    hasher.finish()
}

pub(super) fn root() -> PathBuf {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let user = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("TEMPER_KERNEL_CACHE")
        .unwrap_or_else(|| user().unwrap_or_else(std::env::temp_dir).join("temper/kernels"))
}

pub(super) fn folder(fingerprint: u64) -> PathBuf {
    root().join(format!("{fingerprint:016x}"))
}

/// Makes the next device to start use this folder. cubecl panics on one that it cannot write.
///
/// A runtime that `knows_its_kernels` by their whole source and target shares them between all cards and versions.
pub(super) fn activate(fingerprint: u64, knows_its_kernels: bool) -> Result<(), String> {
    let folder = folder(fingerprint);
    std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)).map_err(|cause| {
        format!(
            "cannot keep compiled kernels in {}: {cause}; set TEMPER_KERNEL_CACHE to a folder",
            folder.display()
        )
    })?;
    let mut config = CubeClRuntimeConfig::get().as_ref().clone();
    config.compilation.cache =
        Some(CacheConfig::File(if knows_its_kernels { root() } else { folder.clone() }));
    config.autotune.cache = CacheConfig::File(folder);
    // `set` panics if anything has read the settings, as a program with its own use of burn may have.
    *CubeClRuntimeConfig::storage().lock() = Some(Arc::new(config));
    Ok(())
}
