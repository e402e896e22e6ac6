//! One adapted layer as a burn module.

use burn::module::{Module, Param, ParamId};
use burn::nn::{Dropout, DropoutConfig, Linear};
use burn::tensor::backend::Backend;
use burn::tensor::{DType, Distribution, Element, Tensor};
use kernels::ops::Ops;
use kernels::{FrozenLinear, Part, floats};
use nf4_quant::Nf4Linear;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;

use crate::start::initialise;
use crate::{Error, LoraConfig};

/// `base(x) + alpha / rank · dropout(x)·Aᵀ·Bᵀ`, on any backend. [`LoraConfig::init`] makes one.
///
/// Only `a` and `b` get gradients. The input's gradient flows through the base too.
#[derive(Module, Debug)]
pub struct LoraLinear<B: Backend> {
    /// The frozen layer.
    pub base: Base<B>,
    /// `[rank, inputs]`, f32.
    pub a: Param<Tensor<B, 2>>,
    /// `[outputs, rank]`, f32.
    pub b: Param<Tensor<B, 2>>,
    /// `[1]`, frozen. It is a parameter so that records and PEFT's files carry it. rsLoRA's `√rank` is in it.
    pub alpha: Param<Tensor<B, 1>>,
    /// On the adapter's input. As in burn's own layers, it applies under `Autodiff`.
    pub dropout: Dropout,
}

/// The layer under an adapter.
#[derive(Module, Debug)]
pub enum Base<B: Backend> {
    /// burn's own.
    Dense(Linear<B>),
    /// One in NF4, for QLoRA.
    Nf4(Nf4Linear<B>),
    /// Any weight that `kernels` takes, such as int8, and its bias. burn's records leave both out.
    Frozen((FrozenLinear<B>, Option<Tensor<B, 1>>)),
}

impl<B: Backend> From<Linear<B>> for Base<B> {
    fn from(linear: Linear<B>) -> Self {
        Self::Dense(linear)
    }
}

impl<B: Backend> From<Nf4Linear<B>> for Base<B> {
    fn from(linear: Nf4Linear<B>) -> Self {
        Self::Nf4(linear)
    }
}

impl<B: Backend> Base<B> {
    /// The layer's output without the adapter, which is that of DPO's and GRPO's reference policy.
    pub fn forward<const D: usize>(&self, x: Tensor<B, D>) -> Tensor<B, D> {
        match self {
            Self::Dense(linear) => linear.forward(x),
            Self::Nf4(linear) => linear.forward(x),
            Self::Frozen((linear, None)) => linear.forward(x),
            Self::Frozen((linear, Some(bias))) => {
                bias.clone().cast(x.dtype()).unsqueeze() + linear.forward(x)
            }
        }
    }

    /// `[outputs, inputs]`, and the weight's device.
    fn placement(&self) -> ([usize; 2], B::Device) {
        let frozen = match self {
            Self::Dense(linear) => {
                let [inputs, outputs] = linear.weight.dims();
                return ([outputs, inputs], linear.weight.device());
            }
            Self::Nf4(linear) => linear.weight.product(),
            Self::Frozen((linear, _)) => linear,
        };
        (frozen.dims(), frozen.device().clone())
    }

    fn into_dense(self) -> Linear<B> {
        let dtype = B::FloatElem::dtype();
        match self {
            Self::Dense(linear) => linear,
            Self::Nf4(linear) => linear.dequantize(),
            Self::Frozen((linear, bias)) => Linear {
                weight: Param::from_tensor(linear.decode(dtype).transpose().detach()),
                bias: bias.map(|bias| Param::from_tensor(bias.cast(dtype).detach())),
            },
        }
    }
}

/// A parameter that is trained under `Autodiff`. `Param::from_tensor` forgets that on other backends, and
/// `Module::train` would then leave it frozen.
pub(crate) fn trainable<B: Backend, const D: usize>(id: ParamId, value: Tensor<B, D>) -> Param<Tensor<B, D>> {
    let (device, shape) = (value.device(), value.shape());
    let init = move |_: &B::Device, is_trained| value.clone().set_require_grad(is_trained);
    Param::uninitialized(id, init, device, true, shape)
}

