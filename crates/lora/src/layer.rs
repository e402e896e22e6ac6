//! One adapted layer as a burn module.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::{Module, Param};
use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use kernels::ops::{self, Ops};
use kernels::{Dropout, LowRank, Part, floats};
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;

use crate::adapter::initialise;
use crate::{Error, LoraConfig};

/// `base(x) + scale·dropout(x)·Aᵀ·Bᵀ`, over a dense or packed base.
///
/// Only `a` and `b` are parameters. The base is not recorded, and stays on the device where it was made.
#[derive(Module, Debug)]
pub struct LoraLinear<B: Backend> {
    /// `[rank, inputs]`, f32.
    pub a: Param<Tensor<B, 2>>,
    /// `[outputs, rank]`, f32.
    pub b: Param<Tensor<B, 2>>,
    #[module(skip)]
    frozen: Arc<Frozen>,
}

#[derive(Debug)]
struct Frozen {
    /// A `Part` on the plain backend. Naming that type here would force an `Ops` bound on every
    /// module that holds this layer, which burn's derive cannot express.
    base: Box<dyn Any + Send + Sync>,
    scale: f32,
    dropout: f32,
    seed: u64,
    /// Each training pass gets a mask of its own.
    passes: AtomicU64,
}

impl<B: Ops> LoraLinear<B> {
    /// Adapts `base` with the rank, alpha and dropout of `config`.
    pub fn new(
        base: Part<B::Plain>,
        config: &LoraConfig,
        seed: u64,
        device: &B::Device,
    ) -> Result<Self, Error> {
        config.validate()?;
        if config.decomposed {
            let allowed = "off for a layer on its own; a whole model's `Adapter` has it".into();
            return Err(Error::Setting { setting: "DoRA", value: "on".into(), allowed });
        }
        let ([outputs, inputs], rank) = (base.weight.dims(), config.rank);
        let mut a = vec![0.0; rank * inputs];
        initialise(&mut a, inputs, &mut ChaCha8Rng::seed_from_u64(seed));
        Ok(Self {
            a: Param::from_tensor(floats(a, [rank, inputs], DType::F32, device)),
            b: Param::from_tensor(Tensor::zeros([outputs, rank], (device, DType::F32))),
            frozen: Arc::new(Frozen {
                base: Box::new(base),
                scale: config.scale(rank, config.alpha),
                dropout: config.dropout as f32,
                seed,
                passes: AtomicU64::new(0),
            }),
        })
    }

    /// `[..., inputs]` to `[..., outputs]`. As in burn's own layers, dropout applies under `Autodiff`.
    pub fn forward<const D: usize>(&self, x: Tensor<B, D>) -> Tensor<B, D> {
        let Frozen { base, scale, dropout, seed, passes } = &*self.frozen;
        let base: &Part<B::Plain> = base.downcast_ref().expect("a module keeps its plain backend");
        let mask = (*dropout > 0.0 && B::ad_enabled(&x.device()))
            .then(|| Dropout::new(*dropout, &[*seed, passes.fetch_add(1, Ordering::Relaxed)]));
        let part =
            base.clone().with_low_rank(Some(LowRank::new(0, self.a.dims()[0], *scale).with_dropout(mask)));
        let factors =
            Tensor::cat(vec![self.a.val().flatten(0, 1), self.b.val().transpose().flatten(0, 1)], 0);

        let mut shape = x.dims();
        let rows = x.reshape([shape[..D - 1].iter().product(), shape[D - 1]]);
        shape[D - 1] = base.weight.dims()[0];
        ops::linear(rows, vec![part], Some(factors)).0.reshape(shape)
    }
}
