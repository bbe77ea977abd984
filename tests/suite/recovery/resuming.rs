//! What may change when a run is resumed: its ranks, its threads and its length.

use super::*;

/// Resumes after each of `steps`, each time on other ranks and threads.
fn resume_after(config: &str, steps: &[u64]) {
    let project = with_breakable_files(config);
    let shapes = [(2, 1), (3, 2), (1, 2), (4, 1)].map(|(ranks, threads)| {
        format!(
            "--ranks {ranks} --threads {threads} loader.threads={ranks} checkpoint.every_steps=1"
        )
    });
    let mut shapes = shapes.iter().cycle();
    for step in steps {
        project.die_saving(step + 1, shapes.next().unwrap());
        assert_eq!(project.checkpoints().last(), Some(&format!("step-{step:08}")));
    }
    let resumed = project.run(shapes.next().unwrap()).exited(0);
    assert_eq!(resumed.resumed_at(), steps.last().copied());
    resumed.assert_same_weights(&project.train(""));
}

#[test]
fn augmentation_dropout_and_batch_norm_resume_exactly() {
    resume_after("tests/configs/augmented.toml", &[2, 6, 9]);
}

#[test]
fn a_sampler_a_scheduler_and_a_revised_dataset_resume_exactly() {
    // The first two epochs end at steps 5 and 11.
    resume_after(WORKSHOP, &[3, 5, 6, 11, 14]);
}

#[test]
fn samples_before_the_checkpoint_are_not_read_again() {
    let project = with_breakable_files(ENDLESS);
    // The last sample of step 6.
    let words = project.probe("data.train", 167);
    project.train(&format!("{words} train.max_steps=6"));
    project.break_files("extra/probe slow");
    project.run(&format!("{words} train.max_steps=10 --ranks 2")).exited(0);
    assert!(!project.has_fired(0));
    project.run(&format!("{words} train.max_steps=16")).exited(0);
    assert!(project.has_fired(0), "the next epoch reads it");
}

#[test]
fn a_finished_run_can_be_made_longer() {
    let project = Project::new(ENDLESS);
    project.train("train.max_steps=13");
    project.run("train.epochs=2 --ranks 3").exited(0);
    let longer = project.run("train.epochs=4 --ranks 2").exited(0);
    assert_eq!(longer.resumed_at(), Some(20));
    assert_eq!(longer.result(), project.train("train.epochs=4").result());
}

#[test]
fn a_length_that_would_have_changed_the_past_is_refused() {
    let project = Project::new(ENDLESS);
    for (scheduler, steps, why) in [
        ("cosine", 30, "the learning rates so far would have differed"),
        ("constant", 19, "past the new end"),
    ] {
        let first = project.train(&format!("scheduler.plugin={scheduler} train.max_steps=20"));
        let refused = project.run(&format!("scheduler.plugin={scheduler} train.max_steps={steps}"));
        let refused = refused.exited(2).saying(&[why, "train.max_steps was 20"]);
        assert!(refused.summary == first.summary && refused.events == first.events);
    }
}

#[test]
fn a_plateau_is_remembered_and_stops_the_run_at_the_same_step() {
    // No evaluation beats the first by so much.
    let words = "train.eval_every_steps=5 train.eval_every_epochs=0 checkpoint.every_steps=11 \
                 scheduler={plugin='plateau',threshold=0.9,patience=1,stop_after=6}";
    let project = with_breakable_files(ENDLESS);
    project.die_saving(33, &format!("{words} --ranks 3"));
    let resumed = project.run(&format!("{words} --ranks 2")).exited(0);
    assert!(resumed.resumed_at() > Some(0));
    let calm = project.train(words);
    resumed.assert_same_weights(&calm);
    let last_rate = calm.events("step").last().unwrap()["lr"].as_f64().unwrap();
    assert!(calm.steps() == 35 && (last_rate - 1e-5).abs() < 1e-12, "{}", calm.stdout);
}

fn unpacked(fixture: &str) -> Project {
    let project = Project::empty();
    let archive = crate::support::repository().join(format!("tests/fixtures/{fixture}.tar.gz"));
    let mut unpack = std::process::Command::new("tar");
    assert!(
        unpack.arg("-xzf").arg(archive).current_dir(project.path("")).status().unwrap().success()
    );
    fs::create_dir(project.path("plugins")).unwrap();
    // A stored config has whole paths, and a fixture cannot.
    let table = format!("{:?}", project.path("").canonicalize().unwrap().join("t.csv"));
    project.write("out/config.toml", project.read("out/config.toml").replace("\"t.csv\"", &table));
    project
}

#[test]
fn a_stored_index_opens_and_a_stored_run_takes_the_keys_that_it_now_needs() {
    let project = unpacked("run-format-1-rescan");
    project.ask("export out --out weights.safetensors").exited(0);
    let stored = project.ask("status out --json").json()["summary"]["eval"]["accuracy"].clone();
    let evaluated = project.ask("eval out --json data.eval.encoding=cp1252").exited(0);
    assert_eq!(evaluated.json()["accuracy"], stored);

    let words = "data.train.encoding=cp1252 data.eval.encoding=cp1252 data.train.keep=['id'] \
                 train.max_steps=14";
    let (resumed, calm) = (project.run(words).exited(0), project.train(words));
    assert_eq!(resumed.resumed_at(), Some(7));
    let [ours, theirs] = [&resumed, &calm].map(|run| run.summary["eval"]["loss"].as_f64().unwrap());
    assert!((ours - theirs).abs() < 1e-4 * theirs, "{ours} and {theirs}");
}

#[test]
fn a_run_stored_in_format_1_resumes() {
    let project = unpacked("run-format-1");
    assert_eq!(project.ask("status out --json").exited(0).json()["summary"]["steps"], 25);
    for line in project.read("out/events.jsonl").lines() {
        assert!(trainer_telemetry::Record::parse(line.as_bytes()).is_some(), "{line}");
    }

    let stored = project.ask("status out --json").json()["summary"]["eval"]["accuracy"].clone();
    assert_eq!(project.ask("eval out --json").exited(0).json()["accuracy"], stored);

    let resumed = project.run("train.max_steps=40").exited(0);
    assert_eq!((resumed.resumed_at(), resumed.steps()), (Some(25), 40));
    // Another build may round otherwise, but a lost moment or position would show.
    let calm = project.train("train.max_steps=40");
    let [ours, theirs] =
        [&resumed, &calm].map(|run| run.events("step")[39]["loss"].as_f64().unwrap());
    assert!((ours - theirs).abs() < 1e-4 * theirs, "{ours} and {theirs}");
}

#[test]
fn runs_with_frozen_tensors_resume_from_either_format() {
    for fixture in ["run-format-1-frozen", "run-format-2", "run-format-2-adapted"] {
        let project = unpacked(fixture);
        let stored = project.ask("status out --json").json()["summary"]["eval"]["accuracy"].clone();
        let evaluated = project.ask("eval out --json --checkpoint 25").exited(0);
        assert_eq!(evaluated.json()["accuracy"], stored);

        project.run("train.max_steps=30").exited(0);
        let resumed = project.run("train.max_steps=40").exited(0);
        assert_eq!(resumed.events("resumed").len(), 2);
        let calm = project.train("train.max_steps=40");
        let [ours, theirs] =
            [&resumed, &calm].map(|run| run.events("step")[39]["loss"].as_f64().unwrap());
        assert!((ours - theirs).abs() < 1e-4 * theirs, "{ours} and {theirs}");
    }
}
