//! FP8 checkpoints, whose matrices are read as the floats that they stand for.
//!
//! A matrix has a scale for each block, as transformers' fine-grained FP8 stores it, or for each row, group or the
//! whole of it, as compressed-tensors and FBGEMM do. Scales for activations and for the KV cache are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use burn::tensor::TensorData;
use serde_json::Value;
use tensor_file::TensorFile;

use crate::Error;
use crate::json::Settings;

/// What follows a weight's name in that of its scales. Both are multiplied by.
const SCALES: [&str; 2] = ["_scale_inv", "_scale"];
/// The ends of the names of the scales that only FP8 arithmetic needs.
const ACTIVATION_SCALES: [&str; 7] = [
    "activation_scale",
    ".input_scale",
    ".input_scale_ub",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
];

/// What a `quantization_config` says of FP8 weights.
#[derive(Debug, Default)]
pub(crate) struct Fp8Config {
    /// The shapes of blocks, which need not divide a matrix's.
    blocks: Vec<[usize; 2]>,
}

impl Fp8Config {
    /// `None` for any other method of quantisation.
    pub fn read(own: &Settings) -> Result<Option<Self>, Error> {
        match own.get::<String>("quant_method")?.as_deref() {
            Some("fp8" | "fbgemm_fp8") => {
                Ok(Some(Self { blocks: Vec::from_iter(own.get("weight_block_size")?) }))
            }
            Some("compressed-tensors") => Self::of_compressed_tensors(own).map(Some),
            _ => Ok(None),
        }
    }

    fn of_compressed_tensors(own: &Settings) -> Result<Self, Error> {
        if !matches!(own.get::<String>("format")?.as_deref(), Some("float-quantized" | "naive-quantized")) {
            return Err(own.unsupported("format"));
        }
        if own.get::<BTreeMap<String, Value>>("transform_config")?.is_some_and(|all| !all.is_empty()) {
            return Err(own.unsupported("transform_config"));
        }
        own.child("sparsity_config")?
            .map_or(Ok(()), |sparsity| sparsity.only("format", "dense".to_owned()))?;
        let mut blocks = Vec::new();
        for name in own.required::<BTreeMap<String, Value>>("config_groups")?.keys() {
            let group = own.child("config_groups")?.map_or(Ok(None), |groups| groups.child(name))?;
            let Some(weights) = group.map_or(Ok(None), |group| group.child("weights"))? else { continue };
            weights.only("type", "float".to_owned())?;
            weights.only("num_bits", 8)?;
            weights.only("symmetric", true)?;
            blocks.extend(weights.get::<[usize; 2]>("block_structure")?);
            blocks.extend(weights.get::<usize>("group_size")?.map(|size| [1, size]));
        }
        Ok(Self { blocks })
    }

    /// The shape of the blocks of a matrix of `dims` that has a `grid` of scales.
    fn block(&self, dims: [usize; 2], grid: [usize; 2]) -> Option<[usize; 2]> {
        let fits = |block: &[usize; 2]| {
            (0..2).all(|axis| block[axis] > 0 && dims[axis].div_ceil(block[axis]) == grid[axis])
        };
        self.blocks.iter().copied().chain([[1, dims[1]], dims]).find(fits)
    }
}

/// The FP8 tensors among a checkpoint's shards, by their stored names.
#[derive(Debug, Default)]
pub struct Fp8Tensors {
    folder: PathBuf,
    config: Fp8Config,
    /// The shard and the name of each one's scales.
    weights: BTreeMap<String, (usize, String)>,
    scales: BTreeSet<String>,
}

