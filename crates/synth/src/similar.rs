//! Near-duplicates: texts that share most of their words and pairs of words.

use std::cmp::Ordering;
use std::sync::LazyLock;

use regex::Regex;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// In scripts without spaces each character is a word. So is each sign, which tells `2+3` from `2*3`.
static WORD: LazyLock<Regex> = LazyLock::new(|| {
    let unspaced = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]";
    Regex::new(&format!(r"[\w&&{unspaced}]|[\w--{unspaced}]+|[\p{{S}}*/%-]")).expect("a constant")
});

/// The sorted hashes of a text's words and pairs of words, whatever their case and punctuation.
fn features(text: &str) -> Box<[u64]> {
    let text = text.to_lowercase();
    let words: Vec<u64> = WORD.find_iter(&text).map(|word| xxh3_64(word.as_str().as_bytes())).collect();
    let pairs = words.windows(2).map(|pair| xxh3_64_with_seed(&pair[1].to_le_bytes(), pair[0]));
    let mut features: Vec<u64> = pairs.chain(words.iter().copied()).collect();
    features.sort_unstable();
    features.dedup();
    features.into()
}

/// Whether the Jaccard index of two sorted sets is at least `limit`. It gives up as soon as it cannot be.
fn are_alike(a: &[u64], b: &[u64], limit: f64) -> bool {
    let reaches = |shared: usize| shared as f64 >= limit * (a.len() + b.len() - shared) as f64;
    let (mut i, mut j, mut shared) = (0, 0, 0);
    while i < a.len() && j < b.len() && reaches(shared + (a.len() - i).min(b.len() - j)) {
        match a[i].cmp(&b[j]) {
            Ordering::Less => i += 1,
            Ordering::Greater => j += 1,
            Ordering::Equal => (i, j, shared) = (i + 1, j + 1, shared + 1),
        }
    }
    reaches(shared)
}

/// The texts met so far.
#[derive(Default)]
pub(crate) struct DuplicateFilter(Vec<Box<[u64]>>);

impl DuplicateFilter {
    pub fn add(&mut self, text: &str) {
        self.0.push(features(text));
    }

    /// Adds `text` unless its likeness to an earlier one reaches `limit`, and says whether it did.
    pub fn add_if_new(&mut self, text: &str, limit: f64) -> bool {
        let features = features(text);
        let is_new = !self.0.iter().any(|earlier| are_alike(earlier, &features, limit));
        self.0.extend(is_new.then_some(features));
        is_new
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn rewordings_are_alike_and_other_questions_are_not() {
        for (a, b, expected) in [
            ("What is the capital of Peru?", "what is the  capital of PERU", true),
            (
                "How do I reset my password on the app?",
                "Please, how do I reset my password on the app?",
                true,
            ),
            ("请问秘鲁的首都是哪一座城市？", "请问秘鲁的首都是哪一座城市呢", true),
            ("What is the capital of Peru?", "What is the longest river in Peru?", false),
            ("What is the capital city of Peru?", "What is the capital city of Chad?", false),
            ("What is 12 + 7?", "What is 12 * 7?", false),
            ("请问秘鲁的首都是哪一座城市？", "请问怎样做一碗好吃的面条？", false),
        ] {
            let mut seen = DuplicateFilter::default();
            seen.add(a);
            assert_eq!(!seen.add_if_new(b, 0.8), expected, "{a} / {b}");
        }
    }

    #[test]
    fn giving_up_early_changes_no_verdict() {
        let mut rng = rand::rngs::StdRng::seed_from_u64(0);
        for _ in 0..5_000 {
            let [a, b]: [BTreeSet<u64>; 2] =
                [(); 2].map(|()| (0..rng.random_range(1..20)).map(|_| rng.random_range(0..12)).collect());
            let limit = rng.random_range(0.1..1.0);
            let index = a.intersection(&b).count() as f64 / a.union(&b).count() as f64;
            let [a, b] = [a, b].map(Vec::from_iter);
            assert_eq!(are_alike(&a, &b, limit), index >= limit, "{a:?} {b:?} {limit}");
        }
    }
}
