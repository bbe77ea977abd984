//! The seven kinds of plugin.

use std::fmt;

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
    pub(crate) fn title(self, plugin: &str) -> String {
        format!("{self} plugin {plugin:?}")
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
