//! Plain text, markup and source code: a file is a row of raw text.

use serde_json::Map;

use super::text::Text;
use super::{Body, NOT_UTF8, RawRow, Reader};
use crate::Result;

/// A longer file is several rows, each of which ends with a line.
const ROW_BYTES: usize = 256 << 10;

pub(super) struct Rows(pub Text);

impl Reader for Rows {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        let (text, mut bytes) = (&mut self.0, Vec::new());
        let line = text.line;
        while bytes.len() < ROW_BYTES && text.take_until(&mut bytes, |_| false)?.is_some() {
            text.eat(b'\r')?;
            text.eat(b'\n')?;
            bytes.push(b'\n');
        }
        let size = bytes.len();
        let cells = String::from_utf8(bytes).map(|text| Map::from_iter([("text".into(), text.into())]));
        Ok((size > 0).then(|| RawRow::new(line, size, cells.map(Body::Cells).map_err(|_| NOT_UTF8.into()))))
    }

    fn position(&self) -> u64 {
        self.0.position()
    }
}
