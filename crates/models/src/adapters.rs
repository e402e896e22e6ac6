//! New adapters, and what a model's weights say about how to start one.

use burn::tensor::{DType, Tensor};
use kernels::Kernels;
use lora::{Adapter, LoraConfig};

use crate::checkpoint::Checkpoint;
use crate::{Error, Model, Quantization};

impl<B: Kernels> Model<B> {
    /// A new adapter, which changes nothing until it is trained.
    pub fn new_adapter(&self, config: LoraConfig, seed: u64) -> Result<Adapter<B>, lora::Error> {
        Adapter::over(config, self.linear_layers(), &self.frozen, seed, &self.device())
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
