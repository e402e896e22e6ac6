//! The instructions with which each lane reads and writes memory.

use super::arithmetic::{self, Atomic};
use super::memory::{Access, MISALIGNED, Memory, Space, bits, refusal};
use super::types::{Opcode, Type};
use super::{Lanes, Operand, address, lanes};
use crate::Fault;
use crate::global::POISON;

pub enum Transfer {
    Load(Space, Type),
    Store(Space, Type),
    /// `atom`, or `red` with a result that nothing reads.
    Atomic(Space, Type, Atomic),
    /// `cp.async`, and its `commit_group`, `wait_group` and `wait_all`.
    Copy,
    Commit,
    Await {
        all: bool,
    },
}

/// A `cp.async` in flight. Its target holds NaNs until the wait that covers it.
pub struct Copy {
    lane: usize,
    /// The groups that its lane has committed since it began.
    commits: u64,
    target: u64,
    size: usize,
    bytes: [u8; 16],
}

/// The lanes that do a transfer, and what their warp holds.
pub struct Threads<'a> {
    pub mask: u32,
    pub first: usize,
    pub registers: &'a mut [Lanes],
    pub copies: &'a mut Vec<Copy>,
}

impl Transfer {
    pub fn parse(opcode: &Opcode<'_>) -> Option<Self> {
        let (space, kind) = (Space::of(opcode), opcode.types.last().copied());
        Some(match (opcode.name, &opcode.modifiers[..]) {
            ("ld" | "ldu", _) => Self::Load(space, kind?),
            ("st", _) => Self::Store(space, kind?),
            ("atom" | "red", _) => Self::Atomic(space, kind?, arithmetic::atomic(opcode, kind?)?),
            ("cp", ["async", "ca" | "cg", ..]) => Self::Copy,
            ("cp", ["async", "commit_group"]) => Self::Commit,
            ("cp", ["async", "wait_group"]) => Self::Await { all: false },
            ("cp", ["async", "wait_all"]) => Self::Await { all: true },
            _ => return None,
        })
    }

    pub fn execute(
        &self,
        operands: &[Operand],
        mut threads: Threads<'_>,
        memory: &mut Memory<'_>,
    ) -> Result<(), Fault> {
        let mask = threads.mask;
        match self {
            Self::Load(space, kind) => {
                threads.transfer::<false>(*space, *kind, &operands[1], &operands[0], memory)
            }
            Self::Store(space, kind) => {
                threads.transfer::<true>(*space, *kind, &operands[0], &operands[1], memory)
            }
            Self::Atomic(space, kind, update) => lanes(mask).try_for_each(|lane| {
                let (registers, size) = (&mut *threads.registers, kind.bits() as usize / 8);
                let value =
                    |index: usize| operands.get(index).map_or(0, |operand| registers[operand[0]][lane]);
                let target = address(registers, &operands[1], lane);
                let bytes = memory.bytes(*space, target, size, threads.first, Access::Atomic)?;
                let old = bits(bytes);
                bytes.copy_from_slice(&update([old, value(2), value(3)]).to_le_bytes()[..size]);
                registers[operands[0][0]][lane] = old;
                Ok(())
            }),
            Self::Copy => lanes(mask).try_for_each(|lane| threads.start_copy(operands, lane, memory)),
            Self::Commit => {
                threads.copies.iter_mut().for_each(|copy| copy.commits += u64::from(mask >> copy.lane & 1));
                Ok(())
            }
            Self::Await { all } => {
                let pending = operands.first().map_or(0, |count| threads.registers[count[0]][0]);
                let lands = |copy: &mut Copy| mask >> copy.lane & 1 == 1 && (*all || copy.commits > pending);
                threads.copies.extract_if(.., lands).try_for_each(|Copy { target, size, bytes, .. }| {
                    let target = memory.bytes(Space::Shared, target, size, threads.first, Access::Write)?;
                    target.copy_from_slice(&bytes[..size]);
                    Ok(())
                })
            }
        }
    }
}

impl Threads<'_> {
    fn transfer<const STORES: bool>(
        &mut self,
        space: Space,
        kind: Type,
        at: &[usize],
        values: &[usize],
        memory: &mut Memory<'_>,
    ) -> Result<(), Fault> {
        // With the sizes known, the checks and copies of each lane take a few instructions.
        macro_rules! sized {
            ($($size:literal x $count:literal),*) => {
                match (kind.bits() / 8, values.len()) {
                    $(($size, $count) => self.transfer_sized::<STORES, $size, $count>(space, kind, at, values, memory),)*
                    _ => Err("this vector is not simulated".into()),
                }
            };
        }
        sized!(1 x 1, 1 x 2, 1 x 4, 2 x 1, 2 x 2, 2 x 4, 4 x 1, 4 x 2, 4 x 4, 4 x 8, 8 x 1, 8 x 2, 8 x 4)
    }

    fn transfer_sized<const STORES: bool, const SIZE: usize, const COUNT: usize>(
        &mut self,
        space: Space,
        kind: Type,
        at: &[usize],
        values: &[usize],
        memory: &mut Memory<'_>,
    ) -> Result<(), Fault> {
        let values: [usize; COUNT] = std::array::from_fn(|index| values[index]);
        let access = if STORES { Access::Write } else { Access::Read };
        let extension = if matches!(kind, Type::Signed(_)) { 64 - 8 * SIZE } else { 0 };
        let [base, offset] = [at[0], at[1]].map(|register| self.registers[register]);
        for lane in lanes(self.mask) {
            let address = base[lane].wrapping_add(offset[lane]);
            let bytes = memory.bytes(space, address, SIZE * COUNT, self.first + lane, access)?;
            for (register, bytes) in values.iter().zip(bytes.as_chunks_mut::<SIZE>().0) {
                let value = &mut self.registers[*register][lane];
                match STORES {
                    true => bytes.copy_from_slice(&value.to_le_bytes()[..SIZE]),
                    false => *value = ((bits(bytes) << extension) as i64 >> extension) as u64,
                }
            }
        }
        Ok(())
    }

    fn start_copy(
        &mut self,
        operands: &[Operand],
        lane: usize,
        memory: &mut Memory<'_>,
    ) -> Result<(), Fault> {
        let value = |operand: &Operand| self.registers[operand[0]][lane] as u32 as usize;
        let [target, source] = [0, 1].map(|index| address(self.registers, &operands[index], lane));
        let size = value(&operands[2]);
        let (read, mut bytes) = (operands.get(3).map_or(size, value), [0; 16]);
        if read > 0 {
            let refuse = |reason| refusal(Space::Generic, source, read, reason);
            if read > size || !source.is_multiple_of(size as u64) {
                return Err(refuse(MISALIGNED));
            }
            bytes[..read].copy_from_slice(memory.global.touch(source, read, false).map_err(refuse)?);
        }
        memory.bytes(Space::Shared, target, size, self.first, Access::Write)?.fill(POISON);
        self.copies.push(Copy { lane, commits: 0, target, size, bytes });
        Ok(())
    }
}
