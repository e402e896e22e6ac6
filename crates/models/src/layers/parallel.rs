//! An ordinary MLP beside a mixture, as Gemma 4 has it. Each part has its own norms, and so has the router.

use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{Kernels, Norm};
use nf4_quant::Nf4Backend;

use super::Pass;
use super::mlp::{Mlp, MlpTape};
use crate::Error;
use crate::description::ParallelConfig;
use crate::loader::Loader;

#[derive(Debug)]
pub(super) struct Parallel<B: Kernels> {
    mlp: Mlp<B>,
    norms: Norms<B>,
}

#[derive(Debug, Clone)]
struct Norms<B: Kernels> {
    /// Before the MLP, the router and the experts.
    before: [Norm<B>; 3],
    /// After the MLP and the experts.
    after: [Norm<B>; 2],
}

pub(super) struct ParallelTape<B: Kernels> {
    norms: Norms<B>,
    x: Tensor<B, 2>,
    mlp: MlpTape<B>,
    outputs: [Tensor<B, 2>; 2],
}

fn normed<A: Ops>(x: &Tensor<A, 2>, norm: &Norm<A::Plain>) -> Tensor<A, 2> {
    let [_, normed] = ops::rms_norm(x.clone(), None, norm);
    normed
}

impl<B: Nf4Backend> Parallel<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &ParallelConfig) -> Result<Self, Error> {
        let ([mlp, router, experts], [after_mlp, after_experts]) = (&config.pre_norms, &config.post_norms);
        let before = [loader.norm(mlp)?, loader.norm(router)?, loader.norm(experts)?];
        let after = [loader.norm(after_mlp)?, loader.norm(after_experts)?];
        Ok(Self { mlp: Mlp::load(loader, &config.mlp)?, norms: Norms { before, after } })
    }
}

impl<B: Kernels> Parallel<B> {
    /// What the router and the experts take.
    pub fn mixture_inputs<A: Ops<Plain = B>>(&self, x: &Tensor<A, 2>) -> [Tensor<A, 2>; 2] {
        [1, 2].map(|part| normed(x, &self.norms.before[part]))
    }

    /// The MLP's output for `x`, with the experts' `blended` one.
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        blended: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, ParallelTape<B>) {
        let (own, mlp) = self.mlp.forward(normed(&x, &self.norms.before[0]), pass);
        let sum = normed(&own, &self.norms.after[0]) + normed(&blended, &self.norms.after[1]);
        (
            sum,
            ParallelTape {
                norms: self.norms.clone(),
                x: A::plain(x),
                mlp,
                outputs: [own, blended].map(A::plain),
            },
        )
    }
}

impl<B: Kernels> ParallelTape<B> {
    /// The gradient of the experts' blended output.
    pub fn d_blended(&self, d_output: Tensor<B, 2>) -> Tensor<B, 2> {
        B::rms_norm_backward(self.outputs[1].clone(), &self.norms.after[1], d_output, None)
    }

    /// The gradient of `x`, given also those of the router's input and of the experts'.
    pub fn backward(
        self,
        d_output: Tensor<B, 2>,
        [d_routed, d_experts]: [Tensor<B, 2>; 2],
        gradients: &mut Tensor<B, 1>,
    ) -> Tensor<B, 2> {
        let (Norms { before: [mlp, router, experts], after }, [own, _]) = (&self.norms, self.outputs);
        let d_own = self.mlp.backward(B::rms_norm_backward(own, &after[0], d_output, None), gradients);
        let dx = B::rms_norm_backward(self.x.clone(), mlp, d_own, None);
        let dx = B::rms_norm_backward(self.x.clone(), router, d_routed, Some(dx));
        B::rms_norm_backward(self.x, experts, d_experts, Some(dx))
    }
}
