//! The label column as classes or as regression targets.
//!
//! Which of the two it holds is known only after the last row, so each row stores both readings.

use std::collections::HashMap;

use trainer_sdk::prelude::*;
use unicode_normalization::UnicodeNormalization;

use crate::excerpt;
use crate::numbers::{Numbers, is_missing};
use crate::table::Cell;

pub const MAX_CLASSES: usize = 1 << 18;
/// Whole numbers below this are always class numbers. Larger ones are if a tenth of them occur.
const ALWAYS_CLASS_NUMBERS: usize = 1000;
/// Above this, an f64 cannot tell neighbouring whole numbers apart.
const MAX_WHOLE: f64 = (1u64 << 53) as f64;
const USE_REGRESSION: &str = "if the label is a continuous value, set task = \"regression\"";
const USE_CLASSIFICATION: &str = "if the labels name classes, set task = \"classification\"";

/// Whether labels are classes (`"classification"`) or continuous values (`"regression"`). `"auto"`
/// decides by the labels that occur.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    #[default]
    Auto,
    Classification,
    Regression,
}

/// One row's label.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Label {
    /// Which of the distinct labels it is.
    id: u32,
    quantity: f32,
}

impl Label {
    pub const NONE: Self = Self { id: u32::MAX, quantity: 0.0 };

    pub fn to_words(self) -> [[u8; 4]; 2] {
        [self.id.to_le_bytes(), self.quantity.to_le_bytes()]
    }

    pub fn from_words([id, quantity]: [[u8; 4]; 2]) -> Self {
        Self { id: u32::from_le_bytes(id), quantity: f32::from_le_bytes(quantity) }
    }
}

/// What the labels turned out to be.
#[derive(Serialize, Deserialize)]
pub enum Target {
    Classes { names: Vec<String>, class_of_id: Vec<i64> },
    Quantity,
}

impl Target {
    pub fn field(&self) -> Field {
        match self {
            Self::Classes { names, .. } => Field::class("target", names.clone()),
            Self::Quantity => Field::tensor("target", DType::Float32, &[1]),
        }
    }

    pub fn tensor(&self, Label { id, quantity }: Label) -> Tensor {
        match self {
            Self::Classes { class_of_id, .. } => {
                Tensor::scalar(class_of_id.get(id as usize).copied().unwrap_or(Field::NO_CLASS))
            }
            Self::Quantity => Tensor::vector(vec![quantity]),
        }
    }
}

/// The training set's field of that name, if this is another set.
pub fn trained<'a>(role: &'a Role, field: &str) -> Option<&'a Field> {
    role.training.as_ref()?.field(field).ok()
}

/// The classes "0", "1" and so on.
pub fn numbered(classes: usize) -> Vec<String> {
    (0..classes).map(|class| class.to_string()).collect()
}

/// The classes of a `target` that has a class number at each place: the training set's, or else
/// as many as the largest needs.
pub fn classes_up_to(largest: i64, role: &Role) -> Result<Vec<String>> {
    let known = trained(role, "target").map(|target| target.classes.clone());
    let most = known.as_ref().map_or(MAX_CLASSES, Vec::len);
    ensure!(largest < most as i64, "it has class {largest}, and there can be only {most} classes");
    Ok(known.unwrap_or_else(|| numbered(largest.max(0) as usize + 1)))
}

/// One spelling for text that looks alike: macOS stores accents apart from their letters.
pub fn composed(text: &str) -> String {
    if text.is_ascii() { text.to_owned() } else { text.nfc().collect() }
}

/// The labels read so far.
#[derive(Default)]
pub struct Labels {
    task: Task,
    /// The training set's classes, if this is another set or its file names them. Their places are
    /// the ids.
    trained: Vec<String>,
    may_be_absent: bool,
    /// The label that the loss ignores.
    ignored: Option<i64>,
    ids: HashMap<String, u32>,
    /// Each word among the labels, by its [`plain_spelling`].
    spellings: HashMap<String, String>,
    /// Set where a training set's file names its classes: whether any row has had one.
    has_named_class: Option<bool>,
    first_number_line: Option<u64>,
    first_word_line: Option<u64>,
}

