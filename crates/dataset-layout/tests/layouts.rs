//! The files that each layout gives.

use dataset_layout::Layout;

/// The chosen paths, or the error's message.
fn with_card(paths: &str, configs: &str, subset: Option<&str>, split: &str) -> String {
    let paths = paths.split_whitespace().map(str::to_owned).collect();
    let card = format!("---\nlicense: mit\n{configs}\ntags: [a\n---\nconfigs: not these\n");
    let files = Layout::new(&paths, &card).and_then(|layout| layout.files(subset, split));
    files.map_or_else(|error| error.to_string(), |files| files.join(" "))
}

fn choose(paths: &str, subset: Option<&str>, split: &str) -> String {
    with_card(paths, "", subset, split)
}

#[test]
fn shards_name_their_split_exactly() {
    let paths = "data/train_sft-00000-of-00001-a3ec.parquet data/train_gen-00000-of-00001.parquet";
    assert_eq!(choose(paths, None, "train_sft"), "data/train_sft-00000-of-00001-a3ec.parquet");
    assert!(choose(paths, None, "train").ends_with("It has: train_gen, train_sft"));
}

#[test]
fn words_in_names_and_folders_give_the_split() {
    let paths = "my_train1.jsonl constraints.jsonl dev.jsonl test/a.csv.gz test/b.csv.gz README.md";
    assert_eq!(choose(paths, None, "train"), "my_train1.jsonl");
    assert_eq!(choose(paths, None, "validation"), "dev.jsonl");
    assert_eq!(choose(paths, None, "val"), "dev.jsonl");
    assert_eq!(choose(paths, None, "test"), "test/a.csv.gz test/b.csv.gz");
}

#[test]
fn files_that_name_no_split_are_for_training() {
    let paths = "a.json b.json dataset_infos.json .hidden/c.json";
    assert_eq!(choose(paths, None, "train"), "a.json b.json");
    assert!(choose(paths, None, "test").ends_with("It has: train"));
}

#[test]
fn subsets_and_formats_are_never_mixed() {
    let paths = "main/train.jsonl main/train.csv socratic/train.jsonl";
    assert!(choose(paths, None, "train").ends_with("choose one of: main, socratic"));
    assert_eq!(choose(paths, Some("main"), "train"), "main/train.jsonl");
    assert!(choose(paths, Some("other"), "train").contains("no data files in a folder `other`"));
    assert_eq!(choose("train.csv extra/train.csv", None, "train"), "train.csv");
}

#[test]
fn shards_in_data_and_folders_of_splits_hide_older_files() {
    assert_eq!(
        choose("train.jsonl data/train-00000-of-00001.parquet", None, "train"),
        "data/train-00000-of-00001.parquet"
    );
    assert_eq!(choose("train.jsonl train/a.jsonl.zst", None, "train"), "train/a.jsonl.zst");
    assert!(
        choose("data/train-00000-of-00002.parquet", None, "train").contains("shards of `train` are missing")
    );
    let saved = "dataset_dict.json hard/data-00000-of-00001.arrow hard/cache-1f.arrow hard/state.json";
    assert_eq!(choose(saved, None, "hard"), "hard/data-00000-of-00001.arrow");
}

#[test]
fn the_card_decides_splits() {
    let configs = "configs:\n- config_name: default\n  data_files:\n  - split: train\n    path: [b.csv, a*]\n\n  - split: dev\n    path: c.csv";
    let choose = |split| with_card("a1.csv a2.csv b.csv c.csv train.csv", configs, None, split);
    assert_eq!(choose("train"), "b.csv a1.csv a2.csv");
    assert_eq!(choose("validation"), "c.csv");
    assert!(choose("test").ends_with("It has: train, dev"));
    assert!(with_card("a.csv", configs, None, "train").contains("`b.csv` matches no file"));
}

#[test]
fn the_card_decides_subsets() {
    let paths = "de.jsonl 2024/train.jsonl 2024/test.jsonl";
    let configs =
        "configs:\n- config_name: de\n  data_files: de.jsonl\n- config_name: 2024\n  data_dir: \"2024\"";
    assert!(with_card(paths, configs, None, "train").ends_with("one of: de, 2024"));
    assert!(with_card(paths, configs, Some("fr"), "train").ends_with("one of: de, 2024"));
    assert_eq!(with_card(paths, configs, Some("de"), "train"), "de.jsonl");
    assert_eq!(with_card(paths, &format!("{configs}\n  default: true"), None, "test"), "2024/test.jsonl");
    assert_eq!(with_card("a.csv", "configs:\n- en\n- de", None, "train"), "a.csv");
}

#[test]
fn a_card_past_the_limits_is_refused() {
    let configs = format!("configs:\n- config_name: {}", "[".repeat(200_000));
    assert!(with_card("a.csv", &configs, None, "train").contains("nested 32 levels"));
}
