//! A tensor's name and shape in a checkpoint, and its name and order in a GGUF file.

use burn::tensor::TensorData;
use lora::{LayerKind, LinearShape};

/// A linear layer's weight, a router's, a stack of experts, the embedding or the head.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct MatrixSpec {
    /// Its name to an adapter, such as `model.layers.0.self_attn.q_proj`.
    pub name: String,
    /// `[outputs, inputs]`, of each matrix if it is a stack.
    pub dims: [usize; 2],
    /// What PEFT takes it for.
    pub kind: LayerKind,
    /// Whether it has a [`bias`](Self::bias).
    pub has_bias: bool,
    /// If it is a stack, the modules that some checkpoints store each expert as, from the top rows down.
    pub expert_modules: &'static [&'static str],
    /// Whether a checkpoint's floats have each matrix of the stack as `[inputs, outputs]`.
    pub is_transposed: bool,
    /// The decoder layer that it is part of.
    pub layer: Option<usize>,
    /// GGUF's name for it within that layer, such as `attn_q`. Several share its rows out equally, in GGUF's order.
    pub gguf_names: Vec<&'static str>,
    /// GGUF's order of its rows, if that differs.
    pub gguf_rows: Option<Permutation>,
    /// GGUF's order of its columns, if that differs.
    pub gguf_columns: Option<Permutation>,
}

impl MatrixSpec {
    /// A linear module with no bias, outside the decoder layers.
    pub(crate) fn new(name: String, gguf_name: &'static str, dims: [usize; 2]) -> Self {
        Self {
            name,
            dims,
            kind: LayerKind::Module,
            has_bias: false,
            expert_modules: &[],
            is_transposed: false,
            layer: None,
            gguf_names: vec![gguf_name],
            gguf_rows: None,
            gguf_columns: None,
        }
    }

    /// The layer as adapters see it.
    pub fn linear_shape(&self) -> LinearShape {
        LinearShape::new(&self.name, self.dims).with_kind(self.kind.clone())
    }

    /// The matrices in it.
    pub fn copies(&self) -> usize {
        if let LayerKind::Parameter { copies, .. } = self.kind { copies } else { 1 }
    }

    /// Whether it is a stack of experts.
    pub fn is_stack(&self) -> bool {
        !self.expert_modules.is_empty()
    }

    /// Whether quantisation packs it. Routers, the embedding and the head stay floats.
    pub fn is_packable(&self) -> bool {
        self.kind == LayerKind::Module || self.is_stack()
    }

    /// The checkpoint's tensor that holds all of it.
    pub fn tensor_name(&self) -> String {
        match self.kind {
            LayerKind::Parameter { .. } => self.name.clone(),
            _ => format!("{}.weight", self.name),
        }
    }

    /// The tensors that hold one expert's matrix, top first, in a checkpoint that lacks the whole stack.
    pub fn expert_tensor_names(&self, expert: usize) -> Vec<String> {
        let parent = self.name.rsplit_once('.').map_or("", |(parent, _)| parent);
        self.expert_modules.iter().map(|module| format!("{parent}.{expert}.{module}.weight")).collect()
    }

    /// The shape of [that tensor](Self::tensor_name), as floats.
    pub fn stored_shape(&self) -> Vec<usize> {
        let [outputs, inputs] = self.dims;
        let dims = if self.is_transposed { [inputs, outputs] } else { self.dims };
        self.is_stack().then(|| self.copies()).into_iter().chain(dims).collect()
    }

    /// One of its matrices, from the order that floats are stored in to the usual one, or back.
    pub fn reordered(&self, data: TensorData) -> TensorData {
        fn transpose<const BYTES: usize>(bytes: &[u8], [rows, columns]: [usize; 2]) -> Vec<u8> {
            // A band's rows stay in the cache while their columns are read.
            const BAND: usize = 32;
            let (values, mut turned) = (bytes.as_chunks::<BYTES>().0, vec![[0; BYTES]; rows * columns]);
            for first in (0..rows).step_by(BAND) {
                for (column, own) in turned.chunks_mut(rows).enumerate() {
                    (first..rows.min(first + BAND)).for_each(|row| own[row] = values[row * columns + column]);
                }
            }
            turned.into_flattened()
        }
        if !self.is_transposed {
            return data;
        }
        let dims = [data.shape[0], data.shape[1]];
        let bytes = match data.dtype.size() {
            2 => transpose::<2>(data.as_bytes(), dims),
            4 => transpose::<4>(data.as_bytes(), dims),
            _ => transpose::<8>(data.as_bytes(), dims),
        };
        TensorData::from_bytes_vec(bytes, [dims[1], dims[0]], data.dtype)
    }