impl Fp8Tensors {
    /// Finds those in `shards`, which are the files of the model in `folder`.
    pub fn find(folder: &Path, shards: &[TensorFile]) -> Result<Self, Error> {
        let each = shards
            .iter()
            .enumerate()
            .flat_map(|(at, shard)| shard.names().into_iter().map(move |name| (name, at)));
        let (all, mut found) =
            (each.collect::<BTreeMap<_, _>>(), Self { folder: folder.into(), ..Self::default() });
        for (name, _) in all.iter().filter(|(name, shard)| shards[**shard].fp8(name).is_some()) {
            // One with no scales stays bytes, which no loader takes for a matrix.
            if let Some((scales, &at)) =
                SCALES.iter().find_map(|end| all.get_key_value(&format!("{name}{end}")))
            {
                found.weights.insert(name.clone(), (at, scales.clone()));
                found.scales.insert(scales.clone());
            }
        }
        if !found.weights.is_empty() {
            found.scales.extend(
                all.into_keys().filter(|name| ACTIVATION_SCALES.iter().any(|end| name.ends_with(end))),
            );
            let own = Settings::open(&folder.join("config.json"))?.child("quantization_config")?;
            found.config = own.map_or(Ok(None), |own| Fp8Config::read(&own))?.unwrap_or_default();
        }
        Ok(found)
    }

    /// Whether `name` is one of them.
    pub fn has(&self, name: &str) -> bool {
        self.weights.contains_key(name)
    }

    /// Whether `name` holds scales, and so is no tensor of the decoded model.
    pub fn is_scale(&self, name: &str) -> bool {
        self.scales.contains(name)
    }

    /// Reads the tensor `name` from its `shard`, or only `tensor[index]`. One of these comes decoded, in f32.
    pub fn read(
        &self,
        shards: &mut [TensorFile],
        (shard, name): (usize, &str),
        index: Option<usize>,
    ) -> Result<TensorData, Error> {
        let file = &mut shards[shard];
        let data = match index {
            Some(index) => file.read_slice(name, index)?,
            None => file.read(name)?,
        };
        let (Some((scales_shard, scales_name)), Some(format)) = (self.weights.get(name), file.fp8(name))
        else {
            return Ok(data);
        };
        let (shape, values) = (file.shape(name).unwrap_or_default().to_vec(), format.values());
        let (scales, scales_shape) = self.scales(&mut shards[*scales_shard], scales_name)?;
        let unfit = || {
            self.mismatch(scales_name, format!("has shape {scales_shape:?}, which does not fit {shape:?}"))
        };
        let (stack, &dims) = shape.split_last_chunk::<2>().ok_or_else(unfit)?;
        let grid = match scales_shape.strip_prefix(stack) {
            _ if scales.len() == 1 => [1, 1],
            Some([]) => [1, 1],
            Some(&[rows]) => [rows, 1],
            Some(&[rows, columns]) => [rows, columns],
            _ => return Err(unfit()),
        };
        let block = self.config.block(dims, grid).ok_or_else(unfit)?;

        let mut decoded = Vec::with_capacity(data.num_elements());
        let first_row = index.unwrap_or(0) * (data.num_elements() / dims[1]);
        for (row, codes) in (first_row..).zip(data.as_bytes().chunks(dims[1])) {
            let first_scale = (row / dims[0] * grid[0] + row % dims[0] / block[0]) * grid[1] % scales.len();
            for (codes, scale) in codes.chunks(block[1]).zip(&scales[first_scale..]) {
                decoded.extend(codes.iter().map(|code| values[usize::from(*code)] * scale));
            }
        }
        if decoded.iter().all(|value| value.is_finite()) {
            return Ok(TensorData::new(decoded, data.shape.to_vec()));
        }
        Err(self.mismatch(name, "holds a NaN or an infinity".into()))
    }

    /// The values of a tensor of scales, and its shape.
    fn scales(&self, file: &mut TensorFile, name: &str) -> Result<(Vec<f32>, Vec<usize>), Error> {
        let data = file.read(name)?;
        let values = match file.fp8(name).map(|format| format.values()) {
            Some(values) => data.as_bytes().iter().map(|code| values[usize::from(*code)]).collect(),
            None if data.dtype.is_float() => data.iter().collect(),
            None => {
                return Err(self.mismatch(name, format!("has type {}, not a float type", data.dtype.name())));
            }
        };
        Ok((values, data.shape.to_vec()))
    }

    fn mismatch(&self, name: &str, fault: String) -> Error {
        Error::Mismatch { folder: self.folder.clone(), name: name.into(), fault }
    }
}
