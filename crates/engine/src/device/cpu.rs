//! The processor as a device.

use kernels::cpu::Isa;

use crate::{Error, Result};

const VARIABLE: &str = "TEMPER_CPU";

/// Applies the instruction set that the environment names, if any, and describes the processor.
pub(super) fn open() -> Result<String> {
    if let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
        let available = Isa::available();
        let named = available.iter().find(|isa| *isa.to_string() == name).ok_or_else(|| {
            let names = available.iter().map(Isa::to_string).collect::<Vec<_>>().join(", ");
            Error::Setting(format!("{VARIABLE} is {name:?}, and this processor has {names}"))
        })?;
        named.choose_for_process();
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    Ok(format!("cpu ({}, {threads} cores)", Isa::current()))
}
