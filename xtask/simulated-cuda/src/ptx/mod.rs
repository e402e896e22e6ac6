//! An interpreter of PTX.

mod arithmetic;
mod collective;
mod exchange;
mod machine;
mod memory;
mod module;
mod parse;
#[cfg(test)]
mod tests;
mod transfer;
mod types;
mod warp;

pub use machine::{Launch, run};
pub use module::{entries, load};
pub use parse::Kernel;
pub use types::Type;

/// One register of a warp.
type Lanes = [u64; 32];

/// One register, or those in braces. An address is a register and a constant.
type Operand = Vec<usize>;

/// The lanes of a mask.
fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The lanes in which a predicate holds.
#[inline(always)]
fn truths(predicate: &Lanes) -> u32 {
    (0..32).fold(0, |mask, lane| mask | (predicate[lane] as u32 & 1) << lane)
}

#[inline(always)]
fn write(register: &mut Lanes, values: &Lanes, mask: u32) {
    if mask == u32::MAX {
        *register = *values;
    } else {
        *register =
            std::array::from_fn(|lane| if mask >> lane & 1 == 1 { values[lane] } else { register[lane] });
    }
}

fn address(registers: &[Lanes], operand: &[usize], lane: usize) -> u64 {
    registers[operand[0]][lane].wrapping_add(registers[operand[1]][lane])
}
