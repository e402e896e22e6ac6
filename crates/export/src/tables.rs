//! What an adapter changes beyond the decoder's matrices: norms and biases, the number of tokens, and the tie.

use burn::tensor::TensorData;
use chat_data::{ChatTokenizer, TemplateOptions};
use kernels::cpu::Isa;
use lora::{Change, LayerKind, LinearShape};

use crate::chat::TOKENIZER;
use crate::matrix::Form;
use crate::weights::Weights;
use crate::{Export, Result};

impl Export<'_> {
    /// Whether its tokenizer has tokens that the model's own lacks.
    pub(crate) fn adds_tokens(&self) -> Result<bool> {
        if !self.model.join(TOKENIZER).exists() {
            return Ok(false);
        }
        let mut options = TemplateOptions::default();
        options.chat_template = Some("chatml".into());
        let own = ChatTokenizer::load(self.model, &options)?.added_tokens();
        Ok(self.tokenizer.added_tokens().iter().any(|token| !own.contains(token)))
    }
}

impl Weights {
    /// Makes the description that of the merged model. The adapter was opened for `shapes`.
    pub(crate) fn follow_adapter(&mut self, shapes: &[LinearShape]) -> Result<()> {
        let Some(adapter) = &mut self.adapter else { return Ok(()) };
        for (index, shape) in shapes.iter().enumerate().filter(|(_, shape)| shape.kind == LayerKind::Vector) {
            if let Some(Change::Whole { values, .. }) = adapter.changes(index)?.pop() {
                self.checkpoint
                    .replacements
                    .insert(shape.name.clone(), TensorData::new(values, [shape.dims[1]]));
            }
        }
        let model = &mut self.config.model;
        model.check_new_tokens(adapter.config())?;
        if let Some(rows) = adapter.config().vocabulary {
            model.resize_vocabulary(rows);
        }
        // PEFT would add each one's change to the weight that both have, which is not the model that was trained.
        self.is_tied = self.is_tied && adapter.keeps_tie()?;
        self.layers.retain(|layer| !layer.linear_shape().is_table());
        self.layers.push(model.embedding.clone());
        self.layers.extend((!self.is_tied).then(|| model.head.clone()));
        Ok(())
    }

    /// The frozen embedding or head, as many rows long as the merged one. The adapter has any that are new.
    pub(crate) fn table(&mut self, layer: usize) -> Result<Form> {
        let ([rows, width], mut name) = (self.layers[layer].dims, self.layers[layer].tensor_name());
        if let Some(saved) =
            self.adapter.as_mut().map(|adapter| adapter.saved_table(layer)).transpose()?.flatten()
        {
            return Ok(Form::floats(saved));
        }
        if !self.checkpoint.has(&name) {
            name = self.config.model.embedding.tensor_name();
        }
        let form = self.checkpoint.read_matrix(&name, 0)?;
        let is_resized = self.adapter.as_ref().is_some_and(|adapter| adapter.config().vocabulary.is_some());
        let data = match form {
            form if !is_resized || form.dims()[1] != width => return Ok(form),
            Form::Floats(data) => data,
            packed => {
                let mut values = vec![0f32; packed.dims()[0] * width];
                values
                    .chunks_mut(width)
                    .enumerate()
                    .for_each(|(row, out)| packed.read_row(Isa::current(), row, out));
                TensorData::new(values, packed.dims())
            }
        };
        let mut bytes = vec![0; rows * width * data.dtype.size()];
        bytes.iter_mut().zip(data.as_bytes()).for_each(|(byte, stored)| *byte = *stored);
        Ok(Form::Floats(TensorData::from_bytes_vec(bytes, [rows, width], data.dtype)))
    }

    /// Whether the adapter came with an embedding or a head that is not the checkpoint's.
    pub(crate) fn has_other_tables(&mut self) -> Result<bool> {
        let Some(adapter) = &mut self.adapter else { return Ok(false) };
        for (index, layer) in self.layers.iter().enumerate() {
            let (Some(saved), name) = (adapter.saved_table(index)?, layer.tensor_name()) else { continue };
            if !self.checkpoint.has(&name)
                || !saved.iter::<f32>().eq(self.checkpoint.read(&name)?.iter::<f32>())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The name that the tensor `name` is written under. A head that was tied may have none in the checkpoint.
    pub(crate) fn stored_name(&self, name: &str) -> Result<String> {
        let model = &self.config.model;
        if self.checkpoint.has(name) || name != model.head.tensor_name() {
            return Ok(self.checkpoint.outline(name)?.name.clone());
        }
        let embedding = model.embedding.tensor_name();
        let wrapper = self.checkpoint.outline(&embedding)?.name.strip_suffix(&embedding);
        Ok(format!(
            "{}{name}",
            wrapper.filter(|wrapper| wrapper.starts_with("language_model.")).unwrap_or("")
        ))
    }
}
