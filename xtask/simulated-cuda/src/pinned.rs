//! Pinned host memory. The host's own reads and writes cannot be seen, so two things stand in for that: a
//! download lands only when the host has waited for it, and an upload's source must not change until then.

use std::collections::BTreeMap;

use crate::Fault;
use crate::global::POISON;
use crate::order::{Clock, Ticket, Use};

/// A copy that the host does not yet know to be done.
struct Transfer {
    ticket: Ticket,
    host: Use,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Pinned {
    /// By the address that the program was given.
    buffers: BTreeMap<u64, Vec<u8>>,
    transfers: Vec<Transfer>,
}

/// Pinned memory starts at a page.
const PAGE: usize = 4096;

impl Pinned {
    pub fn allocate(&mut self, size: usize) -> u64 {
        let mut buffer = vec![0; size + PAGE];
        let start = buffer.as_mut_ptr().expose_provenance();
        let padding = start.next_multiple_of(PAGE) - start;
        buffer.truncate(padding + size);
        self.buffers.insert((start + padding) as u64, buffer);
        (start + padding) as u64
    }

    /// Returns the size of the buffer that started at `address`.
    pub fn free(&mut self, address: u64) -> Option<usize> {
        let buffer = self.buffers.remove(&address)?;
        let size = buffer.as_ptr_range().end.addr() - address as usize;
        self.transfers.retain(|transfer| !transfer.host.overlaps(&Use::new(address, size, true)));
        Some(size)
    }

    /// The bytes, if they are pinned.
    pub fn bytes(&mut self, host: &Use) -> Option<&mut [u8]> {
        let (_, buffer) = self.buffers.range_mut(..=host.range.start).next_back()?;
        let start = buffer.as_ptr().addr();
        buffer.get_mut(host.range.start as usize - start..host.range.end as usize - start)
    }

    /// Reads an upload's source.
    pub fn upload(&mut self, ticket: Ticket, host: Use) -> Result<&[u8], Fault> {
        self.finish(|earlier| earlier.host.writes && earlier.host.overlaps(&host))?;
        let bytes = self.bytes(&host).ok_or("the source is not pinned")?.to_vec();
        self.transfers.push(Transfer { ticket, host, bytes });
        Ok(&self.transfers[self.transfers.len() - 1].bytes)
    }

    pub fn download(&mut self, ticket: Ticket, host: Use, bytes: Vec<u8>) -> Result<(), Fault> {
        self.finish(|earlier| earlier.host.overlaps(&host))?;
        self.bytes(&host).ok_or("the target is not pinned")?.fill(POISON);
        self.transfers.push(Transfer { ticket, host, bytes });
        Ok(())
    }

    pub fn settle(&mut self, host: &Clock) -> Result<(), Fault> {
        self.finish(|transfer| host.covers(transfer.ticket))
    }

    fn finish(&mut self, is_done: impl Fn(&Transfer) -> bool) -> Result<(), Fault> {
        let done: Vec<_> = self.transfers.extract_if(.., |transfer| is_done(transfer)).collect();
        for Transfer { host, bytes, .. } in done {
            let now = self.bytes(&host).expect("a free ends its transfers");
            if host.writes {
                now.copy_from_slice(&bytes);
            } else if *now != bytes {
                let address = host.range.start;
                return Err(format!(
                    "the host wrote to {address:#x} during its upload, and nothing orders them"
                ));
            }
        }
        Ok(())
    }
}
