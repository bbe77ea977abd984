//! The seven kinds of plugin.

use std::fmt;

use trainer_base::text::clipped;
use trainer_base::{Fault, FaultKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Dataset,
    Transform,
    Sampler,
    Model,
    Loss,
    Metric,
    Scheduler,
}

impl Kind {
    pub const ALL: [Self; 7] = {
        use Kind::*;
        [Dataset, Transform, Sampler, Model, Loss, Metric, Scheduler]
    };

    /// As reports name a plugin: `dataset plugin "csv"`.
    pub fn title(self, plugin: &str) -> String {
        format!("{self} plugin {plugin:?}")
    }

    /// A fault of that plugin. `predicate` follows its title.
    pub fn blame(self, plugin: &str, kind: FaultKind, predicate: String) -> Fault {
        let mut fault =
            Fault::new(kind, format_args!("{}{}", self.title(plugin), clipped(predicate)));
        fault.plugin = Some(plugin.to_owned());
        fault.plugin_kind = Some(self.to_string());
        fault
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
