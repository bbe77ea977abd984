//! Everything that a run reports. A [`Record`] is one line of `events.jsonl`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};
use trainer_base::{Fault, FaultKind, wall_clock};
use trainer_checkpoint::{Metrics, Status};

/// What a rank's time is split into.
pub const PHASES: [&str; 3] = ["loading", "compute", "waiting"];
/// The year 9000, in Unix seconds. Dates with five digits cannot be printed.
const LATEST_TIME: f64 = 2.2e11;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// In Unix seconds.
    pub time: f64,
    #[serde(flatten)]
    pub event: Event,
}

impl Record {
    pub fn now(event: Event) -> Self {
        Self { time: wall_clock().as_micros() as f64 / 1e6, event }
    }

    /// `None` for a line that is damaged, or of a kind that this release does not know.
    pub fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok().filter(|it: &Self| (0.0..LATEST_TIME).contains(&it.time))
    }

    /// The number of the fault on that line. It is quick on the other lines, which may be millions.
    pub fn fault_number(line: &[u8]) -> Option<u64> {
        str::from_utf8(line).ok().filter(|line| line.contains("fault"))?;
        if let Event::Fault(fault) = Self::parse(line)?.event { Some(fault.number) } else { None }
    }

    pub fn line(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).unwrap_or_default();
        line.push(b'\n');
        line
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Started(Started),
    Resumed {
        step: u64,
        path: String,
    },
    RankStarted {
        rank: usize,
        pid: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        node: Option<usize>,
    },
    RankJoined {
        rank: usize,
    },
    NodeJoined {
        node: usize,
        host: String,
        ranks: Vec<usize>,
    },
    Step(Step),
    Confusion(Confusion),
    Eval(Eval),
    Usage(Usage),
    Scored {
        samples: usize,
    },
    Revised {
        samples: u64,
    },
    Checkpoint {
        step: u64,
        path: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        best: Option<String>,
    },
    Fault(FaultReport),
    Recovered(Place),
    RolledBack {
        step: u64,
    },
    #[serde(rename = "set_aside")]
    SampleSkipped {
        data: String,
        sample: String,
        index: u64,
    },
    Warning {
        #[serde(skip_serializing_if = "Option::is_none")]
        rank: Option<usize>,
        message: String,
    },
    Ended {
        status: Status,
        step: u64,
    },
}

impl Event {
    pub fn begins_attempt(&self) -> bool {
        matches!(self, Self::Started(_) | Self::Resumed { .. })
    }

    /// Whether the ranks have finished a piece of work.
    pub fn is_work(&self) -> bool {
        matches!(self, Self::Step(_) | Self::Eval(_) | Self::Scored { .. } | Self::Revised { .. })
    }

