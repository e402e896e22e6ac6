use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use burn::tensor::{DType, TensorData};
use safetensors::tensor::Metadata;

use crate::bytes::read_bytes;
use crate::pytorch::Archive;
use crate::{Error, Fp8, TYPES};

/// The format's own limit on a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An open safetensors or `.bin` file whose header agrees with its length.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    file: File,
    header: Header,
}

#[derive(Debug)]
enum Header {
    /// With the place where the data starts.
    Safetensors(Metadata, u64),
    Pickled(Archive),
}

impl TensorFile {
    /// Reads and checks the header.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |source| Error::Read { path: path.into(), source };
        let damaged = |cause: String| Error::Damaged { path: path.into(), cause };
        let mut file = File::open(path).map_err(unreadable)?;
        let length = file.metadata().map_err(unreadable)?.len();
        if length < 8 {
            return Err(damaged(format!("it has only {length} bytes")));
        }
        let mut prefix = [0; 8];
        file.read_exact(&mut prefix).map_err(unreadable)?;
        let header_bytes = u64::from_le_bytes(prefix);
        if &prefix == b"version " {
            return Err(damaged("it is a Git LFS pointer, which `git lfs pull` replaces".into()));
        }
        if path.extension().is_some_and(|extension| extension == "bin") {
            let pickled = |cause: String| Error::Pickled { path: path.into(), cause };
            if !prefix.starts_with(b"PK") {
                return Err(pickled("it is not the archive that PyTorch has written since 1.6".into()));
            }
            let archive = Archive::open(&mut file).map_err(|cause| pickled(cause.to_string()))?;
            return Ok(Self { path: path.into(), file, header: Header::Pickled(archive) });
        }
        if header_bytes > MAX_HEADER_BYTES.min(length - 8) {
            return Err(damaged(format!("its header claims {header_bytes} of its {length} bytes")));
        }
        let header = read_bytes(&mut file, header_bytes as usize).map_err(unreadable)?;
        let header: Metadata = serde_json::from_slice(&header).map_err(|error| damaged(error.to_string()))?;
        let data_start = 8 + header_bytes;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if length != expected {
            let fault = if length < expected { "it is cut short" } else { "it is too long" };
            return Err(damaged(format!("{fault}: {length} bytes where its header describes {expected}")));
        }
        Ok(Self { path: path.into(), file, header: Header::Safetensors(header, data_start) })
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The tensors' names. In safetensors they are in the order of their bytes.
    pub fn names(&self) -> Vec<String> {
        match &self.header {
            Header::Safetensors(header, _) => header.offset_keys(),
            Header::Pickled(archive) => archive.tensors.keys().cloned().collect(),
        }
    }

    /// A tensor's shape, if there is one by that name.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        match &self.header {
            Header::Safetensors(header, _) => header.info(name).map(|info| &info.shape[..]),
            Header::Pickled(archive) => archive.tensors.get(name).map(|(view, _)| &view.shape[..]),
        }
    }

    /// What a tensor's bytes stand for, if it is in eight-bit floats.
    pub fn fp8(&self, name: &str) -> Option<Fp8> {
        let Header::Safetensors(header, _) = &self.header else { return None };
        Fp8::of(header.info(name)?.dtype)
    }

    /// The type that a tensor is stored in. [Eight-bit floats](Self::fp8) are read as bytes.
    pub fn dtype(&self, name: &str) -> Result<DType, Error> {
        let stored = match &self.header {
            _ if self.fp8(name).is_some() => return Ok(DType::U8),
            Header::Safetensors(header, _) => header.info(name).ok_or_else(|| self.missing(name))?.dtype,
            Header::Pickled(archive) => {
                return archive
                    .tensors
                    .get(name)
                    .map(|(view, _)| view.dtype)
                    .ok_or_else(|| self.missing(name));
            }
        };
        let unsupported = || Error::UnsupportedType {
            path: self.path.clone(),
            name: name.into(),
            dtype: stored.to_string(),
        };
        TYPES.into_iter().find(|(own, _)| *own == stored).map(|(_, dtype)| dtype).ok_or_else(unsupported)
    }

    /// Reads one tensor, in the type that it is stored in.
    pub fn read(&mut self, name: &str) -> Result<TensorData, Error> {
        self.read_part(name, None)
    }

    /// Reads `tensor[index]` alone, such as one expert of a stack.
    pub fn read_slice(&mut self, name: &str, index: usize) -> Result<TensorData, Error> {
        match self.shape(name) {
            Some([count, ..]) if index < *count => self.read_part(name, Some(index)),
            _ => Err(self.missing(&format!("{name}[{index}]"))),
        }
    }

    fn read_part(&mut self, name: &str, index: Option<usize>) -> Result<TensorData, Error> {
        let dtype = self.dtype(name)?;
        let data = match &self.header {
            Header::Pickled(archive) => archive.read(&mut self.file, name, index),
            Header::Safetensors(header, data_start) => header.info(name).map(|info| {
                let shape = info.shape[usize::from(index.is_some())..].to_vec();
                let count = shape.iter().product::<usize>() * dtype.size();
                let start = info.data_offsets.0 + index.unwrap_or(0) * count;
                self.file.seek(SeekFrom::Start(data_start + start as u64))?;
                Ok(TensorData::from_bytes_vec(read_bytes(&mut self.file, count)?, shape, dtype))
            }),
        };
        data.ok_or_else(|| self.missing(name))?
            .map_err(|source| Error::Read { path: self.path.clone(), source })
    }

    fn missing(&self, name: &str) -> Error {
        Error::Missing { path: self.path.clone(), name: name.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cut_and_every_changed_header_byte_is_survived() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("t.safetensors");
        crate::write(&path, &[("w".into(), TensorData::from([[1.0f32, 2.0], [3.0, 4.0]]))]).unwrap();
        let whole = std::fs::read(&path).unwrap();
        for length in 0..whole.len() {
            std::fs::write(&path, &whole[..length]).unwrap();
            assert!(matches!(TensorFile::open(&path), Err(Error::Damaged { .. })), "cut at {length}");
        }
        for place in 0..whole.len() - 16 {
            let mut changed = whole.clone();
            changed[place] ^= 1;
            std::fs::write(&path, changed).unwrap();
            if let Ok(data) = TensorFile::open(&path).and_then(|mut file| file.read("w")) {
                assert_eq!(data.to_vec::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0], "byte {place}");
            }
        }
    }

    #[test]
    fn a_git_lfs_pointer_is_named_as_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        std::fs::write(&path, "version 1\noid sha256:0\nsize 5\n").unwrap();
        assert!(TensorFile::open(&path).unwrap_err().to_string().contains("git lfs pull"));
    }
}
