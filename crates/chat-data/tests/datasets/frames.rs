//! Templates whose turns are not simply what follows the generation prompt.

use serde_json::{Value, json};

use crate::support::{Bench, chat, warnings};

const HEADER: &str = "<|im_start|>assistant\n";

/// A template that prints `answer` for the assistant, `other` for other roles, and `cue` to ask for an answer.
fn template(answer: &str, other: &str, cue: &str) -> Bench {
    Bench::with_template(&format!(
        "{{% for m in messages %}}{{% if m.role == 'assistant' %}}{answer}{{% else %}}{other}{{% endif %}}\
         {{% endfor %}}{{% if add_generation_prompt %}}{cue}{{% endif %}}"
    ))
}

const QUESTION: &str = "<|im_start|>user\n{{ m.content }}<|im_end|>\n";

fn two_answers() -> Value {
    let mut row = chat(&["Q", "a"]);
    row["messages"].as_array_mut().unwrap().push(json!({"role": "assistant", "content": "b"}));
    row
}

#[test]
fn a_block_that_departs_from_the_prompt_s_is_the_model_s_from_its_opener() {
    for (open, close) in [("<think>", "</think>"), ("<|idea>plan", "<idea|>")] {
        let answer = format!(
            "{HEADER}{open}{{{{ '\n' ~ m.reasoning_content if m.reasoning_content }}}}{close}{{{{ m.content }}}}<|im_end|>\n"
        );
        let (plain, mut reasoned) = (chat(&["Q", "A"]), chat(&["Q", "A"]));
        reasoned["messages"][1]["reasoning_content"] = "hm".into();
        let (thinking, not_thinking) = (format!("{HEADER}{open}\n"), format!("{HEADER}{open}{close}"));
        for (cue, row, expected) in [
            (&thinking, &reasoned, format!("{open}\n«hm{close}A)»")),
            (&thinking, &plain, format!("«{open}{close}A)»")),
            (&not_thinking, &reasoned, format!("«{open}\nhm{close}A)»")),
            (&not_thinking, &plain, format!("{open}{close}«A)»")),
        ] {
            let shown = template(&answer, QUESTION, cue).shown(row.clone());
            assert_eq!(shown, [format!("(user\nQ)(assistant\n{expected}")]);
        }
    }
}

#[test]
fn what_is_printed_with_the_question_is_not_the_answer_s() {
    let question = format!("{QUESTION}{HEADER}{{{{ '<think>' if loop.revindex <= 2 else '</think>' }}}}");
    let answer = "{{ '</think>' if loop.last }}{{ m.content }}<|im_end|>\n";
    assert_eq!(
        template(answer, &question, "").shown(chat(&["1", "a", "2", "b"])),
        ["(user\n1)(assistant\n</think>«a)»(user\n2)(assistant\n<think>«</think>b)»"]
    );
}

#[test]
fn a_header_is_masked_though_the_turn_before_it_changes() {
    let answer = format!("{HEADER}{{{{ m.content }}}}{{{{ eos_token if loop.last else '<|im_end|>\n' }}}}");
    let shown = template(&answer, QUESTION, HEADER).shown(two_answers());
    assert_eq!(shown, ["(user\nQ)(assistant\n«a)»(assistant\n«b</s>»"]);
}

#[test]
fn answers_that_the_template_joins_are_both_supervised() {
    let answer = format!(
        "{{% if loop.previtem.role != m.role %}}{HEADER}{{% endif %}}{{{{ m.content }}}}\
         {{{{ '<|im_end|>\n' if loop.last or loop.nextitem.role != m.role else '+' }}}}"
    );
    assert_eq!(template(&answer, QUESTION, HEADER).shown(two_answers()), ["(user\nQ)(assistant\n«a+b)»"]);
}

#[test]
fn a_last_question_is_masked_though_its_text_is_not_printed() {
    let bench =
        template(&format!("{HEADER}{{{{ m.content }}}}<|im_end|>\n"), "<|im_start|>user<|im_end|>\n", HEADER);
    assert_eq!(bench.shown(chat(&["1", "a", "2"])), ["(user)(assistant\n«a)»(user)"]);
}

#[test]
fn words_printed_after_a_tool_s_result_are_supervised_and_the_result_is_not() {
    let answer = format!(
        "{HEADER}{{% if m.tool_calls %}}{{{{ m.tool_calls[0].function.name }}}}\
         {{% if not loop.last %}}<s>[{{{{ loop.nextitem.content }}}}]{{% endif %}}{{% endif %}}{{{{ m.content }}}}\
         {{{{ '<s>' if m.tool_calls and loop.last else '<|im_end|>\n' }}}}"
    );
    let bench = template(&answer, &format!("{{% if m.role == 'user' %}}{QUESTION}{{% endif %}}"), HEADER);
    let messages = json!([
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "Wait", "tool_calls": [{"function": {"name": "F", "arguments": {}}}]},
        {"role": "tool", "content": "Wait 7"},
        {"role": "assistant", "content": "A"},
    ]);
    let dataset = bench.load(&[json!({ "messages": messages })]).unwrap();
    assert_eq!(bench.show_all(&dataset), ["(user\nQ)(assistant\n«F<s>»[Wait 7]«Wait)»(assistant\n«A)»"]);
    assert_eq!(warnings(&dataset), []);
}
