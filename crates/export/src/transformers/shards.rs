//! safetensors files of a bounded size, and their index.

use std::collections::BTreeMap;

use serde_json::json;
use tensor_file::{TensorInfo, TensorWriter};

use crate::Result;
use crate::staging::Staging;

pub(super) struct Shards {
    writers: Vec<TensorWriter>,
    /// Each tensor's shard.
    places: BTreeMap<String, usize>,
}

impl Shards {
    /// The tensors of a group stay in one shard.
    pub fn create(staging: &mut Staging, groups: Vec<Vec<TensorInfo>>, max_bytes: u64) -> Result<Self> {
        let (mut shards, mut places) = (Vec::<(u64, Vec<TensorInfo>)>::new(), BTreeMap::new());
        for group in groups {
            let bytes: u64 = group.iter().map(TensorInfo::bytes).sum();
            if shards.last().is_none_or(|(filled, _)| filled + bytes > max_bytes) {
                shards.push(Default::default());
            }
            let last = shards.len() - 1;
            places.extend(group.iter().map(|tensor| (tensor.name.clone(), last)));
            shards[last].0 += bytes;
            shards[last].1.extend(group);
        }
        let (count, total) = (shards.len(), shards.iter().map(|(bytes, _)| bytes).sum::<u64>());
        let file = |index: usize| match count {
            1 => "model.safetensors".to_owned(),
            _ => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        let create = |(index, (_, tensors))| TensorWriter::create(&staging.add(&file(index)), tensors);
        let writers = shards.into_iter().enumerate().map(create).collect::<Result<_, _>>()?;
        if count > 1 {
            let files: BTreeMap<_, _> = places.iter().map(|(name, index)| (name, file(*index))).collect();
            let index = json!({"metadata": {"total_size": total}, "weight_map": files});
            staging.write("model.safetensors.index.json", format!("{index:#}\n"))?;
        }
        Ok(Self { writers, places })
    }

    pub fn append(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        Ok(self.writers[self.places[name]].append(name, bytes)?)
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.writers.into_iter().try_for_each(TensorWriter::finish)?)
    }
}
