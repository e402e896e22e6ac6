//! Allocating and freeing, on the card and in pinned memory.

use super::status::{INVALID_VALUE, OUT_OF_MEMORY, Out, call, call_in_context, call_on, require};
use crate::card::Card;
use crate::order::Use;
use crate::settings::SETTINGS;

fn free_bytes(card: &Card) -> usize {
    SETTINGS.total_bytes.saturating_sub(SETTINGS.taken_bytes + card.global.used())
}

fn allocate(card: &mut Card, bytes: usize) -> Result<u64, i32> {
    require(bytes > 0)?;
    if bytes > free_bytes(card) {
        return Err(OUT_OF_MEMORY);
    }
    card.counts.allocate(card.global.used() + bytes);
    Ok(card.global.allocate(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<'_, usize>, total: Out<'_, usize>) -> i32 {
    call_in_context(|card| {
        free.write(free_bytes(card));
        total.write(SETTINGS.total_bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<'_, u64>, bytes: usize) -> i32 {
    call_in_context(|card| allocate(card, bytes).map(|start| _ = address.write(start)))
}

/// The memory exists only from this point of its stream.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync(address: Out<'_, u64>, bytes: usize, stream: usize) -> i32 {
    call_on(stream, |card| {
        let start = *address.write(allocate(card, bytes)?);
        let submitted = card.order.submit(stream, "an allocation", vec![Use::new(start, bytes, true)]);
        card.watch(submitted);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> i32 {
    call(|card| {
        let bytes = card.global.free(address).ok_or(INVALID_VALUE)?;
        card.watch(card.order.host_frees(address, bytes));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(address: u64, stream: usize) -> i32 {
    call_on(stream, |card| {
        let bytes = card.global.free(address).ok_or(INVALID_VALUE)?;
        let submitted = card.order.submit(stream, "a free", vec![Use::new(address, bytes, true)]);
        card.watch(submitted);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocHost_v2(address: Out<'_, u64>, bytes: usize) -> i32 {
    call_in_context(|card| {
        address.write(card.pinned.allocate(bytes));
        card.counts.pin(bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(address: u64) -> i32 {
    call(|card| {
        let bytes = card.pinned.free(address).ok_or(INVALID_VALUE)?;
        card.counts.unpin(bytes);
        card.watch(card.order.host_frees(address, bytes));
        Ok(())
    })
}