impl Labels {
    pub fn new(task: Task, role: &Role) -> Result<Self> {
        let ignored = host::attributes::of_field("target").ignore_index;
        let Some(target) = trained(role, "target") else {
            return Ok(Self { task, ignored, ..Self::default() });
        };
        let trained = target.classes.clone();
        let own = if trained.is_empty() { Task::Regression } else { Task::Classification };
        ensure!(
            [Task::Auto, own].contains(&task),
            key = "task",
            "it differs from the training set's task"
        );
        let ids = trained.iter().cloned().zip(0..).collect();
        let may_be_absent = role.mode == Mode::Predict;
        Ok(Self { task: own, trained, may_be_absent, ignored, ids, ..Self::default() })
    }

    /// In prediction, a label that is missing or new is none, and no error.
    pub fn read(&mut self, cell: &str, line: u64, numbers: &mut Numbers) -> Result<Label> {
        let label = if cell.is_ascii() {
            self.read_strictly(cell, line, numbers)
        } else {
            self.read_strictly(&composed(cell), line, numbers)
        };
        if self.may_be_absent { label.or(Ok(Label::NONE)) } else { label }
    }

    fn read_strictly(&mut self, cell: &str, line: u64, numbers: &mut Numbers) -> Result<Label> {
        if self.task == Task::Regression {
            let quantity =
                numbers.read_finite(cell, line, "the other labels are regression targets")?;
            return Ok(Label { quantity, ..Label::NONE });
        }
        ensure!(!cell.is_empty(), "the label is empty; fill it in, or remove the row");
        let number = numbers.read(cell, line)?;
        let whole = number.filter(|number| number.fract() == 0.0 && number.abs() < MAX_WHOLE);
        let quantity = number.unwrap_or_default() as f32;
        let id = match whole.map(|whole| whole as i64) {
            Some(whole) if whole == Field::NO_CLASS || self.ignored == Some(whole) => {
                Label::NONE.id
            }
            whole => {
                if self.task == Task::Auto {
                    self.infer_task(cell, number, line)?;
                }
                // `1`, `1.0` and `01` are one class.
                self.id(whole.map(|whole| whole.to_string()).as_deref().unwrap_or(cell))?
            }
        };
        Ok(Label { id, quantity })
    }

    /// As [`read`](Self::read), from a format that has no decimal commas.
    pub fn read_plain(&mut self, text: &str, line: u64) -> Result<Label> {
        self.read(text.trim(), line, &mut Numbers::new(Some('.'), ','))
    }

    /// `names` are those of the classes, if the file has them.
    pub fn read_cell(&mut self, cell: &Cell, names: Option<&[String]>, line: u64) -> Result<Label> {
        match (cell, names) {
            (Cell::Number(class), Some(names)) => self.read_named(*class, names, line),
            (Cell::Number(number), None) => self.read_plain(&format!("{number:?}"), line),
            (Cell::Text(text), _) => self.read_plain(text, line),
            (Cell::Missing, _) => self.read_plain("", line),
            (other, _) => bail!("it is {}, which cannot be a label", other.kind()),
        }
    }

    /// A label that is a place among `names`, which its file gives; -1 is none.
    pub fn read_named(&mut self, number: f64, names: &[String], line: u64) -> Result<Label> {
        if self.trained.is_empty() && self.ids.is_empty() && self.task != Task::Regression {
            ensure!(names.len() <= MAX_CLASSES, "there are over {MAX_CLASSES} classes");
            (self.task, self.has_named_class) = (Task::Classification, Some(false));
            (self.trained, self.ids) = (names.to_vec(), names.iter().cloned().zip(0..).collect());
        }
        if [-1, Field::NO_CLASS].contains(&(number as i64)) && self.task != Task::Regression {
            return Ok(Label::NONE);
        }
        let (place, as_text) = (number as usize, format!("{number:?}"));
        let name = names.get(place).filter(|_| place as f64 == number);
        self.has_named_class = self.has_named_class.map(|_| true);
        match name {
            _ if self.task == Task::Regression => self.read_plain(&as_text, line),
            // Two classes may have one name, as in ImageNet.
            Some(name) if self.trained.get(place) == Some(name) => {
                Ok(Label { id: place as u32, ..Label::NONE })
            }
            Some(name) if self.ids.contains_key(name) => self.read_plain(name, line),
            // The training set's file named no classes.
            Some(_) if self.ids.contains_key(&place.to_string()) => self.read_plain(&as_text, line),
            Some(name) => self.read_plain(name, line),
            None => bail!("it has class {number}, and the file names only {}", names.len()),
        }
    }

