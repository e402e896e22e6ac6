//! PEFT's `adapter_config.json` and `adapter_model.safetensors`.

mod module;
mod saved;
mod settings;

use std::path::Path;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor, TensorData};
use kernels::{Weight, to_floats};
use serde_json::Value;

use crate::layout::{Layout, Slot};
use crate::{Adapter, Error, LayerKind, LinearShape};
pub use module::{load_peft, merge_peft, save_peft};
pub use saved::SavedAdapter;

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const PICKLED_WEIGHTS_FILE: &str = "adapter_model.bin";
const PREFIX: &str = "base_model.model.";
const TRAINED_ROWS: &str = ".token_adapter.trainable_tokens_delta";
/// What follows a table's name in that of its frozen weight: if it is bare, has factors, or has trained rows.
const FROZEN_WEIGHTS: [&str; 3] = [".weight", ".base_layer.weight", ".token_adapter.base_layer.weight"];

/// One of the file's tensors.
struct Stored<'a> {
    /// Without the prefix.
    name: String,
    shape: Vec<usize>,
    /// Where each of its elements lies in the buffer.
    place: Box<dyn Fn(usize) -> usize + 'a>,
}

impl<'a> Stored<'a> {
    fn new(name: String, shape: &[usize], place: impl Fn(usize) -> usize + 'a) -> Self {
        Self { name, shape: shape.to_vec(), place: Box::new(place) }
    }
}

/// The module that PEFT puts a slot's factors in. It wraps a parameter's owner, once for each.
fn owner(slot: &Slot, later: &[&Slot]) -> String {
    let Some((module, _)) = slot.layer.name.rsplit_once('.').filter(|_| slot.layer.is_parameter()) else {
        return slot.layer.name.clone();
    };
    let is_sibling = |other: &&&Slot| other.layer.name.rsplit_once('.').is_some_and(|(own, _)| own == module);
    module.to_owned() + &".base_layer".repeat(later.iter().take_while(is_sibling).count())
}

fn tensors(layout: &Layout) -> Vec<Stored<'_>> {
    let (slots, mut tensors) = (layout.adapted().collect::<Vec<_>>(), Vec::new());
    for (index, &slot) in slots.iter().enumerate() {
        let ([outputs, inputs], rank, copies) = (slot.layer.dims, slot.low_rank.rank, slot.layer.copies());
        let owner = owner(slot, &slots[index + 1..]);
        if slot.layer.kind == LayerKind::Embedding {
            // To PEFT the embedding's weight is the transpose of a head's.
            let a = move |at: usize| slot.b(0).start + at;
            let b = move |at: usize| slot.a(0).start + at % rank * inputs + at / rank;
            tensors.push(Stored::new(format!("{owner}.lora_embedding_A"), &[rank, outputs], a));
            tensors.push(Stored::new(format!("{owner}.lora_embedding_B"), &[inputs, rank], b));
            continue;
        }
        // A stack's `A` is `[copies, rank, inputs]`, but its `B` is `[outputs, rank, copies]`.
        let a = move |at: usize| slot.a(at / (rank * inputs)).start + at % (rank * inputs);
        let b =
            move |at: usize| slot.b(at % copies).start + at / copies % rank * outputs + at / (copies * rank);
        tensors.push(Stored::new(format!("{owner}.lora_A.weight"), &[copies * rank, inputs], a));
        tensors.push(Stored::new(format!("{owner}.lora_B.weight"), &[outputs, rank * copies], b));
        if layout.config.decomposed {
            let place = move |at| slot.magnitudes().start + at;
            tensors.push(Stored::new(format!("{owner}.lora_magnitude_vector"), &[outputs], place));
        }
    }
    tensors.extend(layout.rows.iter().map(|rows| {
        let layer = &layout.layers[rows.layer];
        let name = format!("{}{TRAINED_ROWS}", layer.name);
        Stored::new(name, &[rows.tokens.len(), layer.dims[1]], move |at| rows.place.start + at)
    }));
    tensors.extend(layout.whole_layers().map(|(layer, place)| {
        let shape = &layer.dims[usize::from(layer.kind == LayerKind::Vector)..];
        Stored::new(layer.tensor_name(), shape, move |at| place.start + at)
    }));
    tensors
}

