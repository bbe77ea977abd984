//! The examples of real workloads, in short forms: their own configs, on little data.

mod outside;
mod twins;

use std::io::Write;

use flate2::write::GzEncoder;

use crate::support::Project;

/// Seven micro-batches a step.
const CUT: &str = "train.batch=28 train.micro_batch=4";
const ON_DIGITS: &str = "data.train.path=idx data.eval.path=idx";

pub struct Example {
    pub project: Project,
    /// What makes it short.
    pub words: String,
}

impl Example {
    fn new(name: &str, words: &str) -> Self {
        let project = Project::new(&format!("examples/{name}.toml"));
        write_digits_as_idx(&project);
        Self { project, words: format!("{CUT} {words}") }
    }

    fn with_data(name: &str, count: usize, words: &str) -> Self {
        let example = Self::new(name, words);
        example
            .project
            .python(&format!("make_data {name} --out data/{name} --count {count} --idx idx"));
        example
    }

    pub fn active_learning() -> Self {
        let pool = "sampler.initial=40 sampler.add=20 sampler.candidates=280 sampler.samples=140";
        Self::new(
            "active-learning",
            &format!("{ON_DIGITS} {pool} train.epochs=3 optimizer.groups.0.frozen_after=8"),
        )
    }

    pub fn ocr() -> Self {
        Self::with_data("ocr", 84, "train.epochs=4 scheduler.warmup=5")
    }

    pub fn byol() -> Self {
        Self::new("byol", &format!("{ON_DIGITS} scheduler.warmup=5"))
    }

    pub fn probe() -> Self {
        Self::new("byol-probe", &format!("{ON_DIGITS} train.epochs=1"))
    }

    pub fn finetune() -> Self {
        Self::with_data("finetune", 56, "train.epochs=3")
    }

    pub fn gpt() -> Self {
        let sets = "data.train.context=32 data.eval.context=32 data.eval.part=[0.998,1]";
        Self::with_data("gpt", 0, &format!("{sets} train.max_steps=12 scheduler.warmup=5"))
    }

    pub fn detect() -> Self {
        Self::with_data("detect", 84, "train.epochs=4 scheduler.warmup=5 optimizer.ema_decay=0.9")
    }

    pub fn faster_rcnn() -> Self {
        let cut = "train.batch=7 train.micro_batch=1 train.epochs=1 scheduler.warmup=2";
        Self::with_data("faster-rcnn", 42, cut)
    }

    /// The second stage, without the first.
    pub fn video_actions() -> Self {
        let sets = "data.train.path=videos data.eval.path=videos";
        let example = Self::new("video-actions/actions", &format!("{sets} sampler.samples=84"));
        example.project.python("make_data video-actions --out videos --count 56");
        example
    }
}

/// The first of the digits stand in for Fashion-MNIST. Without noise, a whole blank region would tip
/// a ReLU over at once, and no twin could follow.
fn write_digits_as_idx(project: &Project) {
    let mut random = trainer_core::Key(0).stream();
    for (set, split, count) in [("train", "train", 560u32), ("eval", "t10k", 84)] {
        let (mut images, mut labels) = (
            [0x803, count, 8, 8].map(u32::to_be_bytes).concat(),
            [0x801, count].map(u32::to_be_bytes).concat(),
        );
        for line in project.read(&format!("digits/{set}.csv")).lines().skip(1).take(count as usize)
        {
            let mut cells: Vec<u8> = line.split(',').map(|cell| cell.parse().unwrap()).collect();
            labels.extend(cells.pop());
            images.extend(cells.iter().map(|pixel| pixel * 13 + random.below(40) as u8));
        }
        for (name, bytes) in [("images-idx3", images), ("labels-idx1", labels)] {
            let mut file = GzEncoder::new(Vec::new(), Default::default());
            file.write_all(&bytes).unwrap();
            project.write(&format!("idx/{split}-{name}-ubyte.gz"), file.finish().unwrap());
        }
    }
}
