//! Parquet.

use std::fs::File;
use std::path::{Path, PathBuf};

use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::{Type, TypePtr};
use serde_json::{Map, Value};

use super::guard::guarded;
use super::{Body, RawRow, Reader};
use crate::{DataError, Result, literal};

/// The rows decoded at once in each column. Rows may be large.
const BATCH_ROWS: usize = 128;

pub(super) struct Rows {
    path: PathBuf,
    rows: RowIter<'static>,
    schema: TypePtr,
    read: u64,
    bytes_per_row: f64,
}

impl Rows {
    pub fn new(path: &Path, file: File) -> Result<Self> {
        let bytes = file.metadata().map_err(DataError::io(path))?.len();
        let reader = guarded(path, || SerializedFileReader::new(file))?;
        let bytes_per_row = bytes as f64 / reader.metadata().file_metadata().num_rows().max(1) as f64;
        let schema = reader.metadata().file_metadata().schema_descr().root_schema_ptr();
        let rows = RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH_ROWS);
        Ok(Self { path: path.into(), rows, schema, read: 0, bytes_per_row })
    }
}

impl Reader for Rows {
    fn next_row(&mut self) -> Result<Option<RawRow>> {
        let Some(row) = guarded(&self.path, || self.rows.next().transpose())? else { return Ok(None) };
        self.read += 1;
        let mut size = 0;
        let cells = row.get_column_iter().zip(self.schema.get_fields());
        let cells = cells.map(|((name, field), kind)| Ok((name.clone(), json(field, kind, &mut size)?)));
        let body = cells.collect::<Result<_, String>>().map(Body::Cells);
        Ok(Some(RawRow::new(self.read, size, body)))
    }

    fn position(&self) -> u64 {
        (self.read as f64 * self.bytes_per_row) as u64
    }
}

/// The type of the items of a list of `kind`, or `kind` itself if it is no list.
fn item_type(kind: &Type) -> &Type {
    match fields(kind) {
        [repeated] if kind.get_basic_info().converted_type() == ConvertedType::LIST => match fields(repeated)
        {
            // Older writers repeat the item itself, and name it so.
            [item] if repeated.name() != "array" && !repeated.name().ends_with("_tuple") => item,
            _ => repeated,
        },
        _ => kind,
    }
}

fn fields(kind: &Type) -> &[TypePtr] {
    if kind.is_group() { kind.get_fields() } else { &[] }
}

fn json(field: &Field, kind: &Type, size: &mut usize) -> Result<Value, String> {
    *size += size_of::<u64>();
    Ok(match field {
        Field::Str(text) => {
            *size += text.len();
            match kind.get_basic_info().converted_type() {
                ConvertedType::JSON => literal::typed_json(text)?,
                _ => text.as_str().into(),
            }
        }
        Field::Bytes(bytes) => {
            let value = literal::bytes(bytes.data());
            *size += value.as_str().map_or(0, str::len);
            value
        }
        Field::Float(number) => literal::single(*number),
        Field::Decimal(_) => literal::number(&field.to_string()),
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| json(item, item_type(kind), size)).collect::<Result<_, _>>()?
        }
        // A struct has every key that any row has, so its nulls stand for keys that this row lacks.
        Field::Group(group) => {
            let present = group.get_column_iter().filter(|(_, field)| !matches!(field, Field::Null));
            let entries = present.map(|(name, field)| {
                let own = fields(kind).iter().find(|own| own.name() == name).map_or(kind, |own| own);
                Ok((name.clone(), json(field, own, size)?))
            });
            entries.collect::<Result<Map<_, _>, String>>()?.into()
        }
        other => other.to_json_value(),
    })
}