    /// A fraction settles the task. A word among numbers is more likely a typo than a class.
    fn infer_task(&mut self, cell: &str, number: Option<f64>, line: u64) -> Result<()> {
        let usable = !is_missing(cell) && number.is_none_or(|number| (number as f32).is_finite());
        ensure!(usable, "`{}` is missing or not finite; {USE_CLASSIFICATION}", excerpt(cell));
        let own =
            if number.is_some() { &mut self.first_number_line } else { &mut self.first_word_line };
        own.get_or_insert(line);
        if let (Some(number), Some(word)) = (self.first_number_line, self.first_word_line) {
            bail!(
                "`{}` mixes numbers (line {number}) and words (line {word}); {USE_CLASSIFICATION}",
                excerpt(cell)
            );
        }
        if number.is_some_and(|number| number.fract() != 0.0) {
            self.task = Task::Regression;
        }
        Ok(())
    }

    fn id(&mut self, name: &str) -> Result<u32> {
        if let Some(&id) = self.ids.get(name) {
            return Ok(id);
        }
        ensure!(self.trained.is_empty(), "the training set has no class `{}`", excerpt(name));
        ensure!(
            self.ids.len() < MAX_CLASSES,
            "there are over {MAX_CLASSES} classes; {USE_REGRESSION}"
        );
        if self.task == Task::Auto
            && self.first_word_line.is_some()
            && let Some(other) = self.spellings.insert(plain_spelling(name), name.to_owned())
        {
            bail!(
                "`{}` and `{}` look like one label spelt in two ways; make them alike, or set \
                 task = \"classification\" to keep them apart",
                excerpt(&other),
                excerpt(name)
            );
        }
        let id = self.ids.len() as u32;
        self.ids.insert(name.to_owned(), id);
        Ok(id)
    }

    pub fn finish(self, path: &str, rows: u64) -> Result<Target> {
        if self.task == Task::Regression {
            return Ok(Target::Quantity);
        }
        ensure!(self.has_named_class != Some(false), "{path}: no row has a class");
        if !self.trained.is_empty() {
            let class_of_id = (0..self.trained.len() as i64).collect();
            return Ok(Target::Classes { names: self.trained, class_of_id });
        }
        let distinct = self.ids.len();
        ensure!(distinct > 0, "{path}: no row has a class");
        if self.task == Task::Auto && distinct > 20 && distinct as u64 > rows / 2 {
            host::warn(format!("{path}: {rows} rows have {distinct} classes; {USE_REGRESSION}"));
        }
        let names = class_names(self.ids.keys().cloned().collect());
        let mut class_of_id = vec![Field::NO_CLASS; distinct];
        for (name, class) in names.iter().zip(0..) {
            if let Some(&id) = self.ids.get(name) {
                class_of_id[id as usize] = class;
            }
        }
        Ok(Target::Classes { names, class_of_id })
    }
}

/// A label without the differences that typing brings: case, a trailing dot, the form of an accent.
pub(crate) fn plain_spelling(label: &str) -> String {
    label.nfkc().flat_map(char::to_lowercase).collect::<String>().trim_end_matches('.').to_owned()
}

/// "0" to the largest if the labels are class numbers, or else the labels in order.
fn class_names(mut labels: Vec<String>) -> Vec<String> {
    let largest =
        labels.iter().try_fold(0, |largest: u32, label| Some(largest.max(label.parse().ok()?)));
    let dense_below = (10 * labels.len()).clamp(ALWAYS_CLASS_NUMBERS, MAX_CLASSES);
    if let Some(largest) = largest.filter(|&largest| (largest as usize) < dense_below) {
        return numbered(largest as usize + 1);
    }
    labels.sort_by_cached_key(|label| (label.parse::<i64>().unwrap_or(i64::MAX), label.clone()));
    labels
}
