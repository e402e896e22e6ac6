//! Text to tokens. `tokenizers` does all the encoding; this remembers its answer for each word.
//!
//! Its pipeline allocates several strings for every word, which costs far more than the merges do. Byte-level
//! pre-tokenizers always break before a space that follows anything but white space, so the text between two
//! such breaks has the same tokens wherever it stands.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::Value;
use tokenizers::{AddedToken, NormalizerWrapper, PostProcessorWrapper, Tokenizer};

pub(super) const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(super) const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The most words remembered, by all threads together.
const MEMORY_WORDS: usize = 400_000;
/// Longer stretches seldom recur.
const MAX_WORD_BYTES: usize = 64;
/// A longer stretch is broken at its line ends and full stops too.
const LONG_WORD_BYTES: usize = 16 << 10;
/// The library takes up to 170 bytes of memory for each byte that it is given at once.
const MAX_PIECE_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Token {
    pub id: u32,
    /// The bytes of the text that it stands for.
    pub bytes: Range<u32>,
}

impl Token {
    fn shifted(&self, by: usize) -> Self {
        Self { id: self.id, bytes: self.bytes.start + by as u32..self.bytes.end + by as u32 }
    }
}

type WordCache = HashMap<Box<str>, Box<[Token]>>;

/// Finds added tokens in a text.
pub(super) struct AddedTokens {
    matcher: AhoCorasick,
    ids: Vec<u32>,
}

impl AddedTokens {
    pub fn new(tokenizer: &Tokenizer, wanted: impl Fn(&AddedToken) -> bool) -> tokenizers::Result<Self> {
        let added = tokenizer.get_added_tokens_decoder();
        let (ids, texts): (Vec<u32>, Vec<&str>) = added
            .iter()
            .filter(|(_, token)| wanted(token))
            .map(|(id, token)| (*id, token.content.as_str()))
            .unzip();
        Ok(Self { matcher: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(texts)?, ids })
    }

    pub fn find(&self, text: &str) -> impl Iterator<Item = (u32, Range<usize>)> {
        self.matcher.find_iter(text).map(|found| (self.ids[found.pattern()], found.range()))
    }
}

pub(super) struct Encoder {
    pub tokenizer: Tokenizer,
    /// What the tokenizer puts before a plain text: BOS, or nothing.
    pub prefix: Vec<u32>,
    /// The tokens that are found before normalisation, if this tokenizer can go word by word.
    first_pass: Option<AddedTokens>,
    /// One for each thread.
    memories: Vec<Mutex<WordCache>>,
}

impl Encoder {
    pub fn new(mut tokenizer: Tokenizer) -> tokenizers::Result<Self> {
        let sample = tokenizer.encode("a", true)?;
        let added = sample.get_ids().iter().zip(sample.get_special_tokens_mask());
        let prefix = added.take_while(|(_, added)| **added == 1).map(|(id, _)| *id).collect();
        // All else that it does is to trim offsets, which would hide white space from the masks.
        tokenizer.with_post_processor(None::<PostProcessorWrapper>);

        let by_words = breaks_before_spaces(&tokenizer);
        let first_pass =
            by_words.then(|| AddedTokens::new(&tokenizer, |token| !token.normalized)).transpose()?;
        let memories = (0..rayon::current_num_threads()).map(|_| Mutex::default()).collect();
        Ok(Self { tokenizer, prefix, first_pass, memories })
    }

    /// The tokens of `text`, with none added.
    pub fn encode(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        let Some(first_pass) = &self.first_pass else { return self.encode_whole(text) };
        let thread = rayon::current_thread_index().unwrap_or(0) % self.memories.len();
        let memory = &mut *self.memories[thread].lock().unwrap_or_else(PoisonError::into_inner);

        let mut tokens = Vec::with_capacity(text.len() / 3);
        let mut start = 0;
        for (id, found) in first_pass.find(text) {
            self.encode_words(&text[..found.start], start, memory, &mut tokens)?;
            tokens.push(Token { id, bytes: found.start as u32..found.end as u32 });
            start = found.end;
        }
        self.encode_words(text, start, memory, &mut tokens)?;
        Ok(tokens)
    }

