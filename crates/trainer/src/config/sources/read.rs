//! A config file's text, within its limit.

use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::AtPath;
use crate::{Error, Result};

const MAX_BYTES: u64 = 1 << 20;

/// UTF-8, or UTF-16 with its byte-order mark.
pub(super) fn text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)).at(path)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::file(
            path,
            format!("a config file may have {MAX_BYTES} bytes; is this a dataset?"),
        ));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Err(Error::file(path, "it is not UTF-8 text; save it as that")),
    }
}

/// A JSON object that a recipe refers to.
pub(super) fn json(path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(&text(path)?).map_err(|cause| Error::file(path, cause))
}
