//! A client's conversation, and the reply to it.

use chat_data::{Conversation, ReplyPart, SpecialTokens};
use serde_json::{Value, json};

use crate::support::Bench;

/// A template that prints each call as `call` does, with the function as `f`.
fn writing(call: &str) -> Bench {
    Bench::with_template(&format!(
        "{{% for m in messages %}}<|im_start|>{{{{ m.role }}}} {{{{ m.content + '' }}}}\
         {{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}\
         {{% if add_generation_prompt %}}<|im_start|>assistant {{{{ opening }}}}{{% endif %}}"
    ))
}

fn tools() -> Vec<Value> {
    vec![json!({"type": "function", "function": {"name": "add"}})]
}

#[test]
fn calls_are_read_as_the_template_writes_them() {
    let xml = "<tool_call><function={{ f.name }}>{% for k, v in f.arguments | items %}<parameter={{ k }}>{{ v }}\
               </parameter>{% endfor %}</function></tool_call>";
    for (template, reply) in [
        (
            "<tool_call>{{ f | tojson }}</tool_call>",
            r#"<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"#,
        ),
        (xml, "<tool_call><function=add><parameter=a>1</parameter></function></tool_call>"),
        ("[TOOL_CALLS]{{ [f] | tojson }}", r#"[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]"#),
        (
            "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
            r#"{"name": "add", "parameters": {"a": 1}}"#,
        ),
    ] {
        let mut parser = writing(template).tokenizer.reply_parser(&[], &tools()).unwrap();
        let parts = [parser.push(reply), parser.finish()].concat();
        let [ReplyPart::Call(call)] = &parts[..] else { panic!("{reply}: {parts:?}") };
        assert_eq!(json!([call.name, call.arguments]), json!(["add", {"a": 1}]));
    }
    assert!(Bench::new().tokenizer.reply_parser(&[], &tools()).is_err());
}

#[test]
fn results_follow_the_calls_stop_token_though_the_template_rewrites_that_turn() {
    let call =
        "{% if messages | length < 3 %}<think></think>{% endif %}<tool_call>{{ f | tojson }}</tool_call>";
    let (tokenizer, mut chat) = (writing(call).tokenizer, Conversation::default());
    chat.variables.insert("opening".into(), "Hm".into());
    let results = [("add".into(), "8".into()), ("add".into(), "9".into())];
    let tokens = tokenizer.tool_results(&chat, &results, tokenizer.stop_tokens()).unwrap();
    let expected = "<|im_start|>tool 8<|im_end|><|im_start|>tool 9<|im_end|><|im_start|>assistant Hm";
    assert_eq!(tokenizer.decode(&tokens, SpecialTokens::Keep).unwrap(), expected);
    assert!(tokenizer.tool_results(&chat, &results, &[]).is_err());
}

#[test]
fn a_client_s_calls_reach_the_template_as_objects_and_its_variables_can_open_a_think_block() {
    let (tokenizer, mut chat) =
        (writing("{{ f.name }}:{{ f.arguments.a }}").tokenizer, Conversation::default());
    let call = json!({"id": "1", "type": "function", "function": {"name": "add", "arguments": "{\"a\": 7}"}});
    chat.messages = vec![
        json!({"role": "user", "content": [{"type": "text", "text": "Q"}]}),
        json!({"role": "assistant", "content": null, "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "1", "content": "8"}),
    ];
    chat.variables.insert("opening".into(), "<think>\n".into());
    chat.or_system_prompt("S");
    chat.or_system_prompt("unused");
    let prompt = tokenizer.conversation_prompt(&chat).unwrap();
    let turns = ["system S", "user Q", "assistant add:7", "tool 8"]
        .map(|turn| format!("<|im_start|>{turn}<|im_end|>"));
    let expected = turns.concat() + "<|im_start|>assistant <think>\n";
    assert_eq!(tokenizer.decode(&prompt, SpecialTokens::Keep).unwrap(), expected);
    let parts = tokenizer.reply_parser(&prompt, &[]).unwrap().push("Hm</think>8");
    assert_eq!(parts, [ReplyPart::Reasoning("Hm".into()), ReplyPart::Content("8".into())]);
}

#[test]
fn tokens_give_their_own_bytes_and_a_stream_shows_only_the_markers_asked_for() {
    let (tokenizer, text) = (Bench::new().tokenizer, "naïve <|im_start|>\u{ad}🦀<|im_end|> 語");
    let ids = tokenizer.encode(text).unwrap();
    let bytes: Vec<_> = ids.iter().flat_map(|id| tokenizer.token_bytes(*id).unwrap()).collect();
    assert_eq!(bytes, format!("<s>{text}").as_bytes());
    let mut stream = tokenizer.stream(SpecialTokens::Skip).showing(&["<|im_end|>"]);
    let shown: String = ids.iter().map(|id| stream.push(*id).unwrap()).collect();
    assert_eq!(shown, text.replace("<|im_start|>", ""));
}

#[test]
fn a_template_with_channels_has_its_replies_read_by_channel() {
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final\
                    {% endif %}<|message|>{{ m.content }}<|im_end|>{% endfor %}\
                    {% if add_generation_prompt %}<|im_start|>assistant{% endif %}";
    let mut parser = Bench::with_template(template).tokenizer.reply_parser(&[], &tools()).unwrap();
    let reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes";
    let expected = [ReplyPart::Reasoning("Hm.".into()), ReplyPart::Content("Yes".into())];
    assert_eq!([parser.push(reply), parser.finish()].concat(), expected);
}
