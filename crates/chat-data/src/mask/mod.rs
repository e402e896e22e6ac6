//! Finds the assistant's turns in a rendered chat, with no help from the template.
//!
//! A turn starts where the generation prompt ends. Comparing renderings from their first byte would find that
//! only if templates left earlier turns alone, and many do not: Qwen3's drops their reasoning, Mistral's moves
//! the system prompt. So each neighbour of a turn gets an *anchor*, a word put into its content and removed
//! from the result, and renderings are compared from the anchor on. Nothing is searched for by a role marker,
//! so a message that quotes one misleads nothing.
//!
//! That leaves turns that no generation prompt leads up to, and text that a template moves. For those it helps
//! to know what the template prints while its loop is at the turn, which [`passes`] finds.

mod passes;
mod turn_format;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::message::Message;
use crate::template::{Ending, Renderer, Turn};
use turn_format::final_marker;

pub(crate) use turn_format::TurnFormat;

/// A mark is this, a label and [`MARK_END`]: letters and digits, which no escaping alters.
const MARK: &str = "Zq7Mark";
const MARK_END: char = 'x';

/// The bytes of an assistant turn. The second part is empty unless the template prints the turn's words after
/// the results of its tool calls.
pub(crate) type Parts = [Range<usize>; 2];

/// A chat, and its text.
pub(crate) struct Rendered<'a> {
    renderer: Renderer<'a>,
    messages: &'a [Message],
    turns: Vec<Turn>,
    pub text: String,
}

impl<'a> Rendered<'a> {
    pub fn new(renderer: Renderer<'a>, messages: &'a [Message], ending: Ending) -> Result<Self, String> {
        let turns: Vec<_> = messages.iter().map(Turn::from).collect();
        let text = renderer.render(&turns, ending)?;
        Ok(Self { renderer, messages, turns, text })
    }

    /// The text of the first `count` turns and the generation prompt.
    pub fn prompt(&self, count: usize) -> Result<String, String> {
        self.renderer.render(&self.turns[..count], Ending::GenerationPrompt)
    }

    /// The bytes that the template's own `generation` tags enclose.
    pub fn tagged_spans(&self) -> Option<Vec<Range<usize>>> {
        let renderer = self.renderer.marking_generation(&mark("B"), &mark("E"));
        let marked = renderer.render(&self.turns, Ending::Nothing).ok()?;
        let (text, marks) = remove_marks(&marked);
        let (pairs, _) = marks.as_chunks();
        let spans = pairs.iter().map(|pair| match *pair {
            [("B", start), ("E", end)] => Some(start..end),
            _ => None,
        });
        spans.collect::<Option<Vec<_>>>().filter(|spans| text == self.text && !spans.is_empty())
    }

    /// The bytes of each of the assistant turns `wanted`.
    pub fn spans(&self, wanted: &[usize], turn_format: &TurnFormat) -> Result<Vec<Parts>, String> {
        match *wanted {
            [] => return Ok(Vec::new()),
            // The commonest case needs one more rendering and no anchor.
            [turn] if turn + 1 == self.turns.len() && turn > 0 => {
                let prompt = self.prompt(turn)?;
                if self.text.strip_prefix(&prompt).is_some_and(|rest| turn_format.header_len(rest).is_none())
                {
                    let start = turn_format.after_prompt(&prompt, &self.text);
                    let end = start + turn_format.without_trailer(&self.text[start..]).len();
                    return Ok(vec![[start..end, end..end]]);
                }
            }
            _ => {}
        }
        // A template may treat an empty message, or some content, specially. Then fewer anchors must do.
        let policies: [fn(&Message) -> bool; 3] =
            [|_| true, |message| !message.content().trim().is_empty(), |_| false];
        let anchored = policies.into_iter().find_map(|policy| Anchored::new(self, policy));
        let anchored = anchored.unwrap_or_else(|| Anchored::bare(self));
        wanted.iter().map(|&turn| anchored.parts(turn, turn_format)).collect()
    }
}

/// A chat whose anchors leave its text as it is.
struct Anchored<'a> {
    chat: &'a Rendered<'a>,
    turns: Vec<Turn>,
    /// Each message's anchor, and where it fell in the text.
    anchors: HashMap<usize, (String, usize)>,
    /// The messages that the template does not print.
    unprinted: HashSet<usize>,
    passes: HashMap<usize, Range<usize>>,
}

