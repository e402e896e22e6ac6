//! The JSON files that temper keeps, and checksums.

use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use crate::error::AtPath;
use crate::{Error, Result};

const MAX_JSON_BYTES: u64 = 256 << 20;

pub(crate) fn read_json(path: &Path) -> Result<Value> {
    tensor_file::read_json(path, MAX_JSON_BYTES).map(Value::Object).at(path)
}

/// Reads a JSON file of temper's own, whose `format_version` must be at most `newest`.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, newest: u64) -> Result<T> {
    let value = read_json(path)?;
    match value["format_version"].as_u64() {
        Some(version) if version <= newest => {
            serde_json::from_value(value).map_err(|cause| Error::file(path, cause))
        }
        Some(version) => Err(Error::NewerFormat { path: path.into(), version }),
        None => Err(Error::file(path, "it has no `format_version`, so temper did not write it")),
    }
}

pub(crate) fn write_versioned(path: &Path, format_version: u64, contents: &impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        format_version: u64,
        #[serde(flatten)]
        contents: T,
    }
    let text = serde_json::to_string_pretty(&Versioned { format_version, contents })
        .map_err(|cause| Error::file(path, cause))?;
    Ok(tensor_file::write_atomically(path, format!("{text}\n").as_bytes())?)
}

pub(crate) fn checksum(path: &Path) -> Result<String> {
    // A dataset may be a pipe.
    let (mut reader, mut hasher) =
        (BufReader::with_capacity(1 << 20, chat_data::open_file(path)?), Xxh3::new());
    while let bytes @ [_, ..] = reader.fill_buf().at(path)? {
        let count = bytes.len();
        hasher.update(bytes);
        reader.consume(count);
    }
    Ok(format!("{:032x}", hasher.digest128()))
}
