//! Per-layer embeddings, as Gemma 4 has them: each layer gets an input of its own for each token.

use std::f32::consts::FRAC_1_SQRT_2;
use std::slice;

use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{Activation, Kernels, Norm};
use nf4_quant::Nf4Backend;

use super::heads::in_runs;
use super::links::Shelf;
use super::residual::{Residual, ResidualTape};
use super::stream::{Stream, stacked};
use super::{Linear, LinearTape, Pass};
use crate::Error;
use crate::description::{LayerEmbeddingsConfig, LayerInputConfig};
use crate::embedding::Embedding;
use crate::loader::Loader;

/// Makes all layers' inputs, from a table and from the ordinary embeddings.
#[derive(Debug)]
pub(crate) struct LayerEmbeddings<B: Kernels> {
    /// It is larger than all the layers in NF4, and is only looked up, so it stays on the host.
    table: Embedding<B>,
    projection: Linear<B>,
    norm: Norm<B>,
}

pub(crate) struct LayerEmbeddingsTape<B: Kernels> {
    projection: LinearTape<B>,
    projected: Tensor<B, 2>,
    norm: Norm<B>,
    d_inputs: Shelf<[usize; 2], B>,
}

/// The branch that gates a layer's input with the stream, and adds it to the stream.
#[derive(Debug)]
pub(super) struct LayerInput<B: Kernels> {
    layer: usize,
    gate: Linear<B>,
    activation: Activation,
    output: Linear<B>,
    residual: Residual<B>,
}

pub(super) struct LayerInputTape<B: Kernels> {
    gate: LinearTape<B>,
    gated: Tensor<B, 2>,
    output: LinearTape<B>,
    residual: ResidualTape<B>,
    first_row: usize,
    d_inputs: Shelf<[usize; 2], B>,
}

impl<B: Nf4Backend> LayerEmbeddings<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &LayerEmbeddingsConfig) -> Result<Self, Error> {
        let table = match loader.given.remove(&config.table.name) {
            Some(given) => Embedding::Device(given[0].decode(loader.options.dtype)),
            None => {
                let rows = loader.checkpoint.take_floats(&config.table.tensor_name(), &config.table.dims)?;
                loader.keep_on_host(rows)
            }
        };
        Ok(Self {
            table,
            projection: Linear::load(loader, slice::from_ref(&config.projection))?,
            norm: loader.norm(&config.norm)?,
        })
    }
}

impl<B: Kernels> LayerEmbeddings<B> {
    /// Leaves the inputs in `pass`. `embedded` is the stream before the first layer.
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        ids: &[u32],
        embedded: Stream<A>,
        pass: &Pass<'_, A>,
    ) -> LayerEmbeddingsTape<B> {
        let (projected, projection) = self.projection.forward(embedded.sum(), pass);
        let own = self.table.look_up(ids, projected.dtype()) * (self.norm.weight.dims()[0] as f32).sqrt();
        let projected = in_runs(projected, &self.norm);
        let [_, normed] = ops::rms_norm(projected.clone(), None, &self.norm);
        pass.links
            .layer_inputs
            .get_or_init(|| (normed.reshape(own.dims()) + A::constant(own)) * FRAC_1_SQRT_2);
        let (norm, d_inputs) = (self.norm.clone(), pass.links.d_layer_inputs.clone());
        LayerEmbeddingsTape { projection, projected: A::plain(projected), norm, d_inputs }
    }
}

impl<B: Kernels> LayerEmbeddingsTape<B> {
    /// After every layer's backward pass: adds to the adapter's gradients, and returns the embeddings'.
    pub fn backward(self, gradients: &mut Tensor<B, 1>) -> Tensor<B, 2> {
        let pieces: Vec<_> = std::mem::take(&mut *self.d_inputs.lock()).into_iter().collect();
        let layers = pieces.chunk_by(|a, b| a.0[0] == b.0[0]);
        let layers = layers.map(|own| stacked(own.iter().map(|(_, piece)| piece.clone()).collect()));
        let d_normed = Tensor::cat(layers.collect(), 1) * FRAC_1_SQRT_2;
        let (dims, d_normed) = (d_normed.dims(), in_runs(d_normed, &self.norm));
        let d_projected = B::rms_norm_backward(self.projected, &self.norm, d_normed, None);
        self.projection.backward(d_projected.reshape(dims), gradients)
    }
}

impl<B: Nf4Backend> LayerInput<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &LayerInputConfig) -> Result<Self, Error> {
        Ok(Self {
            layer: config.gate.layer.expect("it is part of a layer"),
            gate: Linear::load(loader, slice::from_ref(&config.gate))?,
            activation: config.activation,
            output: Linear::load(loader, slice::from_ref(&config.output))?,
            residual: Residual::load(loader, &config.residual)?,
        })
    }
}

impl<B: Kernels> LayerInput<B> {
    /// The stream's rows must follow one another in the batch.
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        stream: Stream<A>,
        pass: &Pass<'_, A>,
    ) -> (Stream<A>, LayerInputTape<B>) {
        let [input, x] = self.residual.split(stream, pass);
        let (gates, gate) = self.gate.forward(x, pass);
        let ([rows, width], first_row) = (gates.dims(), pass.first_row);
        let all = pass.links.layer_inputs.get().expect("they are made before the first layer").clone();
        let own = all.slice([first_row..first_row + rows, self.layer * width..(self.layer + 1) * width]);
        let gated = Tensor::cat(vec![gates, own], 1);
        let (result, output) = self.output.forward(ops::glu(gated.clone(), self.activation), pass);
        let ((stream, residual), d_inputs) =
            (self.residual.join(input, result, pass), pass.links.d_layer_inputs.clone());
        (stream, LayerInputTape { gate, gated: A::plain(gated), output, residual, first_row, d_inputs })
    }

    /// Adds to the adapter's gradients, and returns that of the stream before it.
    pub fn backward(
        &self,
        mut tape: LayerInputTape<B>,
        d_stream: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
    ) -> Tensor<B, 2> {
        let d_result = tape.residual.join_backward(d_stream.clone(), gradients);
        let d_gated = B::glu_backward(tape.gated, self.activation, tape.output.backward(d_result, gradients));
        let width = d_gated.dims()[1] / 2;
        tape.d_inputs.lock().insert([self.layer, tape.first_row], d_gated.clone().narrow(1, width, width));
        let dx = tape.gate.backward(d_gated.narrow(1, 0, width), gradients);
        tape.residual.split_backward(dx, d_stream, gradients)
    }
}
