//! The checks by name, how to fix a plugin that fails each, and their results.

use serde::Serialize;
use trainer_base::output::print_line;
use trainer_base::text::printable;
use trainer_base::{Fault, FaultKind};
use trainer_config::schema::Keys;
use trainer_core::Dependence;
use trainer_sandbox::Kind;

use crate::failure::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    Contract,
    Imports,
    Keys,
    Opens,
    Config,
    Samples,
    Geometry,
    Modes,
    Indices,
    Graph,
    Parameters,
    Twice,
    Alone,
    Padding,
    Labels,
    Totals,
    Gradient,
    Large,
    Sums,
    Ignored,
    Shuffle,
    Records,
    Direction,
    Rates,
    Groups,
    Fresh,
    Order,
    State,
    Memory,
    Time,
}

impl Check {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn advice(self) -> &'static str {
        match self {
            Self::Contract => {
                "build it with this trainer's `trainer plugin build`, and export a kind"
            }
            Self::Imports => {
                "drop the library that needs that import, or turn off its JavaScript, HTTP or thread \
                 features; a plugin gets only trainer's interfaces and WASI 0.2"
            }
            Self::Keys => {
                "give the JSON Schema of an object from `schema`, and use none of the host's keys"
            }
            Self::Opens => {
                "make `open` accept this table and data, or pass a --config that suits it"
            }
            Self::Config => {
                "check every key in `open`, and return an error for one that is unknown, missing or \
                 out of range"
            }
            Self::Samples => {
                "make each sample finite, its own, and as described in each field's name, type, shape \
                 and range; mark a field that varies or may be absent"
            }
            Self::Geometry => "move `boxes`, and a mask in `target`, just as `input` moves",
            Self::Modes => {
                "take evaluation and prediction as well as training; samples to predict have no labels"
            }
            Self::Indices => {
                "keep each index below `epoch.dataset_length`, and set `distinct` only if none comes twice"
            }
            Self::Graph => {
                "declare the same variables for any batch size, all of them in the training graph, and \
                 let each node refer to earlier ones of the right shape"
            }
            Self::Parameters => {
                "use the input and each parameter on the way to an output, or declare that parameter \
                 frozen; start hidden layers at random"
            }
            Self::Twice => {
                "draw at random only in training, as `nn::dropout` does; or declare that it depends on \
                 `randomness`"
            }
            Self::Alone => {
                "mix nothing along the batch axis, and use running statistics in evaluation; or \
                 declare that it depends on `batch`"
            }
            Self::Padding => {
                "pad classes with -100, and mask by the field's `.lengths`; or declare that it \
                 depends on `padding`"
            }
            Self::Labels => {
                "read labels, and later tokens, only in the loss; or declare that it depends on `target`"
            }
            Self::Totals => "give a finite number for each total that the objective names",
            Self::Gradient => {
                "return the gradient of each term's sum, not of its mean and without its weight, for \
                 each output that it depends on"
            }
            Self::Large => {
                "subtract the largest score before `exp`, and take no logarithm of a probability; \
                 keep the gradient true to the value there too"
            }
            Self::Ignored => {
                "leave such samples out of every sum, count and gradient; or declare that it depends \
                 on `unlabelled`"
            }
            Self::Shuffle => {
                "give per-sample values in the order of the samples, and let no total depend on that; \
                 a metric may declare that it depends on `order`"
            }
            Self::Sums => {
                "return sums and counts, which the host divides; if samples do affect each other's \
                 loss, declare the objective `coupled`"
            }
            Self::Records => "give one JSON value per sample, and metrics that are finite",
            Self::Direction => {
                "give each figure the right one of `WhenHigher` and `WhenLower`, and go by that in a \
                 scheduler"
            }
            Self::Groups => "give each group a learning rate, in order, from its own `rate`",
            Self::Rates => {
                "give each group a finite learning rate of 0 or more, at every step of the run, and not always 0"
            }
            Self::Fresh => {
                "keep nothing from one call to the next: draw randomness from the key, read no \
                 clock, and reset the accumulator in `finish`"
            }
            Self::Order => {
                "let an answer follow from its own sample or position and its key, not from other \
                 calls or the rest of this one; `index` and `save` must change nothing"
            }
            Self::State => {
                "put all that the answers depend on into `save`, and read it in `restore`"
            }
            Self::Memory => "free what each call allocates, its arguments too, and bound any cache",
            Self::Time => {
                "end the loop or the wait; in work that is only long, report progress to the host"
            }
        }
    }
}

/// With a pass, what was tried.
pub type CheckResult = Result<String, Failure>;

