//! One warp, whose lanes part at branches and meet again.

use std::array::from_fn;

use super::exchange::Exchange;
use super::memory::Memory;
use super::parse::{Instruction, Kernel, Operation};
use super::transfer::{Copy, Threads};
use super::types::Type;
use super::{Lanes, Operand, truths, write};
use crate::Fault;

pub struct Warp<'a> {
    first_thread: usize,
    threads: usize,
    registers: &'a mut [Lanes],
    /// Instructions, in order, and the lanes that stand at each.
    places: Vec<(usize, u32)>,
    /// The lanes that have not exited.
    living: u32,
    /// The `bar` that it has reached.
    barrier: Option<usize>,
    copies: Vec<Copy>,
}

/// A warp at a barrier.
pub struct Arrival {
    pub barrier: u32,
    /// How many must come, unless it is all.
    pub warps: Option<usize>,
    pub threads: u32,
    /// The threads whose predicate holds, for `bar.red`.
    pub yes: u32,
}

impl<'a> Warp<'a> {
    pub fn new(first_thread: usize, threads: usize, registers: &'a mut [Lanes]) -> Self {
        Self {
            first_thread,
            threads,
            registers,
            places: Vec::new(),
            living: 0,
            barrier: None,
            copies: Vec::new(),
        }
    }

    pub fn start(&mut self, block: [usize; 3]) {
        self.registers[..3].copy_from_slice(&block.map(|index| [index as u64; 32]));
        self.living = u32::MAX >> (32 - self.threads);
        self.copies.clear();
        self.send(0, self.living);
    }

    pub fn arrival(&self, kernel: &Kernel) -> Option<Arrival> {
        let instruction = &kernel.instructions[self.barrier?];
        let (operands, yes) = match (&instruction.operation, &instruction.operands[..]) {
            (Operation::Barrier(Some(_)), [_, operands @ .., predicate]) => {
                (operands, (truths(&self.registers[predicate[0]]) & self.living).count_ones())
            }
            (_, operands) => (operands, 0),
        };
        let value =
            |operand: &Operand| self.registers[operand[0]][self.living.trailing_zeros() as usize] as u32;
        let warps = operands.get(1).map(|threads| value(threads) as usize / 32);
        Some(Arrival { barrier: value(&operands[0]), warps, threads: self.living.count_ones(), yes })
    }

    pub fn leave_barrier(&mut self, kernel: &Kernel, yes: u32, threads: u32) {
        let instruction = self.barrier.take().map(|place| &kernel.instructions[place]);
        if let Some(Instruction { operation: Operation::Barrier(Some(decide)), operands, .. }) = instruction {
            self.registers[operands[0][0]] = [decide(yes, threads).into(); 32];
        }
    }

    /// The lanes that are furthest behind go first, so that those that parted meet again. Once all wait for
    /// others, only an exchange among a part of the warp can go on.
    fn next(&self, kernel: &Kernel) -> Option<usize> {
        let operations = || self.places.iter().map(|(place, _)| &kernel.instructions[*place].operation);
        let is_complete = |(place, mask): &(usize, u32)| match &kernel.instructions[*place] {
            Instruction { operation: Operation::Exchange(_), operands, .. } => {
                let members = &self.registers[operands[operands.len() - 1][0]];
                members[mask.trailing_zeros() as usize] as u32 & self.living & !mask == 0
            }
            _ => false,
        };
        operations()
            .position(|operation| !operation.waits())
            .or_else(|| self.places.iter().position(is_complete))
    }

    pub fn run_to_barrier(&mut self, kernel: &Kernel, memory: &mut Memory<'_>) -> Result<(), Fault> {
        while self.barrier.is_none() && !self.places.is_empty() {
            let together = self.places.len() == 1;
            let next = if together { Some(0) } else { self.next(kernel) };
            let next =
                next.ok_or_else(|| format!("{}: a warp's lanes wait at different places", kernel.name))?;
            let (mut place, mask) = self.places.remove(next);
            let meeting = self.places.get(next).map(|(place, _)| *place);
            loop {
                let instruction = &kernel.instructions[place];
                let active = instruction.guard.map_or(mask, |(predicate, wanted)| {
                    mask & (truths(&self.registers[predicate]) ^ if wanted { 0 } else { u32::MAX })
                });
                place += 1;
                match &instruction.operation {
                    _ if active == 0 => {}
                    Operation::Compute(compute, operands) => compute(self.registers, operands, active),
                    Operation::Branch(target) if together && active == mask => place = *target,
                    Operation::Branch(target) => {
                        self.send(*target, active);
                        break self.send(place, mask & !active);
                    }
                    Operation::Exit => {
                        self.living &= !active;
                        break self.send(place, mask & !active);
                    }
                    Operation::Barrier(_) => {
                        self.barrier = Some(place - 1);
                        break self.send(place, mask);
                    }
                    _ => self
                        .execute(instruction, active, memory)
                        .map_err(|cause| format!("{}: `{}`: {cause}", kernel.name, instruction.text))?,
                }
                if !together && (meeting == Some(place) || kernel.instructions[place].operation.waits()) {
                    break self.send(place, mask);
                }
            }
        }
        Ok(())
    }

    fn send(&mut self, place: usize, mask: u32) {
        match self.places.binary_search_by_key(&place, |(place, _)| *place) {
            Ok(index) => self.places[index].1 |= mask,
            Err(index) if mask != 0 => self.places.insert(index, (place, mask)),
            Err(_) => {}
        }
    }

    fn execute(
        &mut self,
        instruction: &Instruction,
        mask: u32,
        memory: &mut Memory<'_>,
    ) -> Result<(), Fault> {
        let (operands, registers) = (&instruction.operands, &mut *self.registers);
        match &instruction.operation {
            Operation::Pack(width) => {
                let (mut joined, part) = ([0; 32], Type::Unsigned(*width).cut(u64::MAX));
                for register in operands[1].iter().rev() {
                    joined = from_fn(|lane| joined[lane] << width | registers[*register][lane] & part);
                }
                write(&mut registers[operands[0][0]], &joined, mask);
            }
            Operation::Unpack(width) => {
                let whole = registers[operands[1][0]];
                for (index, part) in (0..).zip(&operands[0]) {
                    write(&mut registers[*part], &whole.map(|bits| bits >> (index * width)), mask);
                }
            }
            Operation::Transfer(transfer) => {
                let threads = Threads { mask, first: self.first_thread, registers, copies: &mut self.copies };
                transfer.execute(operands, threads, memory)?;
            }
            Operation::ActiveMask => write(&mut registers[operands[0][0]], &[mask.into(); 32], mask),
            Operation::Exchange(exchange) => {
                let results = exchange.execute(operands, registers, [mask, self.living])?;
                let targets = if matches!(exchange, Exchange::Wait) { &[][..] } else { &operands[0] };
                targets
                    .iter()
                    .zip(&results)
                    .for_each(|(target, result)| write(&mut registers[*target], result, mask));
            }
            Operation::Collective(_) if mask != u32::MAX => return Err("only part of the warp came".into()),
            Operation::Collective(collective) => {
                collective.execute(operands, registers, memory, self.first_thread)?
            }
            Operation::Trap => return Err("the kernel trapped".into()),
            Operation::Compute(..) | Operation::Branch(_) | Operation::Barrier(_) | Operation::Exit => {
                unreachable!("the caller does these")
            }
        }
        Ok(())
    }
}
