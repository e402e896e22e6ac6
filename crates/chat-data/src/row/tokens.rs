//! Rows that are tokens already, as transformers' trainers take them.

use super::fields::Fields;
use crate::cell::structured;
use crate::field::Field;
use crate::{ChatTokenizer, Sequence};

const MASKED: i64 = -100;

/// The row's `input_ids`, without padding, and supervised where all its labels and masks say so. The columns
/// that were read are added to `used`.
pub(super) fn read<'a>(
    fields: Fields<'a>,
    tokenizer: &ChatTokenizer,
    used: &mut Vec<&'a str>,
) -> Result<Sequence, String> {
    let mut length = None;
    let mut numbers = |column: Option<(&'a str, _)>| {
        let Some((name, value)) = column else { return Ok(None) };
        used.push(name);
        let list = structured(value).ok().and_then(|list| {
            list.as_array()?.iter().map(|item| item.as_i64().or(item.as_bool().map(i64::from))).collect()
        });
        let list: Vec<i64> = list.ok_or_else(|| format!("`{name}` should be a list of whole numbers"))?;
        match *length.get_or_insert(list.len()) {
            length if length == list.len() => Ok(Some(list)),
            length => {
                Err(format!("`{name}` has {} items and `input_ids` {length}; make them equal", list.len()))
            }
        }
    };
    let ids = numbers(fields.column(Field::InputIds))?.unwrap_or_default();
    let labels = numbers(fields.column(Field::Labels))?;
    let attended = numbers(fields.named("attention_mask"))?;
    let mut masks = Vec::new();
    for name in ["completion_mask", "assistant_masks", "loss_mask"] {
        masks.extend(numbers(fields.named(name))?);
    }

    let mut sequence = Sequence::default();
    for (at, &id) in
        ids.iter().enumerate().filter(|(at, _)| attended.as_ref().is_none_or(|mask| mask[*at] != 0))
    {
        let token = u32::try_from(id).ok().filter(|id| tokenizer.has_token(*id)).ok_or_else(|| {
            format!(
                "`input_ids` has {id}, which is no token of this model; tokenise the text with its tokenizer"
            )
        })?;
        let label = labels.as_ref().map_or(id, |labels| labels[at]);
        if label != id && label != MASKED {
            return Err(format!(
                "label {at} is {label} and its token {id}; each label is its own token, unshifted, or {MASKED}"
            ));
        }
        sequence.tokens.push(token);
        sequence.supervised.push(label == id && masks.iter().all(|mask| mask[at] != 0));
    }
    Ok(sequence)
}
