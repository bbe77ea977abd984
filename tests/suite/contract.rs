//! The parts of the plugin contract that the standard plugins leave unused.

use std::sync::Arc;

use trainer_base::Limits;
use trainer_core::{Description, Epoch, Key, Mode, Observation, Revision, Role, Tensor};
use trainer_loader::{Load, Pipeline, Source};
use trainer_sandbox::{Binding, Dataset, Grants, Sampler, Sandbox};

use crate::support::{Project, number, test_plugin};

fn workshop() -> Project {
    Project::new("tests/configs/workshop.toml")
}

#[test]
fn scoring_revising_and_stopping_act_alike_at_any_rank_count() {
    let project = workshop();
    let run = project.train("--ranks 3");
    let sizes = |event| run.events(event).iter().map(|e| number(&e["samples"])).collect::<Vec<_>>();
    assert_eq!(sizes("scored"), [100.0, 120.0, 140.0, 160.0, 180.0, 200.0]);
    assert_eq!(sizes("revised"), [120.0, 140.0, 160.0, 180.0, 200.0, 220.0]);
    assert_eq!(sizes("step").iter().sum::<f64>(), 900.0, "the scheduler stops it after six epochs");
    assert_eq!(project.read("out/kept/workshop/observed.txt"), "1800");

    let (first_eval, next_step) = (run.events("eval")[0], run.events("step")[5]);
    assert_eq!(number(&next_step["lr"]), 0.05 * number(&first_eval["loss"]));
    let eval = &run.summary["eval"];
    let terms = number(&eval["surprise"]) + 0.01 * number(&eval["size"]);
    assert!((number(&eval["loss"]) - terms).abs() < 1e-8, "{eval}");
    assert!(number(&eval["right"]) > 0.85, "{eval}");

    assert_eq!(project.train("--ranks 1").result(), run.result());
}

#[test]
fn a_loss_that_couples_samples_needs_an_explicit_micro_batch() {
    let project = workshop();
    project.edit("trainer.toml", "micro_batch = 3", "");
    project.run("").exited(2).saying(&["couples", "micro_batch"]);
}

#[test]
fn evaluation_can_come_by_steps() {
    let run = Project::unruly().train("train.eval_every_steps=5 train.eval_every_epochs=0");
    let each = |key| run.events("eval").iter().map(|eval| number(&eval[key])).collect::<Vec<_>>();
    assert_eq!(each("step"), [5.0, 10.0, 15.0, 20.0]);
    assert_eq!(each("epoch"), [0.0, 1.0, 1.0, 2.0]);
}

fn bind_workshop() -> (Sandbox, Binding) {
    let sandbox = Sandbox::new(Limits::default(), Arc::new(|_, _, _| Ok(()))).unwrap();
    let plugin = sandbox.admit("workshop", &test_plugin("workshop")).unwrap();
    let binding = Binding::new(plugin, "{}".into(), Grants::default());
    (sandbox, binding)
}

#[test]
fn a_loader_that_goes_back_past_a_revision_forgets_it() {
    let (_sandbox, dataset) = bind_workshop();
    let role = Role { mode: Mode::Train, key: Key(1), training: None };
    let (index, limits) = (Dataset::build_index(&dataset, &role, None).unwrap(), Limits::default());
    let source = Source { subset: None, dataset, role, index, transforms: Vec::new(), limits };
    let mut pipeline = Pipeline::open(&source).unwrap();

    let revision =
        Some(Arc::new(Revision { index: None, bytes: Some(b"120".to_vec()), length: 120 }));
    let revised = Load { places: vec![Some(110)], revision, ..Load::default() };
    pipeline.load(&revised).unwrap();
    let fault = pipeline.load(&Load { revision: None, ..revised }).unwrap_err();
    assert!(fault.message.contains("not revealed yet"), "{fault}");
}

#[test]
fn saved_state_makes_a_fresh_instance_answer_alike() {
    let (_sandbox, binding) = bind_workshop();
    let open = || Sampler::open(&binding, &Description::default()).unwrap();
    let epoch = Epoch { number: 0, dataset_length: 1 << 40, batch: 1, key: Key(0) };

    let (mut used, mut fresh) = (open(), open());
    let tensors = vec![("sample_loss".to_owned(), Tensor::vector(vec![0.5f32]))];
    used.observe(Observation { indices: vec![7], tensors }).unwrap();
    assert_ne!(fresh.page(epoch, 0, 3), used.page(epoch, 0, 3));
    fresh.restore(&used.save().unwrap()).unwrap();
    assert_eq!(fresh.page(epoch, 0, 3).unwrap(), used.page(epoch, 0, 3).unwrap());
}
