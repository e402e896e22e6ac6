//! Row-major matrices on a device, as the host holds them and as kernels see them.

use burn::tensor::{DType, Shape, Tensor, TensorPrimitive};
use burn_cubecl::CubeRuntime;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{Gpu, pool};

/// A matrix inside a kernel. Columns and the stride count `T`s, which may be vectors.
#[derive(CubeType, CubeLaunch)]
pub struct Rows<T: CubePrimitive> {
    data: Array<T>,
    stride: usize,
}

#[cube]
impl<T: CubePrimitive> Rows<T> {
    /// Reads one element.
    pub fn get(&self, row: usize, column: usize) -> T {
        self.data[row * self.stride + column]
    }

    /// Writes one element.
    pub fn set(&mut self, row: usize, column: usize, value: T) {
        self.data[row * self.stride + column] = value;
    }
}

/// The row count that a batch of `rows` is allocated and multiplied as. Few distinct counts mean
/// few compilations and reusable buffers, and tensor-core tiles span 128 rows in any case.
pub fn bucket(rows: usize) -> usize {
    if rows <= 128 { rows.next_power_of_two() } else { rows.next_multiple_of(128) }
}

fn bytes([rows, columns]: [usize; 2], dtype: DType) -> u64 {
    (rows * columns * dtype.size()) as u64
}

/// Tells a profiler that a launch reads or writes this many values.
pub(super) fn note_operand(values: usize, dtype: DType) {
    tracing::trace!(operand_bytes = values * dtype.size());
}

/// A matrix whose rows are each contiguous, and may be padded. Clones share their storage.
#[derive(Debug, Clone)]
pub struct Matrix<R: CubeRuntime>(pub(super) CubeTensor<R>);

impl<R: CubeRuntime> Matrix<R> {
    /// Views `tensor`, or copies it if its rows are not contiguous. A vector is one row.
    pub fn new<const D: usize>(tensor: Tensor<Gpu<R>, D>) -> Self {
        Self::from_primitive(tensor.into_primitive().tensor())
    }

    /// The same for a tensor of any kind.
    pub fn from_primitive(mut tensor: CubeTensor<R>) -> Self {
        let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
        let last = shape.len() - 1;
        let overlapping = last == 1 && shape[0] > 1 && strides[0] < shape[1];
        if overlapping || (shape[last] > 1 && strides[last] != 1) {
            tensor = into_contiguous(tensor);
        }
        let columns = tensor.meta.shape()[last];
        let rows = tensor.meta.num_elements() / columns.max(1);
        let stride = if rows > 1 { tensor.meta.strides()[0] } else { columns };
        Self(tensor).laid_out([rows, columns], stride)
    }

    fn laid_out(mut self, shape: [usize; 2], stride: usize) -> Self {
        *self.0.meta = cubecl::zspace::metadata::Metadata::new(shape, [stride, 1]);
        self
    }

    /// A matrix over the start of `handle`.
    pub(super) fn over(&self, handle: Handle, shape: [usize; 2], dtype: DType) -> Self {
        let spare = handle.size_in_used() - bytes(shape, dtype);
        let (client, device) = (self.0.client.clone(), self.0.device.clone());
        Self(CubeTensor::new_contiguous(client, device, Shape::from(shape), handle.offset_end(spare), dtype))
    }

    /// An uninitialised matrix on the same device.
    pub fn empty(&self, shape: [usize; 2], dtype: DType) -> Self {
        self.over(pool::take(&self.0, bytes(shape, dtype)), shape, dtype)
    }

    /// An uninitialised matrix of the same type with as many rows, and room for their [`bucket`].
    pub fn empty_rows(&self, columns: usize) -> Self {
        self.empty_bucket([self.rows(), columns], self.dtype())
    }

    /// An uninitialised matrix with room for its rows' [`bucket`].
    pub fn empty_bucket(&self, [rows, columns]: [usize; 2], dtype: DType) -> Self {
        self.over(pool::take(&self.0, bytes([bucket(rows), columns], dtype)), [rows, columns], dtype)
    }

    /// An uninitialised matrix in the device's one scratch buffer, which the next call hands out again.
    pub(super) fn scratch(&self, shape: [usize; 2], dtype: DType) -> Self {
        self.over(pool::scratch(&self.0, bytes(shape, dtype)), shape, dtype)
    }

