//! A chat as text, by the tokenizer's Jinja template, and which of that text is the assistant's.

use std::ops::Range;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind, Value};
use serde_json::{Map, Value as Json};
use trainer_data::excerpt;
use trainer_data::table::Cell;
use trainer_data::text::read_text;
use trainer_sdk::prelude::*;

use crate::config::Config;
use crate::tokenizer::{Tokenizer, Tokens};

const NAME: &str = "chat_template";
/// A template that loops for ever is then named with its line, and sooner than a deadline would.
const FUEL: u64 = 50_000_000;
/// Noncharacters, which stand around what a `{% generation %}` block gives.
const MARKS: [char; 2] = ['\u{fdd0}', '\u{fdd1}'];
const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct Template {
    environment: Environment<'static>,
    marks_generation: bool,
}

impl Template {
    pub fn open(config: &Config, tokenizer: &Tokenizer, role: &Role) -> Result<Self> {
        let key = if config.chat_template.is_some() { NAME } else { "tokenizer" };
        let own = tokenizer.settings.get(NAME).and_then(|given| {
            let named = || {
                given.as_array()?.iter().find(|it| it["name"] == "default")?["template"].as_str()
            };
            given.as_str().or_else(named)
        });
        let source = match (&config.chat_template, own) {
            (Some(path), _) => read_text(path).map_err(|it| Error::config(key, it.message))?,
            (None, Some(own)) => own.to_owned(),
            (None, None) => bail!(
                key = key,
                "it has no chat template; use an instruct model's, or set `{NAME}`"
            ),
        };
        if role.training.is_none() {
            host::keep("chat_template.jinja", source.as_bytes())?;
        }

        let (mut environment, marked) = (Environment::new(), with_marks(&source));
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_fuel(Some(FUEL));
        environment
            .add_filter("generation", |text: String| format!("{}{text}{}", MARKS[0], MARKS[1]));
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |why: String| Err::<Value, _>(refusal(why)));
        for (name, token) in
            SPECIAL_TOKENS.iter().filter_map(|&name| Some((name, tokenizer.special(name)?)))
        {
            environment.add_global(name, token.to_owned());
        }
        let marks_generation = marked != source;
        let added = environment.add_template_owned(NAME, marked);
        added.map_err(|why| Error::config(key, format!("the chat template is broken: {why}")))?;
        Ok(Self { environment, marks_generation })
    }

    fn render(&self, turns: &[Json], add_generation_prompt: bool) -> Result<String> {
        host::progress();
        let context = Value::from_pairs([
            ("messages", Value::from(Serde(turns))),
            ("add_generation_prompt", add_generation_prompt.into()),
            ("tools", ().into()),
            ("documents", ().into()),
        ]);
        let text = self.environment.get_template(NAME).and_then(|it| it.render(context));
        text.map_err(|why| Error::new(format!("the chat template fails: {why}")))
    }

    /// For prediction: a chat that waits for the assistant ends with the prompt for its turn.
    pub fn prompt(&self, turns: &[Json], tokenizer: &Tokenizer) -> Result<Tokens> {
        let text = self.render(turns, !turns.last().is_some_and(is_assistant))?;
        tokenizer.of_chat(&text.replace(MARKS, ""))
    }

    /// Also gives the places of the assistant's tokens.
    pub fn tokenize(
        &self,
        turns: &[Json],
        tokenizer: &Tokenizer,
    ) -> Result<(Tokens, Vec<Range<usize>>)> {
        let (mut text, mut spans) = (self.render(turns, false)?, Vec::new());
        if self.marks_generation {
            (text, spans) = without_marks(&text);
        }
        let tokens = tokenizer.of_chat(&text)?;
        let kept = tokens.offsets.last().map_or(0, |last| last.1);
        // Otherwise a turn is what it adds to the prompt before it.
        for (nth, _) in
            turns.iter().enumerate().filter(|(_, it)| is_assistant(it) && !self.marks_generation)
        {
            let (before, after) =
                (self.render(&turns[..nth], true)?, self.render(&turns[..=nth], false)?);
            ensure!(
                text.starts_with(&after) && after.starts_with(&before),
                "the chat template changes earlier text as turns are added, so the assistant's cannot be told; \
                 put it between {{% generation %}} and {{% endgeneration %}} in a `{NAME}` of your own"
            );
            spans.push(before.len()..after.len());
            if after.len() >= kept {
                break;
            }
        }
        let places = spans.iter().map(|span| {
            let first = tokens
                .offsets
                .partition_point(|&(start, end)| end <= span.start && start < span.start);
            first..tokens.offsets.partition_point(|&(start, _)| start < span.end)
        });
        let places = places.collect();
        Ok((tokens, places))
    }
}

/// A cell of a CSV file has them as JSON.
pub fn turns(cell: Cell) -> Result<Vec<Json>> {
    const FORM: &str = r#"a chat is a list such as [{"role": "user", "content": "Hello"}]"#;
    let turns: Vec<Map<_, _>> = match cell {
        Cell::Text(text) => serde_json::from_str(&text)
            .map_err(|_| Error::new(format!("it is `{}`; {FORM}", excerpt(&text))))?,
        other => serde_json::from_value(other.into_json())
            .map_err(|why| Error::new(format!("{why}; {FORM}")))?,
    };
    ensure!(!turns.is_empty(), "the chat is empty");
    let checked = turns.into_iter().zip(1..).map(|(mut turn, number)| {
        // Parquet gives every turn the keys that any has.
        turn.retain(|_, value| !value.is_null());
        let has_role = turn.get("role").is_some_and(Json::is_string);
        let says_something = turn.contains_key("content") || turn.contains_key("tool_calls");
        ensure!(has_role && says_something, "turn {number} needs a `role` and a `content`");
        Ok(turn.into())
    });
    checked.collect()
}

fn is_assistant(turn: &Json) -> bool {
    turn["role"] == "assistant"
}

fn refusal(why: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, why.to_string())
}

/// As Python's `json.dumps`. Jinja's own filter would escape for HTML.
fn to_json(value: Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(|width| " ".repeat(width.into()));
    let is_unicode = options.get::<Option<bool>>("ensure_ascii")? != Some(true);
    is_unicode.then_some(()).ok_or_else(|| refusal("`ensure_ascii` is not supported"))?;
    options.assert_all_used()?;
    let (mut bytes, style) = (
        Vec::new(),
        serde_json::ser::PrettyFormatter::with_indent(indent.as_deref().unwrap_or("").as_bytes()),
    );
    value
        .serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, style))
        .map_err(refusal)?;
    let text = String::from_utf8(bytes).map_err(refusal)?;
    // A line break within a string is escaped, so these are all between values.
    Ok(if indent.is_some() { text } else { text.replace(",\n", ", ").replace('\n', "") })
}

/// transformers' `{% generation %}` blocks, as filter blocks.
fn with_marks(source: &str) -> String {
    let tags = source.split("{%").map(|piece| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            "generation" => piece.replacen(tag, "filter generation", 1),
            "endgeneration" => piece.replacen(tag, "endfilter", 1),
            _ => piece.to_owned(),
        }
    });
    Vec::from_iter(tags).join("{%")
}

fn without_marks(marked: &str) -> (String, Vec<Range<usize>>) {
    let (mut text, mut spans) = (String::new(), Vec::new());
    for piece in marked.split(MARKS[0]) {
        let (own, rest) = piece.split_once(MARKS[1]).unwrap_or(("", piece));
        spans.extend((!own.is_empty()).then(|| text.len()..text.len() + own.len()));
        text.extend([own, rest]);
    }
    (text, spans)
}
