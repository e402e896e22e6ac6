//! Runs a kernel's blocks one after another, and each warp alone as far as the next barrier.

use std::cell::RefCell;

use super::Lanes;
use super::memory::{Memory, Shared};
use super::parse::Kernel;
use super::warp::Warp;
use crate::Fault;
use crate::global::{Global, POISON};

#[derive(Clone)]
pub struct Launch {
    pub grid: [usize; 3],
    pub block: [usize; 3],
    pub shared_bytes: usize,
    pub parameters: Vec<u8>,
    /// Runs blocks and warps from the last to the first.
    pub reverse: bool,
}

thread_local! {
    /// Filling these afresh would take longer than most launches. As on a card, they start with leftovers.
    static REGISTERS: RefCell<Vec<Lanes>> = const { RefCell::new(Vec::new()) };
}

fn coordinates(index: usize, [x, y, _]: [usize; 3]) -> [usize; 3] {
    [index % x, index / x % y, index / x / y]
}

pub fn run(kernel: &Kernel, launch: Launch, global: &mut Global) -> Result<(), Fault> {
    REGISTERS.with_borrow_mut(|registers| run_in(registers, kernel, launch, global))
}

fn run_in(
    registers: &mut Vec<Lanes>,
    kernel: &Kernel,
    launch: Launch,
    global: &mut Global,
) -> Result<(), Fault> {
    let Launch { grid, block, shared_bytes, parameters, reverse } = launch;
    let (blocks, threads): (usize, usize) = (grid.iter().product(), block.iter().product());
    registers.resize(registers.len().max(threads.div_ceil(32) * kernel.registers), [u64::MAX; 32]);
    let mut warps = Vec::new();
    for (first, registers) in (0..threads).step_by(32).zip(registers.chunks_mut(kernel.registers)) {
        kernel.constants.iter().for_each(|(register, value)| registers[*register] = [*value; 32]);
        for lane in 0..32 {
            let special =
                [coordinates(first + lane, block), block, grid, [lane, first / 32, (1 << lane) - 1]];
            let values = special.into_iter().flatten();
            registers[3..].iter_mut().zip(values).for_each(|(register, value)| register[lane] = value as u64);
        }
        warps.push(Warp::new(first, (threads - first).min(32), registers));
    }
    if reverse {
        warps.reverse();
    }
    let local = vec![vec![POISON; kernel.local_bytes]; threads];
    let mut memory =
        Memory { global, parameters, shared: Shared::new(kernel.shared_bytes + shared_bytes), local };

    for index in (0..blocks).map(|index| if reverse { blocks - 1 - index } else { index }) {
        memory.shared.start_block();
        warps.iter_mut().for_each(|warp| warp.start(coordinates(index, grid)));
        loop {
            warps.iter_mut().try_for_each(|warp| warp.run_to_barrier(kernel, &mut memory))?;
            if !release(kernel, &mut warps)? {
                break;
            }
            memory.shared.pass_barrier();
        }
    }
    Ok(())
}

/// Lets go the warps at each barrier that all its threads have reached. Returns whether any were left to wait.
fn release(kernel: &Kernel, warps: &mut [Warp<'_>]) -> Result<bool, Fault> {
    let arrivals: Vec<_> = warps.iter().map(|warp| warp.arrival(kernel)).collect();
    let (living, mut released) = (arrivals.iter().flatten().count(), false);
    for (warp, arrival) in warps.iter_mut().zip(&arrivals) {
        let Some(arrival) = arrival else { continue };
        let came = || arrivals.iter().flatten().filter(|other| other.barrier == arrival.barrier);
        if came().count() >= arrival.warps.unwrap_or(living) {
            warp.leave_barrier(kernel, came().map(|it| it.yes).sum(), came().map(|it| it.threads).sum());
            released = true;
        }
    }
    if living > 0 && !released {
        return Err(format!("{}: the warps wait at different barriers", kernel.name));
    }
    Ok(released)
}
