//! What can be turned off, and what the user has.

use kernels::cube::switches::{AUTOTUNE, CMMA, CUBIN, CUBLASLT, CUDA_KERNELS, KERNELS, MMA, set_disabled};

use crate::{Error, Result};

pub(super) const VARIABLE: &str = "TEMPER_GPU_DISABLE";
pub(super) const SELF_CHECK: &str = "self-check";

/// Ways of multiplying, the fastest first. Each has a stand-in that is still far faster than the reference.
pub(super) const METHODS: [&str; 5] = [CUDA_KERNELS, CUBLASLT, MMA, AUTOTUNE, CMMA];

/// Whether `name` is a kernel that can give way to its reference.
pub(super) fn is_kernel(name: &str) -> bool {
    KERNELS.contains(&name) || nf4_quant::GPU_KERNELS.contains(&name)
}

/// Turns off what the environment names, and returns it.
pub(super) fn apply_environment() -> Result<Vec<String>> {
    let text = std::env::var(VARIABLE).unwrap_or_default();
    let names: Vec<String> =
        text.split([',', ' ']).filter(|name| !name.is_empty()).map(String::from).collect();
    let known = [&[SELF_CHECK, CUBIN][..], &METHODS, &KERNELS, &nf4_quant::GPU_KERNELS].concat();
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(Error::Device(format!("{VARIABLE}: `{name}` is not one of {}", known.join(", "))));
    }
    set_disabled(&names);
    Ok(names)
}
