//! The checks by name, how to fix a plugin that fails each, and their results.

use serde::Serialize;
use trainer_base::output::print_line;
use trainer_base::{Fault, FaultKind};
use trainer_sandbox::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    Contract,
    Imports,
    Keys,
    Opens,
    Config,
    Samples,
    Indices,
    Graph,
    Parameters,
    Totals,
    Gradient,
    Sums,
    Records,
    Rates,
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
                "make the description and the samples agree in each field's name, type and shape; \
                 mark a field that varies or may be absent"
            }
            Self::Indices => {
                "keep each index below `epoch.dataset_length`, and set `distinct` only if none comes twice"
            }
            Self::Graph => {
                "declare the same variables for any batch size, all of them in the training graph, and \
                 let each node refer to earlier ones of the right shape"
            }
            Self::Parameters => {
                "use each parameter on the way to an output, or declare it frozen, or remove it"
            }
            Self::Totals => "give a finite number for each total that the objective names",
            Self::Gradient => {
                "return the gradient of each term's sum, not of its mean and without its weight, for \
                 each output that it depends on"
            }
            Self::Sums => {
                "return sums and counts, which the host divides; if samples do affect each other's \
                 loss, declare the objective `coupled`"
            }
            Self::Records => "give one JSON value per sample, and metrics that are finite",
            Self::Rates => {
                "give each group a finite learning rate of 0 or more, at every step of the run"
            }
            Self::Fresh => {
                "keep nothing from one call to the next: draw randomness from the key, read no \
                 clock, and reset the accumulator in `finish`"
            }
            Self::Order => {
                "let an answer follow from its own sample or position and its key, not from other \
                 calls or the rest of this one; `page` and `save` must change nothing"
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

/// Why a check did not pass.
pub enum Failure {
    /// A call failed.
    Fault(Fault),
    /// An answer is wrong.
    Wrong(String),
    /// The check does not apply.
    Skip(&'static str),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<trainer_core::Error> for Failure {
    fn from(error: trainer_core::Error) -> Self {
        Self::Wrong(error.message)
    }
}

/// With a pass, what was tried.
pub type CheckResult = Result<String, Failure>;

/// Returns [`Failure::Wrong`] with a formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::check::report::Failure::Wrong(format!($($message)+)));
        }
    };
}
pub(super) use require;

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
        let line = |text: &str| trainer_base::text::printable(text);
        print_line(format_args!("  {status:8}{:12}{}", self.check.name(), line(&self.message)));
        let advice = self.advice.map(|advice| format!("To fix it, {advice}."));
        for detail in self.details.iter().chain(&advice) {
            print_line(format_args!("{:22}{}", "", line(detail)));
        }
    }
}

/// The checks of one kind, or of the whole file.
#[derive(Clone)]
pub struct CheckLog {
    pub kind: Option<Kind>,
    pub findings: Vec<Finding>,
    /// A call that failed. It would fail every later check too, so those are skipped.
    pub halted_by: Option<Fault>,
}

impl CheckLog {
    pub fn new(kind: Option<Kind>) -> Self {
        Self { kind, findings: Vec::new(), halted_by: None }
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
        self.findings.push(Finding { kind: self.kind, check, status, message, details, advice });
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
