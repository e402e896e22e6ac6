//! The model's tensors under llama.cpp's names, and in its order.

use models::description::{MatrixSpec, Permutation};

use super::file::Entry;
use crate::Result;
use crate::encoding::Encoding;
use crate::matrix::Order;
use crate::weights::Weights;

/// A tensor that is made from one of the model's layers.
pub(super) struct GgufMatrix {
    /// Its encoding starts as f32.
    pub entry: Entry,
    /// Its index among the weights' layers.
    pub layer: usize,
    /// Its name within its block, such as `attn_q`.
    pub role: &'static str,
    pub order: Order,
}

fn entry(block: Option<usize>, name: &str, shape: Vec<usize>) -> Entry {
    let name = block.map_or(name.into(), |block| format!("blk.{block}.{name}"));
    Entry { name, shape, encoding: Encoding::F32 }
}

fn sources(permutation: Option<Permutation>, length: usize) -> impl Iterator<Item = usize> {
    (0..length).map(move |place| permutation.map_or(place, |own| own.source(place)))
}

pub(super) fn matrices(layers: &[MatrixSpec]) -> Vec<GgufMatrix> {
    let mut matrices = Vec::new();
    for (layer, spec) in layers.iter().enumerate() {
        let [height, width] = [spec.dims[0] / spec.gguf_names.len(), spec.dims[1]];
        for (part, &role) in spec.gguf_names.iter().enumerate() {
            let order = Order {
                rows: sources(spec.gguf_rows, spec.dims[0]).skip(part * height).take(height).collect(),
                columns: spec.gguf_columns.map(|own| sources(Some(own), width).collect()),
            };
            let shape = spec.is_stack().then(|| spec.copies()).into_iter().chain([height, width]).collect();
            let entry = entry(spec.layer, &format!("{role}.weight"), shape);
            matrices.push(GgufMatrix { entry, layer, role, order });
        }
    }
    matrices
}

/// The small tensors, which stay f32, with their values.
pub(super) fn vectors(weights: &mut Weights) -> Result<Vec<(Entry, Vec<f32>)>> {
    let (model, mut vectors) = (&weights.config.model, Vec::new());
    vectors.extend(
        model.gguf.tensors.iter().map(|(name, own)| (entry(None, name, vec![own.len()]), own.clone())),
    );
    for spec in model.vectors() {
        let stored = weights.checkpoint.read(&spec.name)?;
        let values: Vec<f32> = stored.iter().map(|value| spec.transform.apply(value)).collect();
        // A stack has a row of biases for each expert. A convolution's taps are stored with an axis of one between.
        let (experts, channels, taps) = match spec.shape[..] {
            [experts, channels] => (Some(experts), channels, None),
            [channels, _, taps] => (None, channels, Some(taps)),
            _ => (None, values.len(), None),
        };
        let (height, width) = (channels / spec.gguf_names.len(), taps.unwrap_or(1));
        for (part, name) in spec.gguf_names.iter().enumerate() {
            let order = Order::of_rows(sources(spec.gguf_rows, channels).skip(part * height).take(height));
            let own = values.chunks(channels * width).flat_map(|own| order.select(own, width)).collect();
            vectors.push((
                entry(spec.layer, name, experts.into_iter().chain([height]).chain(taps).collect()),
                own,
            ));
        }
    }
    Ok(vectors)
}
