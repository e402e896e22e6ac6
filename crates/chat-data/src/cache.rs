//! The folder of tokenised datasets, each named by a hash of all that went into it.

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

use crate::format::open_file;
use crate::store::{FORMAT_VERSION, Hashed, Store, Writer};
use crate::{DataError, Result};

const SUFFIX: &str = ".tokens";
/// Of a file being written. One outlives its run only if that is killed.
const PARTIAL_SUFFIX: &str = ".tokens-partial";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A dataset that was not used for so long is removed.
const KEPT_DAYS: u32 = 30;

/// The hash of `files`' content and of `settings`.
pub(crate) fn key(files: &[PathBuf], settings: &serde_json::Value) -> Result<u128> {
    let mut key = Hashed::new(io::sink());
    for path in files {
        let mut content = Hashed::new(io::sink());
        let copied = io::copy(&mut BufReader::with_capacity(1 << 20, open_file(path)?), &mut content);
        copied.map_err(DataError::io(path))?;
        // The name's endings choose the reader.
        let endings = [path.extension(), Path::new(path.file_stem().unwrap_or_default()).extension()];
        let _ = write!(key, "{:x} {endings:?} ", content.hash.digest128());
    }
    let _ = write!(key, "{FORMAT_VERSION} {} {settings}", env!("CARGO_PKG_VERSION"));
    Ok(key.hash.digest128())
}

/// The dataset stored under `key`, or else the one that `fill` writes; and whether it was stored.
pub(crate) fn get_or_fill(
    chosen: Option<&Path>,
    key: u128,
    fill: impl FnOnce(&mut Writer, &Path) -> Result<()>,
) -> Result<(Store, bool)> {
    let folder = chosen.map_or_else(default_folder, Path::to_owned);
    let path = folder.join(format!("{key:032x}{SUFFIX}"));
    if let Ok(file) = File::open(&path)
        && let Ok(store) = Store::open(&file)
    {
        let _ = file.set_modified(SystemTime::now());
        return Ok((store, true));
    }

    // A home that cannot be written costs the cache, not the run.
    let (partial, keep) = match partial_in(&folder) {
        Ok(partial) => (partial, true),
        Err(error) if chosen.is_some() => return Err(DataError::io(&folder)(error)),
        Err(_) => (partial_in(&std::env::temp_dir()).map_err(DataError::io(&folder))?, false),
    };
    let place = partial.path().parent().unwrap_or(&folder).to_owned();
    let scratch = || tempfile::tempfile_in(&place).map_err(DataError::io(&place));
    let mut writer = Writer::new(partial.as_file(), [scratch()?, scratch()?]);
    fill(&mut writer, &place)?;
    let store = writer.finish().map_err(DataError::io(&place))?;
    if keep {
        // No sync: a file torn by a power cut fails its checksum and is made again.
        partial.persist(&path).map_err(|error| DataError::io(&path)(error.error))?;
        remove_stale(&folder);
    }
    Ok((store, false))
}

fn default_folder() -> PathBuf {
    let base = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    base.unwrap_or_else(std::env::temp_dir).join("temper/data")
}

fn partial_in(folder: &Path) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    tempfile::Builder::new().suffix(PARTIAL_SUFFIX).tempfile_in(folder)
}

fn remove_stale(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let kept = match name.strip_suffix(SUFFIX) {
            Some(key) if key.len() == 32 && u128::from_str_radix(key, 16).is_ok() => DAY * KEPT_DAYS,
            _ if name.ends_with(PARTIAL_SUFFIX) => DAY,
            _ => continue,
        };
        let age = entry
            .metadata()
            .and_then(|metadata| metadata.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > kept) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
