//! The GGUF container, version 3: settings, a list of tensors, then their data, all little-endian.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use kernels::cpu::Isa;

use crate::encoding::Encoding;
use crate::{Error, Result};

const VERSION: u32 = 3;
const ALIGNMENT: u64 = 32;

/// A type that a setting can have.
pub(super) trait Value {
    /// The format's number for it.
    const TYPE: u32;

    fn put(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty: $code:literal),*) => {$(
        impl Value for $number {
            const TYPE: u32 = $code;

            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u32: 4, i32: 5, f32: 6, u64: 10);

impl Value for bool {
    const TYPE: u32 = 7;

    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Value for &str {
    const TYPE: u32 = 8;

    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        out.extend(self.as_bytes());
    }
}

impl<Item: Value> Value for Vec<Item> {
    const TYPE: u32 = 9;

    fn put(&self, out: &mut Vec<u8>) {
        Item::TYPE.put(out);
        (self.len() as u64).put(out);
        self.iter().for_each(|item| item.put(out));
    }
}

#[derive(Default)]
pub(super) struct Metadata {
    count: u64,
    bytes: Vec<u8>,
}

impl Metadata {
    pub fn set<Own: Value>(&mut self, key: &str, value: Own) {
        self.count += 1;
        key.put(&mut self.bytes);
        Own::TYPE.put(&mut self.bytes);
        value.put(&mut self.bytes);
    }
}

/// A tensor as the file lists it.
pub(super) struct Entry {
    pub name: String,
    /// Outermost first, as in torch.
    pub shape: Vec<usize>,
    pub encoding: Encoding,
}

impl Entry {
    fn bytes(&self) -> u64 {
        let (weights, bytes) = self.encoding.block();
        (self.shape.iter().product::<usize>() / weights * bytes) as u64
    }
}

/// Takes each tensor's data, in the order of the list.
pub(super) struct Writer {
    path: PathBuf,
    file: File,
    /// Of the tensor that is being written.
    written: u64,
}

impl Writer {
    pub fn create(path: PathBuf, metadata: Metadata, entries: &[&Entry]) -> Result<Self> {
        let (mut header, mut offset) = (b"GGUF".to_vec(), 0u64);
        VERSION.put(&mut header);
        (entries.len() as u64).put(&mut header);
        metadata.count.put(&mut header);
        header.extend(metadata.bytes);
        for entry in entries {
            entry.name.as_str().put(&mut header);
            (entry.shape.len() as u32).put(&mut header);
            entry.shape.iter().rev().for_each(|size| (*size as u64).put(&mut header));
            (entry.encoding as u32).put(&mut header);
            offset.put(&mut header);
            offset += entry.bytes().next_multiple_of(ALIGNMENT);
        }
        let file = File::create_new(&path).map_err(Error::at(&path))?;
        let mut writer = Self { path, file, written: 0 };
        writer.append(&header)?;
        writer.align()?;
        Ok(writer)
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        self.file.write_all(bytes).map_err(Error::at(&self.path))
    }

    /// Writes a whole tensor that is small enough to hold.
    pub fn write_whole(&mut self, entry: &Entry, mut values: Vec<f32>) -> Result<()> {
        let (mut bytes, name) = (Vec::new(), entry.name.clone());
        if !values.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite { name });
        }
        entry.encoding.encode(Isa::current(), &mut values, None, &mut bytes);
        if values.iter().any(|value| value.is_infinite()) {
            return Err(Error::Overflow { name });
        }
        self.append(&bytes)?;
        self.end_tensor(entry)
    }

    pub fn end_tensor(&mut self, entry: &Entry) -> Result<()> {
        assert_eq!(self.written, entry.bytes(), "the bytes of {}", entry.name);
        self.align()
    }

    fn align(&mut self) -> Result<()> {
        self.append(&vec![0; (self.written.next_multiple_of(ALIGNMENT) - self.written) as usize])?;
        self.written = 0;
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.file.sync_all().map_err(Error::at(&self.path))
    }
}
