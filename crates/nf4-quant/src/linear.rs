//! A linear layer with its weight in NF4.

use burn::module::{Module, Param};
use burn::nn::Linear;
use burn::tensor::backend::Backend;
use burn::tensor::{DType, Element, Tensor};

use crate::{Error, Nf4Matrix, Nf4Weight};

/// `x·Wᵀ + bias`, with `W` frozen and in NF4.
///
/// On the backends of [`kernels`] a product decodes a panel at a time. On any other it decodes the whole
/// weight, in plain burn operations.
///
/// # Under `Autodiff`
///
/// Make the layer on the inner backend and call [`Module::train`], or call `.valid().train()` on the
/// module that holds it. The backward pass then decodes the weight again. A layer that was only made
/// on `Autodiff` cannot tell what it tracks, unless that is a backend of [`kernels`]. It gives the same
/// numbers, but each product leaves a decoded weight on the tape until the backward pass.
#[derive(Module, Debug)]
pub struct Nf4Linear<B: Backend> {
    /// `[outputs, inputs]`, as in PyTorch.
    pub weight: Nf4Weight<B>,
    /// `[outputs]`. It starts frozen.
    pub bias: Option<Param<Tensor<B, 1>>>,
}

impl<B: Backend> Nf4Linear<B> {
    /// Quantises `linear`'s weight, and keeps its bias and its device.
    pub fn quantize(linear: &Linear<B>) -> Result<Self, Error> {
        let weight = linear.weight.val().detach();
        let (device, mut data) = (weight.device(), weight.transpose().into_data());
        if !matches!(data.dtype, DType::BF16 | DType::F16) {
            data = data.convert::<f32>();
        }
        Ok(Self::new(Nf4Matrix::quantize(&data)?, linear.bias.as_ref().map(Param::val), &device))
    }

    /// A layer of a matrix that is already packed, such as one that bitsandbytes stored.
    ///
    /// # Panics
    ///
    /// If `bias` does not have a value for each of the matrix's rows.
    pub fn new(matrix: Nf4Matrix, bias: Option<Tensor<B, 1>>, device: &B::Device) -> Self {
        assert!(bias.iter().all(|bias| bias.dims()[0] == matrix.dims()[0]), "a bias for each output");
        let bias = bias.map(|bias| Param::from_tensor(bias.to_device(device).detach()).no_grad());
        Self { weight: Nf4Weight::new(matrix.into(), device), bias }
    }

    /// `[..., inputs]` to `[..., outputs]`, in the type of `x`.
    pub fn forward<const D: usize>(&self, x: Tensor<B, D>) -> Tensor<B, D> {
        let (dtype, output) = (x.dtype(), self.weight.product().forward(x));
        match &self.bias {
            Some(bias) => output + bias.val().cast(dtype).unsqueeze(),
            None => output,
        }
    }

    /// The dense layer that computes the same, in the backend's own float type.
    pub fn dequantize(&self) -> Linear<B> {
        let dtype = B::FloatElem::dtype();
        Linear {
            weight: Param::from_tensor(self.weight.product().decode(dtype).transpose().detach()),
            bias: self.bias.as_ref().map(|bias| Param::from_tensor(bias.val().cast(dtype).detach())),
        }
    }
}
