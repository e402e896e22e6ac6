//! The parameters of kernels in CUDA C++.

use cubecl::server::{Binding, Handle};

use crate::driver::Result;
use crate::memory::Memory;

/// A parameter of a kernel in CUDA C++.
#[derive(Debug, Clone)]
pub enum Argument {
    /// A pointer to a buffer's first byte.
    Pointer(Binding),
    /// A value of up to eight bytes. Zero also serves as a null pointer.
    Value(u64),
    /// A structure, by value.
    Structure(Vec<Field>),
}

/// A field of a structure, which is laid out as in C.
#[derive(Debug, Clone)]
pub enum Field {
    /// A pointer to a buffer's first byte, or a null one.
    Pointer(Option<Binding>),
    /// Any value of four bytes.
    Word(u32),
}

impl Argument {
    /// Its bytes, in words.
    pub(crate) fn resolve(self, memory: &mut Memory) -> Result<Vec<u64>> {
        let fields = match self {
            Self::Pointer(binding) => return Ok(vec![memory.address(binding)?]),
            Self::Value(value) => return Ok(vec![value]),
            Self::Structure(fields) => fields,
        };
        let mut halves = Vec::new();
        for field in fields {
            match field {
                Field::Word(word) => halves.push(word),
                Field::Pointer(binding) => {
                    let address = binding.map_or(Ok(0), |binding| memory.address(binding))?;
                    halves.resize(halves.len().next_multiple_of(2), 0);
                    halves.extend([address as u32, (address >> 32) as u32]);
                }
            }
        }
        Ok(bytemuck::pod_collect_to_vec(&halves))
    }
}

impl From<&Handle> for Argument {
    fn from(handle: &Handle) -> Self {
        Self::Pointer(handle.clone().binding())
    }
}

impl From<usize> for Argument {
    fn from(value: usize) -> Self {
        Self::Value(value as u64)
    }
}

impl From<u32> for Argument {
    fn from(value: u32) -> Self {
        Self::Value(value.into())
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        value.to_bits().into()
    }
}

impl<T: Into<Argument>> From<Option<T>> for Argument {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Value(0), Into::into)
    }
}
