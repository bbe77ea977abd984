//! One table of a config, and the data that reaches it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use trainer_base::{ConfigError, Fault, Limits};
use trainer_core::{Batch, Description, Field, Key, Mode, Role};
use trainer_loader::{Load, Pipeline, Source};
use trainer_sandbox::{Binding, Dataset};
use trainer_setup::Resolved;

use crate::batches::numbers;

pub const TRAIN: &str = "data.train";
pub const EVAL: &str = "data.eval";
/// The samples that are looked through for ones with a target.
const SPARES: u64 = 1000;

pub struct Harness {
    pub resolved: Rc<Resolved>,
    /// The plugin that is tried, with its table.
    pub subject: Binding,
    /// The dotted key of that table.
    pub key: String,
    pub title: String,
    /// The config is not the author's, so it shows nothing of what they mean.
    pub is_synthetic: bool,
    /// A model starts from `model.weights`. Checks do without them, since they may be a download.
    pub loads_weights: bool,
    /// How long a pass over samples, classes, epochs or steps may take, if there is a limit.
    pub patience: Option<Duration>,
    /// By key. An index may take long to build.
    pub(super) datasets: RefCell<HashMap<String, Source>>,
}

impl Harness {
    pub(super) fn new(resolved: Rc<Resolved>, key: String, title: String) -> Self {
        let (subject, datasets) = (resolved.bind(&key), RefCell::default());
        let (is_synthetic, loads_weights, patience) = Default::default();
        Self { resolved, subject, key, title, is_synthetic, loads_weights, patience, datasets }
    }

    pub fn limits(&self) -> Limits {
        self.resolved.config.limits
    }

    pub fn seed(&self) -> Key {
        Key(self.resolved.config.seed)
    }

    /// Starts a pass, and gives whether there is still time for it.
    pub fn timer(&self) -> impl Fn() -> bool + use<> {
        let (began, patience) = (Instant::now(), self.patience);
        move || patience.is_none_or(|most| began.elapsed() < most)
    }

    pub fn bind(&self, key: &str) -> Binding {
        if key == self.key { self.subject.clone() } else { self.resolved.bind(key) }
    }

    /// The set that a dataset's or a transform's table belongs to.
    pub fn set(&self) -> &'static str {
        if self.key.starts_with(EVAL) { EVAL } else { TRAIN }
    }

    /// For a transform: how many come before it.
    pub fn place(&self) -> usize {
        self.key.rsplit('.').next().and_then(|it| it.parse().ok()).unwrap_or(0)
    }

    /// Builds a dataset's index. Any but a training set is told what that has.
    pub fn index(&self, dataset: &Binding, mode: Mode) -> Result<Source, Fault> {
        let (mut dataset, mut role) = (dataset.clone(), self.resolved.role(TRAIN, None));
        if mode != Mode::Train {
            let training = self.pipeline(TRAIN, 0)?;
            role = Role { mode, ..self.resolved.role(EVAL, Some(training.raw_description())) };
            for (name, trained) in training.raw_attributes() {
                dataset.fields.entry(name.clone()).or_default().statistics =
                    trained.statistics.clone();
            }
            dataset.fields.entry("input".into()).or_default().statistics.get_or_insert_default();
        }
        let (index, limits) = (Dataset::build_index(&dataset, &role, None)?, self.limits());
        Ok(Source { dataset, role, index, subset: None, transforms: Vec::new(), limits })
    }

    /// A dataset with the first so many of its transforms. A holdout is all of the training set.
    pub fn source(&self, set: &str, transforms: usize) -> Result<Source, Fault> {
        let is_own = set == EVAL && self.resolved.config.data.holdout().is_none();
        let (key, mode) = if is_own { (EVAL, Mode::Evaluate) } else { (TRAIN, Mode::Train) };
        let known = self.datasets.borrow().get(key).cloned();
        let source = known.map_or_else(|| self.index(&self.bind(key), mode), Ok)?;
        self.datasets.borrow_mut().insert(key.into(), source.clone());
        let bind = |nth| self.bind(&format!("{set}.transforms.{nth}"));
        Ok(Source { transforms: (0..transforms).map(bind).collect(), ..source })
    }

    pub fn whole_source(&self, set: &str) -> Result<Source, Fault> {
        self.source(set, self.resolved.table(set).transforms.len())
    }

    pub fn pipeline(&self, set: &str, transforms: usize) -> Result<Pipeline, Fault> {
        Pipeline::open(&self.source(set, transforms)?)
    }

    /// Whether evaluation and prediction take the training transforms that draw nothing at random.
    pub fn evaluates_with_training_transforms(&self) -> bool {
        let data = &self.resolved.config.data;
        data.eval.as_ref().is_none_or(|it| it.transforms.is_empty() && data.holdout().is_some())
    }

    /// The samples as the model gets them in that mode.
    pub fn data(&self, mode: Mode) -> Result<Pipeline, Fault> {
        if mode != Mode::Train && !self.evaluates_with_training_transforms() {
            return Pipeline::open(&self.whole_source(EVAL)?);
        }
        let all = self.whole_source(TRAIN)?;
        let is_taken = |&nth: &usize| {
            let so_far = || Source { transforms: all.transforms[..=nth].into(), ..all.clone() };
            mode == Mode::Train || !so_far().ends_at_random()
        };
        let taken =
            (0..all.transforms.len()).filter(is_taken).map(|nth| all.transforms[nth].clone());
        Pipeline::open(&Source { transforms: taken.collect(), ..all.clone() })
    }

    pub fn load(&self, indices: &[u64]) -> Load {
        let places = indices.iter().copied().map(Some).collect();
        Load { places, epoch_key: self.seed(), position: indices[0] >> 1, ..Load::default() }
    }

    /// Micro-batches of these sizes, from all over a set. Where few samples have a target, every
    /// other one is sought among those that do.
    pub fn batches(&self, set: &mut Pipeline, sizes: &[usize]) -> Result<Vec<Batch>, Fault> {
        let Description { length, .. } = *set.description();
        let mut all = spread(length, &[sizes.iter().sum()]).concat();
        // A set may be sorted by class.
        Key(0).stream().shuffle(&mut all);
        let mut is_unlabelled = |index: u64| {
            let lone = set.load(&self.load(&[index])).unwrap_or_default();
            let marks = [Some(Field::NO_CLASS), self.resolved.config.ignore_index()];
            let is_mark = |target: f64| marks.iter().flatten().any(|&mark| mark as f64 == target);
            lone.tensor("target").is_ok_and(|it| numbers(it).into_iter().all(is_mark))
        };
        let mut spares = (0..length.min(SPARES)).map(|nth| Key(1).permute(length, nth));
        for index in all.iter_mut().step_by(2) {
            if is_unlabelled(*index) {
                *index = spares.find(|&spare| !is_unlabelled(spare)).unwrap_or(*index);
            }
        }
        sizes.iter().map(|&size| set.load(&self.load(&all.split_off(all.len() - size)))).collect()
    }

    pub fn refuse(&self, fault: &Fault) -> ConfigError {
        let cause = format_args!("the rest of the config fails: {}", fault.message);
        ConfigError::new(&self.title, cause).with_lines(fault.details())
    }
}

/// Groups of indices of these sizes, evenly spaced from a set's first sample to its last.
pub fn spread(length: u64, sizes: &[usize]) -> Vec<Vec<u64>> {
    let gaps = (sizes.iter().sum::<usize>() as u128 - 1).max(1);
    let mut indices = (0..).map(|nth| (nth * u128::from(length - 1) / gaps) as u64);
    sizes.iter().map(|&size| indices.by_ref().take(size).collect()).collect()
}
