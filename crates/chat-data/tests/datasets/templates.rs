//! Rendering and masks, against what transformers gave.

use std::fs;

use chat_data::{ChatTokenizer, Message, SpecialTokens, TemplateOptions, WarningKind};
use serde_json::json;

use crate::support::{Bench, assert_says, chat, fixture, fixture_lines, untagged, warnings};

fn rendered(bench: &Bench) -> chat_data::Result<String> {
    bench.tokenizer.decode(&bench.tokenizer.prompt(&[Message::user("Hi")])?, SpecialTokens::Keep)
}

#[test]
fn ids_and_masks_are_transformers_with_and_without_generation_tags() {
    for name in ["thinking", "moving_system", "last_turn_differs"] {
        let expected = fixture_lines(&format!("templates/{name}.jsonl"));
        let tagged = fs::read_to_string(fixture(&format!("templates/{name}.jinja"))).unwrap();
        for source in [tagged, untagged(name)] {
            let mut bench = Bench::with_template(&source);
            // transformers also renders the rows whose reasoning or calls a template discards.
            bench.options.legacy_rows = true;
            let dataset = bench.splits(&fixture("chats.jsonl")).unwrap().train;
            assert_eq!(dataset.len(), expected.len());
            for (example, expected) in dataset.examples().zip(&expected) {
                let mask: String =
                    example.sequence.supervised().iter().map(|&on| if on { '1' } else { '0' }).collect();
                let ours = json!({"input_ids": example.sequence.tokens(), "mask": mask});
                assert_eq!(&ours, expected, "{name}, {}: {}", example.origin, bench.show(&example.sequence));
            }
        }
    }
}

#[test]
fn expressions_render_as_in_python() {
    for case in fixture_lines("expressions.jsonl") {
        let bench = Bench::with_template(case["template"].as_str().unwrap());
        assert_eq!(rendered(&bench).unwrap(), case["text"].as_str().unwrap());
    }
}

#[test]
fn a_template_that_runs_away_is_stopped() {
    let fails_with = |body: &str, cause| {
        let source = format!("{{% if messages[0].content == 'Hi' %}}{body}{{% endif %}}");
        assert_says(&rendered(&Bench::with_template(&source)).unwrap_err().to_string(), &[cause]);
    };
    let doubling =
        "{% set n = namespace(s='x') %}{% for _ in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}";
    fails_with(doubling, "more than 64 MiB");
    fails_with("{% for _ in range(9999) %}{{ 'x' * 99999 }}{% endfor %}", "more than 64 MiB");
    fails_with(
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
        "runs for more than",
    );
    let large = "{% set s = 'x' * 9999999 %}";
    for growing in [
        "{% macro f(a='(, ', s='') %}{{ f(s=s ~ s) }}{% endmacro %}{{ f(s=s) }}".into(),
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else s }}{% endmacro %}{{ f(20) }}".into(),
        "{% for t in [s] recursive %}{{ loop([t ~ t]) }}{% endfor %}".into(),
        "{% set s = s ~ s %}".repeat(40),
        "{% with s = s ~ s %}".repeat(40) + &"{% endwith %}".repeat(40),
        "{% set t %}{% for _ in range(99999) %}{{ s }}{% endfor %}{% endset %}".into(),
        format!(
            "{{% set t %}}{{% for _ in range(99999) %}}{}{{% endfor %}}{{% endset %}}",
            "x".repeat(99999)
        ),
        "{% set s = [s, s] %}".repeat(40) + "{{ s }}",
        "{% set s = [s, s] %}".repeat(40) + "{{ s | tojson }}",
    ] {
        fails_with(&format!("{large}{growing}"), "more than 64 MiB");
    }
    fails_with("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion");
}

