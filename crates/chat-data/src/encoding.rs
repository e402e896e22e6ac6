//! The encodings of text files.

use std::io::Read;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{DataError, Result};

/// The encoding that `--encoding` names, unless that is UTF-8.
pub(crate) fn encoding(name: Option<&str>) -> Result<Option<&'static Encoding>> {
    let Some(name) = name else { return Ok(None) };
    // Python's names often differ by a hyphen.
    let spellings = [name.to_owned(), name.replace(['-', '_'], "")];
    let found = spellings.iter().find_map(|name| Encoding::for_label_no_replacement(name.as_bytes()));
    let found = found.ok_or_else(|| DataError::Option {
        option: "encoding",
        cause: format!("{name:?} is unknown; give a name such as windows-1252, shift_jis, gbk or euc-kr"),
    })?;
    Ok((found != encoding_rs::UTF_8).then_some(found))
}

/// `bytes` as UTF-8 without a byte-order mark. Such a mark overrules `encoding`.
pub(crate) fn decoded(bytes: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(encoding).bom_override(true).utf8_passthru(true).strip_bom(true).build(bytes)
}
