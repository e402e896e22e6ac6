//! A model's tensors, in one file or in shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use burn::tensor::{DType, TensorData};
use lora::KeyStyle;
use tensor_file::TensorFile;

use crate::architectures::auxiliary_modules;
use crate::fp8::Fp8Tensors;
use crate::json::Settings;
use crate::{Error, ModelConfig};

/// Open shards, and the tensors in them that have not been taken yet.
pub(crate) struct Checkpoint {
    folder: PathBuf,
    shards: Vec<TensorFile>,
    /// Each tensor's shard and stored name, by its name in the text model.
    untaken: BTreeMap<String, (usize, String)>,
    /// Tensors that stand in for those of the same names.
    pub replacements: BTreeMap<String, TensorData>,
    fp8: Fp8Tensors,
    total: usize,
    is_quantized: bool,
    is_random: bool,
}

impl Checkpoint {
    /// Has no tensor, but makes up any floats that are asked of it.
    pub fn random(folder: &Path) -> Self {
        let (shards, untaken, replacements, fp8) = Default::default();
        let (folder, total) = (folder.into(), 0);
        Self { folder, shards, untaken, replacements, fp8, total, is_quantized: false, is_random: true }
    }

    /// Checks every shard's header and length, so that a cut one is found before any work is done.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let mut checkpoint = Self { is_random: false, ..Self::random(folder) };
        for file in shard_names(folder)? {
            checkpoint.shards.push(TensorFile::open(&folder.join(file))?);
        }
        checkpoint.fp8 = Fp8Tensors::find(folder, &checkpoint.shards)?;
        for (index, shard) in checkpoint.shards.iter().enumerate() {
            for name in
                shard.names().into_iter().filter(|name| !is_unused(name) && !checkpoint.fp8.is_scale(name))
            {
                if checkpoint.untaken.insert(KeyStyle::Text.spell(&name), (index, name.clone())).is_some() {
                    return Err(checkpoint.mismatch(&name, "is in two shards"));
                }
            }
        }
        checkpoint.total = checkpoint.untaken.len();
        checkpoint.is_quantized =
            checkpoint.untaken.keys().any(|name| name.contains(".quant_state.") || name.ends_with(".SCB"));
        Ok(checkpoint)
    }

    /// Whether bitsandbytes packed any of its weights.
    pub fn is_quantized(&self) -> bool {
        self.is_quantized
    }

    pub fn unusable(&self, name: &str, source: nf4_quant::Error) -> Error {
        Error::Quantized { folder: self.folder.clone(), name: name.into(), source }
    }

    pub fn mismatch(&self, name: &str, fault: impl Into<String>) -> Error {
        Error::Mismatch { folder: self.folder.clone(), name: name.into(), fault: fault.into() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.untaken.contains_key(name)
    }

    pub fn take(&mut self, name: &str) -> Result<TensorData, Error> {
        let (shard, stored) = self.untaken.remove(name).ok_or_else(|| self.mismatch(name, "is missing"))?;
        self.replacements
            .remove(name)
            .map_or_else(|| self.fp8.read(&mut self.shards, (shard, &stored), None), Ok)
    }

    /// Takes floats that must have `shape`.
    pub fn take_floats(&mut self, name: &str, shape: &[usize]) -> Result<TensorData, Error> {
        let data = if self.is_random { crate::random::floats(name, shape) } else { self.take(name)? };
        self.check_floats(name, data.dtype, &data.shape, shape)?;
        Ok(data)
    }

    /// Reads one matrix of a stack of floats that must have `shape`. Reading the last takes the stack.
    pub fn take_from_stack(
        &mut self,
        name: &str,
        shape: &[usize],
        index: usize,
    ) -> Result<TensorData, Error> {
        let matrix = self.read_slice(name, shape, index)?;
        if index + 1 == shape[0] {
            self.untaken.remove(name);
        }
        Ok(matrix)
    }

    /// The same for one of the `count` parts of a tensor of any type.
    pub fn take_part(&mut self, name: &str, count: usize, index: usize) -> Result<TensorData, Error> {
        let (shard, stored) =
            self.untaken.get(name).cloned().ok_or_else(|| self.mismatch(name, "is missing"))?;
        if self.shards[shard].shape(&stored).and_then(<[usize]>::first) != Some(&count) {
            return Err(self.mismatch(name, format!("does not hold {count} matrices")));
        }
        if index + 1 == count {
            self.untaken.remove(name);
        }
        Ok(self.shards[shard].read_slice(&stored, index)?)
    }

    /// Reads `tensor[index]` of floats that must have `shape`, and leaves them untaken.
    pub fn read_slice(&mut self, name: &str, shape: &[usize], index: usize) -> Result<TensorData, Error> {
        let (shard, stored) =
            self.untaken.get(name).cloned().ok_or_else(|| self.mismatch(name, "is missing"))?;
        let file = &self.shards[shard];
        let dtype = if self.fp8.has(&stored) { DType::F32 } else { file.dtype(&stored)? };
        self.check_floats(name, dtype, file.shape(&stored).unwrap_or_default(), shape)?;
        self.fp8.read(&mut self.shards, (shard, &stored), Some(index))
    }

    fn check_floats(&self, name: &str, dtype: DType, found: &[usize], shape: &[usize]) -> Result<(), Error> {
        if !dtype.is_float() {
            return Err(self.mismatch(name, format!("has type {}, not a float type", dtype.name())));
        }
        if found != shape {
            return Err(self.mismatch(name, format!("has shape {found:?}, not {shape:?}")));
        }
        Ok(())
    }

    /// The tensors taken so far, and all of them.
    pub fn progress(&self) -> (usize, usize) {
        (self.total - self.untaken.len(), self.total)
    }

    /// Refuses any tensor that was not taken, unless `model` ignores it.
    pub fn finish(&self, model: &ModelConfig) -> Result<(), Error> {
        match self.untaken.iter().find(|(name, _)| !model.ignores(name)) {
            Some((_, (_, name))) => Err(self.mismatch(name, "has no place in this architecture")),
            None => Ok(()),
        }
    }
}

/// Whether the tensor `name` is part of one of the [`auxiliary_modules`], and not of the text model.
pub fn is_auxiliary(name: &str) -> bool {
    auxiliary_modules()
        .iter()
        .any(|module| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.')))
}

/// Whether loading skips the tensor `name`: it is auxiliary, or rotary frequencies that an old checkpoint stores.
pub fn is_unused(name: &str) -> bool {
    is_auxiliary(name) || name.ends_with(".rotary_emb.inv_freq")
}

/// The files in `folder` that hold a model's weights.
///
/// As in transformers, safetensors win over PyTorch's own format, and a single file over an index.
pub fn shard_names(folder: &Path) -> Result<BTreeSet<String>, Error> {
    let index_of = |single: &str| folder.join(format!("{single}.index.json"));
    let is_there = |single: &&str| folder.join(single).exists() || index_of(single).exists();
    let Some(single) = ["model.safetensors", "pytorch_model.bin"].into_iter().find(is_there) else {
        return Err(Error::NoWeights { folder: folder.into() });
    };
    if folder.join(single).exists() {
        return Ok([single.to_owned()].into());
    }
    let index = index_of(single);
    let index = Settings::open(&index)?;
    let names: BTreeSet<String> =
        index.required::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => {
            Err(index.invalid("weight_map", format!("names {name:?}, which is not a file beside it")))
        }
        None => Ok(names),
    }
}
