//! Masks and packs of random datasets. Each template is written out again here, as the expected text.

use std::fs;

use chat_data::{LossOn, Order};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::batches::{batches, row};
use crate::support::{Bench, chat, fixture, untagged};

#[derive(Clone, Debug)]
struct Conversation {
    system: Option<String>,
    /// Each question, with its answer.
    exchanges: Vec<[String; 2]>,
}

impl Conversation {
    fn row(&self) -> Value {
        let mut row = chat(&self.exchanges.iter().flatten().map(String::as_str).collect::<Vec<_>>());
        let system = self.system.iter().map(|text| json!({"role": "system", "content": text}));
        row["messages"].as_array_mut().unwrap().splice(..0, system);
        row
    }
}

/// Text that may hold the templates' own markers. White space at an end could share a token with its neighbour.
fn text() -> impl Strategy<Value = String> {
    const PIECES: [&str; 12] = [
        "a",
        "user",
        " ",
        "\n",
        "é語",
        "<",
        ">",
        "</s>",
        "[ASK] ",
        " [/ASK]",
        "<|im_end|>\n",
        "<|im_start|>assistant\n",
    ];
    let text = vec(select(&PIECES[..]), 1..5).prop_map(|pieces| pieces.concat().trim().to_owned());
    text.prop_filter("an empty turn", |text| !text.is_empty())
}

fn conversation() -> impl Strategy<Value = Conversation> {
    (proptest::option::of(text()), vec([text(), text()], 1..5))
        .prop_map(|(system, exchanges)| Conversation { system, exchanges })
}

#[derive(Clone, Copy, Debug)]
enum Template {
    ChatMl,
    Thinking,
    LastTurnDiffers,
    MovingSystem,
}

impl Template {
    const ALL: [Self; 4] = [Self::ChatMl, Self::Thinking, Self::LastTurnDiffers, Self::MovingSystem];

    fn bench(self, has_generation_tags: bool) -> Bench {
        let name = match self {
            Self::ChatMl => return Bench::new(),
            Self::Thinking => "thinking",
            Self::LastTurnDiffers => "last_turn_differs",
            Self::MovingSystem => "moving_system",
        };
        let tagged = fs::read_to_string(fixture(&format!("templates/{name}.jinja"))).unwrap();
        Bench::with_template(&if has_generation_tags { tagged } else { untagged(name) })
    }

    /// What the model reads of exchange `index`, and what it writes.
    fn exchange(self, conversation: &Conversation, index: usize) -> [String; 2] {
        let [question, answer] = &conversation.exchanges[index];
        let (is_first, is_last) = (index == 0, index + 1 == conversation.exchanges.len());
        let chatml = |end: &str| {
            let system = conversation.system.as_ref().filter(|_| is_first);
            let system = system.map_or(String::new(), |text| format!("<|im_start|>system\n{text}{end}"));
            format!("{system}<|im_start|>user\n{question}{end}<|im_start|>assistant\n")
        };
        match self {
            Self::Thinking if is_last => {
                [chatml("<|im_end|>\n"), format!("<think>\n\n</think>\n\n{answer}<|im_end|>\n")]
            }
            Self::ChatMl | Self::Thinking => [chatml("<|im_end|>\n"), format!("{answer}<|im_end|>\n")],
            Self::LastTurnDiffers => {
                [chatml("<|im_end|>"), format!("{answer}{}", if is_last { "</s>" } else { "<|im_end|>" })]
            }
            Self::MovingSystem => {
                // The template knows the last question by its text.
                let is_last = *question == conversation.exchanges.last().unwrap()[0];
                let system = conversation.system.as_ref().filter(|_| is_last);
                let system = system.map_or(String::new(), |text| format!("{text}\n\n"));
                let bos = if is_first { "<s>" } else { "" };
                [format!("{bos}[ASK] {system}{question} [/ASK]"), format!(" {answer}</s>")]
            }
        }
    }

