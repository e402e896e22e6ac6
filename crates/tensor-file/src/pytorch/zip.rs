//! Where the members of a zip archive lie. PyTorch stores them as they are, uncompressed.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::ops::Range;

use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::damaged;
use crate::bytes::read_bytes;

pub(super) fn read_at(file: &mut File, place: Range<u64>) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(place.start))?;
    read_bytes(file, place.end.saturating_sub(place.start) as usize)
}

/// Each member's bytes, by its name without the archive's one top folder.
pub(super) fn members(file: &mut File) -> io::Result<HashMap<String, Range<u64>>> {
    let length = file.metadata()?.len();
    let broken = |error: ZipError| damaged(format!("it is cut short, or its listing is broken ({error})"));
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(broken)?;
    let count = archive.len();
    let locate = |index| {
        let member = archive.by_index_raw(index).map_err(broken)?;
        if member.compression() != CompressionMethod::Stored {
            return Err(damaged("it is compressed"));
        }
        let place = member.data_start().and_then(|start| Some(start..start.checked_add(member.size())?));
        let place = place
            .filter(|place| place.end <= length)
            .ok_or_else(|| damaged("part of it lies past its end"))?;
        let name = String::from_utf8_lossy(member.name_raw());
        Ok((name.split_once('/').map_or(&*name, |(_, own)| own).to_owned(), place))
    };
    (0..count).map(locate).collect()
}
