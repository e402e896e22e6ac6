//! What an adapter can change in a model, and what its weights say about how to start one.

use std::path::Path;

use burn::tensor::{DType, Tensor};
use kernels::Kernels;
use kernels::ops::Ops;
use lora::{Adapter, LayerKind, LinearShape, LoraConfig};

use crate::checkpoint::Checkpoint;
use crate::description::{GgufValue, MatrixSpec};
use crate::table::AdaptedTable;
use crate::{Error, Model, ModelConfig, Quantization};

impl ModelConfig {
    /// The layers that follow the decoder's matrices in an adapter's list: the norms and the biases that it can
    /// train, the embedding, and the head, which `is_tied` or not.
    pub fn vectors_and_tables(&self, is_tied: bool) -> Vec<LinearShape> {
        let residuals = self.decoder.iter().flat_map(|layer| [&layer.mixer_residual, &layer.mlp_residual]);
        let norms = residuals.flat_map(|residual| residual.norms()).chain([&self.norm]);
        let biases = self.matrices().filter(|matrix| !matrix.is_stack()).filter_map(MatrixSpec::bias);
        let vectors = norms.map(|norm| norm.weight.clone()).chain(biases);
        let shapes =
            vectors.map(|own| LinearShape::new(own.name, [1, own.shape[0]]).with_kind(LayerKind::Vector));
        let head =
            self.head.linear_shape().with_kind(if is_tied { LayerKind::TiedHead } else { LayerKind::Head });
        shapes.chain([self.embedding.linear_shape(), head]).collect()
    }

    /// Refuses an adapter that has more tokens than the per-layer embeddings have rows.
    pub fn check_new_tokens(&self, adapter: &LoraConfig) -> Result<(), lora::Error> {
        match adapter.vocabulary.zip(self.layer_embeddings.as_ref().map(|own| own.table.dims[0])) {
            Some((wanted, rows)) if wanted > rows => Err(lora::Error::Setting {
                setting: "vocabulary",
                value: wanted.to_string(),
                allowed: format!("at most {rows}, since this model's per-layer embeddings cannot grow"),
            }),
            _ => Ok(()),
        }
    }

    /// Gives the embedding and the head `rows` rows.
    pub fn resize_vocabulary(&mut self, rows: usize) {
        (self.vocabulary, self.embedding.dims[0], self.head.dims[0]) = (rows, rows, rows);
        for (_, size) in self.gguf.settings.iter_mut().filter(|(key, _)| *key == "vocab_size") {
            *size = GgufValue::Size(rows);
        }
    }
}

impl<B: Kernels> Model<B> {
    /// A new adapter, which changes nothing until it is trained.
    pub fn new_adapter(&self, config: LoraConfig, seed: u64) -> Result<Adapter<B>, lora::Error> {
        self.config.check_new_tokens(&config)?;
        Adapter::over(config, self.linear_layers(), &self.frozen, seed, &self.device())
    }

    /// The adapter that PEFT or temper saved in `folder`.
    pub fn load_adapter(&self, folder: &Path) -> Result<Adapter<B>, lora::Error> {
        let adapter =
            Adapter::load_over(folder, self.linear_layers(), &self.frozen, self.dtype(), &self.device())?;
        self.config.check_new_tokens(adapter.config()).map(|()| adapter)
    }

    /// The number of tokens that it has with `adapter`, which may add some.
    pub fn vocabulary<A: Ops>(&self, adapter: Option<&Adapter<A>>) -> usize {
        adapter.and_then(|adapter| adapter.config().vocabulary).unwrap_or(self.config.vocabulary)
    }

    pub(crate) fn head_layer(&self) -> usize {
        self.linear_layers().len() - 1
    }

    pub(crate) fn adapted_embedding<A: Ops<Plain = B>>(
        &self,
        adapter: Option<&Adapter<A>>,
    ) -> Option<AdaptedTable<B>> {
        AdaptedTable::new(adapter?, self.head_layer() - 1, self.config.embedding.dims)
    }

    pub(crate) fn adapted_head<A: Ops<Plain = B>>(
        &self,
        adapter: Option<&Adapter<A>>,
    ) -> Option<AdaptedTable<B>> {
        AdaptedTable::new(adapter?, self.head_layer(), self.config.head.dims)
    }

    /// LoftQ: makes a new `adapter` cancel as much of the quantisation's error as its rank allows.
    /// The original weights are read again, one at a time. Routed experts are left as they start.
    pub fn fit_quantization_errors(&self, adapter: &mut Adapter<B>) -> Result<(), Error> {
        if adapter.config().decomposed {
            return Err(Error::LoftqWithDora);
        }
        if self.weights().prequantized > 0 || self.options.quantization == Quantization::None {
            return Err(Error::NoOriginalWeights { folder: self.folder.clone() });
        }
        let mut checkpoint = Checkpoint::open(&self.folder)?;
        adapter.fit_errors(|layer| {
            let shape = &self.linear_layers()[layer];
            let original = checkpoint.take_floats(&format!("{}.weight", shape.name), &shape.dims)?;
            Ok(Tensor::from_data(original, (&self.device(), DType::F32))
                - self.frozen[layer].decode(DType::F32))
        })
    }
}
