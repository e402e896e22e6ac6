//! The packed form on a device: bitsandbytes' bytes as 32-bit words, since WGSL has no bytes.

use burn::tensor::{DType, Shape};
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;
use kernels::cube::matrix::Matrix;

use crate::matrix::{BLOCK, NESTED_BLOCK};
use crate::{Mxfp4Matrix, Nf4Layout, Nf4Matrix, mxfp4};

/// The weights of a word.
pub(super) const WORD: usize = 8;
/// The weights that one vector load brings, which share a scale.
pub(super) const GROUP: usize = 4 * WORD;

/// Where the nested levels and the scales start in [`Packed::floats`], after NF4's levels.
const NESTED_LEVELS_AT: usize = 16;
const SCALES_AT: usize = NESTED_LEVELS_AT + 256;

pub(super) type Four = Const<4>;

/// A packed matrix inside a kernel.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Packed {
    pub groups: Array<Vector<u32, Four>>,
    /// Four blocks' scale codes a word, under double quantisation.
    scale_codes: Array<u32>,
    floats: Array<f32>,
    offset: f32,
    #[cube(comptime)]
    nested: bool,
    /// In MXFP4 each group has a scale code, whose level is the scale.
    #[cube(comptime)]
    is_mxfp4: bool,
}

#[cube]
impl Packed {
    pub fn scale(&self, group: usize) -> f32 {
        let block = group / comptime!(BLOCK / GROUP);
        if comptime!(self.is_mxfp4) {
            let code = (self.scale_codes[group / 4] >> (group as u32 % 4 * 8)) & 255;
            self.floats[code as usize + NESTED_LEVELS_AT]
        } else if comptime!(self.nested) {
            let code = (self.scale_codes[block / 4] >> (block as u32 % 4 * 8)) & 255;
            self.floats[code as usize + NESTED_LEVELS_AT] * self.floats[block / NESTED_BLOCK + SCALES_AT]
                + self.offset
        } else {
            self.floats[block + SCALES_AT]
        }
    }

    /// The levels in shared memory, where any sixteen lookups fall in different banks. The cube must
    /// synchronise before it reads them.
    pub fn levels(&self) -> SharedMemory<f32> {
        let mut levels = SharedMemory::<f32>::new(NESTED_LEVELS_AT);
        if (UNIT_POS as usize) < NESTED_LEVELS_AT {
            levels[UNIT_POS as usize] = self.floats[UNIT_POS as usize];
        }
        levels
    }
}

/// Where a word's `index`th weight lies in it. Bytes are little-endian, with the high nibble first.
#[cube]
pub(super) fn shift(index: usize) -> u32 {
    (index as u32 ^ 1) * 4
}

/// The levels of a word's `part`th vector.
#[cube]
pub(super) fn expand<N: Size>(levels: &SharedMemory<f32>, word: u32, part: usize) -> Vector<f32, N> {
    let mut values = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..values.size() {
        values[index] = levels[((word >> shift(part * values.size() + index)) & 15) as usize];
    }
    values
}

/// Uploads `bytes` as one row of words, padded with zeros to a whole one.
pub(super) fn upload<R: CubeRuntime>(bytes: &[u8], device: &R::Device) -> Matrix<R> {
    let (client, words) = (R::client(device), bytes.len().div_ceil(4).max(1));
    let handle = if bytes.len() == 4 * words {
        client.create_from_slice(bytes)
    } else {
        client.create_from_slice(&[bytes, &[0; 4][..4 * words - bytes.len()]].concat())
    };
    row_of_words(handle, words, device)
}

pub(super) fn row_of_words<R: CubeRuntime>(handle: Handle, words: usize, device: &R::Device) -> Matrix<R> {
    let (client, shape) = (R::client(device), Shape::from([words]));
    Matrix::from_primitive(CubeTensor::new_contiguous(client, device.clone(), shape, handle, DType::U32))
}

#[derive(Debug)]
pub(super) struct DeviceWeight<R: CubeRuntime> {
    pub dims: [usize; 2],
    pub codes: Matrix<R>,
    scale_codes: Matrix<R>,
    floats: Matrix<R>,
    /// Set under double quantisation.
    offset: Option<f32>,
    is_mxfp4: bool,
}

impl<R: CubeRuntime> DeviceWeight<R> {
    /// Nothing, unless rows are made of whole groups, as those of any real model are.
    pub fn new(matrix: &Nf4Matrix, device: &R::Device) -> Option<Self> {
        if !matrix.dims[1].is_multiple_of(GROUP) {
            return None;
        }
        let (scale_codes, floats, offset) = matrix.scale_parts();
        Some(Self {
            dims: matrix.dims,
            codes: upload(&matrix.codes, device),
            scale_codes: upload(scale_codes, device),
            floats: upload(bytemuck::cast_slice(&floats), device),
            offset,
            is_mxfp4: false,
        })
    }

    /// The same as a view of `words`.
    pub fn within(words: &CubeTensor<R>, layout: &Nf4Layout) -> Option<Self> {
        let part = |bytes: &std::ops::Range<usize>| {
            let (start, count) = (bytes.start as u64, bytes.len().div_ceil(4).max(1));
            let after = words.handle.size_in_used().checked_sub(start + 4 * count as u64);
            let handle =
                words.handle.clone().offset_start(start).offset_end(after.expect("it lies in the words"));
            row_of_words(handle, count, &words.device)
        };
        let [codes, scale_codes, floats] = [&layout.codes, &layout.scale_codes, &layout.floats].map(part);
        let Nf4Layout { dims, offset, .. } = *layout;
        dims[1].is_multiple_of(GROUP).then_some(Self {
            dims,
            codes,
            scale_codes,
            floats,
            offset,
            is_mxfp4: false,
        })
    }

    pub fn of_mxfp4(matrix: &Mxfp4Matrix, device: &R::Device) -> Self {
        const { assert!(mxfp4::BLOCK == GROUP) };
        let floats: Vec<f32> = mxfp4::LEVELS.into_iter().chain((0..=u8::MAX).map(mxfp4::scale)).collect();
        let [codes, scale_codes, floats] =
            [&matrix.codes[..], &matrix.exponents, bytemuck::cast_slice(&floats)]
                .map(|bytes| upload(bytes, device));
        Self { dims: matrix.dims, codes, scale_codes, floats, offset: None, is_mxfp4: true }
    }

    #[cfg(feature = "cuda")]
    pub fn nf4_buffers(&self) -> Option<kernels::cube::cuda::Nf4Buffers<'_>> {
        let nested = self.offset.map(|offset| (self.scale_codes.handle(), offset));
        let (codes, floats) = (self.codes.handle(), self.floats.handle());
        (!self.is_mxfp4).then_some(kernels::cube::cuda::Nf4Buffers { codes, floats, nested })
    }

    pub fn argument(&self) -> PackedLaunch<R> {
        let [codes, scale_codes, floats] = [&self.codes, &self.scale_codes, &self.floats].map(Matrix::array);
        PackedLaunch::new(
            codes,
            scale_codes,
            floats,
            self.offset.unwrap_or(0.0),
            self.offset.is_some(),
            self.is_mxfp4,
        )
    }
}
