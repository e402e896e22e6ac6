//! A merged matrix as the tensors that bitsandbytes stores.

use burn::tensor::DType;
use tensor_file::TensorInfo;

use super::shards::Shards;
use crate::matrix::{Form, Matrix, Sums};
use crate::{Result, nf4};

pub(super) const STATE: &str = ".quant_state.bitsandbytes__nf4";
/// The state is JSON, which is padded to this length so that a shard can be laid out beforehand.
const STATE_BYTES: usize = 256;

pub(super) fn outlines(name: &str, [rows, columns]: [usize; 2]) -> Vec<TensorInfo> {
    let blocks = (rows * columns).div_ceil(64);
    let part = |suffix, dtype, length| TensorInfo::new(format!("{name}{suffix}"), dtype, &[length]);
    vec![
        TensorInfo::new(name, DType::U8, &[(rows * columns).div_ceil(2), 1]),
        part(".absmax", DType::U8, blocks),
        part(".quant_map", DType::F32, 16),
        part(".nested_absmax", DType::F32, blocks.div_ceil(256)),
        part(".nested_quant_map", DType::F32, 256),
        part(STATE, DType::U8, STATE_BYTES),
    ]
}

pub(super) fn write(matrix: &Matrix, name: &str, dtype: DType, shards: &mut Shards) -> Result<Sums> {
    let packed = nf4::quantize(matrix)?;
    let sums = matrix.compare(&Form::Nf4(packed.clone()))?;
    for (suffix, data) in packed.decoding_to(dtype).to_bitsandbytes() {
        let (name, bytes) = (format!("{name}{suffix}"), data.as_bytes());
        shards.append(&name, bytes)?;
        if suffix == STATE {
            shards.append(&name, &b" ".repeat(STATE_BYTES.saturating_sub(bytes.len())))?;
        }
    }
    Ok(sums)
}
