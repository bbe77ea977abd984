//! A run knows the bytes that it has read, wherever they lie and whatever their times are.

use std::fs::File;
use std::process::Command;

use super::*;

const SAMPLES: usize = 84;

/// Three steps an epoch, in dataset order, on a table that `data` begins.
fn project_on(data: &str) -> Project {
    let project = Project::unruly();
    let config = format!(
        r#"model = {{ plugin = "mlp", hidden = [8] }}
           data.train = {{ {data} }}
           sampler.plugin = "sequential"
           loss.plugin = "cross-entropy"
           optimizer = {{ kind = "adam", lr = 0.001 }}
           train = {{ max_steps = 9, batch = 28, micro_batch = 4 }}"#
    );
    project.write("trainer.toml", config);
    project
}

fn image(shade: usize) -> Vec<u8> {
    b"P5 4 4 255\n".iter().copied().chain((0..16).map(|at| (shade + 7 * at) as u8)).collect()
}

fn image_path(nth: usize) -> String {
    format!("d/{}/{nth:02}.pgm", ["a", "b"][2 * nth / SAMPLES])
}

fn on_images() -> Project {
    let transforms = r#"transforms = [{ plugin = "crop", size = 4 }]"#;
    let project = project_on(&format!(r#"plugin = "image-folder", path = "d", {transforms}"#));
    (0..SAMPLES).for_each(|nth| project.write(&image_path(nth), image(nth)));
    project
}

/// Rows of 16 KiB, so that a step's lie in blocks of their own.
fn array(row: impl Fn(usize) -> f32) -> Vec<u8> {
    npy("<f4", "84, 4096", (0..SAMPLES).flat_map(|nth| row(nth).to_le_bytes().repeat(4096)))
}

fn npy(dtype: &str, shape: &str, bytes: impl Iterator<Item = u8>) -> Vec<u8> {
    let header = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape}), }}");
    b"\x93NUMPY\x01\x00\x76\x00"
        .iter()
        .copied()
        .chain(format!("{header:117}\n").bytes())
        .chain(bytes)
        .collect()
}

fn sound(nth: usize) -> f32 {
    nth as f32 / 1000.0
}

