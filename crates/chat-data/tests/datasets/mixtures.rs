//! Subsets and splits of folders, and several datasets at once.

use std::path::PathBuf;

use chat_data::{Dataset, Result, Splits};
use serde_json::{Value, json};

use crate::support::{Bench, assert_says, warnings};

/// A file whose rows are the texts `{mark}0`, `{mark}1` and so on.
fn write(bench: &Bench, name: &str, mark: &str, rows: usize) -> PathBuf {
    bench.write_rows(name, &(0..rows).map(|row| json!({"text": format!("{mark}{row}")})).collect::<Vec<_>>())
}

fn texts(bench: &Bench, dataset: &Dataset) -> String {
    bench.show_all(dataset).join(" ").replace("«<s>", "").replace("</s>»", "")
}

fn mixed(bench: &Bench, sources: &[Value]) -> Result<Splits> {
    bench.loader().for_training(&sources.iter().map(Value::to_string).collect::<Vec<_>>(), &[])
}

#[test]
fn a_folder_s_card_decides_its_subsets_and_splits() {
    let mut bench = Bench::new();
    for mark in ["a", "b", "c", "train"] {
        write(&bench, &format!("set/{mark}.jsonl"), mark, 1);
    }
    let card = "---\nconfigs:\n- config_name: one\n  data_files:\n  - {split: train, path: a.jsonl}\n  \
                - {split: test, path: b.jsonl}\n- config_name: two\n  data_files: c.jsonl\n---\n";
    let folder = bench.write("set/README.md", card).with_file_name("");
    assert_says(&bench.splits(&folder).unwrap_err().to_string(), &["--dataset-config", "one, two"]);
    bench.options.dataset_config = Some("one".into());
    let splits = bench.splits(&folder).unwrap();
    assert_eq!((&*texts(&bench, &splits.train), splits.eval.is_none()), ("a0", true));
    bench.options.dataset_test_split = Some("test".into());
    assert_eq!(texts(&bench, &bench.splits(&folder).unwrap().eval.unwrap()), "b0");
    assert_says(&bench.splits(&folder.join("a.jsonl")).unwrap_err().to_string(), &["a file has no"]);
}

#[test]
fn shards_of_two_splits_are_never_joined_and_spark_s_parts_are() {
    let mut bench = Bench::new();
    for (name, mark) in [("train_sft", "s"), ("train_gen", "g"), ("validation", "v")] {
        write(&bench, &format!("set/data/{name}-00000-of-00001.jsonl"), mark, 1);
    }
    let folder = write(&bench, "set/train.jsonl", "old", 1).with_file_name("");
    assert_says(
        &bench.splits(&folder).unwrap_err().to_string(),
        &["--dataset-train-split", "train_gen, train_sft"],
    );
    bench.options.dataset_train_split = Some("train_sft".into());
    let splits = bench.splits(&folder).unwrap();
    assert_eq!([splits.train, splits.eval.unwrap()].map(|set| texts(&bench, &set)), ["s0", "v0"]);

    bench.options.dataset_train_split = None;
    write(&bench, "out.json/part-00001.json", "b", 1);
    write(&bench, "out.json/part-00000.json", "a", 1);
    let folder = bench.write("out.json/_SUCCESS", "").with_file_name("");
    assert_eq!(texts(&bench, &bench.splits(&folder).unwrap().train), "a0 b0");
}

#[test]
fn a_split_s_slice_counts_as_in_datasets() {
    let bench = Bench::new();
    let path = write(&bench, "a.jsonl", "", 5);
    let sliced = |split| {
        mixed(&bench, &[json!({"path": path, "split": split})]).map(|splits| texts(&bench, &splits.train))
    };
    for (split, rows) in
        [("train[:2]", "0 1"), ("train[-2:]", "3 4"), ("train[:50%]", "0 1"), ("train[1:-3]", "1")]
    {
        assert_eq!(sliced(split).unwrap(), rows, "{split}");
    }
    assert_says(&sliced("train[1]").unwrap_err().to_string(), &["train[:100]"]);
}

#[test]
fn each_dataset_has_its_own_columns_limit_and_share() {
    let mut bench = Bench::new();
    let (a, b) = (write(&bench, "a.jsonl", "a", 6), bench.write("b.csv", "body\nb0\nb1\n"));
    let mix = |bench: &Bench, own: [Value; 2]| {
        let mut sources = [json!({"path": a}), json!({"path": b, "columns": {"text": "body"}})];
        for (source, own) in sources.iter_mut().zip(own) {
            source.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        }
        let dataset = mixed(bench, &sources).map_err(|error| error.to_string())?.train;
        assert_eq!(warnings(&dataset), []);
        Ok::<_, String>(texts(bench, &dataset))
    };
    assert_eq!(mix(&bench, [json!({"limit": 1}), json!({"weight": 2.5})]).unwrap(), "a0 b0 b1 b0 b1 b0");
    assert_eq!(mix(&bench, [json!({"weight": 0.5}), json!({})]).unwrap(), "a0 a1 a2 b0 b1");
    assert_eq!(mix(&bench, [json!({"fraction": 2}), json!({"fraction": 1})]).unwrap(), "a0 a1 a2 a3 b0 b1");
    for (own, cause) in [
        (json!({"fraction": 1}), "or none"),
        (json!({"weight": 0}), "above 0"),
        (json!({"wieght": 1}), "`wieght`"),
    ] {
        assert_says(&mix(&bench, [own, json!({})]).unwrap_err(), &[cause]);
    }
    bench.options.train_limit = Some(4);
    assert_eq!(mix(&bench, [json!({}), json!({})]).unwrap(), "a0 a1 a2 b0");
    bench.options.legacy_rows = true;
    assert_eq!(mix(&bench, [json!({}), json!({})]).unwrap(), "a0 a1 a2 a3");
}

#[test]
fn a_row_that_repeats_is_never_held_out_too() {
    let mut bench = Bench::new();
    bench.options.eval_split = Some(2.0);
    let splits = mixed(&bench, &[json!({"path": write(&bench, "a.jsonl", "a", 6), "weight": 3})]).unwrap();
    let eval = splits.eval.unwrap();
    assert_eq!((splits.train.len(), eval.len(), warnings(&eval)), (12, 2, vec![]));
}
