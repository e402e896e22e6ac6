//! Host values to tensors and back, with the element type always stated.

use std::ops::Range;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Int, Tensor, TensorData};

/// A tensor of `values` in row-major order, stored as `dtype`.
pub fn floats<B: Backend, const D: usize>(
    values: Vec<f32>,
    shape: [usize; D],
    dtype: DType,
    device: &B::Device,
) -> Tensor<B, D> {
    Tensor::from_data(TensorData::new(values, shape), (device, dtype))
}

/// A tensor of row or token numbers.
pub fn indices<B: Backend>(values: &[u32], device: &B::Device) -> Tensor<B, 1, Int> {
    let data = TensorData::new(bytemuck::cast_slice::<u32, i32>(values).to_vec(), [values.len()]);
    Tensor::from_data(data, (device, DType::I32))
}

/// A tensor's values in row-major order. This waits for the device.
pub fn to_floats<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Vec<f32> {
    tensor.into_data().convert::<f32>().into_vec().expect("they were just made f32")
}

/// The same for row or token numbers.
pub(crate) fn to_indices<B: Backend>(tensor: Tensor<B, 1, Int>) -> Vec<u32> {
    tensor.into_data().iter::<i32>().map(i32::cast_unsigned).collect()
}

/// A number that may still be on the device.
#[derive(Debug, Clone)]
pub enum Scalar<B: Backend> {
    /// The host knows it.
    Host(f64),
    /// It is the sum of these few f32 values.
    Device(Tensor<B, 1>),
}

impl<B: Backend> Scalar<B> {
    /// Its value. This may wait for the device.
    pub fn read(&self) -> f64 {
        Self::read_all(std::slice::from_ref(self))[0]
    }

    /// Their values, for at most one wait.
    pub fn read_all(scalars: &[Self]) -> Vec<f64> {
        let terms = |scalar: &Self| if let Self::Device(terms) = scalar { Some(terms.clone()) } else { None };
        let terms: Vec<_> = scalars.iter().filter_map(terms).collect();
        let mut read =
            if terms.is_empty() { Vec::new() } else { to_floats(Tensor::cat(terms, 0)) }.into_iter();
        let value = |scalar: &Self| match scalar {
            Self::Host(value) => *value,
            Self::Device(terms) => read.by_ref().take(terms.dims()[0]).map(f64::from).sum(),
        };
        scalars.iter().map(value).collect()
    }
}

/// Adds `gradient`, in row-major order, to `range` of a flat f32 buffer.
pub fn add_into<B: Backend>(gradients: &mut Tensor<B, 1>, range: Range<usize>, gradient: Tensor<B, 2>) {
    let sum = gradients.clone().slice(range.clone()) + gradient.cast(DType::F32).flatten(0, 1);
    update(gradients, |gradients| gradients.slice_assign(range, sum));
}

/// Changes a tensor through an operation that consumes it, so that it can reuse the buffer.
pub(crate) fn update<B: Backend, const D: usize>(
    tensor: &mut Tensor<B, D>,
    change: impl FnOnce(Tensor<B, D>) -> Tensor<B, D>,
) {
    let placeholder = Tensor::empty([1; D], (&tensor.device(), tensor.dtype()));
    *tensor = change(std::mem::replace(tensor, placeholder));
}
