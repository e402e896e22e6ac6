//! Containers, compressions and encodings beyond plain JSON and CSV.

use std::io::{Cursor, Write};
use std::path::Path;

use crate::support::{Bench, assert_says, fixture, untagged};

const CSV: &str = "question,answer\nQ,1.10\nq,a\n";
const EXPECTED: [&str; 2] = ["(user\nQ)(assistant\n«1.10)»", "(user\nq)(assistant\n«a)»"];

fn shown(bench: &Bench, path: &Path) -> Vec<String> {
    bench.show_all(&bench.splits(path).unwrap_or_else(|error| panic!("{error}")).train)
}

#[test]
fn arrow_brotli_and_xz_give_what_the_jsonl_gives() {
    let mut bench = Bench::with_template(&untagged("thinking"));
    let expected = shown(&bench, &fixture("exported.jsonl"));
    for name in [
        "saved",
        "saved/train",
        "saved/train/data-00000-of-00001.arrow",
        "brotli.parquet",
        "exported.jsonl.xz",
    ] {
        assert_eq!(shown(&bench, &fixture("formats").join(name)), expected, "{name}");
    }
    bench.options.dataset_train_split = Some("test".into());
    assert_eq!(shown(&bench, &fixture("formats/saved")), expected[..1]);
}

#[test]
fn typed_columns_keep_their_meaning_and_unused_bytes_are_no_fault() {
    let mut bench = Bench::with_template(&untagged("thinking"));
    for name in ["formats/typed.parquet", "formats/typed.feather"] {
        bench.options.columns = None;
        assert_says(
            &shown(&bench, &fixture(name))[0],
            &[r#""properties": {"city": {"type": "string"}}"#, "\n19.9)"],
        );
        bench.options.columns = Some("answer=blob".parse().unwrap());
        assert_says(&bench.splits(&fixture(name)).unwrap_err().to_string(), &["`blob` holds bytes"]);
    }
}

#[test]
fn zstd_and_bzip2_are_read_and_their_damage_is_named() {
    let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    bzip2.write_all(CSV.as_bytes()).unwrap();
    let bench = Bench::new();
    for (name, bytes) in [("a.csv.zst", zstd::encode_all(CSV.as_bytes(), 1)), ("a.csv.bz2", bzip2.finish())] {
        let bytes = bytes.unwrap();
        assert_eq!(shown(&bench, &bench.write(name, &bytes)), EXPECTED);
        let refusal = bench.splits(&bench.write(name, &bytes[..bytes.len() - 9])).unwrap_err();
        assert_says(&refusal.to_string(), &["cut short or damaged"]);
    }
}

#[test]
fn every_layout_of_pandas_gives_its_rows() {
    let (a, b) =
        (r#"{"question": "Q", "answer": 1.10}"#, r#"{"question": "q", "answer": "a", "input": NaN}"#);
    let bench = Bench::new();
    for text in [
        r#"{"question": {"9": "Q", "10": "q"}, "answer": {"9": 1.10, "10": "a"}}"#.into(),
        r#"{"question": {"z": "Q", "a": "q"}, "answer": {"z": 1.10, "a": "a"}}"#.into(),
        r#"{"question": ["Q", "q"], "answer": [1.10, "a"]}"#.into(),
        r#"{"columns": ["question", "answer"], "index": [0, 1], "data": [["Q", 1.10], ["q", "a"]]}"#.into(),
        format!(r#"{{"9": {a}, "10": {b}}}"#),
        format!(r#"{{"schema": {{"fields": [{{"name": "question"}}]}}, "data": [{a}, {b}]}}"#),
    ] {
        assert_eq!(shown(&bench, &bench.write("a.json", &text)), EXPECTED, "{text}");
    }
}

#[test]
fn python_s_repr_in_a_cell_is_a_list_of_turns() {
    let cell = r#"[{'role': 'user', 'content': 'It\'s ""None"" \x41\U0001f980\\n', 'x': None,},
 {'role': 'assistant', 'content': ""'True')"", 'train': True, 'z': array([1, 2], dtype=object)}]"#;
    let bench = Bench::new();
    let path = bench.write("a.csv", format!("messages\n\"{cell}\"\n"));
    assert_eq!(shown(&bench, &path), ["(user\nIt's \"None\" A🦀\\n)(assistant\n«'True'))»"]);
}

#[test]
fn another_encoding_loads_once_it_is_named() {
    let mut bench = Bench::new();
    let path = bench.write("a.csv", b"question,answer\nQ,caf\xe9 \x80\n");
    let refusal = |bench: &Bench| bench.splits(&path).unwrap_err().to_string();
    assert_says(&refusal(&bench), &["a.csv:2", "--encoding"]);
    for (name, cause) in [("klingon", "is unknown"), ("euc-kr", "a.csv:2: the text is not EUC-KR")] {
        bench.options.encoding = Some(name.into());
        assert_says(&refusal(&bench), &[cause]);
    }
    for name in ["cp1252", "latin-1"] {
        bench.options.encoding = Some(name.into());
        assert_eq!(shown(&bench, &path), ["(user\nQ)(assistant\n«café €)»"]);
    }
}

#[test]
fn text_markup_and_source_files_are_raw_text() {
    let bench = Bench::new();
    let texts = [
        ("set/a.md", "| question | answer |\n|---|---|\n"),
        ("set/b.txt", "[1] Ice came, and the boats stayed in.\n\n\"So, text, then."),
        ("set/src/c.py", "{\"text\": 1}\n"),
    ];
    let expected = texts.map(|(_, text)| format!("«<s>{text}</s>»"));
    for ((name, text), expected) in texts.iter().zip(&expected) {
        assert_eq!(shown(&bench, &bench.write(name, text.replace('\n', "\r\n"))), [expected.as_str()]);
    }
    for name in ["set/.git/notes.txt", "set/logo.png", "set/package.json", "set/node_modules/d.js"] {
        bench.write(name, "{}");
    }
    assert_eq!(shown(&bench, &bench.folder.path().join("set")), expected);
    assert_eq!(shown(&bench, &bench.folder.path().join("set/**/*.py")), expected[2..]);
    assert_eq!(shown(&bench, &bench.write("table.txt", CSV.replace(',', "\t"))), EXPECTED);
}

/// A workbook whose sheets have these names and cells.
fn workbook(sheets: &[(&str, &[(&str, &str)])]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let mut add = |name: &str, xml: String| {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(xml.as_bytes()).unwrap();
    };
    let kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let link = |id: &str, to: &str, target: &str| {
        format!(r#"<Relationship Id="{id}" Type="{kind}/{to}" Target="{target}"/>"#)
    };
    let (mut names, mut links) = (String::new(), String::new());
    for (name, cells) in sheets {
        let cell = |&(place, text): &(&str, &str)| match text {
            _ if text.parse::<f64>().is_ok() => format!(r#"<row><c r="{place}"><v>{text}</v></c></row>"#),
            "#N/A" => format!(r#"<row><c r="{place}" t="e"><v>{text}</v></c></row>"#),
            _ => format!(r#"<row><c r="{place}" t="inlineStr"><is><t>{text}</t></is></c></row>"#),
        };
        let cells: String = cells.iter().map(cell).collect();
        add(
            &format!("xl/worksheets/{name}.xml"),
            format!("<worksheet><sheetData>{cells}</sheetData></worksheet>"),
        );
        names += &format!(r#"<sheet name="{name}" r:id="{name}"/>"#);
        links += &link(name, "worksheet", &format!("worksheets/{name}.xml"));
    }
    add(
        "_rels/.rels",
        format!("<Relationships>{}</Relationships>", link("w", "officeDocument", "xl/workbook.xml")),
    );
    add("xl/workbook.xml", format!(r#"<workbook xmlns:r="{kind}"><sheets>{names}</sheets></workbook>"#));
    add("xl/_rels/workbook.xml.rels", format!("<Relationships>{links}</Relationships>"));
    zip.finish().unwrap().into_inner()
}

#[test]
fn a_workbook_gives_the_sheet_that_has_a_header() {
    let table = [
        ("A1", "Our sums"),
        ("B3", "Question"),
        ("C3", "Answer"),
        ("B4", "Q"),
        ("C4", "0.30000000000000004"),
    ];
    let notes = [("A1", "Notes"), ("XFD1048576", "far")];
    let mut bench = Bench::new();
    let path = bench.write("a.xlsx", workbook(&[("notes", &notes), ("sums", &table)]));
    assert_eq!(shown(&bench, &path), ["(user\nQ)(assistant\n«0.3)»"]);

    let broken = [("A1", "text"), ("A7", "#N/A")];
    let path = bench.write("a.xlsx", workbook(&[("sums", &table), ("more", &broken)]));
    assert_says(&bench.splits(&path).unwrap_err().to_string(), &["--dataset-config, one of: sums, more"]);
    bench.options.dataset_config = Some("more".into());
    assert_says(&bench.splits(&path).unwrap_err().to_string(), &["a.xlsx:7: a cell shows #N/A"]);
}