    fn encode_words(
        &self,
        text: &str,
        mut start: usize,
        memory: &mut WordCache,
        tokens: &mut Vec<Token>,
    ) -> tokenizers::Result<()> {
        let mut word_end = start;
        while start < text.len() {
            if start >= word_end {
                word_end = start + first_word(&text[start..]).len();
            }
            let word = &text[start..word_end];
            let word = if word.len() > LONG_WORD_BYTES { first_clause(word) } else { word };
            if let Some(known) = memory.get(word) {
                tokens.extend(known.iter().map(|token| token.shifted(start)));
            } else {
                let fresh = self.encode_whole(word)?;
                tokens.extend(fresh.iter().map(|token| token.shifted(start)));
                if memory.len() * self.memories.len().min(16) >= MEMORY_WORDS {
                    memory.clear();
                }
                if word.len() <= MAX_WORD_BYTES {
                    memory.insert(word.into(), fresh.into());
                }
            }
            start += word.len();
        }
        Ok(())
    }

    fn encode_whole(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        if text.len() > MAX_PIECE_BYTES {
            let limit = MAX_PIECE_BYTES >> 20;
            return Err(format!(
                "more than {limit} MiB of it would have to be taken in one piece; split the row"
            )
            .into());
        }
        let encoding = self.tokenizer.encode(text, false)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens.map(|(&id, &(start, end))| Token { id, bytes: start as u32..end as u32 }).collect())
    }
}

/// `text` up to its first space that follows something other than white space.
fn first_word(text: &str) -> &str {
    let spaces = text.bytes().enumerate().filter(|&(_, byte)| byte == b' ');
    let mut heads = spaces.map(|(at, _)| &text[..at]);
    heads.find(|head| head.ends_with(|c: char| !c.is_whitespace())).unwrap_or(text)
}

/// `text` up to its first line end or CJK stop that follows a letter or a digit, where a word ends too.
fn first_clause(text: &str) -> &str {
    let is_letter = |c: char| c.is_ascii_alphanumeric() || matches!(c, 'ぁ'..='ゖ' | '一'..='鿐');
    let mut heads = text.match_indices(['\n', '。', '，']).map(|(at, _)| &text[..at]);
    heads.find(|head| head.ends_with(is_letter)).unwrap_or(text)
}

/// Whether every stage is one known to treat the two sides of such a space apart.
fn breaks_before_spaces(tokenizer: &Tokenizer) -> bool {
    let pre_tokenizer = serde_json::to_value(tokenizer.get_pre_tokenizer()).unwrap_or_default();
    let stages =
        pre_tokenizer["pretokenizers"].as_array().map_or(std::slice::from_ref(&pre_tokenizer), |all| all);
    let maps_bytes = |stage: &Value| stage["type"] == "ByteLevel" && stage["add_prefix_space"] == false;
    let splits_words = |stage: &Value| {
        let words = stage["pattern"]["Regex"].as_str().unwrap_or_default();
        let known = [GPT2_WORDS, QWEN2_WORDS, QWEN3_5_WORDS, LLAMA3_WORDS].contains(&words);
        known && stage["behavior"] == "Isolated" && stage["invert"] == false
    };
    let known_stages = match stages {
        [bytes] => maps_bytes(bytes) && bytes["use_regex"] == true,
        [words, bytes] => splits_words(words) && maps_bytes(bytes) && bytes["use_regex"] == false,
        _ => false,
    };
    let plain = |token: &AddedToken| {
        !(token.lstrip || token.rstrip || token.single_word)
            && first_clause(first_word(&token.content)) == token.content
    };
    known_stages
        && matches!(tokenizer.get_normalizer(), None | Some(NormalizerWrapper::NFC(_)))
        && tokenizer.get_added_tokens_decoder().values().all(plain)
}