    /// The tensors that hold a stack in MXFP4: its blocks, and their scales.
    pub fn mxfp4_names(&self) -> [String; 2] {
        ["blocks", "scales"].map(|part| format!("{}_{part}", self.name))
    }

    /// What is added to its outputs.
    pub fn bias(&self) -> Option<VectorSpec> {
        let (name, shape) = match self.is_stack() {
            true => (format!("{}_bias", self.name), vec![self.copies(), self.dims[0]]),
            false => (format!("{}.bias", self.name.trim_end_matches(".weight")), vec![self.dims[0]]),
        };
        self.has_bias.then(|| VectorSpec {
            layer: self.layer,
            gguf_names: self.gguf_names.iter().map(|own| format!("{own}.bias")).collect(),
            gguf_rows: self.gguf_rows,
            ..VectorSpec::new(name, String::new(), &shape)
        })
    }
}

/// A small tensor, which is never quantised or adapted: a norm's weight, a bias, or a convolution's taps.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct VectorSpec {
    /// Its name in a checkpoint.
    pub name: String,
    /// Its shape there.
    pub shape: Vec<usize>,
    /// What turns the stored values into those that the model computes with, and that GGUF holds.
    pub transform: Transform,
    /// The decoder layer that it is part of.
    pub layer: Option<usize>,
    /// GGUF's name for it within that layer, such as `attn_norm.weight`. Several share it out as a matrix's do.
    pub gguf_names: Vec<String>,
    /// GGUF's order of its channels, if that differs. They lie along its first axis, or the second of a stack's biases.
    pub gguf_rows: Option<Permutation>,
}

impl VectorSpec {
    /// One that is used as it is stored, outside the decoder layers.
    pub(crate) fn new(name: String, gguf_name: String, shape: &[usize]) -> Self {
        let (shape, transform) = (shape.to_vec(), Transform::Identity);
        Self { name, shape, transform, layer: None, gguf_names: vec![gguf_name], gguf_rows: None }
    }
}

/// A function of each stored value `x`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transform {
    /// `x`.
    Identity,
    /// `x + 1`.
    AddOne,
    /// `-exp(x)`.
    NegativeExp,
}

impl Transform {
    /// Its value at `stored`.
    pub fn apply(self, stored: f32) -> f32 {
        match self {
            Self::Identity => stored,
            Self::AddOne => stored + 1.0,
            Self::NegativeExp => -stored.exp(),
        }
    }
}

/// Another order of an axis: from `start` on, it is read as `[.., grid[0], grid[1], width]`, and the grid is
/// transposed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Permutation {
    pub(crate) start: usize,
    pub(crate) grid: [usize; 2],
    pub(crate) width: usize,
}

impl Permutation {
    /// The checkpoint's index that goes to `place`.
    pub fn source(self, place: usize) -> usize {
        let Self { start, grid: [rows, columns], width } = self;
        let Some(offset) = place.checked_sub(start) else { return place };
        let cell = offset / width % (rows * columns);
        place - cell * width + (cell % rows * columns + cell / rows) * width
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sources(start: usize, grid: [usize; 2], width: usize, length: usize) -> Vec<usize> {
        (0..length).map(|place| Permutation { start, grid, width }.source(place)).collect()
    }

    #[test]
    fn each_grid_after_the_start_is_transposed() {
        assert_eq!(sources(0, [2, 3], 1, 12), [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]);
        assert_eq!(sources(2, [2, 3], 2, 14), [0, 1, 2, 3, 8, 9, 4, 5, 10, 11, 6, 7, 12, 13]);
    }
}
