//! Streams and events.

use super::status::{ILLEGAL_ADDRESS, INVALID_HANDLE, NOT_READY, Out, call, call_in_context, call_on};
use crate::card::{Card, Event};
use crate::order::Clock;

fn find(card: &mut Card, event: usize) -> Result<&mut Event, i32> {
    card.events.get_mut(event.wrapping_sub(1)).and_then(Option::as_mut).ok_or(INVALID_HANDLE)
}

fn wait(card: &mut Card, clock: &Clock) -> Result<(), i32> {
    card.wait(clock);
    card.fault.as_ref().map_or(Ok(()), |_| Err(ILLEGAL_ADDRESS))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: Out<'_, usize>) -> i32 {
    call_in_context(|card| {
        stream.write(card.order.create_stream());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: usize) -> i32 {
    call(|card| wait(card, &card.order.end_of(stream).ok_or(INVALID_HANDLE)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> i32 {
    call_in_context(|card| wait(card, &card.order.end_of_all()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: usize, event: usize) -> i32 {
    call_on(stream, |card| {
        let clock = find(card, event)?.clock.clone();
        card.order.stream_waits(stream, &clock);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<'_, usize>) -> i32 {
    call_in_context(|card| {
        card.events.push(Some(Event::default()));
        event.write(card.events.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: usize, stream: usize) -> i32 {
    call(|card| {
        *find(card, event)? = Event { clock: card.order.end_of(stream).ok_or(INVALID_HANDLE)?, asked: false };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: usize) -> i32 {
    call(|card| {
        let clock = find(card, event)?.clock.clone();
        wait(card, &clock)
    })
}

/// Work that the host has not waited for is not ready when first asked about, so a caller meets both answers.
#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: usize) -> i32 {
    call(|card| {
        let event = find(card, event)?;
        let (clock, asked) = (event.clock.clone(), std::mem::replace(&mut event.asked, true));
        if !asked && !card.order.host_knows(&clock) {
            return Err(NOT_READY);
        }
        card.reveal(&clock);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> i32 {
    call(|card| {
        find(card, event)?;
        card.events[event - 1] = None;
        Ok(())
    })
}