#[test]
fn one_expression_cannot_ask_for_too_much() {
    let many = |part: &str, between: &str| vec![part; 99].join(between);
    // Making 1 GiB may take a busy machine longer than the limit on time.
    let (text, deep, any) = ("more than 64 MiB", "256 levels", "more than");
    for (source, limit) in [
        ("{{ 'a\\nb' | indent(9999999999) }}".into(), text),
        ("{{ 'a\\nb' | indent(width=9999999999) }}".into(), text),
        ("{{ (9999999999 * [1]) | list }}".into(), text),
        ("{{ 0 in [1] * 99999 * 99999 }}".into(), text),
        ("{{ ('x' * 99999) | replace('x', 'y' * 99999) }}".into(), text),
        ("{{ ('x' * 99999).replace('', 'y' * 99999) }}".into(), text),
        ("{{ range(99999) | join('y' * 99999) }}".into(), text),
        ("{{ ('y' * 99999).join(range(99999)) }}".into(), text),
        ("{{ '%9999999999d' | format(1) }}".into(), text),
        ("{{ [1] | batch(9999999999, 0) | list }}".into(), text),
        ("{{ (['x' * 99] * 999) | map('replace', 'x', 'y' * 99999) | list }}".into(), any),
        (format!("{{% set s = 'x' * 60000000 %}}{{{{ {} }}}}", many("s", " ~ ")), any),
        (format!("{{{{ [{}] | length }}}}", many("'x' * 60000000", ", ")), any),
        (
            "{% set n = namespace(a=[]) %}{% for _ in range(99999) %}{% set n.a = [n.a] %}{% endfor %}"
                .into(),
            deep,
        ),
        ("{% set n = namespace() %}{% set n.a = n %}".into(), deep),
    ] {
        let refusal = Bench::new().set_template(&source, TemplateOptions::default()).expect_err(&source);
        assert_says(&refusal.to_string(), &["template.jinja", "past a limit", limit]);
    }
    let sums =
        "{{ 12 / 2 * 3 }} {{ 2 * -3 * 2 ** 2 }} {{ 7 % 4 * 1.5 }} {{ '-' * ('ab' | length * 2) ~ '*' }}";
    assert_eq!(rendered(&Bench::with_template(sums)).unwrap(), "18.0 -24 4.5 ----*");
}

#[test]
fn a_row_on_which_the_template_runs_away_is_never_skipped() {
    let mut bench =
        Bench::with_template("{{ messages[0].content * 9999999 if messages[0].content | length > 30 }}");
    bench.options.skip_invalid = true;
    assert_says(
        &bench.refusal(&[chat(&[&"Q".repeat(40), "A"])]),
        &["rows.jsonl:1: the chat template is past a limit"],
    );
}

#[test]
fn a_template_s_faults_are_named() {
    let mut bench = Bench::with_template("\n{{ raise_exception('Roles must alternate') }}");
    assert_says(&bench.refusal(&[chat(&["a", "b"])]), &["/rows.jsonl:1:", "Roles must alternate", "line 2"]);
    let broken = bench.set_template("{% if %}", TemplateOptions::default()).unwrap_err();
    assert_says(&broken.to_string(), &["template.jinja", "not valid Jinja"]);
    assert_says(&Bench::with_template("nothing").refusal(&[chat(&["a", "b", "c"])]), &["prints nothing"]);
}

#[test]
fn variables_reach_the_template_and_a_row_s_own_win() {
    let mut bench = Bench::new();
    let mut options = TemplateOptions::default();
    options.enable_thinking = Some(false);
    options.chat_template_kwargs = json!({"unheard_of": 1}).as_object().cloned();
    bench.set_template(&untagged("thinking"), options).unwrap();
    assert_says(&bench.tokenizer.notices().concat(), &["does not use \"unheard_of\""]);

    let mut row = chat(&["Q", "A"]);
    assert_eq!(bench.shown(row.clone()), ["(user\nQ)(assistant\n<think>\n\n</think>\n\n«A)»"]);
    row["chat_template_kwargs"] = json!({"enable_thinking": true});
    assert_eq!(bench.shown(row), ["(user\nQ)(assistant\n«<think>\n\n</think>\n\nA)»"]);
}

#[test]
fn discarded_reasoning_is_counted_and_split_turns_keeps_it() {
    let mut bench = Bench::with_template(&untagged("thinking"));
    let rows =
        [chat(&["1", "<think>one</think>a", "2", "<think>two</think>b"]), chat(&["3", "<think>x</think>c"])];
    assert_eq!(warnings(&bench.load(&rows).unwrap()), [(WarningKind::EarlierReasoningDiscarded, vec![1])]);

    bench.options.split_turns = true;
    let dataset = bench.load(&rows[..1]).unwrap();
    let expected = [
        "(user\n1)(assistant\n«<think>\none\n</think>\n\na)»",
        "(user\n1)(assistant\na)(user\n2)(assistant\n«<think>\ntwo\n</think>\n\nb)»",
    ];
    assert_eq!(bench.show_all(&dataset), expected);
    assert_eq!(warnings(&dataset), []);
}