    /// Whether its rows follow one another from the start of its storage, as a new matrix's do.
    pub(super) fn is_plain(&self) -> bool {
        self.0.handle.offset_start.unwrap_or(0) == 0 && self.stride() == self.columns()
    }

    /// The same storage as `rows` rows, if it is long enough. Rows past the end hold anything.
    pub(super) fn with_rows(&self, rows: usize) -> Option<Self> {
        let mut resized = self.clone().laid_out([rows, self.columns()], self.stride());
        let handle = &mut resized.0.handle;
        let available = handle.size() - handle.offset_start.unwrap_or(0);
        let needed = (rows * self.stride() * self.0.elem_size()) as u64;
        handle.offset_end = Some(available.checked_sub(needed)?);
        Some(resized)
    }

    /// The matrix as a burn tensor.
    pub fn into_tensor(self) -> Tensor<Gpu<R>, 2> {
        Tensor::from_primitive(TensorPrimitive::Float(self.0))
    }

    /// A matrix of one row as a flat tensor.
    pub fn into_flat(self) -> CubeTensor<R> {
        let (shape, tensor) = (Shape::from([self.columns()]), self.0);
        CubeTensor::new_contiguous(tensor.client, tensor.device, shape, tensor.handle, tensor.dtype)
    }

    /// Its storage.
    pub fn handle(&self) -> &Handle {
        &self.0.handle
    }

    /// The device's client.
    pub fn client(&self) -> &ComputeClient<R> {
        &self.0.client
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.0.meta.shape()[0]
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.0.meta.shape()[1]
    }

    pub(super) fn values(&self) -> usize {
        self.rows() * self.columns()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The values from one row to the next.
    pub fn stride(&self) -> usize {
        self.0.meta.strides()[0]
    }

    /// Panics unless the matrix is as described. Kernels check no bounds and convert no types.
    #[track_caller]
    pub fn expect(self, shape: [usize; 2], dtype: DType) -> Self {
        assert_eq!(([self.rows(), self.columns()], self.dtype()), (shape, dtype), "a kernel's operand");
        self
    }

    /// The widest vector that every row of these matrices, and each of `multiples`, divides into.
    pub fn vector_size(matrices: &[&Self], multiples: &[usize]) -> usize {
        let hardware = &matrices[0].client().properties().hardware;
        let widest = (16 / matrices[0].0.elem_size()).min(hardware.max_vector_size);
        let layout = |matrix: &&Self| {
            let start = matrix.0.handle.offset_start.unwrap_or(0) as usize / matrix.0.elem_size();
            start | matrix.stride() | matrix.columns()
        };
        let bits = matrices.iter().map(layout).chain(multiples.iter().copied()).fold(widest, |a, b| a | b);
        1 << bits.trailing_zeros()
    }

    /// The matrix as a kernel's argument, in vectors of `vector_size`.
    pub fn argument<T: CubePrimitive>(&self, vector_size: usize) -> RowsLaunch<T, R> {
        self.argument_using(vector_size, self.values())
    }

    /// The same for a kernel that touches only `values` of its values.
    pub fn argument_using<T: CubePrimitive>(&self, vector_size: usize, values: usize) -> RowsLaunch<T, R> {
        let span = self.rows() * self.stride() / vector_size;
        assert!(
            u32::try_from(span).is_ok(),
            "a matrix of {} by {} is past the kernels' 32-bit indices; put fewer tokens in a pass",
            self.rows(),
            self.columns()
        );
        RowsLaunch::new(self.array_using(values), self.stride() / vector_size)
    }

    /// A list of 32-bit words on the same device, as a kernel's argument.
    pub(super) fn upload(&self, words: &[u32]) -> ArrayArg<R> {
        self.words(words).array()
    }

    /// A list of 32-bit words on the same device, as one row.
    pub fn words(&self, words: &[u32]) -> Self {
        self.over(self.client().create_from_slice(bytemuck::cast_slice(words)), [1, words.len()], DType::U32)
    }

    /// The storage as a kernel's argument.
    pub fn array(&self) -> ArrayArg<R> {
        self.array_using(self.values())
    }

    /// The same for a kernel that touches only `values` of its values.
    pub(super) fn array_using(&self, values: usize) -> ArrayArg<R> {
        note_operand(values, self.dtype());
        self.0.clone().into_array_arg()
    }
}
