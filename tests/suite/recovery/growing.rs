//! Files that come, change or go in mid-run.

use super::*;
use crate::workloads::Example;

const TRAIN: &str = "data/finetune/train";

/// An endless run on a folder of 56 images, and a file among them.
fn on_folder() -> (Project, String) {
    let project = Example::finetune().project;
    project.write(
        "trainer.toml",
        format!(
            r#"model = {{ plugin = "mlp", hidden = [8] }}
               data.train = {{ plugin = "image-folder", path = "{TRAIN}", channels = 1, transforms = [{{ plugin = "crop", size = 8 }}] }}
               sampler.plugin = "class-balanced"
               loss.plugin = "cross-entropy"
               optimizer = {{ kind = "adam", lr = 0.0001 }}
               train = {{ max_steps = 100_000_000, batch = 28, micro_batch = 4 }}
               limits.bad_samples = 0.1"#
        ),
    );
    let file =
        fs::read_dir(project.path(&format!("{TRAIN}/bag"))).unwrap().next().unwrap().unwrap();
    (project, format!("{TRAIN}/bag/{}", file.file_name().display()))
}

impl Project {
    /// The copy appears whole.
    fn add_copy(&self, from: &str, to: &str) {
        fs::copy(self.path(from), self.path("copy")).unwrap();
        fs::rename(self.path("copy"), self.path(&format!("{TRAIN}/{to}"))).unwrap();
    }
}

fn samples(run: &Ended) -> Vec<u64> {
    run.events("step").iter().map(|step| step["samples"].as_u64().unwrap()).collect()
}

#[test]
fn a_new_file_is_left_out_even_by_a_rank_that_starts_later() {
    let (project, file) = on_folder();
    let running = project.start("--ranks 3");
    project.await_more_steps();
    project.add_copy(&file, "bag/0.png");
    send(project.process(1), Signal::KILL);
    project.await_recovery(1);
    let stopped = stop(running);
    assert!(samples(&stopped).iter().all(|&it| it == 28) && stopped.events("revised").is_empty());

    project.run("").exited(2).saying(&["had 56 samples, and now has 57"]);
    // Writing a file again, as copying a data set does, makes no other run of it.
    fs::remove_file(project.path(&format!("{TRAIN}/bag/0.png"))).unwrap();
    project.write(&file, fs::read(project.path(&file)).unwrap());
    let (resumed, calm) = project.finish_beside_calm(&stopped, "");
    resumed.assert_same_bits(&calm);
}

#[test]
fn a_rescan_adds_a_new_file_at_the_same_step_on_all_ranks() {
    let (project, file) = on_folder();
    let grow = |ranks: usize| {
        let words = format!("data.train.rescan=true --ranks {ranks}");
        project.train(&format!("{words} train.max_steps=3"));
        project.add_copy(&file, "bag/0.png");
        let run = project.run(&format!("{words} train.max_steps=12")).exited(0);
        fs::remove_file(project.path(&format!("{TRAIN}/bag/0.png"))).unwrap();
        run
    };
    let alone = grow(1);
    assert_eq!(samples(&alone), [28, 28, 28, 28, 28, 28, 1, 28, 28, 1, 28, 28]);
    assert_eq!(grow(3).result(), alone.result());

    let running = project.start("--overwrite data.train.rescan=true --ranks 3");
    project.await_more_steps();
    fs::create_dir(project.path(&format!("{TRAIN}/hat"))).unwrap();
    project.add_copy(&file, "bag/0.png");
    assert_eq!(project.await_events("revised", 2)[1]["samples"], 57);
    send(project.process(1), Signal::KILL);
    project.await_recovery(1);
    let stopped = stop(running);
    assert_eq!(stopped.events("fault").len(), 1);
    assert_has(stopped.stderr, &["hat is skipped: a run cannot gain a class"]);
}

#[test]
#[ignore = "slow tier"]
fn a_file_that_changes_or_vanishes_is_named() {
    for (words, vanishes, parts) in [
        ("", false, ["has changed since the run first read it", "so it is skipped"]),
        ("", true, ["No such file", "so it is skipped"]),
        ("data.train.rescan=true", true, ["files that vanished: 1", "so it is skipped"]),
    ] {
        let (project, file) = on_folder();
        let running = project.start(&format!("--ranks 2 {words}"));
        project.await_more_steps();
        if vanishes {
            fs::remove_file(project.path(&file)).unwrap();
        } else {
            project.write("other", [fs::read(project.path(&file)).unwrap(), vec![0]].concat());
            project.add_copy("other", &file[TRAIN.len() + 1..]);
        }
        assert_eq!(project.await_events("set_aside", 1)[0]["sample"], file);
        project.await_more_steps();
        assert_has(stop(running).stderr, &parts);
    }
}

#[test]
fn a_rescanned_run_resumes_beside_a_new_class_and_rolls_back_to_the_same_files() {
    let ((mut project, file), words) = (on_folder(), "data.train.rescan=true --ranks 1");
    let calm = project.train(&format!("{words} train.max_steps=14"));

    project.preload("strike_ranks");
    project.write("strikes", "0 36 freeze");
    // States are verified by the clock, and after a verification nothing may be left to do again.
    let attempt = |_| {
        _ = fs::remove_dir(project.path("fired-0"));
        _ = fs::remove_dir(project.path(&format!("{TRAIN}/hat")));
        _ = fs::remove_file(project.path(&format!("{TRAIN}/bag/0.png")));
        let running = project.start(&format!("--overwrite {words} limits.silence=1h"));
        project.await_firing();
        let reached = project.await_events("step", 5).len();
        project.add_copy(&file, "bag/0.png");
        fs::create_dir(project.path(&format!("{TRAIN}/hat"))).unwrap();
        send(project.process(0), Signal::KILL);
        project.await_recovery(1);
        let stopped = stop(running);
        (stopped.events("step").len() as u64 > stopped.steps()).then_some((stopped, reached))
    };
    let (stopped, reached) = (0..5).find_map(attempt).expect("nothing was done again");
    let last = |run: &Ended| {
        run.events("step").into_iter().rfind(|it| it["step"] == reached).unwrap()["loss"].clone()
    };
    assert_eq!(last(&stopped), last(&calm));
    project.run(&format!("{words} train.max_steps={}", stopped.steps() + 5)).exited(0);
}

#[test]
fn a_file_that_is_briefly_missing_loses_nothing() {
    let (project, file) = on_folder();
    let running = project.start("--ranks 2");
    project.await_more_steps();
    fs::rename(project.path(&file), project.path("away")).unwrap();
    wait_for("a loader to miss it", || {
        project.read("out/status.json").contains("a file that is missing").then_some(())
    });
    fs::rename(project.path("away"), project.path(&file)).unwrap();
    project.await_more_steps();
    assert!(project.stop_and_compare(running, "").events("fault").is_empty());
}
