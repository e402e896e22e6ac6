//! The file that holds a tokenised dataset, read through a memory map.
//!
//! It has the examples' records, an index of [`Entry`], a hash of each row's prompt, the [`Tally`] as JSON, and
//! a [`Footer`]. A record is a word for each token, whose top bit says "supervised", then the row's id and other columns as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::{Pod, Zeroable};
use memmap2::Mmap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::example::LABEL;
use crate::{Sequence, WarningKind};

/// Raise this when the layout changes, or when the same row and options would give other tokens.
pub(crate) const FORMAT_VERSION: u64 = 8;
const MAGIC: [u8; 8] = *b"chatdata";
const SUPERVISED: u32 = 1 << 31;

/// A process is charged for the mapped pages that it has read, so they are let go after this many bytes.
const RESIDENT_BYTES: usize = 32 << 20;
/// The least that the kernel maps for one read.
const FAULT_BYTES: usize = 64 << 10;

/// All that planning and statistics need to know of an example.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Entry {
    offset: u64,
    /// Of the tokens and their mask.
    pub hash: u64,
    pub line: u64,
    /// The number of its row among those that [`Writer::push`] was given.
    pub row: u32,
    pub file: u32,
    /// Of the sequence, and of a pair's rejected side.
    pub lengths: [u32; 2],
    pub targets: u32,
    extras_bytes: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Footer {
    index_start: u64,
    prompts_start: u64,
    tally_start: u64,
    /// Of all before the footer.
    checksum: u64,
    /// Also tells a file of the other byte order.
    version: u64,
    magic: [u8; 8],
}

/// What was seen while reading. It names files by number, since the same content may be met under another name.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub rows: u64,
    pub max_token: u32,
    /// The rows with something to learn, raw text aside.
    pub answered_rows: u64,
    /// Those of them that are longer than the limit.
    pub cut_rows: u64,
    /// The most tokens that one of them has, uncut.
    pub longest: usize,
    /// The columns and keys of turns that no example uses.
    pub unread: BTreeSet<String>,
    /// The ignored columns that no row has.
    pub absent: BTreeSet<String>,
    pub shapes: BTreeMap<String, u64>,
    pub warnings: BTreeMap<WarningKind, (u64, Vec<TalliedRow>)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TalliedRow {
    pub file: u32,
    pub line: u64,
    pub id: Option<String>,
    pub cause: Option<String>,
}

/// The row's id, and its other columns.
pub(crate) type Extras = (Option<String>, Map<String, Value>);

/// An example, ready to be written.
pub(crate) struct Record {
    entry: Entry,
    bytes: Vec<u8>,
    max_token: u32,
}

impl Record {
    /// An answer whose label is part of what tells it from others.
    pub fn labelled(answer: &[Sequence], id: Option<String>, label: bool) -> Self {
        let mut record = Self::new(answer, &(id, Map::from_iter([(LABEL.into(), label.into())])));
        record.entry.hash ^= u64::from(!label);
        record
    }

    pub fn new(sides: &[Sequence], extras: &Extras) -> Self {
        let mut entry = Entry::zeroed();
        let mut bytes = Vec::with_capacity(4 * sides.iter().map(Sequence::len).sum::<usize>());
        for (side, length) in sides.iter().zip(&mut entry.lengths) {
            *length = side.len() as u32;
            entry.targets += side.targets() as u32;
            for (id, supervised) in side.tokens.iter().zip(&side.supervised) {
                bytes.extend((id | if *supervised { SUPERVISED } else { 0 }).to_le_bytes());
            }
        }
        entry.hash = xxh3_64(&bytes);
        if extras.0.is_some() || !extras.1.is_empty() {
            let json = serde_json::json!(extras).to_string();
            entry.extras_bytes = json.len() as u32;
            bytes.extend(json.as_bytes());
        }
        let max_token = sides.iter().flat_map(Sequence::tokens).copied().max().unwrap_or(0);
        Self { entry, bytes, max_token }
    }
}

pub(crate) struct Writer<'a> {
    out: Hashed<BufWriter<&'a File>>,
    /// The index waits on disk too, so that memory does not grow with the dataset.
    index: BufWriter<File>,
    prompts: BufWriter<File>,
    rows: u32,
    pub tally: Tally,
}

impl<'a> Writer<'a> {
    pub fn new(file: &'a File, scratch: [File; 2]) -> Self {
        let [index, prompts] = scratch.map(BufWriter::new);
        let out = Hashed::new(BufWriter::with_capacity(1 << 20, file));
        Self { out, index, prompts, rows: 0, tally: Tally::default() }
    }

    /// Appends the examples of one row, which may be none. `prompt` is the hash of its prompt.
    pub fn push(&mut self, file: u32, line: u64, prompt: u64, records: &[Record]) -> io::Result<()> {
        for record in records {
            let entry = Entry { offset: self.out.bytes, line, row: self.rows, file, ..record.entry };
            self.index.write_all(bytemuck::bytes_of(&entry))?;
            self.out.write_all(&record.bytes)?;
            self.tally.max_token = self.tally.max_token.max(record.max_token);
        }
        self.rows += 1;
        self.prompts.write_all(&prompt.to_le_bytes())
    }

