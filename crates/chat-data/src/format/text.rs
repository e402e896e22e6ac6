//! A file as UTF-8 bytes with line numbers, however it is compressed or encoded.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;

use super::{MAX_ROW_BYTES, open_file, too_large};
use crate::encoding::{decoded, encoding};
use crate::{DataError, DataOptions, Origin, Result};

const BUFFER_BYTES: usize = 256 << 10;
/// The end of a row that is too large is looked for so far, for the sake of the rows after it.
const MAX_SKIPPED_BYTES: usize = 16 * MAX_ROW_BYTES;
const MAX_XZ_KIBIBYTES: u32 = 1 << 20;

fn decompressed(file: File) -> io::Result<Box<dyn Read + Send>> {
    let mut raw = BufReader::new(file);
    Ok(match raw.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(raw)),
        // The second is a frame to skip, with which parallel compressors start.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(raw)?)
        }
        [0xfd, b'7', b'z', ..] => Box::new(lzma_rust2::XzReader::new_mem_limit(raw, true, MAX_XZ_KIBIBYTES)),
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(raw)),
        _ => Box::new(raw),
    })
}

pub(super) struct Text {
    pub path: PathBuf,
    /// The line of the next byte, from 1.
    pub line: u64,
    /// Shares its position with the file that `source` reads.
    file: File,
    source: Box<dyn Read + Send>,
    encoding: Option<&'static Encoding>,
    buffer: Vec<u8>,
    consumed: usize,
    after_return: bool,
}

impl Text {
    pub fn open(path: &Path, options: &DataOptions) -> Result<Self> {
        let (file, encoding) = (open_file(path)?, encoding(options.encoding.as_deref())?);
        let bytes = file.try_clone().and_then(decompressed).map_err(DataError::io(path))?;
        let source = Box::new(decoded(bytes, encoding));
        let mut text = Self {
            path: path.into(),
            line: 1,
            file,
            source,
            encoding,
            buffer: Vec::new(),
            consumed: 0,
            after_return: false,
        };
        text.peek()?;
        Ok(text)
    }

    /// The bytes that are at hand: at first, the start of the file.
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
            // The decoder puts this character in place of bytes that it does not know.
            if let Some(encoding) = self.encoding
                && let Some(at) = self.buffer.windows(3).position(|bytes| bytes == "\u{fffd}".as_bytes())
            {
                let line = self.line + self.buffer[..at].iter().filter(|byte| **byte == b'\n').count() as u64;
                return Err(
                    self.error(line, format!("the text is not {}; give another --encoding", encoding.name()))
                );
            }
        }
        Ok(self.buffer.get(self.consumed).copied())
    }

    pub fn next(&mut self) -> Result<Option<u8>> {
        let byte = self.peek()?;
        self.skip(usize::from(byte.is_some()));
        Ok(byte)
    }

    /// Consumes `count` of the bytes at hand.
    pub fn skip(&mut self, count: usize) {
        for &byte in &self.buffer[self.consumed..][..count] {
            self.line += u64::from(byte == b'\r' || byte == b'\n' && !self.after_return);
            self.after_return = byte == b'\r';
        }
        self.consumed += count;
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
    pub fn take_until(&mut self, out: &mut Vec<u8>, stops: impl Fn(u8) -> bool) -> Result<Option<u8>> {
        let mut length = 0;
        while self.peek()?.is_some() {
            if length > MAX_SKIPPED_BYTES {
                return Err(self.error(self.line, too_large()));
            }
            let ahead = &self.buffer[self.consumed..];
            let stop = ahead.iter().position(|&byte| byte == b'\n' || byte == b'\r' || stops(byte));
            let taken = &ahead[..stop.unwrap_or(ahead.len())];
            out.extend_from_slice(taken);
            length += taken.len();
            self.after_return &= taken.is_empty();
            self.consumed += taken.len();
            if stop.is_some() {
                break;
            }
        }
        self.peek()
    }
}
