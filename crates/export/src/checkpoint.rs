//! Every tensor of a checkpoint, those that training skips included.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::tensor::{DType, TensorData};
use lora::KeyStyle;
use models::Fp8Tensors;
use nf4_quant::{Int8Matrix, Mxfp4Matrix, Nf4Matrix};
use tensor_file::{TensorFile, TensorInfo};

use crate::matrix::Form;
use crate::{Error, Result};

/// Tensors go by their names in the text model, whichever class saved them.
pub(crate) struct Checkpoint {
    folder: PathBuf,
    shards: Vec<TensorFile>,
    /// Each one's shard, and what that says of it.
    tensors: BTreeMap<String, (usize, TensorInfo)>,
    /// They are listed as bf16, and read as f32.
    fp8: Fp8Tensors,
    /// Norms' weights and biases that an adapter has trained, which are read in place of the stored ones.
    pub replacements: BTreeMap<String, TensorData>,
}

/// What bitsandbytes stores beside the int8 weight `name`.
fn int8_parts(name: &str) -> [String; 2] {
    ["SCB", "weight_format"].map(|part| name.trim_end_matches("weight").to_owned() + part)
}

/// What a stack in MXFP4 is stored as.
fn mxfp4_parts(name: &str) -> [String; 2] {
    ["blocks", "scales"].map(|part| format!("{name}_{part}"))
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let shards =
            models::shard_names(folder)?.into_iter().map(|file| TensorFile::open(&folder.join(file)));
        let shards = shards.collect::<Result<Vec<_>, _>>()?;
        let (fp8, (tensors, replacements)) = (Fp8Tensors::find(folder, &shards)?, Default::default());
        let mut checkpoint = Self { folder: folder.into(), shards, tensors, fp8, replacements };
        for (index, shard) in checkpoint.shards.iter().enumerate() {
            // Old checkpoints store rotary frequencies, which every reader works out again.
            let is_kept =
                |name: &String| !name.ends_with(".rotary_emb.inv_freq") && !checkpoint.fp8.is_scale(name);
            for name in shard.names().into_iter().filter(is_kept) {
                let dtype = if checkpoint.fp8.has(&name) { DType::BF16 } else { shard.dtype(&name)? };
                let outline = TensorInfo::new(&name, dtype, shard.shape(&name).unwrap_or_default());
                if checkpoint.tensors.insert(KeyStyle::Text.spell(&name), (index, outline)).is_some() {
                    return Err(checkpoint.mismatch(&name, "is stored twice"));
                }
            }
        }
        // A stack in MXFP4 is also listed as the floats that transformers makes of it.
        for (name, (shard, blocks)) in checkpoint.tensors.clone() {
            if let (Some(stack), &[copies, rows, count, _]) =
                (name.strip_suffix("_blocks"), &blocks.shape[..])
            {
                let outline =
                    TensorInfo::new(stack, DType::BF16, &[copies, count * Mxfp4Matrix::BLOCK, rows]);
                checkpoint.tensors.insert(stack.into(), (shard, outline));
            }
        }
        Ok(checkpoint)
    }

    pub fn mismatch(&self, name: &str, fault: impl Into<String>) -> Error {
        models::Error::Mismatch { folder: self.folder.clone(), name: name.into(), fault: fault.into() }.into()
    }

    pub fn unusable(&self, name: &str, source: nf4_quant::Error) -> Error {
        models::Error::Quantized { folder: self.folder.clone(), name: name.into(), source }.into()
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.tensors.keys()
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn entry(&self, name: &str) -> Result<&(usize, TensorInfo)> {
        self.tensors.get(name).ok_or_else(|| self.mismatch(name, "is missing"))
    }

    /// It has the name that the tensor is stored under.
    pub fn outline(&self, name: &str) -> Result<&TensorInfo> {
        self.entry(name).map(|(_, outline)| outline)
    }

    /// Checks that `name` is floats of `shape`.
    pub fn require(&self, name: &str, shape: &[usize]) -> Result<()> {
        match self.outline(name)? {
            found if found.dtype.is_float() && found.shape == shape => Ok(()),
            TensorInfo { dtype, shape: found, .. } => Err(self
                .mismatch(name, format!("is {} of shape {found:?}, not floats of {shape:?}", dtype.name()))),
        }
    }

    /// The scales and tables that bitsandbytes has stored beside `name`. Floats have none.
    pub fn companions(&self, name: &str) -> Vec<String> {
        let nf4 = Nf4Matrix::SUFFIXES[1..].iter().map(|suffix| format!("{name}{suffix}"));
        nf4.chain(int8_parts(name)).filter(|part| name.ends_with(".weight") && self.has(part)).collect()
    }

    pub fn is_packed(&self, name: &str) -> bool {
        !self.companions(name).is_empty()
    }

    pub fn is_mxfp4(&self, name: &str) -> bool {
        self.has(&mxfp4_parts(name)[0])
    }

    pub fn read(&mut self, name: &str) -> Result<TensorData> {
        if let Some(trained) = self.replacements.get(name) {
            return Ok(trained.clone());
        }
        let (shard, outline) = self.entry(name)?.clone();
        Ok(self.fp8.read(&mut self.shards, (shard, &outline.name), None)?)
    }

    /// The matrix `name` in whichever form it has, or matrix `copy` of it if it is a stack.
    pub fn read_matrix(&mut self, name: &str, copy: usize) -> Result<Form> {
        let ([scales, layout], (shard, outline)) = (int8_parts(name), self.entry(name)?.clone());
        let packed = if self.is_mxfp4(name) {
            let [blocks, scales] = mxfp4_parts(name).map(|part| -> Result<_> {
                let (shard, outline) = self.entry(&part)?.clone();
                Ok(self.shards[shard].read_slice(&outline.name, copy)?)
            });
            Mxfp4Matrix::from_blocks(&blocks?, &scales?).map(Form::Mxfp4)
        } else if !self.is_packed(name) {
            let index = (outline.shape.len() == 3).then_some(copy);
            return Ok(Form::floats(self.fp8.read(&mut self.shards, (shard, &outline.name), index)?));
        } else if self.has(&scales) {
            let layout = if self.has(&layout) { Some(self.read(&layout)?) } else { None };
            Int8Matrix::from_bitsandbytes(&self.read(name)?, &self.read(&scales)?, layout.as_ref())
                .map(Form::Int8)
        } else {
            let (companions, mut parts) = (self.companions(name), vec![("", self.read(name)?)]);
            for part in &companions {
                parts.push((part.strip_prefix(name).unwrap_or(part), self.read(part)?));
            }
            Nf4Matrix::from_bitsandbytes(parts).map(Form::Nf4)
        };
        packed.map_err(|source| self.unusable(name, source))
    }
}
