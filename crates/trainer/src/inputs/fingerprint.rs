//! A checkpoint's identity, whatever its name, its shards, its format or the width of its floats.
//!
//! Tuning a matrix, in full or by a merged adapter, changes all of its rows, so a little of each matrix
//! tells two fine-tunes apart. Only a token's row can be tuned alone, so the embedding and the head are
//! read whole. That comes to a few hundredths of a large checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use burn::tensor::{DType, TensorData};
use lora::KeyStyle;
use rayon::prelude::*;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};
use tensor_file::TensorFile;
use xxhash_rust::xxh3::Xxh3;

use crate::Result;
use crate::error::AtPath;

// Stored fingerprints depend on these.
const SAMPLE_VALUES: usize = 8 << 10;
const VALUES_PER_SAMPLE: usize = 4 << 20;
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    /// Of all the text model's tensors.
    pub weights: String,
    /// Of those that bitsandbytes leaves alone: the embedding, the head and the norms.
    pub never_quantized: String,
    /// Whether bitsandbytes packed the others.
    pub is_quantized: bool,
}

impl Fingerprint {
    pub fn of(folder: &Path) -> Result<Self> {
        let shards = models::shard_names(folder)?.into_par_iter().map(|shard| digests(&folder.join(shard)));
        let mut tensors: BTreeMap<_, _> = shards.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        // Some programs store a tied head, and some leave it out.
        if tensors.get(HEAD) == tensors.get(EMBEDDING) {
            tensors.remove(HEAD);
        }
        let combine = |is_included: fn(&str) -> bool| {
            let mut hash = Xxh3::new();
            for (name, digest) in tensors.iter().filter(|(name, _)| is_included(name)) {
                hash.update(format!("{name} {digest:x}\n").as_bytes());
            }
            format!("{:032x}", hash.digest128())
        };
        Ok(Self {
            weights: combine(|_| true),
            never_quantized: combine(|name| is_table(name) || name.ends_with("norm.weight")),
            is_quantized: tensors.keys().any(|name| name.contains(".quant_state.") || name.ends_with(".SCB")),
        })
    }

    /// Whether `packed` may be these weights in bitsandbytes' form.
    pub fn may_be_original_of(&self, packed: &Self) -> bool {
        packed.is_quantized && !self.is_quantized && self.never_quantized == packed.never_quantized
    }
}

fn is_table(name: &str) -> bool {
    [EMBEDDING, HEAD].contains(&name)
}

/// The parts to read of a tensor of `length` values. Each expert of a stack has its own.
fn samples(name: &str, shape: &[usize], length: usize) -> Vec<Range<usize>> {
    let count =
        length.div_ceil(VALUES_PER_SAMPLE).max(if let [experts, _, _] = shape { *experts } else { 1 });
    if is_table(name) || length <= count.saturating_mul(SAMPLE_VALUES) {
        return (0..length)
            .step_by(VALUES_PER_SAMPLE)
            .map(|at| at..length.min(at + VALUES_PER_SAMPLE))
            .collect();
    }
    let stride = length / count;
    (0..count)
        .map(|index| index * stride + (stride - SAMPLE_VALUES) / 2)
        .map(|at| at..at + SAMPLE_VALUES)
        .collect()
}

/// Each tensor's hash, by its name in the text model.
fn digests(path: &Path) -> Result<Vec<(String, u128)>> {
    let mut tensors = TensorFile::open(path)?;
    // `TensorFile` has checked the header, but reads no less than a row, which may be a whole expert.
    let is_pickled = path.extension().is_some_and(|extension| extension == "bin");
    let mut stored = (!is_pickled).then(|| Safetensors::open(path).at(path)).transpose()?;
    let mut digests = Vec::new();
    for name in tensors.names().into_iter().filter(|name| !models::is_unused(name)) {
        let (plain, mut hash) = (KeyStyle::Text.spell(&name), Xxh3::new());
        let shape = tensors.shape(&name).unwrap_or_default().to_vec();
        shape.iter().for_each(|size| hash.update(&(*size as u64).to_le_bytes()));
        let (dtype, whole) = (tensors.dtype(&name)?, is_pickled.then(|| tensors.read(&name)).transpose()?);
        for sample in samples(&plain, &shape, shape.iter().product()) {
            let place = sample.start * dtype.size()..sample.end * dtype.size();
            let bytes = match &mut stored {
                Some(stored) => stored.read(&name, place).at(path)?,
                None => whole.iter().flat_map(|whole| &whole.as_bytes()[place.clone()]).copied().collect(),
            };
            let values = TensorData::from_bytes_vec(bytes, [sample.len()], dtype);
            hash.update(if dtype.is_float() { values.convert_dtype(DType::F32) } else { values }.as_bytes());
        }
        digests.push((plain, hash.digest128()));
    }
    Ok(digests)
}

