//! Text from tokens that come one at a time.

use super::{ChatTokenizer, SpecialTokens};
use crate::Result;

/// Decodes tokens as they arrive, holding back the bytes of an unfinished character.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a ChatTokenizer,
    special_tokens: SpecialTokens,
    /// The special tokens that are shown in any case.
    markers: Vec<(u32, &'a str)>,
    /// The tokens last shown, on which the next ones' spacing can depend, then those held back.
    ids: Vec<u32>,
    shown: usize,
}

impl ChatTokenizer {
    /// A decoder for tokens that arrive one at a time.
    pub fn stream(&self, special_tokens: SpecialTokens) -> TextStream<'_> {
        TextStream { tokenizer: self, special_tokens, markers: Vec::new(), ids: Vec::new(), shown: 0 }
    }

    /// The bytes that a token adds to a text, which may be only part of a character.
    pub fn token_bytes(&self, id: u32) -> Result<Vec<u8>> {
        // A text's first token may lose its space.
        let (once, twice) =
            (self.decode(&[id], SpecialTokens::Keep)?, self.decode(&[id; 2], SpecialTokens::Keep)?);
        let piece =
            self.encoder.tokenizer.id_to_token(id).filter(|_| once.contains(char::REPLACEMENT_CHARACTER));
        let raw =
            piece.and_then(|piece| match piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
                Some(digits) => Some(vec![u8::from_str_radix(digits, 16).ok()?]),
                None => piece.chars().map(byte_level).collect(),
            });
        Ok(raw.unwrap_or_else(|| twice.strip_prefix(&once).unwrap_or(&once).into()))
    }
}

/// The byte that a character of a byte-level vocabulary stands for: itself if it prints, and the rest from 256 on.
fn byte_level(character: char) -> Option<u8> {
    let mut unprintable = (0..=32).chain(127..=160).chain([173]);
    u8::try_from(character).ok().or_else(|| unprintable.nth(character as usize - 256))
}

impl<'a> TextStream<'a> {
    /// Shows these texts even where they are special tokens.
    pub fn showing(mut self, markers: &[&'a str]) -> Self {
        let special = |marker: &&'a str| Some((self.tokenizer.special.find(marker).next()?.0, *marker));
        self.markers = markers.iter().filter_map(special).collect();
        self
    }

    /// Takes one token, and returns the text that it completes, which may be empty.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let marker = self.markers.iter().find(|marker| marker.0 == id).map(|marker| marker.1);
        self.ids.extend(marker.is_none().then_some(id));
        let text = self.held_back()?;
        if marker.is_none() && (text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER)) {
            return Ok(String::new());
        }
        if !text.is_empty() {
            self.ids.drain(..self.shown);
            self.shown = self.ids.len();
        }
        Ok(text + marker.unwrap_or_default())
    }

    /// Returns whatever is still held back.
    pub fn finish(self) -> Result<String> {
        self.held_back()
    }

    fn held_back(&self) -> Result<String> {
        let decode = |ids| self.tokenizer.decode(ids, self.special_tokens);
        let (before, all) = (decode(&self.ids[..self.shown])?, decode(&self.ids)?);
        all.strip_prefix(&before).map_or_else(|| decode(&self.ids[self.shown..]), |new| Ok(new.to_owned()))
    }
}
