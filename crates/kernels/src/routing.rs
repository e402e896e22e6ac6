//! Which experts each token goes to.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Int, Tensor};

use crate::tensors::to_indices;
use crate::{Blend, indices};

/// How a router chooses: the likeliest experts under the softmax of its logits, and the lower of two equals.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Router {
    pub(crate) experts: usize,
    pub(crate) active: usize,
    pub(crate) renormalised: bool,
}

impl Router {
    /// Each token goes to `active` of the `experts`, whose weights add up to 1 if they are `renormalised`.
    pub fn new(experts: usize, active: usize, renormalised: bool) -> Self {
        assert!((1..=experts).contains(&active), "a token cannot go to {active} of {experts} experts");
        Self { experts, active, renormalised }
    }
}

/// One layer's choices. Its rows are the tokens sorted by expert, each once for every choice, and in their own order
/// within an expert.
#[derive(Debug, Clone)]
pub struct Routing<B: Backend> {
    pub(crate) router: Router,
    /// Where its tokens start in the batch.
    pub(crate) first_token: usize,
    pub(crate) blend: Blend<B>,
    /// Each row's token.
    pub(crate) tokens: Tensor<B, 1, Int>,
    pub(crate) choices: Arc<Choices<B>>,
    /// What each of the blend's weights is multiplied by.
    pub(crate) scales: Option<Tensor<B, 1>>,
}

/// What only the kernels that made it read. `probabilities` are `[tokens, experts]`. `chosen` and `weights` are
/// `[tokens, active]`, with the likeliest expert first.
#[derive(Debug)]
pub(crate) enum Choices<B: Backend> {
    Host(HostChoices),
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    Device(DeviceChoices<B>),
}

#[derive(Debug)]
pub(crate) struct HostChoices {
    /// The logits' type.
    pub dtype: DType,
    pub probabilities: Vec<f32>,
    pub chosen: Vec<usize>,
    pub weights: Vec<f32>,
    /// Each expert's rows.
    pub groups: Vec<Range<usize>>,
}

#[derive(Debug)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) struct DeviceChoices<B: Backend> {
    pub logits: Tensor<B, 2>,
    pub probabilities: Tensor<B, 2>,
    pub chosen: Tensor<B, 1, Int>,
    /// Each expert's first row, and then the number of rows.
    pub starts: Tensor<B, 1, Int>,
    /// The same on the host, for experts that must be multiplied in turn.
    pub groups: OnceLock<Vec<Range<usize>>>,
}

impl<B: Backend> Routing<B> {
    /// The same for tokens that start at `first_token` of their batch, which a [`Balance`](crate::Balance) goes by.
    pub fn starting_at(self, first_token: usize) -> Self {
        Self { first_token, ..self }
    }

    /// The same, with each expert's outputs multiplied by its one of the f32 `scales`.
    pub fn with_scales(self, scales: &Tensor<B, 1>) -> Self {
        assert_eq!(scales.dims(), [self.router.experts], "the experts' scales");
        let chosen = match &*self.choices {
            Choices::Host(own) => {
                indices(&own.chosen.iter().map(|expert| *expert as u32).collect::<Vec<_>>(), &scales.device())
            }
            Choices::Device(own) => own.chosen.clone(),
        };
        Self { scales: Some(scales.clone().select(0, chosen)), ..self }
    }

    /// Brings the experts' outputs back to their tokens.
    pub fn blend(&self) -> Blend<B> {
        let Some(scales) = self.scales.clone() else { return self.blend.clone() };
        Blend { weights: Some(self.blend.all_weights() * scales), ..self.blend.clone() }
    }

    /// Each expert's rows. If only the device knows them, the first call waits for it.
    pub(crate) fn groups(&self) -> &[Range<usize>] {
        match &*self.choices {
            Choices::Host(choices) => &choices.groups,
            Choices::Device(choices) => choices.groups.get_or_init(|| {
                to_indices(choices.starts.clone())
                    .windows(2)
                    .map(|ends| ends[0] as usize..ends[1] as usize)
                    .collect()
            }),
        }
    }
}