impl<'a> Anchored<'a> {
    fn new(chat: &'a Rendered<'a>, takes_anchor: fn(&Message) -> bool) -> Option<Self> {
        let mut turns = chat.turns.clone();
        // Templates compare messages, so equal ones get the same label, and are told apart by their order.
        let mut labelled: HashMap<_, Vec<usize>> = HashMap::new();
        for (index, message) in chat.messages.iter().enumerate() {
            let before_answer = chat.messages.get(index + 1).is_some_and(Message::is_assistant);
            if takes_anchor(message) && (before_answer || index > 0 && !message.is_assistant()) {
                let equals = labelled.entry((message.role(), message.content())).or_default();
                equals.push(index);
                let mut content = message.content().to_owned();
                content.insert_str(anchor_offset(message), &mark(equals[0]));
                let mut message = message.clone();
                message.fields.insert("content".into(), content.into());
                turns[index] = Turn::from(&message);
            }
        }
        let marked = chat.renderer.render(&turns, Ending::Nothing).ok()?;
        let (text, marks) = remove_marks(&marked);
        let mut places: HashMap<&str, Vec<usize>> = HashMap::new();
        for (label, at) in marks {
            places.entry(label).or_default().push(at);
        }
        let (mut anchors, mut unprinted) = (HashMap::new(), HashSet::new());
        for equals in labelled.into_values() {
            match places.get(equals[0].to_string().as_str()) {
                None => unprinted.extend(equals),
                Some(places) if places.len() == equals.len() => {
                    anchors.extend(
                        equals.iter().zip(places).map(|(index, at)| (*index, (mark(equals[0]), *at))),
                    );
                }
                Some(_) => {}
            }
        }
        (text == chat.text).then(|| Self { chat, turns, anchors, unprinted, passes: passes::find(chat) })
    }

    /// For a chat that happens to hold the text of a mark.
    fn bare(chat: &'a Rendered<'a>) -> Self {
        let (anchors, unprinted, passes) = Default::default();
        Self { chat, turns: chat.turns.clone(), anchors, unprinted, passes }
    }

    fn parts(&self, turn: usize, turn_format: &TurnFormat) -> Result<Parts, String> {
        let (span, message) = (self.span(turn, turn_format)?, &self.chat.messages[turn]);
        let words = message.reasoning_and_answer().1.trim();
        let pass = self.passes.get(&turn).filter(|_| !words.is_empty() && !message.tool_calls().is_empty());
        let moved = pass.and_then(|pass| {
            let at = self.chat.text.get(span.end..pass.end)?.rfind(words)?;
            // A tool's result may repeat words that are in their usual place.
            let after = self.chat.text[span.end + at + words.len()..pass.end].trim_end();
            turn_format.earlier.starts_with(after).then_some(span.end + at..pass.end)
        });
        let moved = moved.unwrap_or(span.end..span.end);
        Ok([span, moved])
    }

    fn span(&self, turn: usize, turn_format: &TurnFormat) -> Result<Range<usize>, String> {
        let Rendered { text, messages, .. } = self.chat;
        let (base, start) = self.start(turn, turn_format)?;
        let whole_rest = start + turn_format.without_trailer(&text[start..]).len();
        if turn + 1 == messages.len() {
            return Ok(start..whole_rest);
        }
        let as_last = self.render_from_anchor(turn, turn + 1, Ending::Nothing)?.1;
        let as_last = turn_format.without_trailer(&as_last);
        let printed = |next: &usize| messages[*next].is_assistant() || !self.unprinted.contains(next);
        let pass_end = self.passes.get(&turn).map(|pass| pass.end.max(start));
        let end = if text[base..].starts_with(as_last) {
            start.max(base + as_last.len())
        } else if let Some(next) = (turn + 1..messages.len()).find(printed) {
            self.rewritten_end(start, next, turn_format, final_marker(as_last))?.or(pass_end).ok_or_else(
                || {
                    format!(
                        "cannot tell where turn {} ends, as the chat template rewrites it; use --split-turns",
                        turn + 1
                    )
                },
            )?
        } else {
            pass_end.unwrap_or(whole_rest)
        };
        Ok(start..end + turn_format.turn_end_len(&text[end..]))
    }