impl LoraConfig {
    /// Freezes `base`, which is burn's `Linear` or an [`Nf4Linear`], and adapts it with this rank, alpha and
    /// dropout. The layer computes what `base` does until it is trained. `Backend::seed` decides its start.
    pub fn init<B: Backend>(&self, base: impl Into<Base<B>>) -> Result<LoraLinear<B>, Error> {
        LoraLinear::with_start(base.into(), self, |[rank, inputs], device| {
            let bound = 1.0 / (inputs as f64).sqrt();
            Tensor::random([rank, inputs], Distribution::Uniform(-bound, bound), (device, DType::F32))
        })
    }
}

impl<B: Ops> LoraLinear<B> {
    /// Adapts a layer of [`kernels`], which is on `device`, from a start that `seed` decides.
    pub fn new(
        base: Part<B::Plain>,
        config: &LoraConfig,
        seed: u64,
        device: &B::Device,
    ) -> Result<Self, Error> {
        let base = Base::Frozen((FrozenLinear::new(base.weight, device), base.bias.map(B::constant)));
        Self::with_start(base, config, |[rank, inputs], device| {
            let mut a = vec![0.0; rank * inputs];
            initialise(&mut a, inputs, &mut ChaCha8Rng::seed_from_u64(seed));
            floats(a, [rank, inputs], DType::F32, device)
        })
    }
}

impl<B: Backend> LoraLinear<B> {
    fn with_start(
        base: Base<B>,
        config: &LoraConfig,
        a: impl FnOnce([usize; 2], &B::Device) -> Tensor<B, 2>,
    ) -> Result<Self, Error> {
        config.validate()?;
        let for_whole_models = [
            ("DoRA", config.decomposed),
            ("rank pattern", !config.rank_patterns.is_empty()),
            ("alpha pattern", !config.alpha_patterns.is_empty()),
            ("list of target parameters", !config.target_parameters.is_empty()),
            ("list of modules to save", !config.modules_to_save.is_empty()),
            ("list of new tokens", !config.new_tokens.is_empty()),
            (
                "list of trainable tokens",
                !config.embedding_tokens.is_empty() || !config.head_tokens.is_empty(),
            ),
        ];
        if let Some((setting, _)) = for_whole_models.into_iter().find(|(_, is_set)| *is_set) {
            let allowed = "unset for a layer on its own; a whole model's `Adapter` has it".into();
            return Err(Error::Setting { setting, value: "set".into(), allowed });
        }
        let (([outputs, inputs], device), rank) = (base.placement(), config.rank);
        let alpha = config.alpha * if config.rank_stabilized { (rank as f64).sqrt() } else { 1.0 };
        Ok(Self {
            base: base.no_grad(),
            a: trainable(ParamId::new(), a([rank, inputs], &device)),
            b: trainable(ParamId::new(), Tensor::zeros([outputs, rank], (&device, DType::F32))),
            alpha: Param::initialized(ParamId::new(), floats(vec![alpha as f32], [1], DType::F32, &device)),
            dropout: DropoutConfig::new(config.dropout).init(),
        })
    }

    /// `[..., inputs]` to `[..., outputs]`, in the type of `x`.
    pub fn forward<const D: usize>(&self, x: Tensor<B, D>) -> Tensor<B, D> {
        let (dtype, shape, output) = (x.dtype(), x.dims(), self.base.forward(x.clone()));
        let rows = self.dropout.forward(x.reshape([shape[..D - 1].iter().product(), shape[D - 1]]));
        let reduced = rows.matmul(self.a.val().cast(dtype).transpose()) * self.scale().cast(dtype);
        reduced.matmul(self.b.val().cast(dtype).transpose()).reshape(output.dims()) + output
    }

    /// The dense layer that computes the same. A packed base is decoded first.
    pub fn merge(self) -> Linear<B> {
        let change = (self.b.val().matmul(self.a.val()) * self.scale()).transpose();
        let Linear { weight, bias } = self.base.into_dense();
        let (dtype, weight) = (weight.dtype(), weight.val().cast(change.dtype()));
        Linear {
            weight: Param::from_tensor((weight + change).cast(dtype).detach()),
            bias: bias.map(|bias| Param::from_tensor(bias.val())),
        }
    }

    /// `[1, 1]`.
    fn scale(&self) -> Tensor<B, 2> {
        (self.alpha.val() / self.a.dims()[0] as f64).unsqueeze()
    }
}
