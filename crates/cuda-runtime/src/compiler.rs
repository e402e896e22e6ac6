//! Source to loadable code, through a cache on disk.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::driver::Result;
use crate::toolkit::{Target, Toolkit};

static LOADS_PTX: AtomicBool = AtomicBool::new(false);

/// Sets whether kernels go to the driver as PTX even where the compiler could make machine code.
pub fn load_ptx(always: bool) {
    LOADS_PTX.store(always, Ordering::Relaxed);
}

#[derive(Debug)]
pub(crate) struct Compiler {
    pub toolkit: Toolkit,
    pub cache: Option<PathBuf>,
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The driver trusts the sizes inside a cubin, so a damaged file must never reach it.
fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (image, sum) = bytes.split_last_chunk()?;
    (digest(image) == u64::from_le_bytes(*sum)).then(|| image.to_vec())
}

fn write(path: &Path, image: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[image, &digest(image).to_le_bytes()].concat())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

impl Compiler {
    /// The cache goes by the whole source and every option, so it cannot give another kernel's code.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let Toolkit { version, headers, target, nvrtc, .. } = &self.toolkit;
        let (product, kind, capability) = match *target {
            Target::Cubin(capability) if !LOADS_PTX.load(Ordering::Relaxed) => ("CUBIN", "sm", capability),
            Target::Cubin(capability) | Target::Ptx(capability) => ("PTX", "compute", capability),
        };
        let mut options = vec![format!("--gpu-architecture={kind}_{}", capability.architecture())];
        options.extend(headers.iter().map(|folder| format!("--include-path={}", folder.display())));
        let name = format!("{:016x}.{}", digest((source, &options, version)), product.to_lowercase());
        let path = self.cache.as_ref().map(|folder| folder.join(name));
        if let Some(image) = path.as_deref().and_then(read) {
            return Ok(image);
        }
        let image =
            nvrtc.compile(source, &options, product).map_err(|log| format!("NVRTC {version}: {log}"))?;
        // A cache that cannot be written costs only time.
        drop(path.map(|path| write(&path, &image)));
        Ok(image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels/one.cubin");
        write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        let whole = std::fs::read(&path).unwrap();
        for length in 0..whole.len() {
            std::fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(read(&path), None);
        }
    }
}
