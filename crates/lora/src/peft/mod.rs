//! PEFT's `adapter_config.json` and `adapter_model.safetensors`.

mod module;
mod saved;
mod settings;

use std::path::Path;

use burn::tensor::TensorData;
use burn::tensor::backend::Backend;
use kernels::to_floats;
use serde_json::Value;

use crate::layout::{Layout, Slot};
use crate::{Adapter, Error, LinearShape};
pub use module::{load_peft, merge_peft, save_peft};
pub use saved::SavedAdapter;

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const PICKLED_WEIGHTS_FILE: &str = "adapter_model.bin";
const PREFIX: &str = "base_model.model.";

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
    tensors.extend(layout.tables.iter().map(|(layer, rows)| {
        let name = format!("{}.token_adapter.trainable_tokens_delta", layer.name);
        Stored::new(name, &[rows.tokens.len(), layer.dims[1]], move |at| rows.place.start + at)
    }));
    tensors
}

impl<B: Backend> Adapter<B> {
    /// Reads the adapter that PEFT or [`save`](Self::save) wrote to `folder`, for a model with `layers`.
    /// Factors for a vision tower, which text never passes through, are left out.
    pub fn load(folder: &Path, layers: &[LinearShape], device: &B::Device) -> Result<Self, Error> {
        let mut saved = SavedAdapter::open(folder, layers)?;
        let values = saved.read(0..saved.layout.length)?;
        Ok(Self::from_values(saved.layout, values, device))
    }

    /// Writes PEFT's two files into `folder`, which must exist. `base_model` is recorded as the
    /// model that it belongs to. A NaN or an infinity is never written.
    pub fn save(&self, folder: &Path, base_model: &str) -> Result<(), Error> {
        let settings = settings::describe(&self.layout, base_model, Some("CAUSAL_LM"));
        write(&self.layout, &to_floats(self.factors.clone()), &settings, folder)
    }
}

fn write(layout: &Layout, values: &[f32], settings: &Value, folder: &Path) -> Result<(), Error> {
    let path = folder.join(WEIGHTS_FILE);
    let mut written = Vec::new();
    for Stored { name, shape, place } in tensors(layout) {
        let own: Vec<f32> = (0..shape.iter().product()).map(|at| values[place(at)]).collect();
        if !own.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite { path, name });
        }
        let (data, names) = (TensorData::new(own, shape), layout.config.key_style.spellings(&name));
        let copies = std::iter::repeat_n(data, names.len());
        written.extend(names.iter().map(|name| format!("{PREFIX}{name}")).zip(copies));
    }
    tensor_file::write(&path, &written)?;
    let settings = format!("{settings:#}\n");
    Ok(tensor_file::write_atomically(&folder.join(CONFIG_FILE), settings.as_bytes())?)
}
