//! Starting weights: a safetensors or `torch.save` file, matched to the model by name and shape.

mod advice;
mod formats;
mod header;
mod matching;
mod reader;
mod setting;
pub(crate) mod shards;
mod stored;
mod torch;
mod values;
mod walk;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;

use trainer_base::limits::Time;
use trainer_base::text::{clipped, printable};
use trainer_checkpoint::float_type;
use trainer_graph::{ElementType, Layout, Slot, StoredTypes};
use wildmatch::WildMatch;

use self::matching::Matching;
use self::reader::Reader;
pub use self::setting::Pretrained;
use self::stored::{Tensors, known_dtype};

/// Names listed of each kind of mismatch. A run that continues lists more: it has no other record.
const LISTED_IN_ERROR: usize = 10;
const LISTED_IN_WARNING: usize = 100;

const COPY_AGAIN: &str = "Download or copy it again.";

/// Is given a variable's values.
pub type Take<'a> = &'a mut dyn FnMut(&Slot, &[f32]) -> std::io::Result<()>;

/// What a file has at the setting's `key`.
struct Contents {
    tensors: Tensors,
    /// Lines on a likelier key, if there is one.
    elsewhere: Vec<String>,
}

#[derive(Debug)]
pub struct Loaded {
    /// The variables that came from the file.
    pub taken: HashSet<String>,
    /// The names of the classes, if the file has them.
    pub classes: Option<Vec<String>>,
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

    fn damaged(how: impl Display) -> Self {
        Self::new(format_args!("it is damaged: {how}"))
    }

    fn cut_short(how: impl Display) -> Self {
        Self::new(format_args!("it is truncated: {how}")).with_lines([COPY_AGAIN.to_owned()])
    }

    fn wrong_checksum(name: &str) -> Self {
        Self::damaged(format_args!("`{name}` fails its checksum"))
            .with_lines([COPY_AGAIN.to_owned()])
    }

    /// For one file among several.
    fn of(self, path: &Path) -> Self {
        Self { why: shown(format!("{}: {}", path.display(), self.why)), ..self }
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
    /// Gives `take` each variable that `path` has values for. After a rejection, it may have had some.
    pub fn load(
        &self,
        path: &Path,
        layout: &Layout,
        take: Take,
        io: Time,
    ) -> Result<Loaded, Rejection> {
        let ((files, Contents { tensors, elsewhere }), ignored) =
            (self.open(path, layout, io)?, self.ignored());
        let matching = Matching::new(&tensors, &self.prefixes, &ignored, layout.slots())?;
        let left = self.judge(&matching, elsewhere)?;
        values::read(&files, &matching.taken, take)?;
        let taken = matching.taken.iter().map(|pair| pair.wanted.variable.name.clone()).collect();
        let classes = header::classes(
            &files[0],
            &files[0].read(0, files[0].length.min(formats::START_BYTES))?,
        );
        Ok(Loaded { taken, classes, left })
    }

    /// The narrowest type that holds each variable that `path` has values for.
    pub fn types(&self, path: &Path, layout: &Layout, io: Time) -> Result<StoredTypes, Rejection> {
        let ((_, Contents { tensors, .. }), ignored) =
            (self.open(path, layout, io)?, self.ignored());
        let matching = Matching::new(&tensors, &self.prefixes, &ignored, layout.slots())?;
        let types = matching.taken.iter().map(|pair| {
            let element = known_dtype(&pair.found.stored.dtype).and_then(float_type);
            (pair.wanted.variable.name.clone(), element.unwrap_or(ElementType::Float32))
        });
        Ok(types.collect())
    }

    fn ignored(&self) -> Vec<WildMatch> {
        self.ignore.iter().map(|pattern| WildMatch::new(pattern)).collect()
    }

    fn open(
        &self,
        path: &Path,
        layout: &Layout,
        io: Time,
    ) -> Result<(Vec<Reader>, Contents), Rejection> {
        let (files, index) = shards::open(path, io)?;
        let mut all = Contents { tensors: Tensors::new(), elsewhere: Vec::new() };
        for (nth, file) in files.iter().enumerate() {
            let named = |rejection: Rejection| {
                if file.path == path { rejection } else { rejection.of(&file.path) }
            };
            let Contents { tensors, elsewhere } =
                self.contents(file, layout.slots()).map_err(named)?;
            all.elsewhere.extend(elsewhere);
            for (name, mut stored) in tensors {
                stored.view.iter_mut().for_each(|view| view.storage.file = nth);
                if all.tensors.insert(name.clone(), stored).is_some() {
                    return Err(named(Rejection::new(format_args!(
                        "`{name}` is in another file too"
                    ))));
                }
            }
        }
        let mut listed = index.iter().flat_map(|it| &it.weight_map);
        match listed.find(|(name, _)| !all.tensors.contains_key(*name)) {
            Some((name, shard)) => {
                Err(Rejection::damaged(format_args!("`{name}` is not in {shard}")))
            }
            None => Ok((files, all)),
        }
    }

    fn contents(&self, file: &Reader, wanted: &[Slot]) -> Result<Contents, Rejection> {
        let start = file.read(0, file.length.min(formats::START_BYTES))?;
        if let Some(contents) = torch::read(file, &start, self, wanted)? {
            return Ok(contents);
        }
        let tensors = header::read(file, &start)?;
        if self.key.is_some() {
            let advice =
                "Remove the key. To strip a prefix from the names, use `prefixes`.".to_owned();
            return Err(
                Rejection::new("it is safetensors, which has no `key`").with_lines([advice])
            );
        }
        Ok(Contents { tensors, elsewhere: Vec::new() })
    }

    /// Gives the lines on what did not match, if the run may continue without it.
    fn judge(&self, matching: &Matching, elsewhere: Vec<String>) -> Result<Vec<String>, Rejection> {
        // Counts have one shape in every model, so they say nothing about the fit.
        let any_fits = matching.taken.iter().any(|pair| !pair.wanted.counter);
        if any_fits && matching.is_whole() {
            return Ok(Vec::new());
        }
        let mut advice = Vec::new();
        if !any_fits && !elsewhere.is_empty() {
            advice = elsewhere;
        } else if let Some((prefixes, gain)) = advice::better_prefixes(matching, &self.prefixes) {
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
            .with_lines(matching.mismatches(LISTED_IN_ERROR))
            .with_lines(advice))
    }
}