    /// The last step that still counts, if the run continues from there.
    pub fn goes_back_to(&self) -> Option<u64> {
        match *self {
            Self::Started(Started { step, .. })
            | Self::Resumed { step, .. }
            | Self::RolledBack { step } => Some(step),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Started {
    pub parameters: u64,
    pub ranks: usize,
    pub device: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub libraries: Option<BTreeMap<String, String>>,
    /// Bytes per rank.
    pub memory_planned: u64,
    /// The config, by dotted key.
    pub hyperparameters: Map<String, Value>,
    pub step: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    pub step: u64,
    pub epoch: u64,
    /// `None` for a skipped step, as is `gradient_norm`.
    pub loss: Option<f64>,
    pub lr: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub group_lr: Vec<f64>,
    /// Of each moving average.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub decays: Vec<f64>,
    pub samples: usize,
    pub gradient_norm: Option<f64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    #[serde(flatten, serialize_with = "Step::serialize_metrics")]
    pub metrics: Metrics,
    #[serde(skip)]
    pub planned_steps: u64,
    /// Each rank that took part, and how many micro-batches it computed.
    #[serde(skip)]
    pub computed: Vec<(usize, usize)>,
}

impl Step {
    fn serialize_metrics<S: Serializer>(metrics: &Metrics, to: S) -> Result<S::Ok, S::Error> {
        let taken = "time event step epoch loss lr group_lr decays samples gradient_norm skipped";
        metrics.serialize_beside(taken, to)
    }

    /// All that can be drawn against steps, but the groups' learning rates.
    pub fn scalars(&self) -> impl Iterator<Item = (&str, f64)> {
        let own = [("loss", self.loss), ("lr", self.lr), ("gradient_norm", self.gradient_norm)];
        let own = own.into_iter().filter_map(|(name, value)| Some((name, value?)));
        own.chain(self.metrics.iter()).filter_map(drawable)
    }

    /// With the groups' numbers, from 1.
    pub fn group_rates(&self) -> impl Iterator<Item = (usize, f64)> {
        (1..).zip(self.group_lr.iter().copied()).filter_map(drawable)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Eval {
    pub step: u64,
    pub epoch: u64,
    pub samples: u64,
    pub skipped: u64,
    /// The loss, and then the others.
    #[serde(flatten, serialize_with = "Eval::serialize_metrics")]
    pub metrics: Metrics,
}

impl Eval {
    fn serialize_metrics<S: Serializer>(metrics: &Metrics, to: S) -> Result<S::Ok, S::Error> {
        metrics.serialize_beside("time event step epoch samples skipped", to)
    }

    pub fn scalars(&self) -> impl Iterator<Item = (&str, f64)> {
        self.metrics.iter().filter_map(drawable)
    }
}

/// Within `f32`'s range, which TensorBoard stores, and in which no sum of ours overflows.
fn drawable<K>((key, value): (K, f64)) -> Option<(K, f64)> {
    value.is_finite().then(|| (key, value.clamp(f32::MIN.into(), f32::MAX.into())))
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Confusion {
    pub step: u64,
    pub classes: Vec<String>,
    /// A row for each true class.
    pub counts: Vec<Vec<u64>>,
    /// How many rarer classes are not shown.
    pub omitted: u64,
}

/// Since the previous one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub step: u64,
    pub ranks: Vec<RankUsage>,
    pub plugins: Vec<PluginUsage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankUsage {
    pub rank: usize,
    pub loading: Seconds,
    pub compute: Seconds,
    pub waiting: Seconds,
    pub memory: Option<u64>,
}

impl RankUsage {
    /// In the order of [`PHASES`].
    pub fn seconds(&self) -> [f64; 3] {
        [self.loading.0, self.compute.0, self.waiting.0]
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PluginUsage {
    pub plugin: String,
    pub kind: String,
    pub seconds: Seconds,
}

/// Never negative, and never so many that a sum overflows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "f64")]
pub struct Seconds(pub f64);

impl From<f64> for Seconds {
    fn from(seconds: f64) -> Self {
        Self(seconds.clamp(0.0, LATEST_TIME))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FaultReport {
    pub number: u64,
    pub kind: FaultKind,
    pub message: String,
    #[serde(flatten)]
    pub place: Place,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backtrace: Vec<String>,
    #[serde(default)]
    pub notes: Vec<String>,
    /// The config key of the sample's dataset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
    #[serde(default)]
    pub ends_run: bool,
    /// As the terminal shows it.
    #[serde(skip)]
    pub text: String,
}

impl FaultReport {
    pub fn new(number: u64, fault: &Fault, data: Option<&str>, ends_run: bool) -> Self {
        Self {
            number,
            kind: fault.kind,
            message: fault.message.clone(),
            place: Place::of(fault),
            backtrace: fault.backtrace.clone(),
            notes: fault.notes.clone(),
            data: data.map(String::from),
            ends_run,
            text: fault.to_string(),
        }
    }
}

/// Where something happened, as far as that is known.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin_kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<u64>,
}

impl Place {
    pub fn of(fault: &Fault) -> Self {
        Self {
            step: fault.step,
            rank: fault.rank,
            plugin: fault.plugin.clone(),
            plugin_kind: fault.plugin_kind.clone(),
            sample: fault.sample.clone(),
            index: fault.index,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_documented_line_is_written_back_unchanged() {
        for line in include_str!("events.jsonl").split_inclusive('\n') {
            let record = Record::parse(line.as_bytes()).unwrap_or_else(|| panic!("{line}"));
            assert_eq!(String::from_utf8(record.line()).unwrap(), line);
        }
    }

    #[test]
    fn a_metric_whose_name_is_taken_gets_an_underscore() {
        let metrics = Metrics(["lr", "lr_", "skipped", "f1"].map(|it| (it.into(), 1.0)).into());
        let line =
            Record { time: 0.0, event: Event::Step(Step { metrics, ..Step::default() }) }.line();
        assert!(line.ends_with(b"\"lr_\":1.0,\"lr__\":1.0,\"skipped_\":1.0,\"f1\":1.0}\n"));
    }
}