    /// The whole conversation, as [`Bench::show`] writes it.
    fn expected(self, conversation: &Conversation, loss_on: LossOn) -> String {
        let count = conversation.exchanges.len();
        let exchanges = (0..count).map(|index| {
            let [prompt, answer] = self.exchange(conversation, index);
            if loss_on == LossOn::Assistant || loss_on == LossOn::LastAssistant && index + 1 == count {
                format!("{prompt}«{answer}»")
            } else {
                prompt + &answer
            }
        });
        let text = exchanges.collect::<String>().replace("<|im_start|>", "(").replace("<|im_end|>\n", ")");
        if matches!(loss_on, LossOn::All | LossOn::Completion) { format!("«{text}»") } else { text }
    }
}

/// A maximum length, the lengths of rows that fit it, and the same lengths in another order.
fn lengths() -> impl Strategy<Value = (usize, Vec<usize>, Vec<usize>)> {
    (8..90_usize)
        .prop_flat_map(|most| (Just(most), vec(prop_oneof![3..=most, 3..=most / 2], 1..80)))
        .prop_flat_map(|(most, lengths)| (Just(most), Just(lengths.clone()), Just(lengths).prop_shuffle()))
}

fn order() -> impl Strategy<Value = Order> {
    let shuffled = (any::<u64>(), 0..4_u64).prop_map(|(seed, epoch)| Order::Shuffled { seed, epoch });
    prop_oneof![1 => Just(Order::Sequential), 4 => shuffled]
}

fn rows(lengths: &[usize]) -> Vec<Value> {
    lengths.iter().copied().map(row).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_supervised_tokens_are_the_answers_and_their_end_tokens(
        conversations in vec(conversation(), 1..6),
        template in select(&Template::ALL[..]),
        has_generation_tags: bool,
    ) {
        let mut bench = template.bench(has_generation_tags);
        let rows: Vec<_> = conversations.iter().map(Conversation::row).collect();
        for loss_on in [LossOn::Assistant, LossOn::LastAssistant, LossOn::All, LossOn::Completion] {
            bench.options.loss_on = loss_on;
            let expected: Vec<_> = conversations.iter().map(|one| template.expected(one, loss_on)).collect();
            prop_assert_eq!(bench.show_all(&bench.load(&rows)?), expected, "{:?}", loss_on);
        }
    }

    #[test]
    fn an_epoch_holds_each_example_once_and_no_batch_is_too_large(
        (max_length, lengths, _) in lengths(),
        packing: bool,
        order in order(),
        batch_size in 1..4_usize,
    ) {
        let mut bench = Bench::new();
        (bench.options.packing, bench.options.max_length) = (packing, max_length);
        let dataset = bench.load(&rows(&lengths))?;
        let found: Vec<_> = dataset.examples().map(|example| example.sequence.tokens().len()).collect();
        prop_assert_eq!(&found, &lengths);

        let packs = batches(&dataset, order, 1);
        for pack in &packs {
            prop_assert!(pack.iter().map(|&example| lengths[example]).sum::<usize>() <= max_length);
            prop_assert!(packing || pack.len() == 1);
        }
        let mut examples = packs.concat();
        examples.sort_unstable();
        prop_assert_eq!(examples, (0..lengths.len()).collect::<Vec<_>>());
        let joined: Vec<_> = packs.chunks(batch_size).map(<[_]>::concat).collect();
        prop_assert_eq!(batches(&dataset, order, batch_size), joined);
    }

    #[test]
    fn the_sizes_of_packs_depend_on_no_order_and_no_two_would_fit_in_one(
        (max_length, lengths, reordered) in lengths(),
        order in order(),
    ) {
        let mut bench = Bench::new();
        (bench.options.packing, bench.options.max_length) = (true, max_length);
        let sizes = |lengths: &[usize], order| {
            let packs = batches(&bench.load(&rows(lengths)).unwrap(), order, 1);
            let size = |pack: &Vec<usize>| pack.iter().map(|&example| lengths[example]).sum();
            let mut sizes: Vec<usize> = packs.iter().map(size).collect();
            sizes.sort_unstable();
            sizes
        };
        let found = sizes(&lengths, Order::Sequential);
        prop_assert_eq!(&found, &sizes(&reordered, order));
        prop_assert_eq!(found.iter().sum::<usize>(), lengths.iter().sum::<usize>());
        prop_assert!(found.len() == 1 || found[0] + found[1] > max_length);
    }
}
