//! The files that `torch.save` writes: a zip archive of one pickle and of each storage's bytes.

mod pickle;
mod zip;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;

use burn::tensor::{DType, TensorData};

fn damaged(cause: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.into())
}

/// The part of a record that is still to be read.
struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn take(&mut self, count: u64) -> io::Result<&'a [u8]> {
        self.0.split_off(..count as usize).ok_or_else(|| damaged("a record in it is cut short"))
    }

    /// Unsigned and little-endian.
    fn number(&mut self, width: u64) -> io::Result<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn line(&mut self) -> io::Result<&'a [u8]> {
        let line = self.take(self.0.iter().take_while(|byte| **byte != b'\n').count() as u64)?;
        self.take(1).map(|_| line)
    }
}

/// A tensor, as a view of a storage. The offset and the strides count elements.
#[derive(Debug, Clone)]
pub(crate) struct View {
    storage: String,
    pub dtype: DType,
    offset: usize,
    pub shape: Vec<usize>,
    strides: Vec<usize>,
}

impl View {
    /// The bytes of the file that it spans, if they lie in `storage` and it has no more elements than they.
    fn place(&self, storage: &Range<u64>) -> Option<Range<u64>> {
        let mut axes = self.shape.iter().zip(&self.strides);
        let span = axes.try_fold(1usize, |span, (size, stride)| {
            span.checked_add(size.checked_sub(1)?.checked_mul(*stride)?)
        })?;
        let count = self.shape.iter().try_fold(1usize, |count, size| count.checked_mul(*size))?;
        let byte = |element: usize| storage.start.checked_add(element.checked_mul(self.dtype.size())? as u64);
        let place = byte(self.offset)?..byte(self.offset.checked_add(span)?)?;
        (self.shape.len() == self.strides.len() && count <= span && place.end <= storage.end).then_some(place)
    }

    /// Its elements in row-major order, from the bytes that it spans.
    fn gather(&self, spanned: Vec<u8>) -> Vec<u8> {
        let axes = || self.shape.iter().zip(&self.strides).rev().filter(|(size, _)| **size > 1);
        if axes().try_fold(1, |dense, (size, stride)| (*stride == dense).then(|| dense * size)).is_some() {
            return spanned;
        }
        let source = |index| {
            axes().fold((0, index), |(at, rest), (size, stride)| (at + rest % size * stride, rest / size)).0
        };
        let size = self.dtype.size();
        (0..self.shape.iter().product())
            .flat_map(|index| &spanned[source(index) * size..][..size])
            .copied()
            .collect()
    }
}

#[derive(Debug)]
pub(crate) struct Archive {
    pub tensors: BTreeMap<String, (View, Range<u64>)>,
}

impl Archive {
    /// A fault in the file is an error of the kind `InvalidData`.
    pub fn open(file: &mut File) -> io::Result<Self> {
        let members: HashMap<_, _> = zip::members(file)?;
        let mut read =
            |name: &str| members.get(name).map(|place| zip::read_at(file, place.clone())).transpose();
        if read("byteorder")?.is_some_and(|order| order != b"little") {
            return Err(damaged("it is big-endian"));
        }
        let pickle = read("data.pkl")?.ok_or_else(|| damaged("it has no data.pkl"))?;
        let locate = |(name, view): (String, View)| match members
            .get(&view.storage)
            .and_then(|storage| view.place(storage))
        {
            Some(place) => Ok((name, (view, place))),
            None => Err(damaged(format!("`{name}` does not fit its storage"))),
        };
        Ok(Self { tensors: pickle::tensors(&pickle)?.into_iter().map(locate).collect::<io::Result<_>>()? })
    }

    /// The tensor `name`, or one `index` of its first axis.
    pub fn read(&self, file: &mut File, name: &str, index: Option<usize>) -> Option<io::Result<TensorData>> {
        let (mut view, mut place) = self.tensors.get(name)?.clone();
        if let Some(index) = index {
            view.shape.remove(0);
            view.offset = index * view.strides.remove(0);
            place = view.place(&place)?;
        }
        let bytes = zip::read_at(file, place).map(|spanned| view.gather(spanned));
        Some(bytes.map(|bytes| TensorData::from_bytes_vec(bytes, view.shape.clone(), view.dtype)))
    }
}
