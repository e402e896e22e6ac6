//! CSV and TSV.
//!
//! The parser accepts any quotes, and an unclosed one would swallow the rows after it uncounted. So it is given
//! one cell at a time, and the cell is held against its bytes in the file.

use csv_core::ReadFieldResult;

use super::header::{self, CERTAIN, Header, MAX_TITLE_LINES};
use super::text::Text;
use super::{MAX_ROW_BYTES, NOT_UTF8, RawRow, Reader, extension, too_large};
use crate::{DataOptions, Result};

/// A record's cells, or why they cannot be read.
type Cells = Result<Vec<String>, String>;

pub(super) struct Rows {
    text: Text,
    parser: csv_core::Reader,
    delimiter: u8,
    header: Header,
    /// Whether the header's line ends with a return, as a line break in a cell then does too.
    returns: bool,
    /// Whether the header has a space after each delimiter, which is then no part of a cell.
    spaced: bool,
    /// What ended the last cell: the delimiter or a line end, or nothing at the end of the file.
    ending: Option<u8>,
    remedy: String,
}

impl Rows {
    pub fn new(mut text: Text, options: &DataOptions) -> Result<Self> {
        let (_, delimiter, title_lines) = find_header(&text, options);
        for _ in 0..title_lines {
            text.skip_space()?;
            text.take_until(&mut Vec::new(), |_| false)?;
        }
        let parser = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
        let remedy =
            format!("put quotes around a cell with {:?} or a line break in it", char::from(delimiter));
        let (header, returns, spaced, ending) = Default::default();
        let mut rows = Self { text, parser, delimiter, header, returns, spaced, ending, remedy };
        let Some((line, names)) = rows.record()? else { return Ok(rows) };
        rows.header = names.and_then(Header::new).map_err(|cause| rows.text.error(line, cause))?;
        rows.returns = rows.ending == Some(b'\r');
        rows.spaced = rows.header.0.len() > 1 && rows.header.0[1..].iter().all(|name| name.starts_with(' '));
        Ok(rows)
    }

    /// The next record that has any text, and its line.
    fn record(&mut self) -> Result<Option<(u64, Cells)>> {
        loop {
            while self.text.eat(b'\r')? || self.text.eat(b'\n')? {}
            if self.text.peek()?.is_none() {
                return Ok(None);
            }
            let (line, mut cells, mut size) = (self.text.line, Vec::new(), 0);
            while cells.is_empty() || self.ending == Some(self.delimiter) {
                let cell = self.cell(cells.len())?;
                size += cell.len() + size_of::<String>();
                if size > MAX_ROW_BYTES {
                    return Err(self.text.error(line, format!("{}, or close its quote", too_large())));
                }
                cells.push(cell);
            }
            if cells.iter().any(|cell| !cell.trim_ascii().is_empty()) {
                let text = |cell| String::from_utf8(cell).map_err(|_| NOT_UTF8.to_owned());
                return Ok(Some((line, cells.into_iter().map(text).collect())));
            }
        }
    }

    fn cell(&mut self, column: usize) -> Result<Vec<u8>> {
        let (line, is_tsv) = (self.text.line, self.delimiter == b'\t');
        if self.spaced && column > 0 {
            self.text.eat(b' ')?;
        }
        // People type a space between a comma and a quote.
        let ahead = self.text.head();
        let spaces = ahead.iter().take_while(|byte| **byte == b' ').count();
        if !is_tsv && ahead.get(spaces) == Some(&b'"') {
            self.text.skip(spaces);
        }
        let (raw, mut cell) = self.field()?;
        if !raw.starts_with(b"\"") || cell.len() > MAX_ROW_BYTES {
            return Ok(cell);
        }

        let quotes = |bytes: &[u8]| bytes.iter().filter(|byte| **byte == b'"').count();
        let closed = raw.trim_ascii_end();
        let fault = if closed.ends_with(b"\"") && quotes(&raw) == 2 + 2 * quotes(&cell) {
            cell.truncate(cell.len() - (raw.len() - closed.len()));
            if !is_tsv || !self.could_be_rows(&cell, column) {
                return Ok(if self.returns { with_line_feeds(&cell) } else { cell });
            }
            "the quote that opens here takes in lines that look like rows of their own; if they are, write each \
             quote as \"\" inside quotes, and if not, save the file as CSV"
        } else if self.ending.is_none() && quotes(&raw) == 1 + 2 * quotes(&cell) {
            "a quote opens here and is never closed; close it, or double it"
        } else if is_tsv && !raw.iter().any(|byte| b"\t\r\n".contains(byte)) {
            // Many TSV writers never quote, and this is text that merely starts with a quotation.
            return Ok(raw);
        } else {
            "a quoted cell has a lone quote in it, or is not closed; write a quote in a cell as \"\""
        };
        Err(self.text.error(line, fault))
    }

