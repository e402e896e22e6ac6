//! A matrix in page-locked host memory.

use burn::tensor::{Tensor, TensorPrimitive};
use cuda_runtime::{HostBuffer, Runtime, Stream};

use crate::cube::Gpu;
use crate::cube::matrix::Matrix;

#[derive(Debug)]
pub(crate) struct Offloaded {
    buffer: HostBuffer,
    shape: [usize; 2],
    /// One value of the same type, on the same device.
    beside: Matrix<Runtime>,
    /// Where it is being copied back to.
    fetched: Option<Matrix<Runtime>>,
}

impl Offloaded {
    /// Nothing, unless its rows follow one another.
    pub fn new(matrix: &Tensor<Gpu<Runtime>, 2>) -> Option<Self> {
        let TensorPrimitive::Float(tensor) = matrix.clone().into_primitive() else { return None };
        let shape = tensor.meta.shape().dims();
        if tensor.meta.strides()[..] != [shape[1], 1] {
            return None;
        }
        let matrix = Matrix(tensor);
        let buffer = Stream::of(matrix.client())?.offload(matrix.with_rows(shape[0])?.0.handle);
        Some(Self { buffer, shape, beside: matrix.empty([1, 1], matrix.dtype()), fetched: None })
    }

    pub fn release(&mut self) {
        self.buffer.join();
    }

    pub fn prefetch(&mut self) -> &Matrix<Runtime> {
        self.fetched.get_or_insert_with(|| {
            let target = self.beside.empty_bucket(self.shape, self.beside.dtype());
            self.buffer.load(target.0.handle.clone());
            target
        })
    }

    pub fn into_tensor(mut self) -> Tensor<Gpu<Runtime>, 2> {
        let matrix = self.prefetch().clone();
        self.buffer.join();
        matrix.into_tensor()
    }
}
