//! A file as UTF-8 bytes with line numbers, whether it is compressed, has a byte-order mark or is UTF-16.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use super::MAX_ROW_BYTES;
use crate::{DataError, Origin, Result};

const BUFFER_BYTES: usize = 256 << 10;

pub(super) struct Text {
    pub path: PathBuf,
    /// The line of the next byte, from 1.
    pub line: u64,
    /// Shares its position with the file that `source` reads.
    file: File,
    source: Box<dyn Read + Send>,
    buffer: Vec<u8>,
    consumed: usize,
    after_return: bool,
}

impl Text {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> io::Result<_> {
            let file = File::open(path)?;
            let mut raw = BufReader::new(file.try_clone()?);
            let gzip = raw.fill_buf()?.starts_with(&[0x1f, 0x8b]);
            let bytes: Box<dyn Read + Send> =
                if gzip { Box::new(MultiGzDecoder::new(raw)) } else { Box::new(raw) };
            Ok((file, DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)))
        };
        let (file, source) = open().map_err(DataError::io(path))?;
        let source = Box::new(source);
        let mut text = Self {
            path: path.into(),
            line: 1,
            file,
            source,
            buffer: Vec::new(),
            consumed: 0,
            after_return: false,
        };
        text.peek()?;
        Ok(text)
    }

    /// The first bytes, until any are consumed.
    pub fn head(&self) -> &[u8] {
        &self.buffer[self.consumed..]
    }

    pub fn position(&self) -> u64 {
        (&self.file).stream_position().unwrap_or(0)
    }

    pub fn error(&self, line: u64, cause: impl Into<String>) -> DataError {
        DataError::Row { origin: Origin { path: self.path.clone(), line, id: None }, cause: cause.into() }
    }

    pub fn peek(&mut self) -> Result<Option<u8>> {
        if self.consumed == self.buffer.len() {
            self.buffer.clear();
            self.consumed = 0;
            let read = self.source.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut self.buffer);
            read.map_err(|error| DataError::file(&self.path, format!("cut short or damaged: {error}")))?;
        }
        Ok(self.buffer.get(self.consumed).copied())
    }

    pub fn next(&mut self) -> Result<Option<u8>> {
        let byte = self.peek()?;
        if let Some(byte) = byte {
            self.consumed += 1;
            self.line += u64::from(byte == b'\r' || byte == b'\n' && !self.after_return);
            self.after_return = byte == b'\r';
        }
        Ok(byte)
    }

    /// Consumes the next byte if it is `expected`.
    pub fn eat(&mut self, expected: u8) -> Result<bool> {
        Ok(self.peek()? == Some(expected) && self.next()?.is_some())
    }

    /// Passes over white space, and returns the next byte without consuming it.
    pub fn skip_space(&mut self) -> Result<Option<u8>> {
        while self.peek()?.is_some_and(|byte| byte.is_ascii_whitespace()) {
            self.next()?;
        }
        self.peek()
    }

    /// Moves bytes to `out` up to a line end or a byte that `stops`, and returns that without consuming it.
    /// `out` stops growing once it is too long for a row.
    pub fn take_until(&mut self, out: &mut Vec<u8>, stops: impl Fn(u8) -> bool) -> Result<Option<u8>> {
        while self.peek()?.is_some() {
            let ahead = &self.buffer[self.consumed..];
            let stop = ahead.iter().position(|&byte| byte == b'\n' || byte == b'\r' || stops(byte));
            let taken = &ahead[..stop.unwrap_or(ahead.len())];
            if out.len() <= MAX_ROW_BYTES {
                out.extend_from_slice(taken);
            }
            self.after_return &= taken.is_empty();
            self.consumed += taken.len();
            if stop.is_some() {
                break;
            }
        }
        self.peek()
    }
}