    /// A turn that the template rewrote ends with the last closer before the content of the message `next`.
    fn rewritten_end(
        &self,
        start: usize,
        next: usize,
        turn_format: &TurnFormat,
        own_closer: &str,
    ) -> Result<Option<usize>, String> {
        let message = &self.chat.messages[next];
        let anchor = self.anchors.get(&next).map(|anchor| anchor.1);
        let limit = if message.is_assistant() { Some(self.start(next, turn_format)?.1) } else { anchor };
        let Some(whole) = limit.and_then(|limit| self.chat.text.get(start..limit)) else { return Ok(None) };
        let gap =
            whole.strip_suffix(message.content()[..anchor_offset(message)].trim_start()).unwrap_or(whole);
        let closers = [&turn_format.earlier, own_closer].into_iter().filter(|closer| !closer.is_empty());
        let ends = closers.filter_map(|closer| Some(gap.rfind(closer)? + closer.len()));
        // The template joins two answers into one; or turns have no closer, and the next one's marker ends them.
        let is_joined = message.is_assistant() && !turn_format.earlier.is_empty();
        let unclosed = || if is_joined { Some(whole.len()) } else { gap.rfind('<') };
        Ok(ends.max().or_else(unclosed).map(|end| start + end))
    }

    /// Where in the text the anchor before `turn` is, and where the turn starts.
    fn start(&self, turn: usize, turn_format: &TurnFormat) -> Result<(usize, usize), String> {
        let (base, prompt) = self.render_from_anchor(turn, turn, Ending::GenerationPrompt)?;
        let text = &self.chat.text;
        let start = base + turn_format.after_prompt(&prompt, &text[base..]);
        // What the template prints for the messages before this one is never the model's, nor is a header.
        Ok(match self.passes.get(&turn).filter(|pass| start <= pass.start) {
            Some(pass) => (base, pass.start + turn_format.header_len(&text[pass.start..]).unwrap_or(0)),
            None => (base, start),
        })
    }

    /// Renders the turns before `end`. Returns where in the text the anchor before `turn` is, and all that
    /// follows it in this rendering. With no such anchor, that is the start and the whole rendering.
    fn render_from_anchor(&self, turn: usize, end: usize, ending: Ending) -> Result<(usize, String), String> {
        let Rendered { renderer, messages, turns, .. } = self.chat;
        if let Some((anchor, base)) = turn.checked_sub(1).and_then(|before| self.anchors.get(&before)) {
            // Earlier rounds come before the anchor. Leaving them out keeps the time linear in a long chat.
            let system = usize::from(messages[0].role() == "system");
            let round =
                messages[..turn].iter().rposition(|message| message.role() == "user").unwrap_or(system);
            let window = [&self.turns[..system], &self.turns[round..end]].concat();
            let marked =
                renderer.render(&window, ending).or_else(|_| renderer.render(&self.turns[..end], ending))?;
            if let Some((_, after)) = marked.rsplit_once(anchor) {
                return Ok((*base, remove_marks(after).0));
            }
        }
        Ok((0, renderer.render(&turns[..end], ending)?))
    }
}

fn mark(label: impl std::fmt::Display) -> String {
    format!("{MARK}{label}{MARK_END}")
}

/// Where an anchor disturbs least: inside the white space that templates trim, and after an opening tag such
/// as `<tool_response>`, which they look for. An answer's goes last, as its reasoning may be dropped.
fn anchor_offset(message: &Message) -> usize {
    let content = message.content();
    if message.is_assistant() {
        return content.trim_end().len();
    }
    let text = content.trim_start();
    let tag = text.find('>').filter(|_| text.starts_with('<')).map_or(0, |end| end + 1);
    content.len() - text.len() + tag
}

/// `marked` without its marks, and each mark's label and position in that text.
fn remove_marks(marked: &str) -> (String, Vec<(&str, usize)>) {
    let mut pieces = marked.split(MARK);
    let mut text = pieces.next().unwrap_or_default().to_owned();
    let mut marks = Vec::new();
    for piece in pieces {
        let (label, rest) = piece.split_once(MARK_END).unwrap_or(("", piece));
        marks.push((label, text.len()));
        text.push_str(rest);
    }
    (text, marks)
}
