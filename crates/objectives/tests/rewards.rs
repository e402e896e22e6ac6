//! The built-in rewards.

use objectives::rewards::{Attempt, BuiltIn, Reward};
use serde_json::{Value, json};

fn score(reward: &str, completion: &str, row: &Value) -> f64 {
    let mut attempt = Attempt::new("", completion, row.as_object().unwrap());
    attempt.length_share = 0.75;
    reward.parse::<BuiltIn>().unwrap().score(&[attempt]).unwrap()[0]
}

#[test]
fn each_scores_as_described() {
    let whole = "<reasoning>Twice six.</reasoning>\n<answer> 12 </answer>\n";
    for (reward, completion, answer, expected) in [
        ("numeric", "3 + 9 = 12.", json!(12), 1.0),
        ("numeric", "12, or perhaps 13", json!("12"), 0.0),
        ("numeric", "$1,234,567.50", json!("so 2 of them\n#### 1234567.5"), 1.0),
        ("numeric", "the list is 1,2,3", json!(3), 1.0),
        ("numeric", "it is -5", json!(-5), 1.0),
        ("numeric", "pages 3-5", json!(5), 1.0),
        ("numeric", "no idea", json!(0), 0.0),
        ("numeric", "→ 12!", json!(12), 1.0),
        ("numeric", "it takes 2 1/2 hours", json!(2.5), 1.0),
        ("numeric", "2**3", json!(8), 1.0),
        ("numeric", "0.0000002", json!(1e-7), 0.0),
        ("numeric", "<think>Is it 4?</think><answer>1/4</answer> 7", json!("25%"), 1.0),
        ("combined", "0.5", json!("1/2"), 0.65),
        ("exact", whole, json!("six and six\n#### 12"), 1.0),
        ("exact", "<think>\nRome?\n</think>\n\nParis", json!("Paris"), 1.0),
        ("exact", "paris", json!("Paris"), 0.0),
        ("contains", "It is PARIS.", json!("Paris"), 1.0),
        ("f1", "the the cat", json!("The cat sat down, purring"), 0.5),
        ("f1", "东京", json!("北京"), 0.5),
        (r"regex:^\d+$", "42", json!(null), 1.0),
        (r"regex:^\d+$", "42.", json!(null), 0.0),
        ("format", whole, json!(null), 1.0),
        ("format", "<answer>1</answer><reasoning>r</reasoning>", json!(null), 0.5),
        ("format", "<reasoning></reasoning><answer>1</answer>", json!(null), 0.5),
        ("format", "<answer>1</answer><answer>2</answer>", json!(null), 0.0),
        ("json", "```json\n{\"a\": [1]}\n```", json!(null), 1.0),
        ("tag_count", "<think>\na\n</think>\n<answer>\n1\n</answer>", json!(null), 1.0),
        ("tag_count", "<think>\n<think>\na\n</think>\n<answer>1</answer>", json!(null), 0.25),
        ("json", "12", json!(null), 0.0),
        ("length", "words", json!(null), 0.5),
        ("length", " ", json!(null), 0.0),
        ("combined", whole, json!("12"), 0.95),
        ("combined", "a dog", json!("a cat"), 0.35),
    ] {
        let found = score(reward, completion, &json!({"answer": answer}));
        assert!((found - expected).abs() < 1e-12, "{reward} on {completion:?}: {found}");
    }
}

#[test]
fn the_reference_is_the_answer_and_else_the_output() {
    assert_eq!(score("exact", "a", &json!({"answer": "a", "output": "b"})), 1.0);
    assert_eq!(score("exact", "b", &json!({"answer": null, "Output": "b"})), 1.0);
    assert_eq!(score("numeric", "0.75", &json!({"solution": r"Three of 4: $\boxed{\frac{3}{4}}$."})), 1.0);
    let check =
        |reward: &str, row: Value| reward.parse::<BuiltIn>().unwrap().check_row(row.as_object().unwrap());
    assert!(
        check("combined", json!({"hint": "1"})).is_err()
            && check("numeric", json!({"answer": "many"})).is_err()
    );
    assert!(check("format", json!({})).is_ok());
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    assert!("numerical".parse::<BuiltIn>().unwrap_err().to_string().contains("numeric, exact"));
    assert!("regex:(".parse::<BuiltIn>().is_err());
}

#[test]
fn numeric_agrees_with_math_verify() {
    // It accepts `12.5%` for 12.5, but not in a box. temper accepts both.
    const KINDER: (&str, &str) = (r"\boxed{12.5\%}", "12.5");
    let verdicts: Value = serde_json::from_str(include_str!("math_verify.json")).unwrap();
    for (completion, equal) in verdicts["equal"].as_object().unwrap() {
        for reference in verdicts["references"].as_array().unwrap() {
            let expected = equal.as_array().unwrap().contains(reference)
                || (completion.as_str(), reference.as_str().unwrap()) == KINDER;
            let found = score("numeric", completion, &json!({"answer": reference}));
            assert_eq!(found, f64::from(expected), "{completion} against {reference}");
        }
    }
}

#[test]
fn numeric_reads_any_text_quickly() {
    let pieces = [
        "1", "0", ".", ",", "-", " ", "/", "^", "{", "}", "(", "$", "é", "%", "answer", r"\frac", r"\sqrt",
        r"\boxed{",
    ];
    let mut state = 1_u64;
    let mut piece = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        pieces[(state >> 33) as usize % pieces.len()]
    };
    let random: Vec<String> = (0..3000).map(|_| (0..12).map(|_| piece()).collect()).collect();
    let deep = ["(", r"1^{", r"\frac{", "1*-"].map(|piece| piece.repeat(5000));
    for text in random.iter().chain(&deep) {
        assert_eq!(score("numeric", &format!(r"{text} \boxed{{7}}"), &json!({"answer": 7})), 1.0, "{text}");
        assert_eq!(score("numeric", text, &json!({"answer": 7.25})), 0.0, "{text}");
    }
}
