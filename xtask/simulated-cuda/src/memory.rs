//! The address spaces, with a card's checks on bounds and alignment.

use std::collections::BTreeMap;

use crate::Fault;
use crate::types::Opcode;

/// A NaN in every float type.
pub const POISON: u8 = 0xff;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Space {
    /// Global memory, with windows onto the other spaces.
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

/// The card's own memory. Its addresses are made up, so that a stray one reaches nothing of the host's.
pub struct Global {
    /// Each buffer's size and bytes, by address. The bytes appear as far as they are touched.
    buffers: BTreeMap<u64, (usize, Vec<u8>)>,
}

impl Global {
    pub const fn new() -> Self {
        Self { buffers: BTreeMap::new() }
    }

    pub fn used(&self) -> usize {
        self.buffers.values().map(|(size, _)| size).sum()
    }

    pub fn allocate(&mut self, size: usize) -> u64 {
        let end = self.buffers.last_key_value().map_or(1 << 40, |(start, (size, _))| start + *size as u64);
        let start = (end + 1).next_multiple_of(1 << 20);
        self.buffers.insert(start, (size, Vec::new()));
        start
    }

    pub fn free(&mut self, address: u64) {
        self.buffers.remove(&address);
    }

    pub fn bytes(&mut self, address: u64, count: usize) -> Option<&mut [u8]> {
        let (start, (size, bytes)) = self.buffers.range_mut(..=address).next_back()?;
        let offset = (address - start) as usize;
        let end = offset.checked_add(count).filter(|end| end <= size)?;
        if bytes.len() < end {
            bytes.resize(end, POISON);
        }
        Some(&mut bytes[offset..end])
    }
}

/// All that one block can reach.
pub struct Memory<'a> {
    pub global: &'a mut Global,
    pub parameters: Vec<u8>,
    pub shared: Vec<u8>,
    /// Each thread's stack.
    pub local: Vec<Vec<u8>>,
}

impl Memory<'_> {
    /// `count` bytes, which must be aligned to their size.
    pub fn bytes(
        &mut self,
        space: Space,
        address: u64,
        count: usize,
        thread: usize,
    ) -> Result<&mut [u8], Fault> {
        let windows = [Space::Shared, Space::Local, Space::Parameter];
        let (space, address) = match windows.into_iter().find(|space| address >> WINDOW_BITS == *space as u64)
        {
            _ if space != Space::Generic => (space, u64::from(address as u32)),
            Some(inner) => (inner, address - inner.window()),
            None => (space, address),
        };
        if !address.is_multiple_of(count as u64) {
            return Err(format!("{count} bytes at the misaligned {space:?} address {address:#x}"));
        }
        let range = address as usize..(address as usize).saturating_add(count);
        let bytes = match space {
            Space::Generic => self.global.bytes(address, count),
            Space::Shared => self.shared.get_mut(range),
            Space::Local => self.local[thread].get_mut(range),
            Space::Parameter => self.parameters.get_mut(range),
        };
        bytes.ok_or_else(|| format!("{count} bytes at the illegal {space:?} address {address:#x}"))
    }
}

/// Little-endian bytes as a register's bits.
pub fn bits(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |bits, byte| bits << 8 | u64::from(*byte))
}
