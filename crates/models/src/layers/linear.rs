use std::sync::OnceLock;

use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{Kernels, Part};
use nf4_quant::Nf4Backend;

use super::Pass;
use super::dora::{self, DoraTape};
use super::whole::{WholeLinear, with_gradient};
use crate::Error;
use crate::description::MatrixSpec;
use crate::loader::Loader;

/// Frozen linear layers that share an input, and so run as one product.
#[derive(Debug)]
pub(crate) struct Linear<B: Kernels> {
    parts: Vec<Part<B>>,
    /// The name of each one's bias.
    biases: Vec<Option<String>>,
    /// The first part's index among the model's linear layers.
    first: usize,
    /// The squared length of each row of each weight, found when DoRA first asks.
    squares: OnceLock<Vec<Tensor<B, 2>>>,
}

pub(crate) enum LinearTape<B: Kernels> {
    Fused(ops::LinearTape<B>),
    Decomposed(Vec<DoraTape<B>>),
    /// Either of those, the parts that are trained whole, and their input.
    Whole(Box<Self>, Vec<WholeLinear>, Tensor<B, 2>),
}

impl<B: Nf4Backend> Linear<B> {
    pub fn load(loader: &mut Loader<'_, B>, specs: &[MatrixSpec]) -> Result<Self, Error> {
        let (first, mut parts) = (loader.linears.len(), Vec::new());
        for spec in specs {
            let weight = loader.matrices(spec)?.remove(0);
            parts.push(Part::new(weight, spec.bias().map(|bias| loader.vector(&bias)).transpose()?));
        }
        let biases = specs.iter().map(|spec| spec.bias().map(|bias| bias.name)).collect();
        Ok(Self { parts, biases, first, squares: OnceLock::new() })
    }
}

impl<B: Kernels> Linear<B> {
    fn adapted_parts<A: Ops<Plain = B>>(&self, pass: &Pass<'_, A>) -> Vec<Part<B>> {
        let adapted = |(layer, part): (usize, &Part<B>)| {
            let low_rank = pass.adapter.and_then(|adapter| {
                let mask = pass.training.and_then(|training| training.mask(adapter, layer));
                let mask = mask.map(|mask| mask.from_row(pass.first_row));
                Some(adapter.low_rank(layer)?.with_dropout(mask))
            });
            part.clone().with_low_rank(low_rank)
        };
        (self.first..).zip(&self.parts).map(adapted).collect()
    }

    fn whole_parts<A: Ops<Plain = B>>(&self, pass: &Pass<'_, A>) -> Vec<WholeLinear> {
        let mut end = 0;
        let whole = |((layer, part), bias): ((usize, &Part<B>), &Option<String>)| {
            let outputs = part.weight.dims()[0];
            end += outputs;
            WholeLinear::new(pass.adapter?, layer, bias.as_deref(), end - outputs..end)
        };
        (self.first..).zip(&self.parts).zip(&self.biases).filter_map(whole).collect()
    }

    /// The tape alone, which spares the large product.
    pub fn tape(&self, x: Tensor<B, 2>, pass: &Pass<'_, B>) -> LinearTape<B> {
        if pass.adapter.is_some_and(|adapter| adapter.config().decomposed)
            || !self.whole_parts(pass).is_empty()
        {
            return self.forward(x, pass).1;
        }
        let factors = pass.adapter.map(|adapter| adapter.factors().clone());
        LinearTape::Fused(ops::LinearTape::new(x, self.adapted_parts(pass), factors))
    }

    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, LinearTape<B>) {
        if let Some(on_input) = pass.on_input {
            on_input(self.first..self.first + self.parts.len(), A::plain(x.clone()));
        }
        let (mut parts, whole) = (self.adapted_parts(pass), self.whole_parts(pass));
        if whole.is_empty() {
            return self.multiply(x, parts, pass);
        }
        whole.iter().for_each(|own| own.replace(&mut parts, self.first, pass, x.dtype()));
        let (input, (output, tape)) = (A::plain(x.clone()), self.multiply(x, parts, pass));
        let tape = LinearTape::Whole(Box::new(tape), whole.clone(), input.clone());
        let backward =
            move |d_output, all: &mut _| whole.iter().for_each(|own| own.backward(&input, &d_output, all));
        (with_gradient(output, pass.adapter, backward), tape)
    }

    fn multiply<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        parts: Vec<Part<B>>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, LinearTape<B>) {
        let is_adapted = parts.iter().any(|part| part.low_rank.is_some());
        if let Some(adapter) = pass.adapter.filter(|adapter| is_adapted && adapter.config().decomposed) {
            let squares = self.squares.get_or_init(|| self.parts.iter().map(dora::row_squares).collect());
            let run =
                |((layer, part), squares)| dora::forward(x.clone(), part, squares, adapter, layer, pass);
            let (outputs, tapes) = (self.first..).zip(parts).zip(squares).map(run).unzip();
            return (Tensor::cat(outputs, 1), LinearTape::Decomposed(tapes));
        }
        let (output, tape) = ops::linear(x, parts, pass.adapter.map(|adapter| adapter.factors().clone()));
        (output, LinearTape::Fused(tape))
    }
}

impl<B: Kernels> LinearTape<B> {
    /// Adds the adapters' gradients into `gradients`, and returns the input's.
    pub fn backward(self, d_output: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) -> Tensor<B, 2> {
        match self {
            Self::Fused(tape) => tape.backward(d_output, gradients),
            Self::Decomposed(tapes) => dora::backward(tapes, d_output, gradients),
            Self::Whole(tape, whole, x) => {
                whole.iter().for_each(|own| own.backward(&x, &d_output, gradients));
                tape.backward(d_output, gradients)
            }
        }
    }

    /// Adds the adapters' gradients into `gradients`, where nothing below them is trained.
    pub fn backward_to_adapters(self, d_output: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) {
        match self {
            Self::Fused(tape) => tape.backward_to_adapters(d_output, gradients),
            other => drop(other.backward(d_output, gradients)),
        }
    }
}
