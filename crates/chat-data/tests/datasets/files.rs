//! Files as people save them.

use std::fs;
use std::io::Write;

use chat_data::WarningKind;
use flate2::write::GzEncoder;
use rand::prelude::*;

use crate::support::{Bench, assert_says, fixture, untagged, warnings};

const ROWS: [&str; 2] =
    [r#"{"question": "Wie \"spät\", 語?", "answer": "a;\n\tb]}"}"#, r#"{"question": "6 * 7", "answer": 42}"#];
const EXPECTED: [&str; 2] =
    ["(user\nWie \"spät\", 語?)(assistant\n«a;\n\tb]})»", "(user\n6 * 7)(assistant\n«42)»"];
const CSV: &str = "question,answer\n\"Wie \"\"spät\"\", 語?\",\"a;\n\tb]}\"\n6 * 7,42\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Each layout, with the lines on which its two rows start.
fn layouts() -> Vec<(&'static str, String, [u64; 2])> {
    let [a, b] = ROWS;
    let pretty = |row: &str| format!("{:#}", serde_json::from_str::<serde_json::Value>(row).unwrap());
    let table = |delimiter| {
        CSV.replace("n,a", &format!("n{delimiter}a"))
            .replace("\",\"", &format!("\"{delimiter}\""))
            .replace("7,", &format!("7{delimiter}"))
    };
    vec![
        ("a.jsonl", format!("{a}\n{b}\n"), [1, 2]),
        ("a.jsonl", format!("\n{a}\n  \n\n{b}"), [2, 5]),
        ("a.jsonl", format!("{}\n{}", pretty(a), pretty(b)), [1, 5]),
        ("a.jsonl", format!("[{a},{b}]"), [1, 1]),
        ("a.json", format!("{a}\n{b}\n"), [1, 2]),
        ("a.JSON", format!("[\n{},\n{}\n]\n", pretty(a), pretty(b)), [2, 6]),
        (
            "a.json",
            format!("{{\"v\": 1, \"tags\": [\"[\"],\n\"data\" : [\n{a},\n{b}], \"n\": {{}}}}"),
            [3, 4],
        ),
        ("a.txt", format!("{a}\n{b}\n"), [1, 2]),
        ("a.csv", CSV.into(), [2, 4]),
        ("a.csv", table(";"), [2, 4]),
        ("a.csv", table(", "), [2, 4]),
        ("a.tsv", table("\t"), [2, 4]),
        ("a.csv", format!("sep=;\n{}", table(";")), [3, 5]),
        ("a.csv", format!("Questions, and answers\nAnswer,\n\n{CSV},\n"), [5, 7]),
        ("a.csv", CSV.replace("question,answer", "\"Question\", ANSWER ,"), [2, 4]),
    ]
}

#[test]
fn every_layout_in_every_encoding_gives_the_same_rows_on_the_right_lines() {
    let bench = Bench::new();
    for (name, text, lines) in layouts() {
        let utf16 = |to_bytes: fn(u16) -> [u8; 2]| {
            format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
        };
        let encodings: [(&str, Vec<u8>); 7] = [
            ("", text.clone().into()),
            ("", format!("\u{feff}{text}").into()),
            ("", text.replace('\n', "\r\n").into()),
            ("", text.replace('\n', "\r").into()),
            ("", utf16(u16::to_le_bytes)),
            ("", utf16(u16::to_be_bytes)),
            (".gz", gzip(text.as_bytes())),
        ];
        for (encoding, (suffix, bytes)) in encodings.into_iter().enumerate() {
            let loaded = bench.splits(&bench.write(&format!("{name}{suffix}"), bytes));
            let dataset =
                loaded.unwrap_or_else(|error| panic!("{error}\nencoding {encoding} of {text}")).train;
            assert_eq!(bench.show_all(&dataset), EXPECTED, "encoding {encoding} of {text}");
            assert!(
                dataset.examples().map(|example| example.origin.line).eq(lines),
                "encoding {encoding} of {text}"
            );
        }
    }
}

#[test]
fn exports_of_datasets_and_pandas_give_what_the_jsonl_gives() {
    let bench = Bench::with_template(&untagged("thinking"));
    let shown = |name| bench.show_all(&bench.splits(&fixture(name)).unwrap().train);
    let expected = shown("exported.jsonl");
    assert_eq!(expected.len(), 5);
    assert_eq!(shown("exported.parquet"), expected);
    assert_eq!(shown("exported.csv"), expected);
}

#[test]
fn one_row_with_lists_in_it_is_not_taken_for_a_wrapper() {
    let bench = Bench::new();
    let path = bench.write("a.json", r#"{"spans": [{"text": "no"}], "text": "yes"}"#);
    assert_eq!(bench.show_all(&bench.splits(&path).unwrap().train), ["«<s>yes</s>»"]);
}

#[test]
fn an_unquoted_tsv_may_start_a_cell_with_a_quotation() {
    let bench = Bench::new();
    let path = bench.write("a.tsv", "question\tanswer\n\"Hi\" in French?\t5\" tall\n");
    let shown = bench.show_all(&bench.splits(&path).unwrap().train);
    assert_eq!(shown, ["(user\n\"Hi\" in French?)(assistant\n«5\" tall)»"]);
}

#[test]
fn python_s_nan_is_a_missing_value_and_a_nul_is_text() {
    let bench = Bench::new();
    let shown = |name, text: &str| bench.show_all(&bench.splits(&bench.write(name, text)).unwrap().train);
    let row = r#"{"instruction": "Is \"NaN\" NaN?", "input": NaN, "output": "No"}"#;
    assert_eq!(shown("a.jsonl", row), ["(user\nIs \"NaN\" NaN?)(assistant\n«No)»"]);
    assert_eq!(shown("a.csv", "question,answer\nQ\0,A\n"), ["(user\nQ\0)(assistant\n«A)»"]);
}

#[test]
fn a_folder_s_validation_file_in_two_formats_is_not_read_twice() {
    let bench = Bench::new();
    for (name, text) in [("set/train.csv", CSV), ("set/val.csv", CSV), ("set/val.jsonl", ROWS[0])] {
        bench.write(name, text);
    }
    let refusal = bench.splits(&bench.folder.path().join("set")).unwrap_err().to_string();
    assert_says(&refusal, &["val.csv", "val.jsonl", "could be meant"]);
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_cause() {
    let [a, b] = ROWS;
    let parquet = fs::read(fixture("exported.parquet")).unwrap();
    let compressed = gzip(format!("{a}\n{b}\n").as_bytes());
    let cases: Vec<(&str, Vec<u8>, &str)> = vec![
        ("a.jsonl", "".into(), "a.jsonl: the dataset is empty"),
        ("a.json", " [ ] ".into(), "a.json: the dataset is empty"),
        ("a.csv", "question,answer\n".into(), "a.csv: the dataset is empty"),
        ("a.jsonl", format!("{a}\n{{\"question\": \n{b}").into(), "a.jsonl:2: not valid JSON"),
        ("a.jsonl", format!("{a}\n{a}{b}").into(), "a.jsonl:2: not valid JSON: trailing characters"),
        ("a.jsonl", r#"{"text": Infinity}"#.into(), "column 10 (`Infinity}`)"),
        ("a.jsonl", b"{\"text\": \"caf\xe9\"}".into(), "a.jsonl:1: the text is not UTF-8"),
        (
            "a.jsonl",
            "{}".encode_utf16().flat_map(u16::to_le_bytes).collect(),
            "UTF-16 without a byte-order mark",
        ),
        (
            "a.jsonl",
            format!("{{\"text\": {}", "[".repeat(100_000)).into(),
            "a.jsonl:1: the row is nested more than 127",
        ),
        (
            "a.jsonl",
            format!("{a}\n{{\"text\": \"{}\"}}", "x".repeat(17 << 20)).into(),
            "a.jsonl:2: the row is larger than 16 MiB",
        ),
        ("a.json", format!("[{a},\n{}", &b[..20]).into(), "a.json:2: the file ends"),
        ("a.json", format!("[{a},\n{b}").into(), "a.json:2: the file ends"),
        ("a.json", format!("{{\"data\": [{a},\n{b}").into(), "a.json:1: the file ends"),
        ("a.json", format!("[{a}\n{b}]").into(), "a.json:2: not valid JSON: a comma is missing"),
        ("a.json", format!("[{a}]\n[{b}]").into(), "a.json:2: more follows the array"),
        ("a.json", format!("{{\"train\": [{a}], \"test\": [{b}]}}").into(), "`train`, `test`"),
        ("a.csv", "question,answer\nQ,\"A\nq,a\n".into(), "a.csv:2: a quote opens here and is never closed"),
        ("a.csv", "question,answer\nQ,\"A\nq,\"a\"\n".into(), "a.csv:2: a quoted cell has a lone quote"),
        ("a.csv", "question,answer\nQ,A\nQ,1,000\n".into(), "a.csv:3: the row has 3 cells and the header 2"),
        ("a.csv", "question,answer\nQ\n".into(), "a.csv:2: the row has 1 cell"),
        ("a.csv", "question,answer,Answer\n".into(), "a.csv:1: two columns are named `Answer`"),
        ("a.csv", "title;body\nQ;A\n".into(), "unknown shape; the columns are `title`, `body`"),
        ("a.csv", b"PK\x03\x04".into(), "not a workbook"),
        (
            "a.tsv",
            "question\tanswer\nQ\t\"open\nq\ta\nlast\tshut\"\n".into(),
            "a.tsv:2: the quote that opens here",
        ),
        ("a.parquet", parquet[..parquet.len() - 9].into(), "fetch the file again"),
        ("a.parquet", a.into(), "not Parquet"),
        ("a.jsonl.gz", compressed[..compressed.len() - 12].into(), "cut short or damaged"),
    ];
    let bench = Bench::new();
    for (name, bytes, cause) in cases {
        assert_says(&bench.splits(&bench.write(name, bytes)).unwrap_err().to_string(), &[cause]);
    }
}

#[test]
fn a_broken_line_hides_no_other() {
    let mut bench = Bench::new();
    bench.options.skip_invalid = true;
    let [a, b] = ROWS;
    let path = bench.write("a.jsonl", format!("{{\"question\": [\n{a}\n{{\"open\n{b}\n"));
    let dataset = bench.splits(&path).unwrap().train;
    assert_eq!(bench.show_all(&dataset), EXPECTED);
    assert_eq!(warnings(&dataset), [(WarningKind::Invalid, vec![1, 3])]);
}

#[test]
fn a_damaged_file_gives_rows_or_an_error_that_names_it() {
    let mut rng = StdRng::seed_from_u64(11);
    let mut files: Vec<_> = layouts().into_iter().map(|(name, text, _)| (name, text.into_bytes())).collect();
    files.extend(
        ["exported.csv", "exported.jsonl", "exported.parquet"]
            .map(|name| (name, fs::read(fixture(name)).unwrap())),
    );
    let bench = Bench::new();
    for _ in 0..2000 {
        let (name, mut bytes) = files.choose(&mut rng).unwrap().clone();
        let at = rng.random_range(0..bytes.len());
        match rng.random_range(0..3) {
            0 => bytes.truncate(at),
            1 => _ = bytes.remove(at),
            _ => bytes[at] = *b"\"\\{}[],\n\xff'0".choose(&mut rng).unwrap(),
        }
        if let Err(error) = bench.splits(&bench.write(name, bytes)) {
            assert_says(&error.to_string(), &[name]);
        }
    }
}