    /// The next cell as it stands in the file, and as the parser reads it.
    fn field(&mut self) -> Result<(Vec<u8>, Vec<u8>)> {
        let (mut raw, mut cell, mut out) = (Vec::new(), Vec::new(), [0; 512]);
        self.ending = None;
        while cell.len() <= MAX_ROW_BYTES {
            self.text.peek()?;
            let (result, read, written) = self.parser.read_field(self.text.head(), &mut out);
            raw.extend(&self.text.head()[..read]);
            cell.extend(&out[..written]);
            self.text.skip(read);
            if matches!(result, ReadFieldResult::Field { .. } | ReadFieldResult::End) {
                self.ending = raw.pop_if(|_| read > 0);
                break;
            }
        }
        Ok((raw, cell))
    }

    /// Whether the lines of a quoted TSV cell would be whole rows if its quotes were text.
    fn could_be_rows(&self, cell: &[u8], column: usize) -> bool {
        let lines: Vec<_> =
            cell.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty()).collect();
        let tabs = |line: &[u8]| line.iter().filter(|byte| **byte == b'\t').count();
        let (width, [first, middle @ .., last]) = (self.header.width(), &lines[..]) else { return false };
        width > 1
            && column + tabs(first) + 1 == width
            && middle.iter().all(|line| tabs(line) + 1 == width)
            && tabs(last) == column
            && !lines.iter().any(|line| line.starts_with(b"\t"))
    }
}

fn with_line_feeds(cell: &[u8]) -> Vec<u8> {
    let kept =
        cell.iter().enumerate().filter(|&(at, byte)| *byte != b'\r' || cell.get(at + 1) != Some(&b'\n'));
    kept.map(|(_, &byte)| if byte == b'\r' { b'\n' } else { byte }).collect()
}

impl Reader for Rows {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        loop {
            match self.record()? {
                // Files that were joined repeat their header.
                Some((_, Ok(cells))) if cells.len() > 1 && cells == self.header.0 => {}
                record => return Ok(record.map(|(line, cells)| self.header.row(line, cells, &self.remedy))),
            }
        }
    }

    fn position(&self) -> u64 {
        self.text.position()
    }
}

/// Whether a file whose name does not say so is a table.
pub(super) fn has_header(text: &Text, options: &DataOptions) -> bool {
    let ((rank, _), delimiter, title_lines) = find_header(text, options);
    let head = String::from_utf8_lossy(text.head());
    let names = names(lines(&head).nth(title_lines).unwrap_or_default(), delimiter);
    let is_heading = |name: &&str| name.split_whitespace().count() <= 3 && !name.ends_with(['.', '?', '!']);
    // Prose may have the word "text" between two commas, or on a line of its own.
    let is_certain = rank == CERTAIN && (delimiter == b'\t' || names.iter().all(is_heading));
    is_certain && (names.len() > 1 || title_lines == 0) || rank > 0 && options.columns.is_some()
}

fn lines(head: &str) -> impl Iterator<Item = &str> {
    head.split(['\r', '\n']).filter(|line| !line.trim_ascii().is_empty()).take(MAX_TITLE_LINES + 1)
}

fn names(line: &str, delimiter: u8) -> Vec<&str> {
    line.split(char::from(delimiter)).map(|name| name.trim().trim_matches('"')).collect()
}

/// The header's rank and width, the delimiter, and the number of lines with text above the header.
///
/// The header is the first line of the highest rank. If none names a known column, it is the first line,
/// so that the error about the shape lists its columns.
fn find_header(text: &Text, options: &DataOptions) -> ((usize, usize), u8, usize) {
    let delimiters = if extension(&text.path) == "tsv" { b"\t,;|" } else { b",;\t|" };
    let head = String::from_utf8_lossy(text.head());
    let mut best = ((0, 0), delimiters[0], 0);
    for (above, line) in lines(&head).enumerate() {
        for &delimiter in delimiters {
            let names = names(line, delimiter);
            let rank = header::rank(&names, options);
            let score =
                (rank, if above == 0 || rank > best.0.0 || best.2 == above { names.len() } else { 0 });
            if score > best.0 {
                best = (score, delimiter, above);
            }
        }
    }
    best
}
