//! Every kind of plugin, failing in every way: for a moment, and for good.

use std::fs;

use super::{acting, assert_has, fail, fatal, last_words, restless};
use crate::support::Ended;

struct Place {
    table: &'static str,
    kind: &'static str,
    /// A call that one instance reaches after some steps, and that no retry needs as many as.
    nth: u64,
    /// Where a lasting fault occurs, and the steps that are done by then.
    at: u64,
    steps: u64,
}

const PLACES: [Place; 7] = [
    Place { table: "data.train", kind: "dataset", nth: 302, at: 105, steps: 3 },
    Place { table: "data.train.transforms.0", kind: "transform", nth: 302, at: 105, steps: 3 },
    Place { table: "sampler", kind: "sampler", nth: 400, at: 300, steps: 10 },
    Place { table: "model", kind: "model", nth: 4, at: 3, steps: 9 },
    Place { table: "loss", kind: "loss", nth: 110, at: 105, steps: 3 },
    Place { table: "metrics.0", kind: "metric", nth: 70, at: 105, steps: 10 },
    Place { table: "scheduler", kind: "scheduler", nth: 15, at: 13, steps: 13 },
];

struct Way {
    act: &'static str,
    limit: &'static str,
    kind: &'static str,
    cause: &'static str,
}

impl Way {
    fn is_tried(&self) {
        let project = restless();
        let calm = project.train("--ranks 2").result();
        for place in &PLACES {
            let (Self { act, limit, .. }, Place { table, nth, at, steps, .. }) = (self, place);
            let passing = acting(table, &format!("does={act} nth={nth}"));
            let run = project.train(&format!("--ranks 2 {limit} {passing}"));
            self.was_reported(&run, place, &run.stderr);
            assert!(!run.events("recovered").is_empty(), "{passing}");
            assert_eq!(run.result(), calm, "{passing}");

            _ = fs::remove_dir_all(project.path("cures"));
            fs::create_dir(project.path("cures")).unwrap();
            let lasting = acting(table, &format!("does={act} at={at} path=cures until=cure"));
            let run = fail(&project, &format!("limits.bad_samples=0 {limit} {lasting}"));
            self.was_reported(&run, place, last_words(&run));
            assert_eq!(run.summary["steps"], *steps, "{lasting}");
            assert!(fatal(&run)["kind"] == self.kind && fatal(&run)["plugin_kind"] == place.kind);

            project.write("cures/cure", "");
            let resumed = project.run(&format!("--ranks 2 {lasting}")).exited(0);
            assert_eq!(resumed.result(), calm, "{lasting}");
        }
    }

    #[track_caller]
    fn was_reported(&self, run: &Ended, place: &Place, report: &str) {
        let title = format!("{} plugin \"unruly\"", place.kind);
        assert_has(report, &[&title, self.cause]);
        if self.kind != "plugin_error" {
            assert_has(report, &["\n  at ", " (tests/plugins/unruly/src/lib.rs:"]);
        }
        let has_fired = run.events("fault").iter().any(|fault| {
            fault["kind"] == self.kind
                && fault["plugin"] == "unruly"
                && fault["plugin_kind"] == place.kind
        });
        assert!(has_fired, "{title}: {:?}", run.events("fault"));
        assert_eq!(run.events("rank_started").len(), 2, "{title}: a rank was restarted");
    }
}

#[test]
fn a_plugin_error_is_retried_and_ends_the_run_if_it_lasts() {
    Way { act: "refuse", limit: "", kind: "plugin_error", cause: "no, thank you" }.is_tried();
}

#[test]
fn a_plugin_panic_is_retried_and_ends_the_run_if_it_lasts() {
    Way { act: "panic", limit: "", kind: "plugin_trap", cause: "the sky is falling" }.is_tried();
}

#[test]
fn a_stack_overflow_is_retried_and_ends_the_run_if_it_lasts() {
    let cause = "stack overflow";
    Way { act: "recurse", limit: "", kind: "plugin_trap", cause }.is_tried();
}

#[test]
#[ignore = "slow tier"]
fn a_timeout_is_retried_and_ends_the_run_if_it_lasts() {
    let (limit, cause) = ("limits.plugin_call=500ms", "within 500ms (limits.plugin_call)");
    Way { act: "spin", limit, kind: "plugin_timeout", cause }.is_tried();
}

#[test]
fn running_out_of_memory_is_retried_and_ends_the_run_if_it_lasts() {
    let (limit, cause) = ("limits.plugin_memory=32MiB", "32MiB of memory (limits.plugin_memory)");
    Way { act: "hoard", limit, kind: "plugin_memory", cause }.is_tried();
}

#[test]
fn a_call_that_has_half_changed_the_state_counts_once() {
    let project = restless();
    let train = |words: &str| project.train(&format!("--ranks 2 train.epochs=4 {words}"));
    let calm = train("").result();
    for (table, method, nth) in [
        ("sampler", "prepare", 3),
        ("sampler", "observe", 100),
        ("sampler", "save", 100),
        ("scheduler", "observe", 2),
        ("scheduler", "save", 15),
        ("metrics.0", "fold", 400),
        ("metrics.0", "finish", 2),
    ] {
        let run = train(&acting(table, &format!("does=panic during={method} nth={nth}")));
        assert_has(&run.stderr, &["the sky is falling", "retried in a fresh instance"]);
        assert_eq!(run.result(), calm, "{table}, in {method}");
    }
}

#[test]
fn every_state_that_a_retry_could_lose_affects_the_result() {
    let project = restless();
    let hash = |words| project.train(words).result()["hash"].clone();
    let calm = hash("");
    for change in [
        "sampler.adapts=false",
        "scheduler.adapts=false",
        "data.train.transforms.0.jitters=false",
        "train.eval_every_epochs=0",
    ] {
        assert_ne!(hash(change), calm, "{change}");
    }
}
