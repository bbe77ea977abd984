//! Starting weights: a safetensors file, matched to the model by name and shape.

mod advice;
mod formats;
mod header;
mod matching;
mod reader;
mod setting;
mod values;

use std::fmt::Display;
use std::path::Path;

use trainer_base::limits::Time;
use trainer_base::text::{clipped, printable};
use trainer_graph::Layout;
use wildmatch::WildMatch;

use self::header::Header;
use self::matching::Matching;
use self::reader::Reader;
pub use self::setting::Pretrained;

/// Names listed of each kind of mismatch. A run that goes on lists more: it has no other record.
const LISTED_IN_REFUSAL: usize = 10;
const LISTED_IN_WARNING: usize = 100;

#[derive(Debug)]
pub struct Loaded {
    /// How many tensors came from the file.
    pub taken: usize,
    /// Printable lines on what did not match. There are none in strict mode.
    pub left: Vec<String>,
}

/// Why a file cannot be used. The text is printable, and leaves naming the file to the caller.
#[derive(Debug)]
pub struct Rejection {
    pub why: String,
    pub lines: Vec<String>,
}

impl Rejection {
    fn new(why: impl Display) -> Self {
        Self { why: shown(why.to_string()), lines: Vec::new() }
    }

    fn with_lines(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.lines.extend(lines.into_iter().map(shown));
        self
    }
}

/// Names come from the file, so they may be of any length and hold anything.
fn shown(text: String) -> String {
    printable(&clipped(text))
}

impl Pretrained {
    /// Overwrites the parts of `state` that the file at `path` has values for.
    /// After a rejection, `state` may hold some of them.
    pub fn load(
        &self,
        path: &Path,
        layout: &Layout,
        state: &mut [f32],
        io: Time,
    ) -> Result<Loaded, Rejection> {
        let file = Reader::open(path, io)?;
        let header = Header::read(&file)?;
        let ignored: Vec<_> = self.ignore.iter().map(|pattern| WildMatch::new(pattern)).collect();
        let matching = Matching::new(&header.tensors, &self.prefixes, &ignored, layout.slots())?;
        let left = self.judge(&matching)?;
        values::read(&file, header.data_start, &matching.taken, state)?;
        let loaded = matching.taken.iter().map(|pair| pair.wanted.variable.name.as_str());
        layout.settle_copies(state, &loaded.collect());
        Ok(Loaded { taken: matching.taken.len(), left })
    }

    /// Gives the lines on what did not match, if the run may go on without it.
    fn judge(&self, matching: &Matching) -> Result<Vec<String>, Rejection> {
        // Counts have one shape in every model, so they say nothing about the fit.
        let any_fits = matching.taken.iter().any(|pair| !pair.wanted.counter);
        if any_fits && matching.is_whole() {
            return Ok(Vec::new());
        }
        let mut advice = Vec::new();
        if let Some((prefixes, gain)) = advice::better_prefixes(matching, &self.prefixes) {
            advice.push(format!("To match {gain} more by prefix, write under [model]:"));
            advice.push(Self { prefixes, ..self.clone() }.to_toml());
        } else if any_fits && self.strict {
            advice.push("To load only what fits, as for a new head, write under [model]:".into());
            advice.push(Self { strict: false, ..self.clone() }.to_toml());
        }
        if any_fits && !self.strict {
            let lines = matching.mismatches(LISTED_IN_WARNING);
            return Ok(lines.into_iter().chain(advice).map(shown).collect());
        }
        let verdict = if any_fits { "it does not fit" } else { "nothing in it fits" };
        Err(Rejection::new(format_args!("{verdict} the model: {}", matching.totals()))
            .with_lines(matching.mismatches(LISTED_IN_REFUSAL))
            .with_lines(advice))
    }
}
