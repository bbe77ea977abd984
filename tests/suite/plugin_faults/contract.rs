//! An answer that the contract forbids is caught before it is used.

use super::{acting, assert_has, fail, fatal, last_words};
use crate::support::Project;

#[test]
fn a_sample_that_is_not_as_described_is_named_with_what_is_allowed() {
    let project = Project::unruly();
    for (table, act, cause) in [
        ("data.train", "lie", "`target` has class 7; the classes are 0 to 1"),
        ("data.train.transforms.0", "lie", "is float32 [3], and is described as float32 [2]"),
        ("data.train.transforms.0", "mistype", "is int64 [2], and is described as float32 [2]"),
    ] {
        let words = acting(table, &format!("does={act} at=105"));
        let run = fail(&project, &format!("limits.bad_samples=0 {words}"));
        assert_has(last_words(&run), &["step 4, rank 1: ", cause, "sample 105: item-105"]);
        assert!(fatal(&run)["kind"] == "contract" && run.summary["steps"] == 3, "{words}");
        assert_eq!(project.train(&words).summary["skipped_samples"][0], "item-105");
    }
}

#[test]
fn any_other_wrong_answer_stops_the_run_with_the_value() {
    let project = Project::unruly();
    for (table, settings, steps, cause) in [
        ("sampler", "does=lie at=300", 10, "index 280, and the dataset has 280 samples"),
        ("sampler", "does=repeat at=300", 10, "gave 0 twice"),
        ("scheduler", "does=lie at=3", 3, "[NaN]"),
        ("scheduler", "does=negate at=3", 3, "[-0.5]"),
        ("model", "does=lie at=3", 9, "`other.weight`"),
        ("loss", "does=lie at=105", 3, "[99, 2]"),
        ("metrics.0", "does=lie at=105", 10, "2 records for 1"),
    ] {
        let short = if table == "model" { "data.train.length=278" } else { "" };
        let words = acting(table, settings);
        let run = fail(&project, &format!("limits.bad_samples=0 {short} {words}"));
        assert_has(last_words(&run), &[cause]);
        assert_eq!(fatal(&run)["kind"], "contract", "{words}");
        assert_eq!((&run.summary["steps"], run.events("step").len()), (&steps.into(), steps));
    }
}
