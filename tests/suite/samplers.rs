//! What the samplers draw, seen through the mean of `target` in each step.

use crate::support::{Project, assert_has, number};

/// 900 rows of class 0, 90 of class 1 and 10 of class 2.
fn skewed() -> Project {
    let project = Project::digits();
    let rows = [(900, 0), (90, 1), (10, 2)]
        .map(|(count, class)| format!("{class},{class}\n").repeat(count));
    project.write("skewed.csv", format!("x,class\n{}", rows.concat()));
    project.write(
        "trainer.toml",
        r#"model.plugin = "spy"
           loss.plugin = "spy"
           data.train = { plugin = "csv", path = "skewed.csv", label = "class" }
           optimizer.kind = "sgd"
           train = { epochs = 2, batch = 1000 }"#,
    );
    project
}

#[test]
fn draws_follow_their_weights_at_any_number_of_ranks() {
    let project = skewed();
    project.write("weights.txt", "0,5\r\n".repeat(990) + &"49,5\r\n".repeat(10));
    for (sampler, mean) in [
        ("plugin='class-balanced'", 1.0),
        (
            "plugin='class-balanced',power=0.5",
            (90f64.sqrt() + 2.0 * 10f64.sqrt()) / (30.0 + 90f64.sqrt() + 10f64.sqrt()),
        ),
        ("plugin='weighted',classes={0=0.1,2=2}", 130.0 / 200.0),
        ("plugin='weighted',path='weights.txt'", 1035.0 / 990.0),
        ("plugin='weighted',field='input'", 130.0 / 110.0),
    ] {
        let [alone, three] = [1, 3].map(|ranks| {
            let run =
                project.train(&format!("sampler={{{sampler},samples=10000}} --ranks {ranks}"));
            run.assert_every_rank_computed();
            run.events("step").iter().map(|step| number(&step["mean_target"])).collect::<Vec<_>>()
        });
        assert!(alone == three && alone.len() == 20 && alone[..10] != alone[10..], "{sampler}");
        let found = alone.iter().sum::<f64>() / 20.0;
        assert!((found - mean).abs() < 0.02, "{sampler}: {found}, not {mean}");
    }
}

#[test]
fn labels_are_hidden_until_they_are_revealed() {
    let project = skewed();
    let run = project.train("sampler={plugin='active',initial=300,add=200,strategy='random'}");
    let steps: Vec<_> = run
        .events("step")
        .iter()
        .map(|it| (it["samples"].clone(), number(&it["mean_target"]) > 0.0))
        .collect();
    assert_eq!(steps, [(300.into(), true), (500.into(), true)]);
    assert_eq!(project.read("out/kept/active/labelled.csv").lines().count(), 501);
}

#[test]
fn a_sampler_that_cannot_work_is_refused_before_training() {
    let project = skewed();
    project.write("few.txt", "1\n2\n");
    project.write("wrong.txt", "1\n-2\n");
    for (sampler, parts) in [
        ("plugin='weighted',path='few.txt'", ["sampler.path", "2 weights for 1000 samples"]),
        ("plugin='weighted',path='wrong.txt'", ["wrong.txt:2", "cannot be -2"]),
        ("plugin='weighted',classes={3=1}", ["sampler.classes", "`3`"]),
        ("plugin='bucket'", ["sampler", "one size in every sample"]),
    ] {
        project.run(&format!("sampler={{{sampler}}}")).exited(2).saying(&parts);
    }
}

#[test]
fn a_sampler_that_observes_an_unknown_tensor_is_refused_before_training() {
    let project = Project::digits();
    project.write("plugins/planted.wasm", crate::support::test_plugin("planted"));
    project.run("sampler={plugin='planted',mistake='wrong-tensor-name'}").exited(2).saying(&[
        "`planted` observes `loss`",
        "the loss `cross-entropy`",
        "sample_loss",
    ]);
}

#[test]
fn synthetic_classes_can_be_learnt_from_one_set_for_another() {
    let project = Project::digits();
    let accuracy = |signal: f32| {
        let table = format!("{{plugin='synthetic',shape=[2,8],signal={signal:?}}}");
        number(
            &project
                .train(&format!("data.train={table} data.eval={table} train.epochs=10"))
                .summary["eval"]["accuracy"],
        )
    };
    assert!(accuracy(0.7) > 0.95 && accuracy(0.0) < 0.15);
}

#[test]
fn a_sampler_is_told_how_a_batch_is_cut() {
    let project = skewed();
    project.write("skewed.csv", "x,class\n0,0\n0,1\n0,2\n0,3\n0,4\n0,5\n0,6\n");
    for ranks in [1, 3] {
        let cut = "train.batch=21 train.micro_batch=3";
        let run = project.train(&format!("sampler.plugin=spy {cut} --ranks {ranks}"));
        assert_eq!(run.summary["steps"], 2);
        assert_eq!(number(&run.events("step")[0]["mean_target"]), 3.0);
    }
}

#[test]
fn a_loss_that_couples_samples_is_not_evaluated_on_batches_of_one_class() {
    let project = skewed();
    let sorted = [0, 1, 2, 3].map(|class| format!("{class},{class}\n").repeat(14)).concat();
    project.write("skewed.csv", format!("x,class\n{sorted}"));
    project.write("alike.csv", format!("x,class\n{}", "1,1\n".repeat(8)));
    let run = |flaw: &str, path: &str| {
        project.train(&format!(
            "--ranks 2 model.plugin=mlp loss={{plugin='flawed',flaw='{flaw}'}} train.batch=28 \
             train.micro_batch=4 data.eval={{plugin='csv',path='{path}',label='class'}} \
             metrics=[{{plugin='spy',tensors=['target']}}]"
        ))
    };
    let batches_of_one_class = || {
        let seen = project.read("out/kept/spy/samples.jsonl");
        let targets = Vec::from_iter(seen.lines());
        assert_eq!(targets.len(), 56);
        targets.chunks(4).filter(|batch| batch.iter().all(|it| *it == batch[0])).count()
    };
    run("none", "skewed.csv");
    assert_eq!(batches_of_one_class(), 12);
    let coupled = run("coupled", "skewed.csv");
    assert_eq!(batches_of_one_class(), 0);
    assert_eq!(project.ask("eval out --json").json()["loss"], coupled.summary["eval"]["loss"]);
    assert_has(
        run("coupled", "alike.csv").stderr,
        &["2 of its evaluation batches hold a single class"],
    );
}