fn on_arrays() -> Project {
    let project = project_on(r#"plugin = "npy", path = "d""#);
    project.write("d/x.npy", array(sound));
    project.write("d/y.npy", npy("|u1", "84,", (0..SAMPLES).map(|nth| nth as u8 % 2)));
    project
}

fn table(rows: impl Iterator<Item = (f32, usize)>) -> String {
    rows.fold("a,b,c,label\n".into(), |text, (it, nth)| {
        text + &format!("{it:e},{it:e},{it:e},{}\n", nth % 2)
    })
}

fn hash(run: &Ended) -> &str {
    run.summary["weights_sha256"].as_str().unwrap()
}

impl Project {
    /// With the time of the last write put back, as `rsync -t` leaves it.
    fn rewrite_unseen(&self, name: &str, contents: Vec<u8>) {
        let before = fs::metadata(self.path(name)).unwrap();
        assert_eq!(before.len(), contents.len() as u64);
        self.write(name, contents);
        File::open(self.path(name)).unwrap().set_modified(before.modified().unwrap()).unwrap();
    }

    fn copy(&self, from: &str, to: &str) {
        let mut command = Command::new("cp");
        assert!(
            command.arg("-r").args([self.path(from), self.path(to)]).status().unwrap().success()
        );
    }
}

#[test]
fn only_the_bytes_that_steps_have_used_count() {
    let with_row = |row: usize| array(move |nth| sound(nth + usize::from(nth == row)));
    for (project, used, unused) in [
        (on_images(), (image_path(20), image(99)), (image_path(80), image(99))),
        (on_arrays(), ("d/x.npy".into(), with_row(20)), ("d/x.npy".into(), with_row(80))),
    ] {
        project.train("train.max_steps=2 --ranks 2");
        let original = fs::read(project.path(&used.0)).unwrap();
        project.rewrite_unseen(&used.0, used.1);
        for words in ["train.max_steps=2", "train.max_steps=9"] {
            project.run(words).exited(2).saying(&[&used.0, "which data.train reads, has changed"]);
        }
        fs::remove_file(project.path(&used.0)).unwrap();
        project.run("").exited(2).saying(&[&used.0, "is gone"]);

        project.write(&used.0, original);
        project.rewrite_unseen(&unused.0, unused.1);
        project.copy("d", "copied");
        fs::remove_dir_all(project.path("d")).unwrap();
        fs::rename(project.path("copied"), project.path("d")).unwrap();
        let resumed = project.run("--ranks 3").exited(0);
        assert_eq!(resumed.resumed_at(), Some(2));
        resumed.assert_same_bits(&project.train(""));
    }
}

#[test]
fn a_copied_project_resumes_and_a_finished_run_sees_new_files() {
    let project = on_images();
    project.train("train.max_steps=4");
    project.write("moved/trainer.toml", project.read("trainer.toml"));
    project.copy("d", "moved/d");
    let resumed = project.run("--config moved/trainer.toml").exited(0);
    assert_eq!(resumed.resumed_at(), Some(4));
    resumed.assert_same_bits(&project.train(""));
    project.write("d/a/new.pgm", image(0));
    project.run("").exited(2).saying(&["data.train had 84 samples, and now has 85"]);
}

#[test]
fn a_shared_file_that_changes_in_mid_run_costs_no_sample() {
    let (project, endless) = (on_arrays(), "train.max_steps=100000000 limits.bad_samples=1");
    let running = project.start(&format!("{endless} --ranks 2"));
    project.await_more_steps();
    project.write("new.npy", array(|nth| sound(nth + 1)));
    fs::rename(project.path("new.npy"), project.path("d/x.npy")).unwrap();
    let failed = running.end().exited(3).saying(&["d/x.npy has changed", "Restore the file"]);
    assert!(failed.events("set_aside").is_empty());
    project.write("d/x.npy", array(sound));
    let (resumed, calm) = project.finish_beside_calm(&failed, "");
    resumed.assert_same_bits(&calm);
}

#[test]
fn a_file_that_is_touched_or_written_again_loses_nothing() {
    for (project, name) in [(on_images(), image_path(3)), (on_arrays(), "d/x.npy".into())] {
        let running = project.start("train.max_steps=100000000 --ranks 2");
        project.await_more_steps();
        File::open(project.path(&name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        project.await_more_steps();
        project.write(&name, fs::read(project.path(&name)).unwrap());
        project.await_more_steps();
        assert!(project.stop_and_compare(running, "").events("set_aside").is_empty());
    }
}

#[test]
fn the_sample_that_a_fault_names_may_be_fixed_and_no_other() {
    let rows = |value: &dyn Fn(usize) -> f32| table((0..SAMPLES).map(|nth| (value(nth), nth)));
    let on_table = project_on(r#"plugin = "csv", path = "d.csv""#);
    on_table.edit(
        "trainer.toml",
        "\"d.csv\"",
        r#""d.csv", label = "label", transforms = [{ plugin = "normalize", scale = 9.0 }]"#,
    );
    on_table.write("d.csv", rows(&sound));
    let spoilt = |bad: f32| move |nth| if nth == 30 { bad } else { sound(nth) };
    let other = |nth| sound(nth + usize::from(nth == 27));
    for (project, name, broken, (neighbour, changed)) in [
        (on_images(), image_path(30), b"P5".to_vec(), (image_path(27), image(99))),
        (on_arrays(), "d/x.npy".into(), array(spoilt(f32::NAN)), ("d/x.npy".into(), array(other))),
        (
            on_table,
            "d.csv".into(),
            rows(&spoilt(3e38)).into(),
            ("d.csv".into(), rows(&other).into()),
        ),
    ] {
        let [whole, beside] = [&name, &neighbour].map(|it| fs::read(project.path(it)).unwrap());
        let right = project.train("--ranks 2");
        project.write(&name, broken);
        let failed = project.run("--overwrite --ranks 2 limits.bad_samples=0").exited(3);
        assert_eq!(failed.saying(&["sample 30"]).steps(), 1);

        project.write(&name, whole);
        project.write(&neighbour, changed);
        project.run("").exited(2).saying(&[&neighbour]);
        project.write(&neighbour, beside);
        assert_eq!(project.run("train.max_steps=5").exited(0).resumed_at(), Some(1));
        project.run("limits.bad_samples=0").exited(0).assert_same_bits(&right);
    }
}

#[test]
fn the_sample_that_a_fault_names_may_be_removed_and_no_other_moves() {
    let rows = |is_kept: bool| {
        let rows = (0..SAMPLES).filter(|&nth| nth != 30 || is_kept);
        table(rows.map(|nth| (if nth == 30 { 3e38 } else { sound(nth) }, nth)))
    };
    let transforms = r#"transforms = [{ plugin = "normalize", scale = 9.0 }]"#;
    let on_table =
        project_on(&format!(r#"plugin = "csv", path = "d.csv", label = "label", {transforms}"#));
    on_table.write("d.csv", rows(true));
    let on_images = on_images();
    on_images.write(&image_path(30), "P5");
    let removals: [(_, &dyn Fn()); 2] = [
        (&on_table, &|| on_table.write("d.csv", rows(false))),
        (&on_images, &|| fs::remove_file(on_images.path(&image_path(30))).unwrap()),
    ];
    for (project, remove) in removals {
        let skipping = project.train("--ranks 2");
        project.run("--overwrite limits.bad_samples=0").exited(3).saying(&["sample 30"]);
        remove();
        project.run("limits.bad_samples=0 train.max_steps=5").exited(0);
        let resumed = project.run("limits.bad_samples=0 --ranks 2").exited(0);
        assert_eq!(hash(&resumed), hash(&skipping));
        assert_eq!(resumed.summary["skipped_samples"], skipping.summary["skipped_samples"]);
    }
}

#[test]
fn each_command_checks_what_it_reads() {
    let project = Project::digits();
    project.write("weights.txt", "1\n".repeat(1438));
    let words = "sampler={plugin='weighted',path='weights.txt'} scheduler={plugin='constant'} train.max_steps=";
    project.train(&format!("{words}3"));
    project.edit("weights.txt", "1", "2");
    project.run(&format!("{words}6")).exited(2).saying(&["weights.txt, which sampler reads"]);
    project.edit("digits/train.csv", ",16,", ",15,");
    project.ask("eval out --device cpu").exited(0);
    project.edit("digits/eval.csv", ",16,", ",15,");
    for command in ["eval", "predict"] {
        let refused = project.ask(&format!("{command} out --device cpu")).exited(2);
        assert_has(refused.stderr, &["eval.csv, which data.eval reads, has changed", "--input"]);
    }
    project.ask("eval out --device cpu --input digits/eval.csv").exited(0);

    let project = on_arrays();
    project.write("d/x.npy", array(|nth| if nth == 30 { f32::NAN } else { sound(nth) }));
    project.train("");
    project.ask("replay out --fault 1").exited(3);
    project.write("d/x.npy", array(|nth| sound(nth + 1)));
    assert_has(project.ask("replay out --fault 1").exited(2).stderr, &["x.npy", "has changed"]);
}

#[test]
fn a_setting_that_has_had_no_effect_may_be_corrected() {
    let project = Project::new(ENDLESS);
    let base = "optimizer.groups=[{parameters=['*.bias'],frozen_until=50}] scheduler={plugin='step',every=50,gamma=0.5}";
    let begin = || {
        let words = format!(
            "--overwrite {base} data.train.does=refuse data.train.at=150 sampler.plugin=sequential limits.bad_samples=0"
        );
        assert_eq!(project.run(&words).exited(3).steps(), 5);
        words
            .replace("--overwrite", "")
            .replace("bad_samples=0", "bad_samples=1 train.max_steps=25")
    };
    for change in [
        "scheduler.every=7",
        "scheduler={plugin='plateau'}",
        "optimizer.groups.0.frozen_until=8",
        "data.eval.length=50 metrics=[{plugin='classification'}]",
        "train.eval_every_steps=6",
    ] {
        let words = format!("{} {change}", begin());
        let resumed = project.run(&words).exited(0);
        assert_eq!(resumed.resumed_at(), Some(5), "{change}");
        assert_eq!(hash(&resumed), hash(&project.train(&words)), "{change}");
    }
    let words = begin();
    for change in [
        "scheduler.every=3",
        "optimizer.lr=0.1",
        "optimizer.groups.0.frozen_until=3",
        "train.eval_every_steps=2",
    ] {
        let key = change.split_once('=').unwrap().0;
        project.run(&format!("{words} {change}")).exited(2).saying(&["another run", key]);
    }

    let failing =
        "data.train.does=refuse data.train.at=5 sampler.plugin=sequential limits.bad_samples=0";
    assert_eq!(project.run(&format!("--overwrite {failing}")).exited(3).steps(), 0);
    let other = "model.hidden=[4] train.max_steps=5";
    project.run(other).exited(0).assert_same_bits(&project.train(other));
}

#[test]
fn a_sampler_or_scheduler_that_saves_too_little_is_named() {
    let project = Project::new("tests/configs/restless.toml");
    for kind in ["sampler", "scheduler"] {
        let failed = project.run(&format!("--overwrite {kind}.forgets=true")).exited(3);
        failed
            .saying(&[&format!("{kind} plugin \"unruly\""), "`save` leaves out some of its state"]);
    }
}

#[test]
fn revealed_and_skipped_samples_follow_their_rows_through_a_rescan() {
    let project = project_on(r#"plugin = "csv", path = "d.csv", label = "label", rescan = true"#);
    let write =
        |first: usize| project.write("d.csv", table((first..100).map(|nth| (sound(nth), nth))));
    let words = "sampler={plugin='active',initial=28,add=28,budget=28} train.max_steps=";
    let revealed = || {
        let list = project.read("out/kept/active/labelled.csv");
        Vec::from_iter(
            list.lines()
                .skip(1)
                .map(|line| line.split(',').next().unwrap().parse::<u64>().unwrap()),
        )
    };
    write(10);
    let unmoved = project.train(&format!("{words}4"));
    project.train(&format!("{words}2"));
    let before = revealed();
    write(7);
    project.run(&format!("{words}4")).exited(0).assert_same_bits(&unmoved);
    assert_eq!(revealed(), Vec::from_iter(before.iter().map(|index| index + 3)));

    let scaled = "data.train.transforms=[{plugin='normalize',scale=9.0}] train.max_steps=";
    let write = |first: usize| {
        project.write(
            "d.csv",
            table((first..100).map(|nth| (if nth == 50 { 3e38 } else { sound(nth) }, nth))),
        )
    };
    write(16);
    project.train(&format!("{scaled}3"));
    write(13);
    let resumed = project.run(&format!("{scaled}7")).exited(0);
    let skipped = Vec::from_iter(resumed.events("set_aside").iter().map(|it| it["index"].clone()));
    assert_eq!(skipped, [34, 37]);
    assert_eq!(
        resumed.events("step").iter().map(|it| it["samples"].as_u64().unwrap()).sum::<u64>(),
        83 + 86
    );
}

#[test]
fn a_rescan_rehashes_files_and_damaged_digests_lose_no_run() {
    let project = on_images();
    let words = "data.train.rescan=true train.max_steps=";
    project.train(&format!("{words}3"));
    project.write(&image_path(3), image(99));
    assert!(project.run(&format!("{words}4")).exited(0).events("fault").is_empty());
    project.write(&image_path(3), image(98));
    project.run(&format!("{words}9")).exited(2).saying(&[&image_path(3)]);

    let mut digests = fs::read(project.path("out/digests.bin")).unwrap();
    digests[20] ^= 1;
    project.write("out/digests.bin", digests);
    assert_has(project.run(&format!("{words}9")).exited(0).stderr, &["digests.bin is damaged"]);
}