    pub fn finish(mut self) -> io::Result<Store> {
        let mut append = |part: BufWriter<File>| {
            let (start, mut part) = (self.out.bytes, part.into_inner()?);
            part.rewind()?;
            io::copy(&mut part, &mut self.out).map(|_| start)
        };
        let (index_start, prompts_start) = (append(self.index)?, append(self.prompts)?);
        let tally_start = self.out.bytes;
        serde_json::to_writer(&mut self.out, &self.tally)?;
        let checksum = self.out.hash.digest();
        let footer = Footer {
            index_start,
            prompts_start,
            tally_start,
            checksum,
            version: FORMAT_VERSION,
            magic: MAGIC,
        };
        self.out.write_all(bytemuck::bytes_of(&footer))?;
        Store::map(self.out.inner.into_inner().map_err(io::IntoInnerError::into_error)?)
    }
}

/// A writer that counts and hashes what passes through it.
pub(crate) struct Hashed<W> {
    inner: W,
    pub hash: Xxh3,
    bytes: u64,
}

impl<W> Hashed<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, hash: Xxh3::new(), bytes: 0 }
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hash.update(&bytes[..written]);
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

pub(crate) struct Store {
    map: Mmap,
    footer: Footer,
    resident: AtomicUsize,
    pub tally: Tally,
}

impl Store {
    /// Opens a file that an earlier run wrote, unless it is damaged.
    pub fn open(file: &File) -> io::Result<Self> {
        let store = Self::map(file)?;
        let mut hashed = Hashed::new(io::sink());
        let body = file.take((store.map.len() - size_of::<Footer>()) as u64);
        io::copy(&mut io::BufReader::with_capacity(1 << 20, body), &mut hashed)?;
        if hashed.hash.digest() == store.footer.checksum {
            Ok(store)
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }

    fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the file is complete, and nothing writes to it again: the cache only ever replaces a file by
        // renaming another over it, or unlinks it, and both leave this mapping as it is.
        let map = unsafe { Mmap::map(file)? };
        let parse = || {
            let (body, footer) = map.split_at_checked(map.len().checked_sub(size_of::<Footer>())?)?;
            let footer: Footer = bytemuck::pod_read_unaligned(footer);
            let index = body.get(footer.index_start as usize..footer.prompts_start as usize)?;
            body.get(footer.prompts_start as usize..footer.tally_start as usize)?;
            let sound = (footer.magic, footer.version, index.len() % size_of::<Entry>())
                == (MAGIC, FORMAT_VERSION, 0);
            Some((footer, serde_json::from_slice(&body[footer.tally_start as usize..]).ok()?))
                .filter(|_| sound)
        };
        let (footer, tally) = parse().ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { map, footer, resident: AtomicUsize::new(0), tally })
    }

    pub fn len(&self) -> usize {
        self.index().len()
    }

    pub fn entry(&self, example: usize) -> Entry {
        bytemuck::pod_read_unaligned(&self.index()[example])
    }

    fn index(&self) -> &[[u8; size_of::<Entry>()]] {
        self.map[self.footer.index_start as usize..self.footer.prompts_start as usize].as_chunks().0
    }

    /// The hash of each row's prompt, by [`Entry::row`].
    pub fn prompts(&self) -> &[[u8; 8]] {
        self.map[self.footer.prompts_start as usize..self.footer.tally_start as usize].as_chunks().0
    }

    /// An example's sequence, and a pair's rejected side.
    pub fn sequences(&self, entry: &Entry) -> (Sequence, Option<Sequence>) {
        let [first, second] = entry.lengths.map(|length| length as usize);
        let (words, _) = self.read(entry.offset as usize, 4 * (first + second)).as_chunks();
        let sequence = |words: &[[u8; 4]]| {
            let words = words.iter().map(|word| u32::from_le_bytes(*word));
            let (tokens, supervised) = words.map(|word| (word & !SUPERVISED, word & SUPERVISED != 0)).unzip();
            Sequence { tokens, supervised }
        };
        (sequence(&words[..first]), (second > 0).then(|| sequence(&words[first..])))
    }

    pub fn extras(&self, entry: &Entry) -> Extras {
        let start = entry.offset as usize + 4 * (entry.lengths[0] + entry.lengths[1]) as usize;
        serde_json::from_slice(self.read(start, entry.extras_bytes as usize)).unwrap_or_default()
    }

    fn read(&self, start: usize, len: usize) -> &[u8] {
        if self.resident.fetch_add(len + FAULT_BYTES, Ordering::Relaxed) > RESIDENT_BYTES {
            self.resident.store(0, Ordering::Relaxed);
            // SAFETY: the mapping is shared and read-only, so a page that is let go comes back the same.
            #[cfg(unix)]
            let _ = unsafe { self.map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
        &self.map[start..start + len]
    }
}