#[test]
fn a_template_that_discards_what_is_to_be_learnt_stops_the_run() {
    let mut bench = Bench::new();
    let refusal = bench.splits(&fixture("chats.jsonl")).unwrap_err().to_string();
    assert_says(&refusal, &["chats.jsonl:9", "reasoning that the chat template discards", "--chat-template"]);
    assert_says(&bench.refusal(&fixture_lines("chats.jsonl")[9..]), &["rows.jsonl:1", "tool calls"]);

    let mut unreasoned = Bench::new();
    unreasoned.options.ignore_columns = vec!["reasoning_content".into()];
    assert_eq!(warnings(&unreasoned.load(&fixture_lines("chats.jsonl")[8..9]).unwrap()), []);

    // Python's `trim` removes more than white space, and that discards nothing.
    let trimming = Bench::with_template("{% for m in messages %}{{ m.content | trim }}</s>{% endfor %}");
    assert_eq!(trimming.shown(chat(&["Q", " A \u{1f}"])), ["Q</s>«A</s>»"]);

    bench.options.skip_invalid = true;
    let dataset = bench.splits(&fixture("chats.jsonl")).unwrap().train;
    let expected = [(WarningKind::Invalid, vec![9, 10, 11, 12]), (WarningKind::SpecialTokenInText, vec![7])];
    assert_eq!(warnings(&dataset), expected);
}

#[test]
fn eos_is_added_only_where_the_turn_has_no_end_token() {
    let plain = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}\
                 {% if add_generation_prompt %}assistant:\n{% endif %}";
    let bench = Bench::with_template(plain);
    assert_eq!(bench.shown(chat(&["Q", "A"])), ["user:\nQ\nassistant:\n«A\n</s>»"]);
    assert_says(&bench.tokenizer.notices().concat(), &["EOS is added"]);
    assert_eq!(Bench::new().shown(chat(&["Q", "A"])), ["(user\nQ)(assistant\n«A)»"]);

    let foreign = Bench::with_template(&plain.replace("}}\n{% endfor", "}}<stop>{% endfor"));
    assert_says(&foreign.tokenizer.notices().concat(), &["\"<stop>\"", "no token"]);
}

#[test]
fn the_template_file_wins_and_chatml_stands_in_for_none() {
    let mut bench = Bench::new();
    bench.write("model/tokenizer.json", fs::read(fixture("model/tokenizer.json")).unwrap());
    let folder = bench.folder.path().join("model");
    let load = || ChatTokenizer::load(&folder, &TemplateOptions::default()).unwrap();

    bench.tokenizer = load();
    assert_says(&bench.tokenizer.notices().concat(), &["ChatML"]);
    assert_eq!(rendered(&bench).unwrap(), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    bench.write(
        "model/tokenizer_config.json",
        r#"{"chat_template": [{"name": "default", "template": "config"}]}"#,
    );
    bench.tokenizer = load();
    assert_eq!(rendered(&bench).unwrap(), "config");
    bench.write("model/chat_template.jinja", "file");
    bench.tokenizer = load();
    assert_eq!(rendered(&bench).unwrap(), "file");
}

#[test]
fn a_saved_tokenizer_loads_with_the_template_that_was_in_use() {
    let mut bench = Bench::with_template(&untagged("moving_system"));
    let folder = bench.folder.path().join("adapter");
    bench.tokenizer.save(&folder).unwrap();
    bench.tokenizer = ChatTokenizer::load(&folder, bench.tokenizer.saved_options()).unwrap();
    assert_eq!(rendered(&bench).unwrap(), "<s>[ASK] Hi [/ASK]");
    assert_eq!(bench.tokenizer.stop_tokens(), [1]);
    assert_eq!(Bench::new().tokenizer.stop_tokens(), [1, 3]);
}

#[test]
fn a_stream_gives_whole_characters_and_loses_none() {
    let tokenizer = Bench::new().tokenizer;
    let ids = tokenizer.encode("a 🦀 é<|im_end|> 語").unwrap();
    let mut stream = tokenizer.stream(SpecialTokens::Skip);
    let pieces: Vec<_> = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
    assert_eq!(pieces.concat(), "a 🦀 é 語");
    assert!(pieces.contains(&"🦀".to_owned()), "{pieces:?}");

    let mut cut = tokenizer.stream(SpecialTokens::Skip);
    assert_eq!(cut.push(ids[ids.len() - 1]).unwrap(), "");
    assert_eq!(cut.finish().unwrap(), "\u{fffd}");
}
