//! The address spaces, with a card's checks on bounds and alignment, and a check for races in shared memory.

use std::ops::Range;

use super::types::Opcode;
use crate::Fault;
use crate::global::{Global, POISON};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Space {
    /// Global and constant memory, with windows onto the other spaces.
    Generic,
    Shared,
    Local,
    Parameter,
}

const WINDOW_BITS: u32 = 24;

impl Space {
    pub fn of(opcode: &Opcode<'_>) -> Self {
        let named = [("shared", Self::Shared), ("local", Self::Local), ("param", Self::Parameter)];
        named.into_iter().find(|(name, _)| opcode.has(name)).map_or(Self::Generic, |(_, space)| space)
    }

    /// The generic address of its first byte.
    pub fn window(self) -> u64 {
        (self as u64) << WINDOW_BITS
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    Atomic,
}

/// A block's shared memory, and who has used each byte since the last barrier: a warp's number plus one.
pub struct Shared {
    bytes: Vec<u8>,
    writers: Vec<u8>,
    /// Warps run one after another, so a writer that was the first to read is the only one that has.
    first_readers: Vec<u8>,
}

impl Shared {
    pub fn new(size: usize) -> Self {
        Self { bytes: vec![POISON; size], writers: vec![0; size], first_readers: vec![0; size] }
    }

    pub fn pass_barrier(&mut self) {
        self.writers.fill(0);
        self.first_readers.fill(0);
    }

    pub fn start_block(&mut self) {
        self.bytes.fill(POISON);
        self.pass_barrier();
    }

    #[inline(always)]
    fn access(
        &mut self,
        range: Range<usize>,
        thread: usize,
        access: Access,
    ) -> Result<&mut [u8], &'static str> {
        let warp = (thread / 32 + 1) as u8;
        let writers = self.writers.get_mut(range.clone()).ok_or(ILLEGAL)?;
        let readers = &mut self.first_readers[range.clone()];
        let has_other =
            |users: &[u8]| users.iter().fold(false, |found, user| found | (*user != 0) & (*user != warp));
        if has_other(writers) || access != Access::Read && has_other(readers) {
            return Err("another warp uses them too, and no barrier orders the two");
        }
        match access {
            Access::Read => {
                readers.iter_mut().for_each(|reader| *reader = if *reader == 0 { warp } else { *reader })
            }
            Access::Write => writers.fill(warp),
            Access::Atomic => {}
        }
        Ok(&mut self.bytes[range])
    }
}

const ILLEGAL: &str = "the address is illegal";
pub const MISALIGNED: &str = "the address is misaligned";

#[cold]
pub fn refusal(space: Space, address: u64, count: usize, reason: &str) -> Fault {
    format!("{count} bytes at the {space:?} address {address:#x}: {reason}")
}

/// All that one block can reach.
pub struct Memory<'a> {
    pub global: &'a mut Global,
    pub parameters: Vec<u8>,
    pub shared: Shared,
    /// Each thread's stack.
    pub local: Vec<Vec<u8>>,
}

impl Memory<'_> {
    /// `count` bytes, a power of two, which must be aligned to their size.
    #[inline(always)]
    pub fn bytes(
        &mut self,
        space: Space,
        address: u64,
        count: usize,
        thread: usize,
        access: Access,
    ) -> Result<&mut [u8], Fault> {
        let (space, address) = match (space, address >> WINDOW_BITS) {
            (Space::Generic, window @ 1..=3) => (
                [Space::Shared, Space::Local, Space::Parameter][window as usize - 1],
                address % (1 << WINDOW_BITS),
            ),
            (Space::Generic, _) => (space, address),
            _ => (space, u64::from(address as u32)),
        };
        let range = address as usize..(address as usize).wrapping_add(count);
        let bytes = match space {
            _ if address as usize & (count - 1) != 0 => Err(MISALIGNED),
            Space::Generic => self.global.touch(address, count, access != Access::Read),
            Space::Shared => self.shared.access(range, thread, access),
            Space::Local => self.local[thread].get_mut(range).ok_or(ILLEGAL),
            Space::Parameter => self.parameters.get_mut(range).ok_or(ILLEGAL),
        };
        bytes.map_err(|reason| refusal(space, address, count, reason))
    }
}

/// Little-endian bytes as a register's bits.
#[inline(always)]
pub fn bits(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}
