//! Where the members of a zip archive lie. PyTorch stores them as they are, uncompressed.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;

use super::{Bytes, damaged};
use crate::read::read_bytes;

/// A 32-bit field with this value has its real one in the zip64 extension.
const ELSEWHERE: u64 = 0xffff_ffff;

pub(super) fn read_at(file: &mut File, place: Range<u64>) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(place.start))?;
    read_bytes(file, place.end.saturating_sub(place.start) as usize)
}

/// The last record with `signature`, from just after it.
fn last_record<'a>(tail: &'a [u8], signature: &[u8]) -> Option<Bytes<'a>> {
    tail.windows(4).rposition(|found| found == signature).map(|start| Bytes(&tail[start + 4..]))
}

/// Each member's bytes, by its name without the archive's one top folder.
pub(super) fn members(file: &mut File) -> io::Result<HashMap<String, Range<u64>>> {
    let length = file.metadata()?.len();
    let tail = read_at(file, length.saturating_sub(256)..length)?;
    let mut end = last_record(&tail, b"PK\x05\x06").ok_or_else(|| damaged("it is cut short"))?;
    let (size, start) = match last_record(&tail, b"PK\x06\x06") {
        Some(mut end) => (end.skip(36)?.number(8)?, end.number(8)?),
        None => (end.skip(8)?.number(4)?, end.number(4)?),
    };
    let within = |start: u64, size: u64| {
        let end = start.checked_add(size).filter(|end| *end <= length);
        end.map(|end| start..end).ok_or_else(|| damaged("part of it lies past its end"))
    };
    let listing = read_at(file, within(start, size)?)?;

    let (mut listing, mut members) = (Bytes(&listing), HashMap::new());
    while !listing.0.is_empty() {
        if listing.take(4)? != b"PK\x01\x02" || listing.skip(6)?.number(2)? != 0 {
            return Err(damaged("it is compressed, or its listing is broken"));
        }
        let (mut stored, mut size) = (listing.skip(8)?.number(4)?, listing.number(4)?);
        let (name, extras, comment) = (listing.number(2)?, listing.number(2)?, listing.number(2)?);
        let mut start = listing.skip(8)?.number(4)?;
        let (name, mut extras) = (String::from_utf8_lossy(listing.take(name)?), Bytes(listing.take(extras)?));
        listing.skip(comment)?;
        while !extras.0.is_empty() {
            let (kind, length) = (extras.number(2)?, extras.number(2)?);
            let mut extra = Bytes(extras.take(length)?);
            for field in [&mut size, &mut stored, &mut start] {
                if kind == 1 && *field == ELSEWHERE {
                    *field = extra.number(8)?;
                }
            }
        }
        let header = read_at(file, within(start, 30)?)?;
        let mut header = Bytes(&header);
        let data = start + 30 + header.skip(26)?.number(2)? + header.number(2)?;
        members.insert(name.split_once('/').map_or(&*name, |(_, own)| own).to_owned(), within(data, size)?);
    }
    Ok(members)
}
