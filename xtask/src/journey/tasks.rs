//! The two tasks, as rows of a text and its answer. No held-out text is among those for training.

use std::collections::BTreeSet;

use rand::prelude::*;
use rand::rngs::ChaCha8Rng;
use serde_json::json;

use crate::orders::data::{HELD_OUT, TRAIN};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// Which of five teams a support ticket is for.
    Tickets,
    /// An order's item and city, as JSON.
    Extraction,
}

pub type Row = [String; 2];

const TEAMS: [(&str, [&str; 4]); 5] = [
    (
        "billing",
        [
            "I paid twice for {}",
            "The invoice for {} has the wrong amount",
            "Why did the price of {} go up",
            "My card was charged for {} again",
        ],
    ),
    (
        "shipping",
        [
            "The parcel with {} never came",
            "When will {} be delivered",
            "The courier left {} at another house",
            "Tracking for {} has not moved in days",
        ],
    ),
    (
        "technical",
        [
            "{} crashes at start",
            "The screen of {} stays black",
            "{} keeps losing its connection",
            "An update broke {}",
        ],
    ),
    (
        "account",
        [
            "I cannot log in to {}",
            "Please reset my password for {}",
            "How do I change my email in {}",
            "Close my profile on {}",
        ],
    ),
    (
        "returns",
        [
            "I want to send {} back",
            "Can I swap {} for another size",
            "{} is not what I hoped, so take it back",
            "I need a return label for {}",
        ],
    ),
];
const PRODUCTS: [&str; 8] = [
    "NoteNest",
    "the Orbit lamp",
    "PulseTrack",
    "my Kite speaker",
    "SnapShelf",
    "the Aero fan",
    "MapMate",
    "my Loop watch",
];
const OPENINGS: [&str; 4] = ["", "Hi, ", "Hello. ", "Good morning, "];
const ENDINGS: [&str; 4] = [".", "!", ", thanks.", ". Can you help?"];

fn tickets(count: usize) -> Vec<Row> {
    let (mut random, mut seen, mut rows) = (ChaCha8Rng::seed_from_u64(0), BTreeSet::new(), Vec::new());
    while rows.len() < count {
        let (team, wordings) = TEAMS[rows.len() % TEAMS.len()];
        let mut pick = |choices: &[&'static str]| choices[random.random_range(0..choices.len())];
        let (opening, wording) = (pick(&OPENINGS), pick(&wordings));
        let text = format!("{opening}{}{}", wording.replace("{}", pick(&PRODUCTS)), pick(&ENDINGS));
        if seen.insert(text.clone()) {
            rows.push([text, team.into()]);
        }
    }
    rows
}

impl Task {
    /// The most rows that it has.
    pub const MOST_ROWS: usize = 2000;

    /// The rows to train on, and those to hold out.
    pub fn rows(self, training: usize, held_out: usize) -> [Vec<Row>; 2] {
        match self {
            Self::Tickets => {
                let mut rows = tickets(training + held_out);
                let held_out = rows.split_off(training);
                [rows, held_out]
            }
            Self::Extraction => [TRAIN.orders(training, 1), HELD_OUT.orders(held_out, 3)].map(|orders| {
                let row = |order: crate::orders::data::Order| {
                    [
                        order.text,
                        json!({"item": order.record["item"], "city": order.record["city"]}).to_string(),
                    ]
                };
                orders.into_iter().map(row).collect()
            }),
        }
    }

    /// Enough to learn it from in one epoch at the default learning rate.
    pub fn usual_rows(self) -> usize {
        match self {
            Self::Tickets => 960,
            Self::Extraction => 320,
        }
    }

    /// Twice the tokens of its longest answer.
    pub fn answer_tokens(self) -> usize {
        match self {
            Self::Tickets => 8,
            Self::Extraction => 32,
        }
    }
}

pub fn csv(rows: &[Row]) -> String {
    let line =
        |row: &Row| row.each_ref().map(|cell| format!("\"{}\"", cell.replace('"', "\"\""))).join(",") + "\n";
    rows.iter().map(line).fold("text,label\n".into(), |all: String, line| all + &line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_held_out_is_trained_on() {
        for task in [Task::Tickets, Task::Extraction] {
            let [training, held_out] = task.rows(Task::MOST_ROWS - 100, 100);
            assert!(held_out.len() == 100 && held_out.iter().all(|row| !training.contains(row)));
        }
        assert_eq!(csv(&[["a, b".into(), "\"c\"".into()]]), "text,label\n\"a, b\",\"\"\"c\"\"\"\n");
    }
}
