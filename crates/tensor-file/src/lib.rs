//! safetensors files as burn's `TensorData`: checked on reading, atomic on writing.
//! PyTorch's `.bin` files can be read too, without running anything in them.
//!
//! ```
//! use burn::tensor::TensorData;
//! use tensor_file::TensorFile;
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("weights.safetensors");
//! let weight = TensorData::from([[1.0f32, 2.0]]);
//! tensor_file::write(&path, &[("weight".to_owned(), weight.clone())])?;
//! assert_eq!(TensorFile::open(&path)?.read("weight")?, weight);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A tensor is read only when it is asked for, into a buffer of its own. Unlike a memory map, that
//! leaves nothing resident, and a file that shrinks meanwhile gives an error instead of a signal.

#![forbid(unsafe_code)]

mod bytes;
mod fp8;
mod json;
mod pytorch;
mod read;
mod stream;
mod write;

use std::io;
use std::path::{Path, PathBuf};

use burn::tensor::DType;
use safetensors::Dtype;

pub use fp8::Fp8;
pub use json::read_json;
pub use read::TensorFile;
pub use stream::{TensorInfo, TensorWriter};
pub use write::{write, write_atomically};

/// Why a file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot read {}: {source}", .path.display())]
    Read { path: PathBuf, source: io::Error },

    #[error("cannot write {}: {source}", .path.display())]
    Write { path: PathBuf, source: io::Error },

    #[error("{} is not a sound safetensors file ({cause}); download or copy it again", .path.display())]
    Damaged { path: PathBuf, cause: String },

    #[error("{} cannot be read as PyTorch's weights ({cause}); copy it again, or save it as safetensors", .path.display())]
    Pickled { path: PathBuf, cause: String },

    #[error("{} has no tensor `{name}`", .path.display())]
    Missing { path: PathBuf, name: String },

    #[error("{}: tensor `{name}` has type {dtype}, which is not supported", .path.display())]
    UnsupportedType { path: PathBuf, name: String, dtype: String },
}

/// The element types that both sides have.
const TYPES: [(Dtype, DType); 9] = [
    (Dtype::F64, DType::F64),
    (Dtype::F32, DType::F32),
    (Dtype::BF16, DType::BF16),
    (Dtype::F16, DType::F16),
    (Dtype::I64, DType::I64),
    (Dtype::I32, DType::I32),
    (Dtype::U32, DType::U32),
    (Dtype::I8, DType::I8),
    (Dtype::U8, DType::U8),
];

/// The format's name for the type of the tensor `name`, which is to be written to `path`.
fn stored_type(path: &Path, name: &str, dtype: DType) -> Result<Dtype, Error> {
    let unsupported =
        || Error::UnsupportedType { path: path.into(), name: name.into(), dtype: dtype.name().into() };
    TYPES.into_iter().find(|(_, own)| *own == dtype).map(|(stored, _)| stored).ok_or_else(unsupported)
}