struct Safetensors {
    file: File,
    header: Metadata,
    data_start: u64,
}

impl Safetensors {
    fn open(path: &Path) -> io::Result<Self> {
        let (mut file, mut length) = (File::open(path)?, [0; 8]);
        file.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        let header = serde_json::from_reader(BufReader::new((&file).take(length)))?;
        Ok(Self { file, header, data_start: 8 + length })
    }

    fn read(&mut self, name: &str, part: Range<usize>) -> io::Result<Vec<u8>> {
        let start = self.header.info(name).ok_or(io::ErrorKind::NotFound)?.data_offsets.0 + part.start;
        let mut bytes = vec![0; part.len()];
        self.file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    const MATRIX: &str = "model.layers.0.mlp.up_proj.weight";
    const EXPERTS: &str = "model.layers.0.mlp.experts.down_proj";

    /// A checkpoint in which `changed` elements of one tensor differ from the rest.
    fn fingerprint(tensor: &str, changed: Range<usize>) -> Fingerprint {
        let shapes = [(EMBEDDING, vec![1000, 64]), (MATRIX, vec![1000, 64]), (EXPERTS, vec![5, 200, 64])];
        let tensors = shapes.map(|(name, shape)| {
            let value = |at| f32::from(name == tensor && changed.contains(&at));
            (name.to_owned(), TensorData::new((0..64_000).map(value).collect(), shape))
        });
        let folder = tempfile::tempdir().unwrap();
        tensor_file::write(&folder.path().join("model.safetensors"), &tensors).unwrap();
        Fingerprint::of(folder.path()).unwrap()
    }

    #[test]
    fn one_tuned_token_matrix_or_expert_makes_another_model() {
        let (base, mut rng) = (fingerprint("", 0..0), rand::rngs::ChaCha8Rng::seed_from_u64(1));
        assert_eq!(base, fingerprint(MATRIX, 0..0));
        assert_ne!(base.weights, fingerprint(MATRIX, 0..64_000).weights);
        for expert in 0..5 {
            assert_ne!(base.weights, fingerprint(EXPERTS, expert * 12_800..(expert + 1) * 12_800).weights);
            let value = rng.random_range(0..64_000);
            assert_ne!(base.weights, fingerprint(EMBEDDING, value..value + 1).weights);
        }
    }

    #[test]
    fn little_of_a_large_tensor_is_read() {
        for shape in [&[25_600, 5120][..], &[256, 1024, 2048], &[768, 2048]] {
            let length = shape.iter().product::<usize>();
            let samples = samples(MATRIX, shape, length);
            assert!(samples.iter().map(Range::len).sum::<usize>() < length / 100, "{shape:?}");
            assert!(samples.last().unwrap().end <= length);
        }
    }

    #[test]
    fn the_format_is_no_part_of_it_and_quantisation_spares_some() {
        let of = |name| Fingerprint::of(&Path::new("../test-support/fixtures").join(name)).unwrap();
        assert_eq!(of("mistral"), of("mistral-bin"));
        for packed in ["mistral-nf4", "mistral-int8"].map(of) {
            assert!(of("mistral").may_be_original_of(&packed) && !of("qwen3").may_be_original_of(&packed));
        }
        // Adapters store this, so it must stay as it is. The value is from Python's `xxhash`.
        assert_eq!(of("llama").weights, "d5ef70fd6cc7c5320d186aef4ee05d69");
    }
}