/// The name of a table's frozen weight, under whatever PEFT wraps it in.
fn frozen_name(layout: &Layout, layer: usize) -> String {
    let wrapper =
        usize::from(layout.slots[layer].is_some()) + 2 * usize::from(layout.token_rows(layer).is_some());
    format!("{}{}", layout.layers[layer].name, FROZEN_WEIGHTS[wrapper])
}

impl<B: Backend> Adapter<B> {
    /// Reads the adapter that PEFT or [`save`](Self::save) wrote to `folder`, for a model with `layers`.
    /// Factors for a vision tower, which text never passes through, are left out.
    pub fn load(folder: &Path, layers: &[LinearShape], device: &B::Device) -> Result<Self, Error> {
        Self::load_over(folder, layers, &[], DType::F32, device)
    }

    /// The same, given the frozen weight of each of `layers`. An embedding or a head that was saved with the
    /// adapter is then held in `dtype`, and only if it differs from the model's.
    pub fn load_over(
        folder: &Path,
        layers: &[LinearShape],
        weights: &[Weight<B>],
        dtype: DType,
        device: &B::Device,
    ) -> Result<Self, Error> {
        let mut saved = SavedAdapter::open(folder, layers)?;
        let mut saved_tables: Vec<(usize, Tensor<B, 2>)> = Vec::new();
        for layer in 0..layers.len() {
            let Some(data) = saved.saved_table(layer)?.map(|data| data.convert_dtype(dtype)) else {
                continue;
            };
            let is_same = |table: Tensor<B, 2>| table.into_data().as_bytes() == data.as_bytes();
            if weights.get(layer).is_some_and(|frozen| is_same(frozen.decode(dtype))) {
                continue;
            }
            let twin =
                saved_tables.iter().map(|(_, table)| table.clone()).find(|table| is_same(table.clone()));
            saved_tables.push((layer, twin.unwrap_or_else(|| Tensor::from_data(data, (device, dtype)))));
        }
        let values = saved.read(0..saved.layout.length)?;
        Ok(Self { saved_tables, ..Self::from_values(saved.layout, values, device) })
    }

    /// Writes PEFT's two files into `folder`, which must exist. `base_model` is recorded as the
    /// model that it belongs to. A NaN or an infinity is never written.
    pub fn save(&self, folder: &Path, base_model: &str) -> Result<(), Error> {
        let settings = settings::describe(&self.layout, base_model, Some("CAUSAL_LM"));
        let frozen = self
            .saved_tables
            .iter()
            .map(|(layer, table)| (frozen_name(&self.layout, *layer), table.to_data()));
        write(&self.layout, &to_floats(self.factors.clone()), frozen.collect(), &settings, folder)
    }
}

/// `plain` starts as the tensors that are not in the buffer.
fn write(
    layout: &Layout,
    values: &[f32],
    mut plain: Vec<(String, TensorData)>,
    settings: &Value,
    folder: &Path,
) -> Result<(), Error> {
    let (path, mut written) = (folder.join(WEIGHTS_FILE), Vec::new());
    for Stored { name, shape, place } in tensors(layout) {
        let own: Vec<f32> = (0..shape.iter().product()).map(|at| values[place(at)]).collect();
        if !own.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite { path, name });
        }
        plain.push((name, TensorData::new(own, shape)));
    }
    for (name, data) in plain {
        let names = layout.config.key_style.spellings(&name);
        let copies = std::iter::repeat_n(data, names.len());
        written.extend(names.iter().map(|name| format!("{PREFIX}{name}")).zip(copies));
    }
    tensor_file::write(&path, &written)?;
    let settings = format!("{settings:#}\n");
    Ok(tensor_file::write_atomically(&folder.join(CONFIG_FILE), settings.as_bytes())?)
}
