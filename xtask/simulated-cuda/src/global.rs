//! The card's own memory. Its addresses are made up and never used twice, so a stray one reaches nothing.

use crate::order::Use;

/// A NaN in every float type.
pub const POISON: u8 = 0xff;

/// An address is a buffer's number and an offset of this many bits.
const OFFSET_BITS: u32 = 38;
/// Puts every buffer above the host's addresses.
const FIRST_NUMBER: usize = 1 << 10;
/// A kernel's uses of memory are recorded in pieces of this many bytes.
const GRAIN: usize = 32;

#[derive(Default)]
struct Buffer {
    size: usize,
    /// These appear as far as they are touched.
    bytes: Vec<u8>,
    /// Whether the running kernel has read, and written, each grain.
    touched: Vec<[bool; 2]>,
}

#[derive(Default)]
pub struct Global {
    buffers: Vec<Buffer>,
    used: usize,
    /// The running kernel's grains, and whether it wrote them.
    footprint: Vec<(bool, u64)>,
}

fn split(address: u64) -> (usize, usize) {
    (((address >> OFFSET_BITS) as usize).wrapping_sub(FIRST_NUMBER), (address % (1 << OFFSET_BITS)) as usize)
}

impl Buffer {
    #[inline]
    fn reach(&mut self, end: usize) -> Option<()> {
        if self.bytes.len() < end && end <= self.size {
            self.bytes.resize(end.next_multiple_of(1 << 12).min(self.size), POISON);
            self.touched.resize(self.bytes.len().div_ceil(GRAIN), [false; 2]);
        }
        (end <= self.size).then_some(())
    }
}

impl Global {
    /// The bytes that the program has allocated.
    pub fn used(&self) -> usize {
        self.used
    }

    pub fn allocate(&mut self, size: usize) -> u64 {
        self.used += size;
        self.buffers.push(Buffer { size, ..Buffer::default() });
        ((FIRST_NUMBER + self.buffers.len() - 1) as u64) << OFFSET_BITS
    }

    /// Holds a module's variable, which does not count as used.
    pub fn embed(&mut self, bytes: &[u8]) -> u64 {
        let address = self.allocate(bytes.len());
        self.used -= bytes.len();
        self.bytes(address, bytes.len()).expect("it was just allocated").copy_from_slice(bytes);
        address
    }

    /// Returns the size of the buffer that started at `address`.
    pub fn free(&mut self, address: u64) -> Option<usize> {
        let (number, offset) = split(address);
        let buffer = self.buffers.get_mut(number).filter(|buffer| offset == 0 && buffer.size > 0)?;
        self.used -= buffer.size;
        Some(std::mem::take(buffer).size)
    }

    pub fn holds(&self, address: u64, count: usize) -> bool {
        let (number, offset) = split(address);
        self.buffers.get(number).is_some_and(|buffer| offset.saturating_add(count) <= buffer.size)
    }

    pub fn bytes(&mut self, address: u64, count: usize) -> Option<&mut [u8]> {
        let (number, offset) = split(address);
        let buffer = self.buffers.get_mut(number)?;
        buffer.reach(offset.checked_add(count)?)?;
        Some(&mut buffer.bytes[offset..][..count])
    }

    /// A kernel's access to aligned bytes, which joins its footprint.
    #[inline]
    pub fn touch(&mut self, address: u64, count: usize, writes: bool) -> Result<&mut [u8], &'static str> {
        let (number, offset) = split(address);
        let buffer = self.buffers.get_mut(number).ok_or("the address is illegal")?;
        buffer.reach(offset + count).ok_or(match buffer.size {
            0 => "the address is illegal, as its buffer has been freed",
            _ => "the address is illegal, as it lies beyond its buffer",
        })?;
        if !std::mem::replace(&mut buffer.touched[offset / GRAIN][usize::from(writes)], true) {
            self.footprint.push((writes, address / GRAIN as u64 * GRAIN as u64));
        }
        Ok(&mut buffer.bytes[offset..][..count])
    }

    /// What was touched since the last call.
    pub fn take_footprint(&mut self) -> Vec<Use> {
        self.footprint.sort_unstable();
        let mut uses = Vec::<Use>::new();
        for (writes, address) in self.footprint.drain(..) {
            let (number, offset) = split(address);
            self.buffers[number].touched[offset / GRAIN] = [false; 2];
            match uses.last_mut().filter(|last| last.writes == writes && last.range.end == address) {
                Some(last) => last.range.end += GRAIN as u64,
                None => uses.push(Use::new(address, GRAIN, writes)),
            }
        }
        uses
    }
}
