//! NVIDIA's own cuDNN judges our descriptors. It can build plans for a GPU that is only described.

use std::process::Command;

use super::nvidia;
use crate::support::{Project, repository};

impl Project {
    /// The convolutions and attentions of a step, each of which must have a deterministic engine.
    fn planned_by_cudnn(mut self, words: &str) -> Vec<String> {
        let standins = repository().join("tests/standins");
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]);
        compiler.arg(self.path("libcuda.so.1")).arg(standins.join("no_gpu.c"));
        assert!(compiler.status().unwrap().success());
        self.environment.push(("LD_LIBRARY_PATH", self.path("")));
        self.environment.push(("VIRTUAL_ENV", nvidia::real_environment()));
        self.write("h100.json", std::fs::read(standins.join("h100.json")).unwrap());

        let engines = self.ask(&format!("gpu-plan --cudnn h100.json {words}")).exited(0).json();
        let each = engines.as_object().unwrap().iter();
        each.inspect(|(graph, engine)| assert!(engine.is_string(), "{graph} has no engine"))
            .map(|(graph, _)| graph.clone())
            .collect()
    }
}

#[test]
#[ignore = "slow tier"]
fn every_graph_of_the_large_models_has_an_engine() {
    for (config, words, graphs) in [
        ("bench/resnet50.toml", "", 68),
        ("bench/resnet50.toml", "train.precision=tf32 train.micro_batch=32", 68),
        ("bench/resnet50.toml", "train.precision=f32 train.micro_batch=32", 68),
        ("bench/gpt2.toml", "", 2),
    ] {
        assert_eq!(Project::new(config).planned_by_cudnn(words).len(), graphs, "{config} {words}");
    }
}

#[test]
#[ignore = "slow tier"]
fn every_graph_of_other_peoples_models_has_an_engine() {
    for (model, graphs) in [("llama", 2), ("distilbert", 2), ("vit", 4), ("mobilenet", 134)] {
        let project = Project::new(&format!("bench/zoo/{model}.toml"));
        project.python(&format!("zoo_models {model}.onnx"));
        let config = project.read("trainer.toml").replace("../../target/zoo/", "");
        project.write("trainer.toml", config);
        assert_eq!(project.planned_by_cudnn("train.precision=bf16").len(), graphs, "{model}");
    }
}
