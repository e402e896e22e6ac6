use std::slice;

use burn::tensor::{DType, Tensor, TensorData};
use kernels::ops::{self, Ops};
use kernels::{Kernels, ShortConv, indices};
use nf4_quant::Nf4Backend;

use super::{Linear, LinearTape, Pass};
use crate::Error;
use crate::description::{ConvolutionConfig, VectorSpec};
use crate::loader::Loader;

/// A gated convolution over a few tokens, in place of attention.
#[derive(Debug)]
pub(crate) struct Convolution<B: Kernels> {
    input: Linear<B>,
    taps: Tensor<B, 2>,
    output: Linear<B>,
}

pub(crate) struct ConvolutionTape<B: Kernels> {
    conv: ShortConv<B>,
    input: LinearTape<B>,
    projected: Tensor<B, 2>,
    output: LinearTape<B>,
}

/// The last few projected rows of each sequence, in numbered slots.
#[derive(Debug, Default)]
pub(crate) struct RecentRows<B: Kernels> {
    rows: Option<Tensor<B, 2>>,
    /// Each slot's among them, the oldest first.
    slots: Vec<Vec<usize>>,
}

impl<B: Kernels> RecentRows<B> {
    /// Makes `slot` a copy of `source`, or empty.
    pub fn start(&mut self, slot: usize, source: Option<usize>) {
        self.slots.resize(self.slots.len().max(slot + 1), Vec::new());
        self.slots[slot] = source.map(|source| self.slots[source].clone()).unwrap_or_default();
    }
}

impl<B: Nf4Backend> Convolution<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &ConvolutionConfig) -> Result<Self, Error> {
        Ok(Self {
            taps: load_taps(loader, &config.taps)?,
            input: Linear::load(loader, slice::from_ref(&config.input))?,
            output: Linear::load(loader, slice::from_ref(&config.output))?,
        })
    }
}

/// `[channels, 1, taps]` as f32 `[taps, channels]`.
pub(super) fn load_taps<B: Nf4Backend>(
    loader: &mut Loader<'_, B>,
    spec: &VectorSpec,
) -> Result<Tensor<B, 2>, Error> {
    let (channels, count) = (spec.shape[0], spec.shape[2]);
    let taps: Vec<f32> = loader.checkpoint.take_floats(&spec.name, &spec.shape)?.iter().collect();
    let by_tap: Vec<f32> = (0..count).flat_map(|tap| taps[tap..].iter().step_by(count).copied()).collect();
    Ok(loader.upload(TensorData::new(by_tap, [count, channels]), DType::F32))
}

impl<B: Kernels> Convolution<B> {
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, ConvolutionTape<B>) {
        let conv = ShortConv::new(self.taps.clone(), &pass.spans.previous_rows());
        let (projected, input) = self.input.forward(x, pass);
        let (result, output) = self.output.forward(ops::short_conv(projected.clone(), &conv), pass);
        (result, ConvolutionTape { conv, input, projected: A::plain(projected), output })
    }

    /// Each span goes on from its slot of `recent`, whose rows are put after the batch's.
    pub fn forward_cached(
        &self,
        x: Tensor<B, 2>,
        pass: &Pass<'_, B>,
        recent: &mut RecentRows<B>,
        slots: &[usize],
    ) -> Tensor<B, 2> {
        let (projected, tokens) = (self.input.forward(x, pass).0, pass.spans.tokens());
        let all = Tensor::cat([projected].into_iter().chain(recent.rows.take()).collect(), 0);
        let mut previous = vec![None; all.dims()[0]];
        recent.slots.iter_mut().flatten().for_each(|row| *row += tokens);
        for (span, slot) in pass.spans.as_slice().iter().zip(slots) {
            let rows = &mut recent.slots[*slot];
            rows.extend(span.queries.clone());
            rows.windows(2).for_each(|pair| previous[pair[1]] = Some(pair[0]));
            rows.drain(..(rows.len() + 1).saturating_sub(self.taps.dims()[0]));
        }
        let mut kept = Vec::new();
        for row in recent.slots.iter_mut().flatten() {
            kept.push(*row as u32);
            *row = kept.len() - 1;
        }
        recent.rows = Some(all.clone().select(0, indices(&kept, &all.device())));
        let mixed = B::short_conv(all, &ShortConv::new(self.taps.clone(), &previous));
        self.output.forward(mixed.narrow(0, 0, tokens), pass).0
    }
}

impl<B: Kernels> ConvolutionTape<B> {
    /// Goes back as far as the input projection, and returns its tape and its output's gradient.
    pub fn backward(
        self,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
    ) -> (LinearTape<B>, Tensor<B, 2>) {
        let d_mixed = self.output.backward(d_output, gradients);
        (self.input, B::short_conv_backward(self.projected, &self.conv, d_mixed))
    }
}