/// Skips a check of what the plugin says that it means to do.
pub fn unless_declared(keys: &Keys, dependence: Dependence) -> Result<(), Failure> {
    match keys.depends_on.contains(&dependence) {
        true => Err(Failure::Skip("it declares that it depends on this")),
        false => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
}

#[derive(Clone, Serialize)]
pub struct Finding {
    /// `None` for a check of the whole file.
    pub kind: Option<Kind>,
    /// The dotted key of the plugin's table.
    pub table: Option<String>,
    pub check: Check,
    pub status: Status,
    pub message: String,
    /// The sample and the backtrace, where they are known.
    pub details: Vec<String>,
    pub advice: Option<&'static str>,
}

impl Finding {
    pub fn print(&self) {
        let status = match self.status {
            Status::Passed => "ok",
            Status::Failed => "FAILED",
            Status::Skipped => "skipped",
        };
        let advice = self.advice.map(|advice| format!("To fix it, {advice}."));
        print_row(status, &self.check.name(), &self.message, self.details.iter().chain(&advice));
    }
}

/// What a plugin does, where only its author knows whether that is right.
#[derive(Clone, Serialize)]
pub struct Fact {
    pub kind: Option<Kind>,
    pub table: Option<String>,
    pub fact: &'static str,
    pub message: String,
    pub details: Vec<String>,
}

impl Fact {
    pub fn print(&self) {
        print_row("fact", self.fact, &self.message, self.details.iter());
    }
}

fn print_row<'a>(
    status: &str,
    name: &str,
    message: &str,
    details: impl Iterator<Item = &'a String>,
) {
    print_line(format_args!("  {status:8}{name:12}{}", printable(message)));
    details.for_each(|detail| print_line(format_args!("{:22}{}", "", printable(detail))));
}

/// The checks of one table, or of the whole file.
#[derive(Clone, Default)]
pub struct CheckLog {
    pub kind: Option<Kind>,
    pub table: Option<String>,
    pub findings: Vec<Finding>,
    pub facts: Vec<Fact>,
    /// A call that failed. It would fail every later check too, so those are skipped.
    pub halted_by: Option<Fault>,
}

impl CheckLog {
    pub fn note(&mut self, fact: &'static str, message: impl ToString, details: Vec<String>) {
        let (kind, table, message) = (self.kind, self.table.clone(), message.to_string());
        self.facts.push(Fact { kind, table, fact, message, details });
    }

    pub fn check(&mut self, check: Check, run: impl FnOnce() -> CheckResult) {
        self.obtain(check, || Ok(((), run()?)));
    }

    /// As [`check`](Self::check), for one that gives what later checks need.
    pub fn obtain<T>(
        &mut self,
        mut check: Check,
        run: impl FnOnce() -> Result<(T, String), Failure>,
    ) -> Option<T> {
        let outcome = match self.halted_by {
            Some(_) => Err(Failure::Skip("an earlier call failed")),
            None => run(),
        };
        let (mut value, mut details) = (None, Vec::new());
        let (status, message) = match outcome {
            Ok((obtained, message)) => {
                value = Some(obtained);
                (Status::Passed, message)
            }
            Err(Failure::Skip(why)) => (Status::Skipped, why.into()),
            Err(Failure::BadInput(error)) => (Status::Failed, error.to_string()),
            Err(Failure::Wrong(message)) => (Status::Failed, message),
            Err(Failure::Fault(fault)) => {
                check = match fault.kind {
                    FaultKind::PluginTimeout => Check::Time,
                    FaultKind::PluginMemory => Check::Memory,
                    _ => check,
                };
                details.extend(fault.details());
                let key = fault.key.as_ref().map(|key| format!(" (key `{key}`)"));
                let message = format!("{}{}", fault.message, key.unwrap_or_default());
                self.halted_by = Some(fault);
                (Status::Failed, message)
            }
        };
        // The check's advice does not help with a call that fails by itself.
        let is_own = |fault: &Fault| {
            matches!(fault.kind, FaultKind::PluginError | FaultKind::PluginTrap | FaultKind::Io)
        };
        let advice = (status == Status::Failed).then(|| match &self.halted_by {
            Some(fault) if is_own(fault) && check != Check::Opens => "find why that call fails",
            _ => check.advice(),
        });
        let (kind, table) = (self.kind, self.table.clone());
        self.findings.push(Finding { kind, table, check, status, message, details, advice });
        value
    }

    /// The plugin's own error, if that may only say that its table or data do not suit it.
    pub fn declined(&self) -> Option<&Fault> {
        use Check::{Graph, Indices, Opens, Records, Samples, Totals};
        let takes_data = !matches!(self.kind, Some(Kind::Dataset | Kind::Scheduler));
        let first = self.findings.iter().find(|it| it.status == Status::Failed)?.check;
        let is_early = first == Opens
            || takes_data && matches!(first, Samples | Indices | Graph | Totals | Records);
        let is_own = |fault: &&Fault| matches!(fault.kind, FaultKind::PluginError | FaultKind::Io);
        self.halted_by.as_ref().filter(is_own).filter(|_| is_early)
    }

    pub fn has_passed(&self, check: Check) -> bool {
        self.findings.iter().any(|it| it.check == check && it.status == Status::Passed)
    }
}
