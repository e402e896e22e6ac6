//! A safetensors file that is written a piece at a time.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use burn::tensor::DType;
use serde_json::json;

use crate::{Error, stored_type};

/// A tensor that is still to be written.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct TensorInfo {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl TensorInfo {
    /// All that a header says of a tensor.
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.to_vec() }
    }

    /// The length of its data.
    pub fn bytes(&self) -> u64 {
        self.shape.iter().fold(self.dtype.size() as u64, |bytes, size| bytes.saturating_mul(*size as u64))
    }
}

/// A new safetensors file, whose tensors arrive in pieces and in any order.
///
/// The header goes in last, so no reader accepts the file before [`finish`](Self::finish). The file is
/// open only during a call, so a model can have any number of these.
#[derive(Debug)]
pub struct TensorWriter {
    path: PathBuf,
    header: Vec<u8>,
    /// The part of the data that each tensor has yet to fill.
    unfilled: HashMap<String, Range<u64>>,
}

impl TensorWriter {
    /// Creates the file, which must not exist.
    pub fn create(path: &Path, mut tensors: Vec<TensorInfo>) -> Result<Self, Error> {
        // The widest types come first, which aligns every tensor.
        tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size()));
        let (mut entries, mut end) = (json!({"__metadata__": {"format": "pt"}}), 0u64);
        let mut writer = Self { path: path.into(), header: Vec::new(), unfilled: HashMap::new() };
        for tensor in tensors {
            let (dtype, start) = (stored_type(path, &tensor.name, tensor.dtype)?, end);
            end = end.saturating_add(tensor.bytes());
            entries[&tensor.name] =
                json!({"dtype": dtype.to_string(), "shape": tensor.shape, "data_offsets": [start, end]});
            if writer.unfilled.insert(tensor.name.clone(), start..end).is_some() {
                return Err(writer.misuse(&tensor.name, "is listed twice"));
            }
        }
        let mut text = entries.to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        writer.header = [&(text.len() as u64).to_le_bytes(), &text[..]].concat();
        File::create_new(path).map_err(|source| writer.unwritable(source))?;
        Ok(writer)
    }

    /// Adds `bytes` to what the tensor `name` has so far.
    pub fn append(&mut self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let count = bytes.len() as u64;
        let Some(place) = self.unfilled.get_mut(name).filter(|place| count <= place.end - place.start) else {
            return Err(self.misuse(name, "has no room for these bytes"));
        };
        let start = self.header.len() as u64 + place.start;
        place.start += count;
        self.write_at(start, bytes).map(drop).map_err(|source| self.unwritable(source))
    }

    /// Checks that every tensor is whole, and makes the file readable and durable.
    pub fn finish(self) -> Result<(), Error> {
        if let Some((name, _)) = self.unfilled.iter().find(|(_, place)| !place.is_empty()) {
            return Err(self.misuse(name, "is not whole"));
        }
        let written = self.write_at(0, &self.header).and_then(|file| file.sync_all());
        written.map_err(|source| self.unwritable(source))
    }

    fn write_at(&self, start: u64, bytes: &[u8]) -> io::Result<File> {
        let mut file = File::options().write(true).open(&self.path)?;
        file.seek(SeekFrom::Start(start))?;
        file.write_all(bytes).map(|()| file)
    }

    fn unwritable(&self, source: io::Error) -> Error {
        Error::Write { path: self.path.clone(), source }
    }

    fn misuse(&self, name: &str, fault: &str) -> Error {
        self.unwritable(io::Error::new(io::ErrorKind::InvalidInput, format!("tensor `{name}` {fault}")))
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::TensorData;

    use super::*;
    use crate::TensorFile;

    #[test]
    fn pieces_in_any_order_make_a_file_that_opens_only_once_it_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("t.safetensors");
        let (codes, weight) = (TensorData::from([7u8, 8, 9]), TensorData::from([[1.0f32, 2.0], [3.0, 4.0]]));
        let outlines =
            vec![TensorInfo::new("codes", DType::U8, &[3]), TensorInfo::new("w", DType::F32, &[2, 2])];
        let mut writer = TensorWriter::create(&path, outlines.clone()).unwrap();
        writer.append("w", &weight.as_bytes()[..5]).unwrap();
        writer.append("codes", codes.as_bytes()).unwrap();
        assert!(writer.append("codes", &[0]).is_err());
        writer.append("w", &weight.as_bytes()[5..]).unwrap();
        assert!(TensorFile::open(&path).is_err());
        writer.finish().unwrap();

        let mut file = TensorFile::open(&path).unwrap();
        assert_eq!(file.names(), ["w", "codes"]);
        assert_eq!([file.read("codes").unwrap(), file.read("w").unwrap()], [codes, weight]);
        assert_eq!(file.read_slice("w", 1).unwrap(), TensorData::from([3.0f32, 4.0]));
        assert!(file.read_slice("w", 2).is_err());
        assert!(TensorWriter::create(&path, outlines.clone()).is_err());
        assert!(TensorWriter::create(&folder.path().join("empty"), outlines).unwrap().finish().is_err());
    }
}
