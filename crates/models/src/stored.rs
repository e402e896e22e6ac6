//! A matrix in host memory, as a checkpoint stores it.

use burn::tensor::TensorData;
use nf4_quant::{Int8Matrix, Mxfp4Matrix, Nf4Matrix};

use crate::Error;
use crate::checkpoint::Checkpoint;
use crate::description::MatrixSpec;

pub(crate) enum Stored {
    Floats(TensorData),
    Nf4(Nf4Matrix),
    Int8(Int8Matrix),
    Mxfp4(Mxfp4Matrix),
}

impl Stored {
    /// Takes the matrix `name`, in whichever form it has.
    pub fn take(checkpoint: &mut Checkpoint, name: &str, dims: [usize; 2]) -> Result<Self, Error> {
        let mut suffixes = Nf4Matrix::SUFFIXES.to_vec();
        suffixes.retain(|suffix| checkpoint.has(&format!("{name}{suffix}")));
        let module = name.trim_end_matches("weight");
        let [scales, format] = ["SCB", "weight_format"].map(|own| format!("{module}{own}"));
        let packed = if checkpoint.has(&scales) {
            let format = checkpoint.has(&format).then(|| checkpoint.take(&format)).transpose()?;
            Int8Matrix::from_bitsandbytes(
                &checkpoint.take(name)?,
                &checkpoint.take(&scales)?,
                format.as_ref(),
            )
            .map(|matrix| (matrix.dims(), Self::Int8(matrix)))
        } else if suffixes.iter().any(|suffix| !suffix.is_empty()) {
            let take = |suffix| Ok((suffix, checkpoint.take(&format!("{name}{suffix}"))?));
            let parts = suffixes.into_iter().map(take).collect::<Result<Vec<_>, Error>>()?;
            Nf4Matrix::from_bitsandbytes(parts).map(|matrix| (matrix.dims(), Self::Nf4(matrix)))
        } else {
            return checkpoint.take_floats(name, &dims).map(Self::Floats);
        };
        match packed.map_err(|source| checkpoint.unusable(name, source))? {
            (found, stored) if found == dims => Ok(stored),
            (found, _) => Err(checkpoint.mismatch(name, format!("has shape {found:?}, not {dims:?}"))),
        }
    }

    /// Reads one matrix of a stack that is in MXFP4. Reading the last takes the stack.
    pub fn take_mxfp4(checkpoint: &mut Checkpoint, spec: &MatrixSpec, copy: usize) -> Result<Self, Error> {
        let [blocks, scales] =
            spec.mxfp4_names().map(|name| checkpoint.take_part(&name, spec.copies(), copy));
        match Mxfp4Matrix::from_blocks(&blocks?, &scales?)
            .map_err(|source| checkpoint.unusable(&spec.name, source))?
        {
            matrix if matrix.dims() == spec.dims => Ok(Self::Mxfp4(matrix)),
            other => {
                Err(checkpoint
                    .mismatch(&spec.name, format!("has shape {:?}, not {:?}", other.dims(), spec.dims)))
            }
        }
    }

    /// This matrix above an equally wide one, unless their forms cannot be joined.
    pub fn stack(self, below: Self) -> Option<Self> {
        match (self, below) {
            (Self::Floats(above), Self::Floats(below)) if above.dtype == below.dtype => {
                let shape = [above.shape[0] + below.shape[0], above.shape[1]];
                let bytes = [above.as_bytes(), below.as_bytes()].concat();
                Some(Self::Floats(TensorData::from_bytes_vec(bytes, shape, above.dtype)))
            }
            (Self::Nf4(above), Self::Nf4(below)) => above.stack(below).map(Self::Nf4),
            (Self::Int8(above), Self::Int8(below)) => above.stack(below).map(Self::Int8),
            _ => None,
        }
    }
}
