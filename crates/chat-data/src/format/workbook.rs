//! Excel's `.xlsx`.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use calamine::{DataRef, Reader as _, Xlsx, XlsxError};

use super::header::{self, CERTAIN, Header, MAX_TITLE_LINES};
use super::{Listed, MAX_WHOLE_BYTES, Reader};
use crate::{DataError, DataOptions, Result};

/// A row's number, and its cells or the error that one of them shows.
type Line = (u64, Result<Vec<String>, String>);

const MAX_COLUMNS: usize = 16_384;

pub(super) fn open(path: &Path, file: File, options: &DataOptions) -> Result<Box<dyn Reader>> {
    let refuse = |cause: String| DataError::file(path, cause);
    let too_large =
        || refuse(format!("the workbook unpacks to more than {} GiB; save it as CSV", MAX_WHOLE_BYTES >> 30));
    let unreadable = |error: &dyn std::error::Error| {
        refuse(format!(
            "this is a zip archive, but not a workbook that can be read ({error}); unpack it, or save it as .xlsx"
        ))
    };
    let file_bytes = file.metadata().map_err(DataError::io(path))?.len();
    if unpacked_bytes(&file).map_err(|error| unreadable(&error))? > MAX_WHOLE_BYTES as u64 {
        return Err(too_large());
    }
    let opened = super::guard::guarded(path, || Ok::<_, XlsxError>(Xlsx::new(BufReader::new(file))))?;
    let mut workbook = opened.map_err(|error| unreadable(&error))?;
    let names = workbook.sheet_names();
    if names.is_empty() {
        return Err(refuse("this is a zip archive with no sheets; unpack it".into()));
    }

    let (mut sheets, mut room) = (Vec::new(), MAX_WHOLE_BYTES);
    for name in
        names.iter().filter(|name| options.dataset_config.as_ref().is_none_or(|wanted| wanted == *name))
    {
        let lines =
            super::guard::guarded(path, || lines(&mut workbook, name, &mut room))?.ok_or_else(too_large)?;
        let ranks = lines
            .iter()
            .take(MAX_TITLE_LINES + 1)
            .map(|line| line.1.as_ref().map_or(0, |cells| header::rank(cells, options)));
        let best = ranks.enumerate().min_by_key(|(_, rank)| CERTAIN - rank);
        sheets.extend(best.map(|(above, rank)| (rank, above, lines)));
    }
    let highest = sheets.iter().map(|sheet| sheet.0).max();
    sheets.retain(|sheet| Some(sheet.0) == highest);
    let Ok([(_, above, lines)]) = <[_; 1]>::try_from(sheets) else {
        let cause =
            format!("no one sheet is the table; name it with --dataset-config, one of: {}", names.join(", "));
        return Err(refuse(cause));
    };

    let mut lines = lines.into_iter().skip(above);
    let header = lines.next().map_or(Ok(Vec::new()), |line| line.1).and_then(Header::new).map_err(refuse)?;
    let rows = lines.map(move |(line, mut cells)| {
        cells.iter_mut().for_each(|cells| cells.resize(cells.len().max(header.width()), String::new()));
        header.row(line, cells, "give the column a name")
    });
    Ok(Box::new(Listed { rows, file_bytes }))
}

/// What the archive's members really hold, counted as far as the limit. The sizes that it states may be false.
fn unpacked_bytes(file: &File) -> zip::result::ZipResult<u64> {
    let (mut archive, mut bytes) = (zip::ZipArchive::new(BufReader::new(file))?, 0);
    for index in 0..archive.len() {
        let room = (MAX_WHOLE_BYTES as u64 + 1).saturating_sub(bytes);
        bytes += io::copy(&mut archive.by_index(index)?.take(room), &mut io::sink())?;
    }
    Ok(bytes)
}

/// The rows of a sheet that have any text, unless they take more than `room` bytes. It goes cell by cell, as
/// a whole range has a place for every cell up to the farthest.
fn lines(
    workbook: &mut Xlsx<BufReader<File>>,
    sheet: &str,
    room: &mut usize,
) -> Result<Option<Vec<Line>>, XlsxError> {
    let mut reader = match workbook.worksheet_cells_reader(sheet) {
        Err(XlsxError::NotAWorksheet(_)) => return Ok(Some(Vec::new())),
        reader => reader?,
    };
    let mut lines: Vec<Line> = Vec::new();
    while let Some(cell) = reader.next_cell()? {
        let (row, column) = cell.get_position();
        let (line, column, text) =
            (u64::from(row) + 1, (column as usize).min(MAX_COLUMNS), text(cell.get_value()));
        if text.as_ref().is_ok_and(|text| text.trim().is_empty()) {
            continue;
        }
        if lines.last().is_none_or(|last| last.0 != line) {
            lines.push((line, Ok(Vec::new())));
        }
        let last = lines.len() - 1;
        match (&mut lines[last].1, text) {
            (Ok(cells), Ok(text)) => {
                let added = (column + 1).saturating_sub(cells.len());
                let Some(left) = room.checked_sub(text.len() + added * size_of::<String>()) else {
                    return Ok(None);
                };
                *room = left;
                cells.resize(cells.len() + added, String::new());
                cells[column] = text;
            }
            (cells, Err(cause)) => *cells = Err(cause),
            (Err(_), _) => {}
        }
    }
    Ok(Some(lines))
}

fn text(cell: &DataRef) -> Result<String, String> {
    Ok(match cell {
        DataRef::Empty => String::new(),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => text.clone(),
        DataRef::SharedString(text) => (*text).into(),
        DataRef::Bool(truth) => truth.to_string(),
        DataRef::Int(number) => number.to_string(),
        // Excel shows 15 digits, so that 0.1 + 0.2 is 0.3.
        DataRef::Float(number) => format!("{number:.14e}").parse().unwrap_or(*number).to_string(),
        DataRef::DateTime(time) if time.is_duration() || time.as_f64() < 1.0 => {
            let seconds = (time.as_f64() * 86_400.0).round() as i64;
            format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
        }
        DataRef::DateTime(time) => {
            let time = time.as_datetime().ok_or("a date is out of range; mend the cell")?.to_string();
            time.trim_end_matches(" 00:00:00").into()
        }
        DataRef::Error(error) => return Err(format!("a cell shows {error}; mend its formula")),
    })
}
