//! The doctor's lines, as text or as JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trainer_base::output::{print_json_line, print_line};
use trainer_core::Result;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub status: Status,
    pub remark: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub timings: BTreeMap<String, f64>,
}

impl Outcome {
    pub fn new(status: Status, remark: impl ToString) -> Self {
        Self { status, remark: remark.to_string(), timings: BTreeMap::new() }
    }
}

/// A check that passes gives a remark.
impl From<Result<String>> for Outcome {
    fn from(result: Result<String>) -> Self {
        result.map_or_else(|why| Self::new(Status::Failed, why), |it| Self::new(Status::Passed, it))
    }
}

pub struct Report {
    is_json: bool,
    /// By status.
    counts: [usize; 3],
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, counts: [0; 3] }
    }

    /// A line that is left out of the JSON output.
    pub fn heading(&self, text: impl std::fmt::Display) {
        if !self.is_json {
            print_line(format_args!("\n{text}"));
        }
    }

    pub fn add(&mut self, check: &str, outcome: impl Into<Outcome>) {
        #[derive(Serialize)]
        struct Line<'a> {
            check: &'a str,
            #[serde(flatten)]
            outcome: Outcome,
        }
        let outcome = outcome.into();
        self.counts[outcome.status as usize] += 1;
        if self.is_json {
            return print_json_line(&Line { check, outcome });
        }
        let status = ["ok", "FAILED", "skipped"][outcome.status as usize];
        print_line(format_args!("  {status:<8}{check:<48}  {}", outcome.remark));
    }

    /// Returns whether none has failed.
    pub fn conclude(self) -> bool {
        let [passed, failed, skipped] = self.counts;
        self.heading(format_args!("{passed} passed, {failed} failed, {skipped} skipped"));
        failed == 0
    }
}
